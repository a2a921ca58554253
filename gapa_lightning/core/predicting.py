"""From a method's raw variance, and its distance if it has one, to a calibrated prediction."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.core.fitted import Calibration, Measurement
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.noise.law import Conditions, NoiseLaw
from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.core.rows import Inputs
from gapa_lightning.core.tasks.base import OutputBatch
from gapa_lightning.errors import GAPAError


def predict(
    calibration: Calibration,
    layout: OutputLayout,
    mean: Tensor,
    measured: Measurement,
    position: Tensor | None = None,
    inputs: Inputs | None = None,
) -> AnyPrediction:
    """`mean` is the model's output. `position` gives each row's step, where the rows are positions."""
    raw, distance, features, unpadded, factors, blind, first = measured
    if first and calibration.copula is not None:
        calibration = replace(calibration, copula=calibration.copula.from_position(first, [*mean.shape[1:]]))
    familiarity, noise, floor, unfamiliar = calibration.familiarity, calibration.noise, None, None
    shared: dict[str, Any] = {"_conformal": calibration.conformal, "_axes": max(1, layout.ndim)}
    constant, raw_weight, distance_weight, highest_floor = calibration.weights_as(raw.dtype)
    added, widening = raw_weight * raw, calibration.widening
    x = tried = new = None
    if widening is not None and inputs is not None:
        tried = widening.tried(x := inputs.tensors()[0])
        new = None if tried is None or widening.new_entity is None else tried & widening.is_new(x)
    if familiarity is not None and distance is not None:
        shape = [-1, *[1] * (mean.ndim - 1)] if mean.ndim else []
        if unpadded is None or calibration.examples is None:
            shared |= {"_novelty": familiarity.novelty(distance), "_distance": distance}
        else:
            whole, places = unpadded.nanmean(1), layout.positions(mean).shape
            shape = [-1, *places][-mean.ndim :]
            novelty = familiarity.novelty(unpadded).view(-1, *layout.without_channels(places))
            shared |= {
                "_novelty": calibration.examples.novelty(whole),
                "_distance": whole,
                "_position_novelty": novelty,
            }
        distance = distance.reshape(shape)
        features = None if features is None else features.reshape(*distance.shape, features.shape[-1])
        if familiarity.lengthscale:
            # A new entity's distance shows only that it has no input of its own.
            counted = distance if new is None else torch.where(new.view(shape), familiarity.usual, distance)
            added = added.addcmul(distance_weight, familiarity.variance(counted))
            unfamiliar = familiarity.floor(distance)
            floor = (highest_floor if blind is None else highest_floor + blind.view_as(raw)) * unfamiliar
    elif features is not None:
        features = features.view(-1, *[1] * (mean.ndim - 1), features.shape[-1])
    common = None
    if widening is not None and x is not None:
        before = raw.new_zeros(()) if floor is None else floor
        if tried is not None:
            before = before * ~tried.view([-1, *[1] * (mean.ndim - 1)][: mean.ndim])
        floor = widening.floor(x, mean, before)
        common = floor - before
    if position is None and noise is not None and noise.steps:
        position = _steps(noise, layout, mean, first)
    total = layout.task.pooled(added, layout.class_axis) + constant
    seen = Conditions(mean, raw, total, distance, unfamiliar, features, position)
    batch = OutputBatch(
        seen, added, floor, layout.positional, layout.class_axis, layout.link, factors, common, tried
    )
    return layout.task.predict(calibration, batch, **shared)


def _steps(noise: NoiseLaw, layout: OutputLayout, mean: Tensor, first: int) -> Tensor:
    """An output of another length goes on counting. An image of another size has no known pixels."""
    position, steps = layout.positions(mean), noise.steps
    if position.numel() != steps and sum(size != 1 for size in position.shape) > 1:
        return torch.full_like(position, steps // 2)
    if first + position.numel() > steps and noise.steps_differ:
        raise GAPAError(
            f"The prediction has {first + position.numel()} steps, and the error bars reach {steps}, as far "
            "as the validation examples did. Their errors change from step to step, so later steps were "
            "never calibrated. Fit again with examples of this length."
        )
    return position + first if first else position
