"""How the errors of one example's outputs vary together: a Gaussian copula of low rank."""

import math
from functools import cached_property

import torch
from torch import Tensor

from gapa_lightning.core.conformal import Conformal
from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.records import Record

# Bounds on the work, in entries, and on the stored loadings.
FITTED_ENTRIES, SIMULATED_ENTRIES, STORED_ENTRIES = 2**20, 2**23, 2**20
RANK, DRAWS = 64, 4096
# With this many complete examples their own largest scores are used, and otherwise the copula's.
ENOUGH_EXAMPLES = 400
# A level is read from the largest scores only if this many of them lie beyond it.
LEAST_BEYOND = 20


class Copula(Record, schema="copula"):
    """The normal scores of an example are `loadings @ shared noise`, plus noise of their own."""

    # That of an example. Empty where validation examples differed in shape.
    shape: list[int]
    # `(outputs, rank)`.
    loadings: Tensor | None = None
    # Each example's largest absolute score, ascending.
    largest: Tensor | None = None
    conformal: Conformal | None = None

    @classmethod
    def fit(cls, scores: Tensor, reserved: Tensor) -> "Copula":
        """`scores` is `(examples, ...)`, with NaN where there is no label."""
        shape, scores = [*scores.shape[1:]], scores.flatten(1).double()
        # A missing entry might have been the largest. An independent draw in its place errs on the wide side.
        draws = INDEPENDENT.scores(len(scores), shape, torch.Generator().manual_seed(0))
        sizes = scores.where(~scores.isnan(), draws).abs().amax(1)
        conformal = Conformal.from_scores(-torch.special.log_ndtr(-sizes[reserved]))
        loadings = _loadings(scores[~reserved][: max(64, FITTED_ENTRIES // scores.shape[1])])
        largest = sizes[~reserved & ~scores.isnan().any(1)][:DRAWS]
        if len(largest) < ENOUGH_EXAMPLES:
            count = min(DRAWS, SIMULATED_ENTRIES // scores.shape[1] + 1)
            largest = (
                cls(shape, loadings).scores(count, shape, torch.Generator().manual_seed(0)).abs().amax(1)
            )
        return cls(shape, loadings, largest.sort().values.float(), conformal)

    def from_position(self, first: int, shape: list[int]) -> "Copula":
        """For examples of this shape, which lack their first positions."""
        axes = [axis for axis, sizes in enumerate(zip(self.shape, shape, strict=False)) if len({*sizes}) > 1]
        if self.loadings is None or len(axes) != 1 or first + shape[axes[0]] > self.shape[axes[0]]:
            return Copula([])
        kept = self.loadings.reshape(*self.shape, -1).narrow(axes[0], first, shape[axes[0]])
        return Copula(shape, kept.flatten(0, -2))

    def scores(self, count: int, shape: list[int], generator: torch.Generator | None) -> Tensor:
        """`(count, outputs)`, on the CPU."""
        own = torch.randn(count, math.prod(shape), generator=generator, device="cpu")
        if self is INDEPENDENT:
            return own
        if self.loadings is None or not self._is_for(shape):
            raise self._other_shape_error(shape, "sample")
        loadings = self.loadings.cpu()
        shared = torch.randn(
            count, loadings.shape[1], generator=generator, device="cpu", dtype=loadings.dtype
        )
        return shared @ loadings.T + own * (1 - loadings.square().sum(1)).clamp_min(0).sqrt()

    def tail(self, level: float, shape: list[int]) -> float:
        """The probability that each output's interval leaves on each side."""
        largest = self._largest if self._is_for(shape) else []
        if (1 - level) * len(largest) >= LEAST_BEYOND:
            return min((1 - level) / 2, math.erfc(largest[int(level * len(largest))] / math.sqrt(2)) / 2)
        # Šidák's rule holds for any correlations.
        return -math.expm1(math.log(level) / math.prod(shape)) / 2

    def threshold(self, level: float, shape: list[int]) -> Tensor:
        if self.conformal is None or not self._is_for(shape):
            raise self._other_shape_error(shape, "A simultaneous conformal interval")
        return self.conformal.threshold(level)

    @cached_property
    def _largest(self) -> list[float]:
        return [] if self.largest is None else self.largest.tolist()

    def _is_for(self, shape: list[int]) -> bool:
        return [size for size in self.shape if size > 1] == [size for size in shape if size > 1]

    def _other_shape_error(self, shape: list[int], what: str) -> GAPAError:
        had = f"had the shape {tuple(self.shape)}" if self.shape else "had no one shape"
        return GAPAError(
            f"{what} needs validation examples shaped like these, {tuple(shape)}, and they {had}. Call "
            "gapa.recalibrate with examples of this shape."
        )


INDEPENDENT = Copula([])


def _loadings(scores: Tensor) -> Tensor:
    """Principal components, less the variance that missing entries and the dropped components put there."""
    share = (~scores.isnan()).double().mean(0).clamp_min(1e-3)
    scores = (scores - scores.nanmean(0)).clamp(-6, 6)
    scores = (scores / scores.square().nanmean(0).sqrt()).nan_to_num(0, 0, 0) / share
    (examples, outputs), excess = scores.shape, (1 / share - 1).mean()
    _, values, vectors = torch.linalg.svd(scores / math.sqrt(max(1, examples)), full_matrices=False)
    rank = min(RANK, max(4, STORED_ENTRIES // outputs), outputs, max(1, examples // 4))
    variances = values.square()
    rest = variances[rank:].sum() / (outputs - rank) if rank < outputs else excess
    loadings = vectors[:rank].T * (variances[:rank] - rest).clamp_min(0).sqrt()
    return (loadings / loadings.norm(dim=1, keepdim=True).clamp_min(1)).float()
