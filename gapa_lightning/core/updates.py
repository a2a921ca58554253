"""What labelled rows have shown of the error that rows share: a Gaussian posterior over its weights."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from gapa_lightning.compat.lightning import rank_zero_info
from gapa_lightning.storage.records import Record

# No vector in a file stands for fewer rows than this.
LEAST_ROWS = 10


class Updates(Record, schema="updates"):
    """Each channel's weights began as standard normal. All tensors are float64.

    The information that `n` rows give spans those very rows, so only its `n / 10` strongest directions are
    used for error bars and stored. That errs on the wide side. The mean is exact.

    Attributes:
        mean: `(channels, rank)`.
        directions: Orthonormal, `(channels, rank, kept)`.
        strengths: The precision that was gained along each, `(channels, kept)`.
    """

    mean: Tensor
    directions: Tensor
    strengths: Tensor
    rows: int

    @classmethod
    def none(cls, channels: int, rank: int) -> "Updates":
        empty = torch.zeros(channels, rank, 0, dtype=torch.float64)
        return cls(empty.sum(2), empty, empty.sum(1), 0)

    def added(self, loadings: Tensor, residuals: Tensor) -> "Updates":
        """With `residuals = loadings @ (weights - mean) + standard normal noise`. NaN has no label.

        They are `(rows, channels, rank)` and `(rows, channels)`.
        """
        seen = (loadings.double() * ~residuals.isnan()[..., None]).transpose(0, 1)
        information, rows = self._information + seen.mT @ seen, self.rows + len(residuals)
        strengths, directions = torch.linalg.eigh(information)
        pull = (seen @ directions).mT @ residuals.double().nan_to_num(0).T[..., None]
        mean = self.mean + (directions @ (pull / (1 + strengths[..., None])))[..., 0]
        kept = rows // LEAST_ROWS or rows
        updates = Updates(mean, directions[..., -kept:], strengths[:, -kept:].clamp_min(0), rows)
        vars(updates)["_information"] = information
        return updates

    def whole(self) -> "Updates":
        """With all the directions that are known in this process."""
        strengths, directions = torch.linalg.eigh(self._information)
        return Updates(self.mean, directions, strengths.clamp_min(0), self.rows)

    def shift(self, loadings: Tensor) -> Tensor:
        """The expected shared error, `(rows, channels)`."""
        return (loadings * self.mean.to(loadings.dtype)).sum(-1)

    def remaining(self, loadings: Tensor) -> Tensor:
        """The loadings of what is still unknown."""
        by_channel = loadings.transpose(0, 1).double()
        return (by_channel - by_channel @ self.directions @ self._removed).transpose(0, 1).to(loadings.dtype)

    @cached_property
    def _removed(self) -> Tensor:
        return (1 - (1 + self.strengths).rsqrt())[..., None] * self.directions.mT

    @cached_property
    def _information(self) -> Tensor:
        """`(channels, rank, rank)`. The process that saw the rows keeps all of it, and never stores it."""
        return self.directions * self.strengths[:, None] @ self.directions.mT

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed = super()._map(change)
        vars(changed)["_information"] = change(self._information)
        return changed

    def state(self) -> dict[str, Any]:
        if not 0 < self.rows < LEAST_ROWS:
            return super().state()
        rank_zero_info(
            f"GAPA: the file leaves out where the updates' {self.rows} rows lie, which would give them away. "
            f"From {LEAST_ROWS} rows on, it keeps that."
        )
        return Updates.none(*self.mean.shape).state()
