"""Fitting a calibration on validation rows, or repairing one."""

from dataclasses import replace

import torch
from torch import Tensor

from gapa_lightning.core.adapting import started
from gapa_lightning.core.bounds import extent_of
from gapa_lightning.core.checks import check_channels
from gapa_lightning.core.conformal import Conformal
from gapa_lightning.core.copula import Copula
from gapa_lightning.core.covariance import Covariance, widening_edge
from gapa_lightning.core.familiarity import Familiarity
from gapa_lightning.core.fitted import FLOOR, Calibration, Measurement
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.predicting import predict
from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.core.rows import Inputs
from gapa_lightning.core.tasks.base import Request, Task

# How many rows say where the error bars begin to widen.
EDGE_ROWS = 2**15


@torch.inference_mode(False)
def fit_calibration(
    layout: OutputLayout,
    rows: ValidationRows,
    request: Request,
    spread: float | None = None,
    examples: ValidationRows | None = None,
    more: ValidationRows | None = None,
    factored: ValidationRows | None = None,
) -> Calibration:
    """Fit θ and the noise law, then score the reserved rows for conformal prediction.

    Args:
        spread: The size of the training data in the distance's units. Given, the distance adds variance.
        examples: Whole examples in the output's shape, where `rows` are positions and they have one shape.
        more: Further rows for θ and the noise law alone.
        factored: Some of `rows`, with their factors.
    """
    task, shape = layout.task, layout.channel_shape
    task.check_request(request, layout.channels)
    screened = task.screened(rows, warn=not request.quiet)
    if not task.has_classes:
        others = [] if request.extent is None else [request.extent]
        request = replace(request, extent=extent_of(screened.target, *others))
    if request.earlier is not None:
        earlier = request.earlier.to("cpu").reshaped([layout.channels], not task.has_classes)
        request = replace(request, earlier=earlier)
    fitting = screened[~rows.reserved]
    fitting = fitting if more is None else fitting.joined(task.screened(more))
    fitted, reserved = _fit(task, fitting, request, spread), rows[rows.reserved]
    if factored is not None and task.correlated:
        widened = None if spread is None else screened[~rows.reserved][:EDGE_ROWS]
        factored = task.screened(factored)[~factored.reserved].distinct
        fitted = replace(fitted, covariance=_covariance(fitted, layout, factored, widened, request.earlier))
    prediction = predicted_rows(fitted, layout, reserved)
    scores = prediction._nonconformity(reserved.target)
    conformal = Conformal.from_scores(scores.reshape(-1, *shape) if scores.ndim > 1 else scores)
    own = task.from_reserved(prediction, reserved, shape)
    fitted = replace(fitted.reshaped(shape, not task.has_classes), conformal=conformal, **own)
    fitted = started(fitted, layout, rows, lambda calibration: predicted_rows(calibration, layout, rows))
    if not task.correlated or not (layout.positional or layout.channels > 1):
        return fitted
    if not layout.positional:
        # Conformal scores see the reserved rows as they are, wild targets and all.
        seen = replace(rows, target=screened.target.where(~rows.reserved[:, None], rows.target))
        parts = {name: getattr(seen, name).reshape(-1, *shape) for name in ("output", "target", "raw")}
        examples = replace(seen, **parts)
    if examples is None:
        return replace(fitted, copula=Copula([]))
    return replace(
        fitted,
        copula=Copula.fit(_predicted(fitted, layout, examples)._score(examples.target), examples.reserved),
    )


def _fit(task: Task, rows: ValidationRows, request: Request, spread: float | None) -> Calibration:
    check_channels(rows)
    terms, baseline, familiarity = _terms(task, rows), task.fit_baseline(rows), None
    floor = torch.zeros_like(terms[0])
    if rows.distance is not None:
        familiarity = Familiarity.from_distances(rows.distance[:, 0], spread)
        if request.earlier is not None and request.earlier.familiarity is not None:
            # Rows that now have labels need no floor, though they stay as novel as they were.
            earlier = request.earlier.familiarity
            familiarity = replace(earlier, edge=max(earlier.edge, familiarity.edge))
        if familiarity.lengthscale:
            terms.append(familiarity.variance(rows.distance).double().expand_as(floor))
            floor = floor + FLOOR * familiarity.floor(rows.distance)
    theta, own = task.fit(rows, torch.stack(terms), floor * baseline, request)
    if rows.example_distance is not None:
        firsts = rows.place.unique(return_inverse=True)[1]
        means = rows.example_distance.new_zeros(int(firsts.max()) + 1).index_put(
            (firsts,), rows.example_distance[:, 0]
        )
        own["examples"] = getattr(request.earlier, "examples", None) or Familiarity.from_distances(
            means, None
        )
    return Calibration(
        theta[0], theta[1], theta[2] if len(theta) > 2 else 0 * baseline, baseline, familiarity, **own
    )


def predicted_rows(
    calibration: Calibration, layout: OutputLayout, rows: ValidationRows, inputs: Inputs | None = None
) -> AnyPrediction:
    """`(rows, channels)`, from a calibration on the CPU."""
    flat = calibration.reshaped([layout.channels], not layout.task.has_classes)
    return _predicted(flat, OutputLayout(layout.task_name, 2, [layout.channels], False), rows, inputs)


def _covariance(
    fitted: Calibration,
    layout: OutputLayout,
    rows: ValidationRows,
    widened: ValidationRows | None,
    earlier: Calibration | None,
) -> Covariance:
    """`widened` are the rows that place the edge, for a method whose own variance does not grow far out."""
    assert rows.factors is not None
    prediction, before = predicted_rows(fitted, layout, rows), earlier and earlier.covariance
    residuals = (rows.target - prediction.mean - prediction.bias) / prediction.std
    covariance = Covariance.fit(rows.factors, prediction._score(rows.target), residuals, rows.group)
    if before and rows.group is None:
        covariance = replace(covariance, entity_share=before.entity_share)
    if widened is None or widened.leverage is None:
        return covariance
    scores = predicted_rows(fitted, layout, widened)._score(widened.target)
    return replace(covariance, edge=widening_edge(widened.leverage[:, 0], scores))


def _predicted(
    fitted: Calibration, layout: OutputLayout, rows: ValidationRows, inputs: Inputs | None = None
) -> AnyPrediction:
    distance = None if rows.distance is None else rows.distance.squeeze(1)
    by_position = distance if distance is not None and distance.ndim > 1 else None
    features = rows.features
    if by_position is not None and features is not None:
        features = features.view(*by_position.shape, -1)
    # Until an update, a row's own law depends only on the length of its factors.
    factors = rows.leverage.sqrt() if rows.factors is None and rows.leverage is not None else rows.factors
    measured = Measurement(rows.raw.double(), distance, features, by_position, factors)
    prediction = predict(fitted, layout, rows.output.double(), measured, rows.position, inputs)
    return prediction if rows.log_counts is None else replace(prediction, _offsets=rows.log_counts)


def validation_nll(task: Task, rows: ValidationRows, robust: bool = False) -> Tensor:
    """The loss of each row once θ₁ and θ₂ are fitted to them all. Methods tune their raw variance by it."""
    rows = task.screened(rows)
    terms = torch.stack(_terms(task, rows))
    constant, weight = task.fit_weights(rows, terms, torch.zeros_like(terms[0]), robust)
    return task.row_nll(rows, constant + weight * rows.raw, robust).mean(1).float()


def _terms(task: Task, rows: ValidationRows) -> list[Tensor]:
    raw = task.pooled(rows.raw.double())
    return [torch.ones_like(raw), raw]
