"""The law of `residual / std`: a Gaussian mixture with mean 0 and variance 1, for each output."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from gapa_lightning.minimise import minimise
from gapa_lightning.records import Record

MAX_COMPONENTS = 5
VARIANCE_PENALTY = 0.1
BINS = 256
BISECTIONS = 60
LOG_2PI = math.log(2 * math.pi)


@dataclass(frozen=True, eq=False)
class NoiseLaw(Record):
    """Float64 tensors of shape `(*outputs, components)`, where `outputs` broadcasts against a prediction."""

    weights: Tensor
    means: Tensor
    scales: Tensor

    @staticmethod
    @cache
    @torch.inference_mode(False)
    def gaussian(device: torch.device | str = "cpu") -> "NoiseLaw":
        """One law for each device, so that its intervals are solved once."""
        one = torch.ones(1, dtype=torch.float64, device=device)
        return NoiseLaw(one, torch.zeros_like(one), one)

    def log_prob(self, z: Tensor) -> Tensor:
        log_densities = -0.5 * (self._standardised(z).square() + LOG_2PI) - self.scales.log()
        return (self.weights.log() + log_densities).logsumexp(-1)

    def cdf(self, z: Tensor) -> Tensor:
        return (self.weights * torch.special.ndtr(self._standardised(z))).sum(-1)

    def log_tail(self, z: Tensor) -> Tensor:
        """The log probability of the smaller of the two tails that `z` cuts off."""
        return torch.minimum(self._log_beyond(z, -1), self._log_beyond(z, 1))

    def crps(self, z: Tensor) -> Tensor:
        """`E|Z - z| - E|Z - Z'| / 2`."""
        distance = (self.weights * _mean_absolute(z[..., None] - self.means, self.scales)).sum(-1)
        pairs = _mean_absolute(
            self.means[..., None] - self.means[..., None, :],
            torch.hypot(self.scales[..., None], self.scales[..., None, :]),
        )
        return distance - 0.5 * (self.weights[..., None] * self.weights[..., None, :] * pairs).sum((-1, -2))

    def quantile(self, q: Tensor) -> Tensor:
        side = torch.where(q > 0.5, 1.0, -1.0).double()
        return self._cut(torch.minimum(q, 1 - q).log(), side)

    def tails(self, log_tail: Tensor) -> tuple[Tensor, Tensor]:
        """The lower and upper points that each cut off a tail of this log probability."""
        return self._cut(log_tail, -1), self._cut(log_tail, 1)

    def central(self, level: float) -> tuple[Tensor, Tensor]:
        """The central interval of this probability, solved once for each level."""
        if level not in self._central:
            with torch.inference_mode(False):
                self._central[level] = self.tails(self.weights.new_full((), math.log((1 - level) / 2)))
        return self._central[level]

    @cached_property
    def _central(self) -> dict[float, tuple[Tensor, Tensor]]:
        return {}

    def _standardised(self, z: Tensor) -> Tensor:
        return (z[..., None] - self.means) / self.scales

    def _log_beyond(self, z: Tensor, side: Tensor | int) -> Tensor:
        mirrored = (side * (self.means - z[..., None]).movedim(-1, 0)).movedim(0, -1)
        return (self.weights.log() + torch.special.log_ndtr(mirrored / self.scales)).logsumexp(-1)

    def _cut(self, log_tail: Tensor, side: Tensor | int) -> Tensor:
        # Bisection on the log tail stays accurate where the CDF has rounded to 1.
        reach = self.means.abs().amax(-1) + self.scales.amax(-1) * (1 + (-2 * log_tail).sqrt())
        point, step = torch.zeros_like(reach), reach
        for _ in range(BISECTIONS):
            step = step / 2
            point = point + side * torch.where(self._log_beyond(point, side) > log_tail, step, -step)
        return torch.where(reach.isinf(), side * reach, point)


@torch.inference_mode(False)
def fit_noise_law(z: Tensor) -> tuple[NoiseLaw, Tensor]:
    """Fit zero-mean mixtures to `z` of shape `(rows, *outputs)`, with as many components as BIC allows.

    Returns the law scaled to variance 1, and the variance `(*outputs)` that it had.
    """
    rows, outputs = len(z), z.shape[1:]
    bins = _binned(z.detach().double().reshape(rows, -1).T.clone())
    best = z.new_zeros((3, len(bins[0]), MAX_COMPONENTS), dtype=torch.float64)
    best[2] = 1
    best_bic = best.new_full((len(bins[0]),), math.inf)
    for components in range(1, MAX_COMPONENTS + 1):
        # Nested components suit heavy tails. Where they stall, components side by side find several modes.
        for side_by_side in (False, True):
            mixture, log_likelihood = _fit_mixture(*bins, components, side_by_side)
            bic = (3 * components - 2) * math.log(rows) - 2 * log_likelihood
            if (better := bic < best_bic).any():
                break
        else:
            break
        best[:, better, :components] = mixture[:, better]
        best_bic = torch.where(better, bic, best_bic)
    weights, means, variances = best[..., best[0].any(0)].reshape(3, *outputs, -1)
    variance = (weights * (variances + means.square())).sum(-1, keepdim=True)
    return NoiseLaw(weights, means / variance.sqrt(), (variances / variance).sqrt()), variance[..., 0]


def _mean_absolute(mean: Tensor, scale: Tensor) -> Tensor:
    """`E|X|` for `X ~ N(mean, scale²)`."""
    z = mean / (scale * math.sqrt(2))
    return mean * z.erf() + scale * math.sqrt(2 / math.pi) * (-z.square()).exp()


def _binned(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Means, variances and counts of runs of sorted values, so that the fit's cost ignores the rows.

    The runs shrink to single values in the tails.
    """
    rows = z.shape[1]
    levels = (torch.arange(rows, device=z.device, dtype=z.dtype) + 0.5) / rows
    _, index, counts = (torch.special.ndtri(levels) * BINS / 9).floor().unique(False, True, True)
    ordered = z.sort(1).values
    zeros = z.new_zeros(len(z), len(counts))
    means = zeros.index_add(1, index, ordered) / counts
    variances = zeros.index_add(1, index, (ordered - means[:, index]).square()) / counts
    return means, variances, counts.to(z.dtype)


def _fit_mixture(
    z: Tensor, spread: Tensor, counts: Tensor, components: int, side_by_side: bool
) -> tuple[Tensor, Tensor]:
    """Weights, means and variances `(3, outputs, components)` for binned values, and the log likelihood."""
    share = counts / counts.sum()
    second_moment = ((z.square() + spread) @ share).clamp_min(1e-12)[:, None]
    quartiles = z[:, torch.searchsorted(share.cumsum(0), share.new_tensor([0.25, 0.75]))]
    width = quartiles.diff().maximum(1e-2 * second_moment.sqrt())

    def mixture(free: Tensor) -> Tensor:
        weights, scales = free[0].softmax(1), width * free[2].clamp(-20, 20).exp()
        means = free[1] * scales
        # The floor stops a component from collapsing onto repeated values.
        variances = scales.square() + (0.1 * width).square()
        return torch.stack([weights, means - (weights * means).sum(1, keepdim=True), variances])

    def log_likelihood(fitted: Tensor) -> Tensor:
        weights, means, variances = fitted[..., None]
        squares = ((z[:, None] - means).square() + spread[:, None]) / variances
        return ((weights + 1e-300).log() - 0.5 * (variances.log() + LOG_2PI + squares)).logsumexp(1) @ counts

    def loss(free: Tensor) -> Tensor:
        weights, means, variances = fitted = mixture(free)
        # Biased residuals would otherwise be fitted by a far, faint component that only cancels the bias,
        # and `variance` would mean nothing.
        variance = (weights * (variances + means.square())).sum(1, keepdim=True)
        excess = (variance / second_moment).log().square().sum()
        return VARIANCE_PENALTY * excess - log_likelihood(fitted).sum() / counts.sum()

    if components == 1:
        fitted = torch.stack([torch.ones_like(width), torch.zeros_like(width), second_moment])
    else:
        start = z.new_zeros(3, len(z), components)
        start[2] = torch.linspace(-1, 1, components)
        if side_by_side:
            start[1, :, :-1], start[2, :, :-1] = torch.linspace(-1.5, 1.5, components - 1), -1
        fitted = mixture(minimise(loss, start, steps=150))
    return fitted, log_likelihood(fitted)
