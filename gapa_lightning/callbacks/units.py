"""Joining the error bars of a `predict` run, in the units that its step returned."""

import torch
from torch import Tensor

from gapa_lightning.core.prediction import Prediction, RegressionPrediction
from gapa_lightning.core.prediction.mapped import MappedPrediction
from gapa_lightning.core.prediction.maps import Curves
from gapa_lightning.observe.steps.returned import Returned

UNRELATED = (
    "predict_step returns a tensor that GAPA cannot relate to the network's output, so these error bars are "
    "in the units of that output. If the step transforms it, apply the same function with .map(function)."
)
# A straight line is proved by this many distinct values, if it meets them all to this many roundings.
LEAST_VALUES, ROUNDINGS = 4, 8


def joined(parts: list[Returned]) -> Prediction | None:
    """None if what the step returned cannot be related to the prediction."""
    described = [part.described for part in parts]
    kinds = {type(part) for part in described}
    if kinds == {MappedPrediction}:
        mapped = MappedPrediction._joined(described)
        return mapped._inner if _changes_nothing(mapped) else mapped
    if kinds.isdisjoint({MappedPrediction, type(None)}):
        return Prediction._joined(described)  # type: ignore[arg-type]
    base = Prediction._joined([part.base for part in parts])
    for tensors in zip(*(part.untraced for part in parts), strict=False):
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        if len(flat) == base.mean.numel() and (mapped := _rescaled(base, flat.view_as(base.mean))):
            return mapped._inner if _changes_nothing(mapped) else mapped
    return None


def _changes_nothing(mapped: MappedPrediction) -> bool:
    base, slope = mapped._inner.mean, mapped._slope
    same = slope is not None and base.shape == mapped.mean.shape and ((slope - 1).abs() < 1e-5).all()
    return bool(same) and torch.allclose(
        base.double(), mapped.mean.double(), 1e-4, 1e-4 * float(base.abs().max())
    )


def _rescaled(base: RegressionPrediction, returned: Tensor) -> MappedPrediction | None:
    """A scaler leaves no trace, but all rows together show its line for each column."""
    x, y = (part.double().reshape(len(part), -1) for part in (base.mean, returned))
    if ((x.sort(0).values.diff(dim=0) > 0).sum(0) < LEAST_VALUES - 1).any():
        return None
    x, y, size = x - x.mean(0), y - y.mean(0), (x.abs().amax(0), y.abs().amax(0))
    slope = (x * y).sum(0) / x.square().sum(0)
    rounding = ROUNDINGS * torch.finfo(torch.float32).eps * (slope * size[0] + size[1])
    # Rows that differ by little more than rounding would fit any function.
    if not (
        (slope > 0) & ((y - slope * x).abs() <= rounding).all(0) & (100 * rounding < y.abs().amax(0))
    ).all():
        return None
    table = torch.stack([returned, slope.view(returned.shape[1:]).expand_as(returned).to(returned)], -1)
    return MappedPrediction(base, Curves(base.mean, base.std, table), returned)
