"""One 1-D GP for each neuron. Its mean is the activation, so only its variance is ever computed."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gapa_lightning.records import Record

# σ_n² / σ_f² of GAPA-Free, chosen on validation data.
FREE_NOISE = 1.0
# Pre-activations closer than this share of their size differ by rounding alone.
RESOLUTION = 1e-5


@dataclass(frozen=True, eq=False)
class NeuronGPs(Record):
    """The GPs of one site, in float64.

    Attributes:
        inducing: `Z`, `(neurons, inducing)`, ascending.
        lengthscale: `ℓ`, `(neurons,)`.
        signal: `σ_f²`, `(neurons,)`.
        noise: What is added to the diagonal of `K`, as a share of `σ_f²`.
        factor: GAPA-Variational's Cholesky factor of the whitened `S`, `(neurons, inducing, inducing)`.
    """

    inducing: Tensor
    lengthscale: Tensor
    signal: Tensor
    noise: float
    factor: Tensor | None = None

    def select(self, neurons: Tensor | slice) -> "NeuronGPs":
        factor = None if self.factor is None else self.factor[neurons]
        return NeuronGPs(
            self.inducing[neurons], self.lengthscale[neurons], self.signal[neurons], self.noise, factor
        )

    def exponents(self, h: Tensor) -> Tensor:
        """`-(h - Z)² / 2ℓ²`, `(neurons, points, inducing)`, for `h` of shape `(neurons, points)`."""
        scale = self.lengthscale[:, None] * 2**0.5
        return ((h / scale)[:, :, None] - (self.inducing / scale)[:, None, :]).square().neg_()

    def cholesky(self) -> Tensor:
        """`L`, with `L Lᵀ = (K + σ_n² I) / σ_f²`."""
        return torch.linalg.cholesky(self.exponents(self.inducing).exp_() + self.noise * self.identity)

    @cached_property
    def whitener(self) -> Tensor:
        """`L⁻¹`. It is kept, because a factorisation makes the host wait for a GPU."""
        return torch.linalg.solve_triangular(self.cholesky(), self.identity, upper=False)

    def variance(self, h: Tensor) -> Tensor:
        """`v(h)`, `(neurons, points)`."""
        return self.variance_given(self.whitened(self.exponents(h)))

    def whitened(self, exponents: Tensor) -> Tensor:
        """`a = L⁻¹ k(Z, h) / σ_f²`, from the `exponents` of `h`, which it overwrites."""
        # Below the floor the kernel is nil anyway, and denormal numbers are slow.
        return exponents.clamp_min_(-50).exp_() @ self.whitener.mT.to(exponents.dtype)

    def variance_given(self, whitened: Tensor) -> Tensor:
        """`v = σ_f² (1 - aᵀa + aᵀSa)`, where `S` is whitened, or 0 if free."""
        share = 1 - whitened.norm(dim=-1).square()
        if self.factor is not None:
            share = share + (whitened @ self.factor.to(whitened.dtype)).norm(dim=-1).square()
        return self.signal[:, None].to(whitened.dtype) * share.clamp_min(0)

    @property
    def identity(self) -> Tensor:
        return torch.eye(self.inducing.shape[1], dtype=torch.float64, device=self.inducing.device)


def empirical_gps(pre: Tensor, post: Tensor, lowest: Tensor, highest: Tensor, points: int) -> NeuronGPs:
    """The paper's empirical kernel, from samples `(rows, neurons)` and the extremes `(neurons,)`."""
    levels = torch.linspace(0, 1, points, dtype=torch.float64)
    inducing = pre.T.contiguous().sort(1).values[:, (levels * (len(pre) - 1)).round().long()].double()
    inducing[:, 0], inducing[:, -1] = lowest, highest
    signal = post.var(0, correction=0).double().clamp_min(1)
    return NeuronGPs(inducing, lengthscale(inducing), signal, FREE_NOISE)


def lengthscale(inducing: Tensor) -> Tensor:
    """The 25th percentile of the distances within `Z`.

    Where repeated values make that zero, it is taken over the other distances. A constant neuron gets 1.
    """
    first, second = torch.triu_indices(inducing.shape[1], inducing.shape[1], 1)
    distances = inducing[:, second] - inducing[:, first]
    # The extremes are left out, since one outlier says nothing about the rounding of the rest.
    rounding = RESOLUTION * (inducing[:, 1:-1] if inducing.shape[1] > 2 else inducing).abs().amax(1)
    usual = distances.quantile(0.25, dim=1)
    apart = distances.masked_fill(distances <= rounding[:, None], torch.nan).nanquantile(0.25, dim=1)
    return torch.where(usual > rounding, usual, apart.nan_to_num(1.0))
