"""Split conformal prediction: the reserved rows, and the score threshold for a level."""

import bisect
import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from gapa_lightning.core.sampling import scramble
from gapa_lightning.errors import GAPAError, GAPAWarning
from gapa_lightning.storage.records import Record

RESERVED_SHARE = 0.25
# Updates count the misses at these levels. Those between them are interpolated.
LEVELS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)
# They keep this many scores, in which new rows take the places of old ones.
KEPT_SCORES = 1000
# A debt of misses is worked off over this many rows, or over this many updates if that is longer.
PACE_ROWS, PACE_UPDATES = 200, 5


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


def debt_pace(earlier: float, rows: float) -> float:
    """The rows over which a debt is worked off. It never shrinks, so that every row counts the same."""
    return max(earlier, PACE_ROWS, PACE_UPDATES * rows)


class Conformal(Record, schema="conformal"):
    """Sorted scores `(*outputs, rows)` of the reserved rows, with NaN last where a label was ignored.

    After an update it is adaptive conformal inference (Gibbs and Candès, arXiv 2106.00170). `debts`,
    `(*outputs, levels)`, then holds how many more rows each of `LEVELS` has missed than it should have.
    """

    scores: Tensor
    fewest: int
    debts: Tensor | None = None
    pace: float = 0.0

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
        if self.debts is None:
            return with_margin(self.scores.gather(-1, ((rows + 1) * level).ceil().long() - 1)[..., 0])
        rank = (rows + 1) * self._working_level(level)
        score = self.scores.gather(-1, rank.ceil().minimum(rows).clamp_min(1).long() - 1)
        # Past the largest score the threshold goes on growing, where the paper's is infinite.
        beyond = (rank - rows).clamp_min(0) / (rows + 1) / (1 - level)
        return (with_margin(score) * beyond.clamp_max(50).exp())[..., 0]

    def after(self, seen: Tensor, scores: Tensor, examples: int) -> "Conformal":
        """Once `examples` have had the scores `seen`. They now have `scores`. Both are `(rows, outputs)`."""
        shape = self.scores.shape[:-1]
        seen, scores = seen.reshape(-1, *shape), scores.reshape(-1, *shape)
        pace, debts = debt_pace(self.pace, examples), self.scores.new_zeros(*shape, len(LEVELS))
        for index, level in enumerate(LEVELS):
            if self.fewest >= _rows_needed(level)[1]:
                excess = ((seen > self.threshold(level)).double() - (1 - level)).where(~seen.isnan(), 0)
                debts[..., index] = examples * excess.mean(0)
        debts = debts if self.debts is None else debts + self.debts
        # Sets that cannot be smaller would otherwise build up credit for later misses.
        debts = debts.maximum(-pace * debts.new_tensor(LEVELS) / 2)
        old = _thinned(self.scores.movedim(-1, 0), scores)
        renewed = Conformal.from_scores(torch.cat([scores[:KEPT_SCORES], self.scores.movedim(-1, 0)[old]]))
        return replace(renewed, debts=debts, pace=pace)

    def _working_level(self, level: float) -> Tensor:
        """`(*outputs, 1)`. It is above `level` after too many misses, and never falls as `level` rises."""
        assert self.debts is not None
        known = (self.debts.new_tensor(LEVELS) + self.debts / self.pace).cummax(-1).values
        known = torch.cat([0 * known[..., :1], known, known[..., -1:].clamp_min(1)], -1)
        levels = (0, *LEVELS, 1)
        above = bisect.bisect(levels, level)
        share = (level - levels[above - 1]) / (levels[above] - levels[above - 1])
        return known[..., above - 1 : above].lerp(known[..., above : above + 1], share)


def _thinned(old: Tensor, new: Tensor, kept: int = KEPT_SCORES) -> Tensor:
    """The indices of the old rows that stay beside the new ones: a choice as good as random."""
    seed = new.double().nan_to_num(0, 0, 0).sum().view(torch.int64)
    return scramble(scramble(seed) + torch.arange(len(old))).argsort()[: max(0, kept - len(new))]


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

    def joined(self, new: "ClassScores") -> "ClassScores":
        """With the new rows, in the places of old ones once there are many."""
        classes = [torch.repeat_interleave(part.counts.flatten()) for part in (self, new)]
        old = _thinned(self.scores, new.scores, max(len(self.scores), 16 * KEPT_SCORES))
        scores = torch.cat([self.scores[old], new.scores])
        return self.from_scores(scores, torch.cat([classes[0][old], classes[1]]), [*self.counts.shape])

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
        return with_margin(scores[index.where(enough, -1).to(scores.device)]).view(self.counts.shape)


def _rows_needed(level: float) -> tuple[float, int]:
    check_level(level)
    # The margin keeps a product such as 10 × 0.9 from rounding up to the next rank.
    level = level - 1e-12
    return level, math.ceil(level / (1 - level))


def with_margin(score: Tensor) -> Tensor:
    """Repeated inputs tie with the threshold, and rounding must not drop the whole group."""
    return score * (1 + 1e-4) + 5e-7
