"""One 1-D GP for each neuron. Its mean is the activation, so only its variance is ever computed."""

from functools import cached_property

import torch
from torch import Tensor

from gapa_lightning.compat.torch import exact_matmul
from gapa_lightning.methods.gapa.kernels import DEFAULT_KERNEL, KERNELS
from gapa_lightning.storage.records import Record

# σ_n² / σ_f² of GAPA-Free, chosen on validation data.
FREE_NOISE = 1.0
# Pre-activations closer than this share of their size differ by rounding alone.
RESOLUTION = 1e-5


class NeuronGPs(Record, schema="neuron gps"):
    """The GPs of one site, in float64.

    Attributes:
        inducing: `Z`, `(neurons, inducing)`, ascending.
        lengthscale: `ℓ`, `(neurons,)`.
        signal: `σ_f²`, `(neurons,)`.
        noise: What is added to the diagonal of `K`, as a share of `σ_f²`.
        factor: GAPA-Variational's Cholesky factor of the whitened `S`, `(neurons, inducing, inducing)`.
        kernel: Its name in `KERNELS`.
    """

    inducing: Tensor
    lengthscale: Tensor
    signal: Tensor
    noise: float
    factor: Tensor | None = None
    kernel: str = DEFAULT_KERNEL

    def select(self, neurons: Tensor | slice) -> "NeuronGPs":
        factor = None if self.factor is None else self.factor[neurons]
        inducing, lengthscale, signal = (
            self.inducing[neurons],
            self.lengthscale[neurons],
            self.signal[neurons],
        )
        return NeuronGPs(inducing, lengthscale, signal, self.noise, factor, self.kernel)

    @property
    def reach(self) -> float:
        return KERNELS[self.kernel].reach

    def squared_distances(self, h: Tensor) -> Tensor:
        """`(h - Z)² / ℓ²`, `(neurons, points, inducing)`, for `h` of shape `(neurons, points)`."""
        scale = self.lengthscale[:, None]
        return ((h / scale)[:, :, None] - (self.inducing / scale)[:, None, :]).square()

    def cholesky(self) -> Tensor:
        """`L`, with `L Lᵀ = (K + σ_n² I) / σ_f²`."""
        correlations = KERNELS[self.kernel](self.squared_distances(self.inducing))
        return torch.linalg.cholesky(correlations + self.noise * self.identity)

    @cached_property
    def whitener(self) -> Tensor:
        """`L⁻¹`. It is kept, because a factorisation makes the host wait for a GPU."""
        return torch.linalg.solve_triangular(self.cholesky(), self.identity, upper=False)

    def variance(self, h: Tensor) -> Tensor:
        """`v(h)`, `(neurons, points)`."""
        return self.variance_given(self.whitened(self.squared_distances(h)))

    def whitened(self, squared_distances: Tensor) -> Tensor:
        """`a = L⁻¹ k(Z, h) / σ_f²`, from the `squared_distances` of `h`, which it overwrites."""
        return exact_matmul(KERNELS[self.kernel](squared_distances), self.whitener.mT)

    def variance_given(self, whitened: Tensor) -> Tensor:
        """`v = σ_f² (1 - aᵀa + aᵀSa)`, where `S` is whitened, or 0 if free."""
        share = 1 - whitened.norm(dim=-1).square()
        if self.factor is not None:
            share = share + exact_matmul(whitened, self.factor).norm(dim=-1).square()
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
