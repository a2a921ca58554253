"""Split conformal prediction: the reserved rows, and the score threshold for a level."""

import math
import warnings

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError, GAPAWarning
from gapa_lightning.storage.records import Record

RESERVED_SHARE = 0.25


def is_reserved(rows: Tensor) -> Tensor:
    """Whether each validation row, given by its number, is kept from all fitting.

    Steps of the golden ratio take an even share of any stretch of rows, and follow no short cycle in them.
    """
    return ((rows.double() + 1) * (math.sqrt(5) - 1) / 2).frac() < RESERVED_SHARE


def check_level(level: float) -> None:
    if isinstance(level, list | tuple) or math.prod(getattr(level, "shape", ())) > 1:
        raise GAPAError(f"The level is {level}, and one is taken at a time. Ask for each in a loop.")
    if not 0 < level < 1:
        raise GAPAError(f"The level {level} is not a probability between 0 and 1. For 90%, pass 0.9.")


class Conformal(Record, schema="conformal"):
    """Sorted scores `(*outputs, rows)` of the reserved rows, with NaN last where a label was ignored."""

    scores: Tensor
    fewest: int

    @classmethod
    def from_scores(cls, scores: Tensor) -> "Conformal":
        """`scores` has shape `(rows, *outputs)`; a larger score is a worse prediction."""
        return cls(scores.movedim(0, -1).sort(-1).values, int((~scores.isnan()).sum(0).min()))

    def threshold(self, level: float) -> Tensor:
        """The `ceil((n + 1) level)`-th smallest score."""
        level, needed = _rows_needed(level)
        if self.fewest < needed:
            raise GAPAError(
                f"A conformal level of {level:.6g} needs {needed} reserved rows, and there are "
                f"{self.fewest}. A quarter of the validation rows is reserved: fit with about "
                f"{math.ceil(needed / RESERVED_SHARE) + 4} validation rows or more, or ask for a lower level."
            )
        rows = (~self.scores.isnan()).sum(-1, keepdim=True, dtype=torch.float64)
        return _with_margin(self.scores.gather(-1, ((rows + 1) * level).ceil().long() - 1)[..., 0])


class ClassScores(Record, schema="class scores"):
    """The reserved rows' scores, sorted within each true class. `counts` has an entry for each class."""

    scores: Tensor
    counts: Tensor

    @classmethod
    def from_scores(cls, scores: Tensor, classes: Tensor, shape: list[int]) -> "ClassScores":
        """`classes` indexes the flattened `shape`. A score of NaN has no label."""
        scores, classes = scores[~scores.isnan()], classes[~scores.isnan()]
        scores, order = scores.sort()
        counts = classes.bincount(minlength=math.prod(shape)).view(shape)
        return cls(scores[classes[order].argsort(stable=True)], counts)

    def thresholds(self, level: float) -> Tensor:
        """Shaped like `counts`. It is infinite for a class with too few rows."""
        level, needed = _rows_needed(level)
        # CUDA has no deterministic cumsum.
        counts = self.counts.flatten().cpu()
        enough = counts >= needed
        if not enough.all():
            few = [str(index) for index in (~enough).nonzero()[:, 0].tolist()]
            warnings.warn(
                f"Classes with under {needed} reserved rows are in every set of level {level:.6g}: "
                f"{', '.join(few[:10])}{f' and {len(few) - 10} more' * (len(few) > 10)}. A quarter of the "
                "validation rows is reserved: add rows of those classes, or ask for a lower level.",
                GAPAWarning,
                stacklevel=3,
            )
        index = counts.cumsum(0) - counts + ((counts.double() + 1) * level).ceil().long() - 1
        scores = torch.cat([self.scores, self.scores.new_full((1,), math.inf)])
        return _with_margin(scores[index.where(enough, -1).to(scores.device)]).view(self.counts.shape)


def _rows_needed(level: float) -> tuple[float, int]:
    check_level(level)
    # The margin keeps a product such as 10 × 0.9 from rounding up to the next rank.
    level = level - 1e-12
    return level, math.ceil(level / (1 - level))


def _with_margin(score: Tensor) -> Tensor:
    """Repeated inputs tie with the threshold, and rounding must not drop the whole group."""
    return score * (1 + 1e-4) + 5e-7
