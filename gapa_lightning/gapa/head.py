"""From the propagated variance and the distance to a calibrated prediction."""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gapa_lightning.conformal import Conformal
from gapa_lightning.gapa.joint import Familiarity
from gapa_lightning.gapa.outputs import OutputLayout
from gapa_lightning.noise import NoiseLaw, fit_noise_law
from gapa_lightning.prediction import ClassPrediction, Prediction, RegressionPrediction
from gapa_lightning.records import Record
from gapa_lightning.scales import (
    class_nll,
    fit_temperature_weights,
    fit_variance_weights,
    gaussian_nll,
    refit_variance_weights,
    student_nll,
)

# Far from the data the variance gains this many times the constant one: four times the width in all.
FLOOR = 15
# The probit rule: a logit of variance v is softened by √(1 + πv/8).
PROBIT = math.pi / 8


@dataclass(frozen=True)
class Rows:
    """Validation rows, or positions. Tensors are `(rows, channels)`; class indices and distances have 1."""

    output: Tensor
    target: Tensor
    propagated: Tensor
    distance: Tensor

    def __getitem__(self, rows: Tensor | slice) -> "Rows":
        return Rows(self.output[rows], self.target[rows], self.propagated[rows], self.distance[rows])


@dataclass(frozen=True, eq=False)
class Head(Record):
    """The total `θ₂ + θ₁ V + θ₃ J + floor · F`: a variance, or for classes the squared temperature.

    Tensors broadcast against the output. Classes and labels share one θ.
    """

    constant: Tensor
    propagated: Tensor
    joint: Tensor
    # The constant that is best by itself.
    baseline: Tensor
    familiarity: Familiarity | None
    noise: NoiseLaw | None = None
    conformal: Conformal | None = None

    def predict(
        self, layout: OutputLayout, mean: Tensor, propagated: Tensor, distance: Tensor | None
    ) -> Prediction:
        """`mean` and `propagated` have the output's shape, and `distance` is `(batch,)`."""
        dtype, novelty = propagated.dtype, None
        epistemic = self.propagated.to(dtype) * propagated
        if self.familiarity is not None and distance is not None:
            novelty = self.familiarity.novelty(distance)
            distance = distance.reshape([-1, *[1] * (mean.ndim - 1)] if mean.ndim else [])
            epistemic = epistemic.addcmul(self.joint.to(dtype), self.familiarity.variance(distance))
            epistemic = epistemic.addcmul(
                self.baseline.to(dtype), self.familiarity.floor(distance), value=FLOOR
            )
        if layout.task == "regression":
            return RegressionPrediction(
                mean,
                epistemic + self.constant.to(dtype),
                epistemic,
                _novelty=novelty,
                _conformal=self.conformal,
                _constant=self.baseline,
                _noise=self.noise,
                _positional=layout.positional,
            )
        variance = epistemic / PROBIT
        return ClassPrediction(
            mean,
            variance,
            variance,
            _novelty=novelty,
            _conformal=self.conformal,
            _constant=self.baseline.sqrt(),
            _temperature=(self.constant.to(dtype) + shared_by_classes(epistemic, layout.class_axis)).sqrt(),
            _class_axis=layout.class_axis,
        )


def shared_by_classes(variance: Tensor, class_axis: int | None) -> Tensor:
    """Classes that compete share their mean variance, since one divisor keeps the winner."""
    return variance if class_axis is None else variance.mean(class_axis, keepdim=True)


def row_nll(task: str, output: Tensor, target: Tensor, total: Tensor, robust: bool = False) -> Tensor:
    """The loss that θ and the variational parameters are fitted by, for `(rows, channels)` tensors."""
    if task == "regression":
        return (student_nll if robust else gaussian_nll)((target - output).square(), total)
    total = shared_by_classes(total, -1 if task == "classification" else None)
    return class_nll(output / total.sqrt(), target, task == "binary")


def _terms(task: str, rows: Rows, familiarity: Familiarity | None) -> tuple[Tensor, Tensor]:
    """`1`, `V` and any `J`, stacked, and the floor as a multiple of the baseline."""
    propagated = shared_by_classes(rows.propagated.double(), -1 if task == "classification" else None)
    terms, floor = [torch.ones_like(propagated), propagated], torch.zeros_like(propagated)
    if familiarity is not None:
        terms.append(familiarity.variance(rows.distance).double().expand_as(propagated))
        floor = floor + FLOOR * familiarity.floor(rows.distance)
    return torch.stack(terms), floor


def _with_learned_noise(head: Head, rows: Rows) -> Head:
    """Fit the law, then θ under the law, then the law again.

    The Gaussian NLL lets a few large residuals set θ, which leaves the narrowest intervals too narrow.
    """
    terms, floor = _terms("regression", rows, head.familiarity)
    residuals, floor = rows.target - rows.output.double(), floor * head.baseline
    weights = torch.stack([head.constant, head.propagated, head.joint])[: len(terms)]

    def fit_law(weights: Tensor) -> tuple[NoiseLaw, Tensor]:
        law, scale = fit_noise_law(residuals / ((weights[:, None] * terms).sum(0) + floor).sqrt())
        return law, weights * scale

    law, weights = fit_law(weights)
    if law.weights.shape[-1] > 1:
        law, weights = fit_law(refit_variance_weights(weights, terms, residuals, floor, law))
    joint = weights[2] if head.familiarity is not None else head.joint
    return dataclasses.replace(head, noise=law, constant=weights[0], propagated=weights[1], joint=joint)


def _squared_residuals(rows: Rows) -> Tensor:
    # A perfect fit is still only as exact as the output's rounding.
    output = rows.output.double()
    rounding = torch.finfo(torch.float64).eps ** 0.5 * output.abs().mean(0).clamp_min(1e-10)
    return (rows.target - output).square() + rounding.square()


def fit_baseline(task: str, rows: Rows) -> Tensor:
    """The constant that is best by itself: a variance for each channel, or one squared temperature."""
    if task == "regression":
        return _squared_residuals(rows).mean(0)
    terms, nothing = _terms(task, rows, None)
    return fit_temperature_weights(terms[:1], rows.output.double(), rows.target, nothing, task == "binary")[0]


def fit_scales(task: str, rows: Rows, familiarity: Familiarity | None, robust: bool = False) -> Head:
    """A head for `(rows, channels)` outputs, with no noise law yet."""
    baseline, (terms, floor) = fit_baseline(task, rows), _terms(task, rows, familiarity)
    if task == "regression":
        weights = fit_variance_weights(terms, _squared_residuals(rows), floor * baseline, robust)
    else:
        weights = fit_temperature_weights(
            terms, rows.output.double(), rows.target, floor * baseline, task == "binary"
        )
    joint = weights[2] if familiarity is not None else torch.zeros_like(baseline)
    return Head(weights[0], weights[1], joint, baseline, familiarity)


def validation_nll(task: str, rows: Rows, robust: bool = False) -> Tensor:
    """The loss of each row once θ is fitted to them all."""
    head = fit_scales(task, rows, None, robust)
    total = head.constant + head.propagated * rows.propagated
    return row_nll(task, rows.output.double(), rows.target, total, robust).mean(1).float()


def fit_head(
    layout: OutputLayout, fitting: Rows, reserved: Rows, familiarity: Familiarity | None, noise: str
) -> Head:
    """Fit θ and the noise law on `fitting`, then score `reserved` for conformal prediction."""
    head = fit_scales(layout.task, fitting, familiarity)
    if layout.task == "regression" and noise == "learned":
        head = _with_learned_noise(head, fitting)
    flat = OutputLayout(layout.task, 2, [layout.channels], False)
    prediction = head.predict(
        flat, reserved.output.double(), reserved.propagated.double(), reserved.distance[:, 0]
    )
    scores = prediction._nonconformity(reserved.target)
    return _in_layout(dataclasses.replace(head, conformal=Conformal.from_scores(scores)), layout)


def _in_layout(head: Head, layout: OutputLayout) -> Head:
    """Reshape the head's channel axis so that it broadcasts against the model's own output."""
    shape, changes = layout.channel_shape, {}
    if layout.task == "regression":
        names = ("constant", "propagated", "joint", "baseline")
        changes = {name: getattr(head, name).reshape(shape) for name in names}
    if head.noise is not None:
        changes["noise"] = NoiseLaw(*(part.reshape(*shape, -1) for part in head.noise.state().values()))
    if head.conformal is not None and layout.task != "classification":
        changes["conformal"] = Conformal(head.conformal.scores.reshape(*shape, -1), head.conformal.fewest)
    return dataclasses.replace(head, **changes)
