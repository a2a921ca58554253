"""How a regression's errors have moved and grown since the calibration was fitted."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gapa_lightning.core.conformal import debt_pace
from gapa_lightning.storage.records import Record

# The running estimates forget a row over about this many later ones.
MEMORY = 50
# An estimate takes effect once it is this many standard errors from no change.
STANDARD_ERRORS = 2
# A residual counts as at most this many standard deviations from the others, so that a wild one moves little.
WILD = 4
# It takes this many rows to tell where the others are.
LEAST_ROWS = 5
# The level whose misses steer the size, and the log width that wins a unit of coverage there for a Gaussian.
LEVEL, WIDTH_PER_COVERAGE = 0.9, 3
# However well rows are covered, the debt does not narrow the error bars by more than this.
LEAST_FACTOR = 0.5
# Rows far beyond the data keep this share of their widening, whatever other such rows have shown.
LEAST_CAUTION = 0.01


class Drift(Record, schema="drift"):
    """The law's centre moves by `shift`, and its size is multiplied by `scale`. All have the channels' shape.

    Attributes:
        caution: The factor on what a row beyond the data gains in variance, in place of `scale`'s square.
        centre, size, need: The running estimates behind those three.
        noise: Their variance, as a multiple of one row's.
        debt: How many more rows the intervals of `LEVEL` have missed than they should have.
        pace: As in `debt_pace`.
    """

    shift: Tensor
    scale: Tensor
    caution: Tensor
    centre: Tensor
    size: Tensor
    need: Tensor
    noise: Tensor
    debt: Tensor
    pace: float

    @classmethod
    def none(cls, channels: int) -> "Drift":
        zeros, ones = (torch.full((channels,), value, dtype=torch.float64) for value in (0, 1))
        return cls(zeros, ones, ones, zeros, ones, ones, zeros, zeros, 0.0)

    def moved(self, residuals: Tensor, std: Tensor, count: Tensor) -> "Drift":
        """After residuals `(rows, channels)` from the expected targets. They are worth `count` examples."""
        # A row that is all but certain to sit on a bound must not outweigh the others.
        std = std.maximum(std.mean(0) / 4)
        z = residuals / std
        middle = z.nanmedian(0).values.where(count >= LEAST_ROWS, 0)
        spread = ((z - middle).abs().nanmedian(0).values / 0.6745).clamp_min(1).where(count >= LEAST_ROWS, 1)
        precision = std.pow(-2).where(~z.isnan(), math.nan).nanmean(0)
        offset = (z.clamp(middle - WILD * spread, middle + WILD * spread) / std).nanmean(0) / precision
        gain = _gain(count)
        centre = self.centre.lerp(self.shift + offset.nan_to_num(0), gain)
        noise = (1 - gain).square() * self.noise + gain.square() / count.clamp_min(1e-9)
        shift = _clear_part(centre, noise / precision).where(count > 0, self.shift)
        return replace(self, shift=shift, centre=centre, noise=noise)

    def estimated(self, need: Tensor | float | None = None) -> "Drift":
        """As the estimates alone would have it, or with this `need`."""
        return replace(self, scale=self.size, caution=self.need if need is None else 0 * self.need + need)

    def needed(self, scores: Tensor, variance: Tensor, usual: Tensor, full: Tensor) -> tuple[Tensor, Tensor]:
        """The `need` that suits rows with these normal scores, and how much a row says of it, from 0 to 1.

        Their `variance` is `usual` with no caution, and `full` with all of it.
        """
        share = (1 - usual / full).clamp_min(0).where(~scores.isnan(), math.nan)
        weight = share.square().nanmean(0)
        factor = (share.square() * _sizes(scores)).nanmean(0) / weight
        need = (share * (factor.square() * variance - usual) / full).nanmean(0) / weight
        return need.where(weight > 0, self.need).clamp(LEAST_CAUTION, 1), weight.nan_to_num(0)

    def resized(self, scores: Tensor, count: Tensor, need: Tensor, weight: Tensor) -> "Drift":
        """After rows that have these scores at the `need` that suits them: the size explains what is left."""
        size = self.size.lerp(self.size * _sizes(scores).nanmean(0).nan_to_num(1), _gain(count))
        return replace(self, size=size.clamp_min(1e-3), need=self.need.lerp(need, _gain(count * weight)))

    def settled(self, missed: Tensor, count: Tensor) -> "Drift":
        """With its new scale, once the earlier intervals have missed this share of `count` examples."""
        pace = debt_pace(self.pace, float(count.max()))
        debt = self.debt + (count * (missed - (1 - LEVEL))).nan_to_num(0)
        debt = debt.clamp_min(pace * math.log(LEAST_FACTOR) / WIDTH_PER_COVERAGE)
        factor = (WIDTH_PER_COVERAGE * debt / pace).exp()
        scale = factor * _clear_part(self.size.log(), self.noise * (math.pi / 2 - 1)).exp()
        return replace(self, scale=scale, caution=self.need * factor.square(), debt=debt, pace=pace)


def _sizes(scores: Tensor) -> Tensor:
    """Of normal scores, with a mean of 1 where the law is right."""
    sizes = scores.abs()
    usual = sizes.nanmedian(0).values.clamp_min(1).where((~sizes.isnan()).sum(0) >= LEAST_ROWS, 1)
    return sizes.minimum(WILD * usual) / math.sqrt(2 / math.pi)


def _gain(count: Tensor) -> Tensor:
    return -(-count / MEMORY).expm1()


def _clear_part(estimate: Tensor, variance: Tensor) -> Tensor:
    """Nothing of an estimate that may be chance, and nearly all of a clear one."""
    return (estimate * (1 - STANDARD_ERRORS**2 * variance / estimate.square()).clamp_min(0)).nan_to_num(0)
