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
        caution: The share that is still needed of what a row beyond the data gains in variance.
        centre, size: The running estimates behind `shift` and `scale`.
        noise: Their variance, as a multiple of one row's.
        debt: How many more rows the intervals of `LEVEL` have missed than they should have.
        pace: As in `debt_pace`.
    """

    shift: Tensor
    scale: Tensor
    caution: Tensor
    centre: Tensor
    size: Tensor
    noise: Tensor
    debt: Tensor
    pace: float

    @classmethod
    def none(cls, channels: int) -> "Drift":
        zeros = torch.zeros(channels, dtype=torch.float64)
        return cls(zeros, zeros + 1, zeros + 1, zeros, zeros + 1, zeros, zeros, 0.0)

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

    def cautious(self, residuals: Tensor, usual: Tensor, full: Tensor, count: Tensor) -> "Drift":
        """After rows whose variance is `usual` with no caution, and `full` with all of it."""
        share = (1 - usual / full).clamp_min(0).where(~residuals.isnan(), math.nan)
        excess = (residuals.square() / full).clamp_max(WILD**2) - usual / full
        weight = share.square().nanmean(0).nan_to_num(0)
        needed = ((share * excess).nanmean(0) / weight).nan_to_num(0, 0, 0)
        return replace(self, caution=self.caution.lerp(needed, _gain(count * weight)).clamp(LEAST_CAUTION, 1))

    def resized(self, scores: Tensor, count: Tensor) -> "Drift":
        """After the rows' normal scores under this drift."""
        sizes = scores.abs()
        most = WILD * sizes.nanmedian(0).values.clamp_min(1).where(count >= LEAST_ROWS, 1)
        found = self.scale * sizes.minimum(most).nanmean(0) / math.sqrt(2 / math.pi)
        size = self.size.lerp(found.where(count > 0, self.size), _gain(count)).clamp_min(1e-3)
        return replace(self, size=size)

    def settled(self, missed: Tensor, count: Tensor) -> "Drift":
        """With its new scale, once the earlier intervals have missed this share of `count` examples."""
        pace = debt_pace(self.pace, float(count.max()))
        debt = self.debt + (count * (missed - (1 - LEVEL))).nan_to_num(0)
        debt = debt.clamp_min(pace * math.log(LEAST_FACTOR) / WIDTH_PER_COVERAGE)
        log_scale = (
            _clear_part(self.size.log(), self.noise * (math.pi / 2 - 1)) + WIDTH_PER_COVERAGE * debt / pace
        )
        return replace(self, scale=log_scale.exp(), debt=debt, pace=pace)


def _gain(count: Tensor) -> Tensor:
    return -(-count / MEMORY).expm1()


def _clear_part(estimate: Tensor, variance: Tensor) -> Tensor:
    """Nothing of an estimate that may be chance, and nearly all of a clear one."""
    return (estimate * (1 - STANDARD_ERRORS**2 * variance / estimate.square()).clamp_min(0)).nan_to_num(0)
