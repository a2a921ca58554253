"""Which rows of a classifier need no review: Learn then Test (Angelopoulos et al., arXiv 2110.01052)."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gapa_lightning.core.conformal import RESERVED_SHARE, with_margin
from gapa_lightning.errors import GAPAError, GAPAWarning
from gapa_lightning.storage.records import Record

# The risk may be exceeded for this share of validation sets. The normal score with that share above it.
FAILURES, FAILURE_SCORE = 0.1, 1.2816
# The score of an 80% chance to pass the test, by which the rows that it needs are estimated.
POWER_SCORE = 0.8416
CUTS = 200
# A binomial tail is summed over this many terms: many standard deviations, for any sample that is kept.
TERMS = 1024


class Decisions(NamedTuple):
    """Each `(rows, labels)`. `doubt` is minus the chosen class's log probability, NaN without a label."""

    doubt: Tensor
    wrong: Tensor


class Acceptance(Record, schema="acceptance"):
    """Counts of the reserved rows up to each of many cuts in doubt. All are `(*labels, CUTS)`.

    The cuts, and the error rates that are `planned` for them, come from the other validation rows.
    """

    cuts: Tensor
    planned: Tensor
    rows: Tensor
    wrong: Tensor

    @classmethod
    def plan(cls, seen: Decisions, shape: list[int]) -> "Acceptance":
        """With no row counted yet. Cut `k` accepts the share `k / CUTS` of `seen`, and the last one all."""
        doubt, order = seen.doubt.T.sort(1)
        known = (~doubt.isnan()).sum(1, keepdim=True).clamp_min(1)
        last = (_shares() * known).ceil().long() - 1
        cuts = with_margin(doubt.gather(1, last)).nan_to_num(0)
        cuts[:, -1] = math.inf
        # The probabilities' own word steadies the count of errors, where those are few.
        errors = (seen.wrong.double().T.gather(1, order) - (-doubt).expm1()).nan_to_num(0) / 2
        planned, none = errors.cumsum(1).gather(1, last) / (last + 1), torch.zeros_like(last)
        return cls(cuts, planned, none, none)._map(lambda part: part.reshape(*shape, CUTS))

    def counting(self, new: Decisions, *, afresh: bool = False) -> "Acceptance":
        """With these rows too or, `afresh`, with these alone."""
        cuts, doubt = self.cuts.view(-1, CUTS), new.doubt.T.contiguous()
        first = torch.searchsorted(cuts, doubt.nan_to_num(0))

        def count(mask: Tensor, before: Tensor) -> Tensor:
            found = torch.zeros_like(cuts, dtype=torch.long).scatter_add(1, first, mask.long())
            return found.cumsum(1).view_as(before) + before * (not afresh)

        known = ~doubt.isnan()
        return replace(self, rows=count(known, self.rows), wrong=count(known & new.wrong.T, self.wrong))

    def cut(self, risk: float) -> Tensor:
        """The largest doubt to accept, `(*labels)`. It is negative where no row can be."""
        if not isinstance(risk, float) or not 0 < risk < 1:
            raise GAPAError(f"The risk {risk!r} is not a share between 0 and 1. For 5%, pass 0.05.")
        cut, shortfall = self._tested(risk)
        if shortfall:
            warnings.warn(shortfall, GAPAWarning, stacklevel=3)
        return cut

    @cached_property
    def _tested(self) -> Callable[[float], tuple[Tensor, str]]:
        def test(risk: float) -> tuple[Tensor, str]:
            flat = self._map(lambda part: part.cpu().reshape(-1, CUTS))
            cut = flat._last_passed(risk)
            shortfall = flat._shortfall(risk, int(cut.argmin())) if cut.min() < 0 else ""
            return cut.view(self.cuts.shape[:-1]).to(self.cuts.device), shortfall

        return cache(torch.inference_mode(False)(test))

    def _last_passed(self, risk: float) -> Tensor:
        """Cuts are tested in order until one fails, which needs no correction for their number.

        The first is the one most likely to pass, as judged without the reserved rows' doubts or labels.
        """
        expected = _shares() * self.rows[:, -1:]
        allowed = risk * expected - FAILURE_SCORE * (risk * (1 - risk) * expected).sqrt() - 0.5
        errors = self.planned * expected
        start = ((allowed - errors) / (errors + 0.25).sqrt()).argmax(1, keepdim=True)
        tails = torch.stack([_binomial_cdf(*pair, risk) for pair in zip(self.wrong, self.rows, strict=True)])
        failed = (tails > FAILURES) & (torch.arange(CUTS, device="cpu") >= start)
        last = (failed.cumsum(1) == 0).sum(1, keepdim=True) - 1
        return self.cuts.gather(1, last.clamp_min(0)).masked_fill(last < start, -1)[:, 0]

    def _shortfall(self, risk: float, label: int) -> str:
        planned, have = self.planned[label], int(self.rows[label, -1])
        spread = FAILURE_SCORE * math.sqrt(risk * (1 - risk)) + POWER_SCORE * (planned * (1 - planned)).sqrt()
        least = math.ceil(math.log(FAILURES) / math.log1p(-risk))
        needed = float(((spread / (risk - planned).clamp_min(0)).square().clamp_min(least) / _shares()).min())
        which = f" for label {label}" * (len(self.rows) > 1)
        text = f"No row is accepted{which}: the {have} reserved rows cannot show a risk of at most {risk:g}. "
        if math.isinf(needed):
            return text + (
                f"That needs at least {least} rows without an error, and even the surest rows are wrong in "
                f"about {planned.min():.1%}. Ask for a higher risk, or improve the model."
            )
        needed = math.ceil(max(needed, 1.5 * have))
        return text + (
            f"That needs about {needed} of them, so {math.ceil(needed / RESERVED_SHARE)} validation rows. "
            "Add rows, or ask for a higher risk."
        )


def _shares() -> Tensor:
    return torch.arange(1, CUTS + 1, dtype=torch.float64, device="cpu") / CUTS


def _binomial_cdf(wrong: Tensor, rows: Tensor, risk: float) -> Tensor:
    """The chance of so few errors at a rate of `risk`. It is given as 1 from the expected number on."""
    steps = torch.arange(min(TERMS, int(wrong.max()) + 1), device="cpu")
    k, n = (wrong[:, None] - steps).double(), rows[:, None].double()
    ways = (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
    terms = (ways + k * math.log(risk) + (n - k) * math.log1p(-risk)).exp()
    return terms.where(k >= 0, 0).sum(1).where(wrong < risk * rows, 1)
