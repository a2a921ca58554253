"""Regression targets that are probably no measurements: a few wild ones, or one far value that repeats."""

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.rows import LOADER_STRIDE
from gapa_lightning.errors import GAPAWarning

# At most this share of a channel's targets, or this many, can be wild.
WILD_SHARE, WILD_COUNT = 0.02, 3
# They lie this many times as far from the prediction, and from the median target, as any other does.
ERROR_GAP, TARGET_GAP = 8, 4
# A repeated value is far if it lies this many times the others' range outside it.
LEAST_REPEATS, REPEAT_GAP = 3, 2


def wild_targets(rows: ValidationRows) -> Tensor:
    """A mask `(rows, channels)`. A heavy tail thins out gradually, whereas these stand beyond a gap."""
    target = rows.target.double()
    most = min(max(WILD_COUNT, int(WILD_SHARE * len(target))), len(target) // 10)
    errors, order = (target - rows.output).abs().nan_to_num(0).sort(0, descending=True)
    away = (target - target.nanmedian(0).values).abs().nan_to_num(0).gather(0, order)
    others = away.flip(0).cummax(0).values.flip(0)[1 : most + 1]
    gap = (errors[:most] > ERROR_GAP * errors[1 : most + 1]) & (others > 0)
    gap &= away[:most].cummin(0).values > TARGET_GAP * others
    wild = gap.flip(0).cummax(0).values.flip(0)
    return torch.zeros_like(target, dtype=torch.bool).scatter(0, order[:most], wild)


def without_wild(rows: ValidationRows, *, warn: bool) -> ValidationRows:
    wild = wild_targets(rows)
    if warn:
        _warn_of_repeats(rows, wild)
    if not wild.any():
        return rows
    if warn:
        found = sorted(
            (int(rows.place[r]) % LOADER_STRIDE, float(rows.target[r, c])) for r, c in wild.nonzero()
        )
        named = ", ".join(f"{value:g} in row {row}" for row, value in found[:5])
        warnings.warn(
            f"Validation targets lie far from all others and from their predictions: {named}"
            f"{f' and {len(found) - 5} more' * (len(found) > 5)}, counting rows from 0. They were left out, "
            "so the error bars do not allow for such values. Correct them, or mark them as missing with NaN.",
            GAPAWarning,
            stacklevel=2,
        )
    floats = rows.target if rows.target.is_floating_point() else rows.target.double()
    return replace(rows, target=floats.masked_fill(wild, math.nan))


def _warn_of_repeats(rows: ValidationRows, wild: Tensor) -> None:
    target = rows.target.double().masked_fill(wild, math.nan)
    for values, output in ((-target, -rows.output), (target, rows.output)):
        end = values.nan_to_num(-math.inf).amax(0)
        there = values == end
        others = values.masked_fill(there, math.nan)
        nearest, farthest = others.nan_to_num(-math.inf).amax(0), others.nan_to_num(math.inf).amin(0)
        # A model that predicts the value has learned it as a real one.
        missed = (end - output).masked_fill(~there, math.nan).nanmean(0) > (end - nearest) / 10
        far = (end - nearest > REPEAT_GAP * (nearest - farthest)) & (nearest > farthest) & missed
        if (far := far & (there.sum(0) >= LEAST_REPEATS)).any():
            channel = int(far.nonzero()[0])
            warnings.warn(
                f"The validation targets hold {target[there[:, channel], channel][0]:g} in "
                f"{int(there[:, channel].sum())} of {len(target)} rows, far from all their other values. "
                "It was taken for a real target, which widens the error bars. For a missing one, use NaN.",
                GAPAWarning,
                stacklevel=2,
            )
            return
