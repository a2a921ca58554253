"""The parts of a calibration that follow drift: how they start, and what newly labelled rows do to them."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.core.acceptance import Acceptance, Decisions
from gapa_lightning.core.alarm import Alarm
from gapa_lightning.core.bounds import Bounds, extent_of, settled_bounds
from gapa_lightning.core.drift import LEVEL, Drift
from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.prediction import AnyPrediction, ClassPrediction, RegressionPrediction
from gapa_lightning.core.sampling import uniform
from gapa_lightning.core.targets import IGNORED
from gapa_lightning.errors import GAPAWarning

# A calibration's prediction for the rows in hand, `(rows, channels)`.
Predict = Callable[[Calibration], AnyPrediction]


def started(
    calibration: Calibration, layout: OutputLayout, rows: ValidationRows, predict: Predict
) -> Calibration:
    """With the validation rows as the old errors and, for a classifier, with what `accept` needs."""
    single = _one_for_each_unit(rows)
    calibration = replace(calibration, alarm=Alarm.start(_errors(calibration, layout, rows[single])))
    if not layout.task.has_classes:
        return calibration
    doubt, wrong = _decisions(predict(calibration), rows)
    planning, counted = ~rows.reserved, rows.reserved & single
    shape = [] if layout.task.exclusive else layout.channel_shape
    acceptance = Acceptance.plan(Decisions(doubt[planning], wrong[planning]), shape)
    return replace(calibration, acceptance=acceptance.counting(Decisions(doubt[counted], wrong[counted])))


def followed(
    calibration: Calibration, layout: OutputLayout, rows: ValidationRows, predict: Predict
) -> Calibration:
    """After these labels. The rows are first scored as the user saw them, by `calibration`, on the CPU."""
    single = _one_for_each_unit(rows)
    errors, examples = _errors(calibration, layout, rows[single]), len(rows.place.unique())
    alarm, changed = (calibration.alarm or Alarm(errors[:0])).after(errors)
    if changed:
        _say_changed(layout)
    calibration = replace(calibration, alarm=alarm)
    before = after = predict(calibration)
    if isinstance(before, RegressionPrediction):
        calibration = _with_drift(calibration, layout, rows, before, predict)
        after = predict(calibration)
    elif isinstance(before, ClassPrediction):
        calibration = _with_decisions(calibration, layout, rows, before, changed)
    if calibration.conformal is None:
        return calibration
    seen, scores = (prediction._nonconformity(rows.target) for prediction in (before, after))
    return replace(calibration, conformal=calibration.conformal.after(seen, scores, examples))


def _one_for_each_unit(rows: ValidationRows) -> Tensor:
    """A mask. The rows of one example or entity share their luck, so a test counts one of them."""
    distinct, unit = rows.units.unique(return_inverse=True)
    numbers = torch.arange(len(unit))
    first = torch.zeros_like(distinct).scatter_reduce(0, unit, numbers, "amin", include_self=False)
    return first[unit] == numbers


def _errors(calibration: Calibration, layout: OutputLayout, rows: ValidationRows) -> Tensor:
    """`(rows, channels or 1)`. No update changes how they are measured, so old and new ones compare."""
    if not layout.task.has_classes:
        return rows.target.double() - rows.output
    losses = layout.task.row_nll(rows, calibration.baseline.expand_as(rows.raw), False)
    return losses.mean(1, keepdim=True).clamp_min(1e-6).log()


def _say_changed(layout: OutputLayout) -> None:
    follows = (
        "Prediction sets follow the change, and the probabilities do not"
        if layout.task.has_classes
        else "The error bars follow the change"
    )
    warnings.warn(
        f"The new errors no longer look like the old ones, so the data has drifted. {follows}. To start "
        "afresh, recalibrate on about 200 recent rows, or train again.",
        GAPAWarning,
        stacklevel=4,
    )


def _decisions(prediction: Any, rows: ValidationRows) -> Decisions:
    if rows.log_counts is not None:
        # Of binned logits the largest is 0, and the first is the true class's.
        return Decisions(prediction._softened.logsumexp(1, keepdim=True), rows.output[:, :1] < 0)
    doubt, chosen = prediction._doubt.view_as(rows.target), prediction._chosen.view_as(rows.target)
    return Decisions(doubt.masked_fill(rows.target == IGNORED, math.nan), chosen != rows.target)


def _with_decisions(
    calibration: Calibration,
    layout: OutputLayout,
    rows: ValidationRows,
    before: ClassPrediction,
    changed: bool,
) -> Calibration:
    """Once the errors have changed, the old rows vouch for nothing."""
    acceptance, scores = calibration.acceptance, calibration.class_scores
    if acceptance is not None:
        single = _one_for_each_unit(rows)
        new = Decisions(*(part[single] for part in _decisions(before, rows)))
        acceptance = acceptance.counting(new, afresh=changed)
    fresh = layout.task.from_reserved(before, rows, layout.channel_shape)["class_scores"]
    return replace(
        calibration,
        acceptance=acceptance,
        class_scores=fresh if changed or scores is None else scores.joined(fresh),
    )


def _with_drift(
    calibration: Calibration, layout: OutputLayout, rows: ValidationRows, before: Any, predict: Predict
) -> Calibration:
    target = rows.target.double()
    count = (~target.isnan()).double().mean(0) * len(rows.place.unique())
    lower, upper = before.interval(LEVEL)
    missed = ((target < lower) | (target > upper)).double().where(~target.isnan(), math.nan).nanmean(0)
    calibration = replace(calibration, bounds=calibration.bounds and _respected(calibration.bounds, target))

    def using(drift: Drift) -> Calibration:
        return replace(calibration, drift=drift._map(lambda part: part.reshape(layout.channel_shape)))

    def seen(drift: Drift) -> Any:
        return predict(using(drift))

    drift = (calibration.drift or Drift.none(layout.channels))._map(torch.flatten)
    before, worth = seen(drift), count * _breadth(calibration, rows)
    drift = drift.moved(target - before.mean - before.bias, before.std, worth)
    now, usual, full = (seen(drift.estimated(need)) for need in (None, 0, 1))
    need, weight = drift.needed(_scores(now, target), now.variance, usual.variance, full.variance)
    drift = drift.resized(_scores(seen(drift.estimated(need)), target), worth, need, weight)
    return using(drift.settled(missed, count))


def _respected(bounds: Bounds, target: Tensor) -> Bounds | None:
    """An inferred end that the targets cross is dropped. To cross a given one is an error."""
    extent = extent_of(target)
    # An output without labels crosses nothing.
    extent = extent.nan_to_num(0) if bounds.inferred else extent
    if (kept := settled_bounds(bounds._map(torch.flatten), target, extent)) is None:
        return None
    return replace(bounds, low=kept.low.view_as(bounds.low), high=kept.high.view_as(bounds.high))


def _breadth(calibration: Calibration, rows: ValidationRows) -> float:
    """From 1 for rows that are spread out to 0 for rows in one spot, which say little of all the others."""
    if rows.factors is None or calibration.covariance is None or (count := len(rows.factors)) < 2:
        return 1.0
    directions = torch.nn.functional.normalize(rows.factors - calibration.covariance.centre, dim=1)
    alike = float(directions.sum(0).square().sum() - directions.square().sum()) / count / (count - 1)
    return (1 - max(alike, 0) ** 2) ** 2


def _scores(prediction: Any, target: Tensor) -> Tensor:
    """Normal scores. A target on a bound stands for all those beyond it, and takes one of them."""
    scores = prediction._law.score(prediction._standardised(target))
    if prediction._bounds is None:
        return scores
    side = prediction._bounds.at(prediction.mean).side(target)
    share = uniform(prediction.mean.contiguous().view(torch.int64))
    beyond = -side * torch.special.ndtri((share * torch.special.ndtr(-side * scores)).clamp_min(1e-300))
    return scores.where(side == 0, beyond)
