"""A few wild regression targets, which are probably no measurements."""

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
