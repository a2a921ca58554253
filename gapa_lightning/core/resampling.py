"""Weighted rows as unweighted ones, so that no fit has to know of weights."""

import torch

from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.sampling import scramble


def copies_for_each_weight(rows: ValidationRows) -> float | None:
    """So many that the rows come to as many as they are worth. None where they all weigh the same."""
    if rows.weight is None or rows.weight.max() <= 1.001 * rows.weight.min():
        return None
    weight = rows.weight.double()
    return float(weight.sum() / weight.square().sum())


def resampled(rows: ValidationRows, copies: float) -> ValidationRows:
    """Each example is repeated or dropped, by its place alone. Copies keep that place, and so their fold."""
    assert rows.weight is not None
    chance = (scramble(scramble(rows.place)) % 2**20).double() / 2**20
    counts = (rows.weight * copies + chance).long()
    return rows[torch.arange(len(counts), device=counts.device).repeat_interleave(counts)]
