"""Whether new errors still look like the old ones: a conformal test martingale (Vovk, arXiv 1906.09256).

While nothing changes, each error's rank among all earlier ones is uniform. Bets on those ranks are then fair,
and by Ville's inequality their wealth reaches `1 / FALSE_ALARMS` with at most that probability, however long
they go on.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gapa_lightning.core.sampling import uniform
from gapa_lightning.storage.records import Record

FALSE_ALARMS = 0.05
# Earlier errors are kept as counts in bins, which are set once there are this many rows.
BINS, LEAST_ROWS = 32, 50
# Each bet is that the ranks' normal scores now have this mean and standard deviation.
BETS = [(0.5, 1), (-0.5, 1), (1, 1), (-1, 1), (0, 1.5), (0, 2.5), (0, 0.5)]
# A bet starts at every row, so that a late change is found too. Half of the stake goes to the first so many.
FIRST_ROWS = 200
# A bound on the work for one update, in errors.
MOST_ERRORS = 2**15


class Alarm(Record, schema="alarm"):
    """The test of each channel. Until it has bins, it holds the errors `(rows, channels)` in `waiting`."""

    waiting: Tensor | None
    # `(channels, BINS - 1)` and `(channels, BINS)`.
    edges: Tensor | None = None
    counts: Tensor | None = None
    # The logarithm, `(channels, bets)`.
    wealth: Tensor | None = None
    tested: int = 0

    @classmethod
    def start(cls, errors: Tensor) -> "Alarm":
        """With `errors`, `(rows, channels)`, as the old ones. NaN is left out."""
        if len(errors) < LEAST_ROWS:
            return cls(errors)
        ordered = errors.T.sort(1).values
        known = (~ordered.isnan()).sum(1, keepdim=True)
        edges = ordered.gather(1, known * torch.arange(1, BINS) // BINS)
        # Errors that repeat must stay in one bin, however they are rounded.
        edges = (edges + 1e-3 * (edges[:, -1:] - edges[:, :1]) + 1e-6 * edges.abs()).nan_to_num(0)
        counts = torch.zeros(len(edges), BINS, dtype=torch.long)
        counts = counts.scatter_add(1, _bins(edges, errors), (~errors.T.isnan()).long())
        return cls(None, edges, counts, edges.new_full((len(edges), len(BETS)), -math.inf))

    def after(self, errors: Tensor) -> tuple["Alarm", bool]:
        """The test with these errors, and whether it found a change. It then starts again from them."""
        if self.waiting is not None:
            return Alarm.start(torch.cat([self.waiting, errors])), False
        assert self.edges is not None and self.counts is not None and self.wealth is not None
        new = errors[: max(LEAST_ROWS, MOST_ERRORS // errors.shape[1])]
        known, bins = ~new.T.isnan(), _bins(self.edges, new)[..., None]
        counts = self.counts[:, None] + ((bins == torch.arange(BINS)) & known[..., None]).cumsum(1)
        numbers = self.tested + torch.arange(len(new))
        # Each error is counted in its own bin, and takes a random place there.
        ranks = counts.cumsum(2).gather(2, bins) - uniform(numbers)[:, None] * counts.gather(2, bins)
        gains = _log_gains(torch.special.ndtri(ranks / counts.sum(2, keepdim=True))).where(
            known[..., None], 0
        )
        stakes = (FIRST_ROWS / (numbers + FIRST_ROWS).double() / (numbers + FIRST_ROWS + 1)).log()[:, None]
        grown = gains.cumsum(1)
        wealth = grown + (stakes - grown + gains).logcumsumexp(1).logaddexp(self.wealth[:, None])
        if wealth.logsumexp(2).max() >= math.log(len(BETS) * len(wealth) / FALSE_ALARMS):
            return Alarm.start(errors), True
        tested = self.tested + len(new)
        return replace(self, counts=counts[:, -1].clone(), wealth=wealth[:, -1].clone(), tested=tested), False


def _bins(edges: Tensor, errors: Tensor) -> Tensor:
    return torch.searchsorted(edges.contiguous(), errors.T.nan_to_num(0).contiguous())


def _log_gains(score: Tensor) -> Tensor:
    mean, std = score.new_tensor(BETS).T
    return (score.square() - ((score - mean) / std).square()) / 2 - std.log()
