"""GAPA-Variational: each neuron's covariance, lengthscale and signal variance as parameters."""

import dataclasses
import math

import torch
from torch import Tensor, nn

from gapa_lightning.methods.gapa.neurons import NeuronGPs
from gapa_lightning.methods.gapa.plan import Trace, precise, without_autocast
from gapa_lightning.methods.gapa.posterior import Posterior
from gapa_lightning.methods.gapa.propagation import propagate
from gapa_lightning.methods.method import labelled_rows

JITTER = 1e-4
TRAINING_KNOTS = 48
# A lengthscale stays within this factor of the empirical one, which bounds the final table's size.
LENGTHSCALE_RANGE = 4
# The lengthscales' gradient costs more than all the rest, and taking it at every step gains nothing.
STRETCH_EVERY = 10


class VariationalGPs(nn.Module):
    """One site's GPs. They start as GAPA-Free's, whose posterior is one choice of `S`."""

    def __init__(self, free: NeuronGPs) -> None:
        super().__init__()
        self.free = free
        cholesky = dataclasses.replace(free, noise=JITTER).cholesky()
        whitened = torch.linalg.inv(free.identity + cholesky.mT @ cholesky / free.noise)
        # A Cholesky factor is column-major, and NCCL would refuse its gradient.
        self.factor = nn.Parameter(torch.linalg.cholesky(whitened).float().contiguous())
        self.stretch = nn.Parameter(torch.zeros_like(free.lengthscale))
        self.log_signal = nn.Parameter(free.signal.log())
        # Training uses a small table that changes at every step. Its knots are evenly spaced in a signed
        # logarithm, so that they are dense where the data is and still reach the outliers.
        middle = free.inducing[:, free.inducing.shape[1] // 2, None]
        width = 4 * free.lengthscale[:, None]
        ends = _squashed((free.inducing[:, [0, -1]] - middle) / width + middle.new_tensor([-0.25, 0.25]))
        step = ends.diff() / (TRAINING_KNOTS - 1)
        places = ends[:, :1] + step * torch.arange(TRAINING_KNOTS).to(step)
        knots = middle + width * places.abs().expm1().copysign(places)
        self.warp = torch.cat([middle, width, ends[:, :1], step], 1).T.float().contiguous()
        self.squared_distances = free.squared_distances(knots).float()
        self.lower = torch.ones_like(self.factor[0]).tril()
        # The knots' whitened correlations, for as long as the lengthscales stay as they are.
        self.whitened: Tensor | None = None

    def gps(self) -> NeuronGPs:
        lengthscale = self.free.lengthscale * (math.log(LENGTHSCALE_RANGE) * self.stretch.tanh()).exp()
        learnt = lengthscale, self.log_signal.exp(), JITTER, self.factor * self.lower
        return NeuronGPs(self.free.inducing, *learnt, self.free.kernel)

    def forward(self, h: Tensor, stretch: bool) -> Tensor:
        """`v(h)` for `h` of shape `(..., neurons)`. Only `stretch` gives the lengthscales a gradient."""
        middle, width, first, step = self.warp
        place = _squashed((h - middle).div_(width)).sub_(first).div_(step).clamp_(0, TRAINING_KNOTS - 1.001)
        place = place.nan_to_num_(0).reshape(-1, len(step)).T
        gps, whitened = self.gps(), self.whitened
        if stretch or whitened is None:
            with torch.set_grad_enabled(stretch):
                shrink = (self.free.lengthscale / gps.lengthscale).square().float()
                whitened = gps.whitened(self.squared_distances * shrink[:, None, None])
            self.whitened = None if stretch else whitened
        values = gps.variance_given(whitened).to(h.dtype)
        index = place.long()
        variance = values.gather(1, index).addcmul(values.diff().gather(1, index), place.frac())
        return variance.T.reshape(h.shape)


def _squashed(x: Tensor) -> Tensor:
    return x.abs().add_(1).log_().copysign_(x)


class VariationalPosterior(nn.Module):
    """The GPs of all sites, with the weights `(θ₂, θ₁)` that suit the training rows."""

    def __init__(self, free: Posterior, weights: Tensor) -> None:
        super().__init__()
        self.free = free
        self.sites = nn.ModuleList(VariationalGPs(gps) for gps in free.gps)
        self.log_weights = nn.Parameter(weights.log())

    def loss(self, seen: Trace, target: Tensor, step: int = 0, robust: bool = False) -> Tensor:
        """The NLL of each example, `(batch,)`, at this step of the optimiser."""
        stretch = step % STRETCH_EVERY == 0
        plan, layout = self.free.plan, self.free.plan.layout
        with without_autocast(target.device), torch.enable_grad():
            variances = [gps(seen.pre(s), stretch) for gps, s in zip(self.sites, plan.sites, strict=True)]
            output = precise(seen.output.detach())
            parts = (output, layout.targets(target, output), propagate(seen, plan, variances))
            output, target, raw = (layout.arrange(part) for part in parts)
            constant, weight = self.log_weights.exp()
            total = (constant + weight * raw).flatten(0, 1)
            losses = layout.task.nll(output.flatten(0, 1), target.flatten(0, 1), total, robust)
            losses = losses.mean(1).view(output.shape[:2])
            known = labelled_rows(layout, target, seen.unpadded(plan.sites[-1]))
            return torch.where(known, losses, 0).mean(1)

    @torch.no_grad()
    def posterior(self) -> Posterior:
        """A snapshot of the GPs as they are now."""
        return dataclasses.replace(self.free, gps=[site.gps() for site in self.sites])  # type: ignore[operator]
