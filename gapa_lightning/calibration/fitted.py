"""The one calibration: from any method's raw variance, and its distance if it has one, to a prediction."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.calibration.checks import check_channels
from gapa_lightning.calibration.conformal import Conformal
from gapa_lightning.calibration.familiarity import Familiarity
from gapa_lightning.calibration.layout import OutputLayout
from gapa_lightning.calibration.noise import LAWS, NoiseLaw
from gapa_lightning.calibration.prediction import AnyPrediction
from gapa_lightning.calibration.tasks import Task, ValidationRows
from gapa_lightning.storage.records import Record

# Far from the data the variance gains this many times the baseline's: four times the width in all.
FLOOR = 15


class Calibration(Record, schema="calibration"):
    """The total `θ₂ + θ₁ V + θ₃ J + FLOOR · baseline · F`: a variance, or a squared temperature.

    `V` is the raw variance. `J` and `F` grow with the distance. Tensors broadcast against the output.
    """

    constant: Tensor
    raw_weight: Tensor
    distance_weight: Tensor
    # The total of the baseline, which is the same for every row.
    baseline: Tensor
    familiarity: Familiarity | None
    noise: NoiseLaw | None = None
    conformal: Conformal | None = None

    def predict(
        self, layout: OutputLayout, mean: Tensor, raw: Tensor, distance: Tensor | None
    ) -> AnyPrediction:
        """`mean` and `raw` have the output's shape, and `distance` is `(batch,)`."""
        dtype, familiarity, novelty = raw.dtype, self.familiarity, None
        added = self.raw_weight.to(dtype) * raw
        if familiarity is not None and distance is not None:
            novelty = familiarity.novelty(distance)
            if familiarity.lengthscale:
                distance = distance.reshape([-1, *[1] * (mean.ndim - 1)] if mean.ndim else [])
                added = added.addcmul(self.distance_weight.to(dtype), familiarity.variance(distance))
                added = added.addcmul(self.baseline.to(dtype), familiarity.floor(distance), value=FLOOR)
        return layout.task.predict(self, layout, mean, added, _novelty=novelty, _conformal=self.conformal)


def fit_calibration(
    layout: OutputLayout, rows: ValidationRows, reserved: Tensor, noise: str, spread: float | None = None
) -> Calibration:
    """Fit θ and the noise law, then score the rows of the mask `reserved` for conformal prediction.

    Args:
        noise: The name of the law.
        spread: The size of the training data in the distance's units. Given, the distance adds variance.
    """
    with torch.inference_mode(False):
        task, fitting, scored, familiarity = layout.task, rows[~reserved], rows[reserved], None
        check_channels(fitting)
        terms, baseline = _terms(task, fitting), task.fit_baseline(fitting)
        floor = torch.zeros_like(terms[0])
        if fitting.distance is not None:
            familiarity = Familiarity.from_distances(fitting.distance[:, 0], spread)
            if familiarity.lengthscale:
                terms.append(familiarity.variance(fitting.distance).double().expand_as(floor))
                floor = floor + FLOOR * familiarity.floor(fitting.distance)
        theta, law = task.fit(fitting, torch.stack(terms), floor * baseline, LAWS[noise])
        distance_weight = theta[2] if len(theta) > 2 else 0 * baseline
        fitted = Calibration(theta[0], theta[1], distance_weight, baseline, familiarity, law)
        flat = OutputLayout(layout.task_name, 2, [layout.channels], False)
        distance = None if scored.distance is None else scored.distance[:, 0]
        prediction = fitted.predict(flat, scored.output.double(), scored.raw.double(), distance)
        return _in_layout(fitted, prediction._nonconformity(scored.target), layout.channel_shape)


def _in_layout(fitted: Calibration, scores: Tensor, shape: list[int]) -> Calibration:
    """What has a value for each channel is reshaped to broadcast against the model's own output."""
    changes: dict[str, Any] = {
        name: value.reshape(shape) for name, value in vars(fitted).items() if getattr(value, "ndim", 0)
    }
    conformal = Conformal.from_scores(scores.reshape(-1, *shape) if scores.ndim > 1 else scores)
    noise = fitted.noise and fitted.noise.reshaped(shape)
    return replace(fitted, **changes, noise=noise, conformal=conformal)


def validation_nll(task: Task, rows: ValidationRows, robust: bool = False) -> Tensor:
    """The loss of each row once θ₁ and θ₂ are fitted to them all. Methods tune their raw variance by it."""
    terms = torch.stack(_terms(task, rows))
    constant, weight = task.fit_weights(rows, terms, torch.zeros_like(terms[0]), robust)
    return task.nll(rows.output.double(), rows.target, constant + weight * rows.raw, robust).mean(1).float()


def _terms(task: Task, rows: ValidationRows) -> list[Tensor]:
    raw = task.pooled(rows.raw.double())
    return [torch.ones_like(raw), raw]
