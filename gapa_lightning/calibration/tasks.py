"""The tasks. Each knows its targets, its loss, how its weights θ are fitted, its prediction and metrics.

A task turns the total `Σ θ·terms + offset` into a distribution: it is a regression's variance, and a
classifier's squared temperature. Tensors are `(rows, channels)`, and `terms` is `(terms, rows, channels)`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from gapa_lightning.calibration import skill, weights
from gapa_lightning.calibration.noise import NoiseLaw
from gapa_lightning.calibration.prediction import ClassPrediction, Prediction, RegressionPrediction
from gapa_lightning.errors import GAPAError
from gapa_lightning.loading import targets
from gapa_lightning.loading.targets import IGNORED, UNLABELLED_PIXEL, aligned, is_one_hot

if TYPE_CHECKING:
    from gapa_lightning.calibration.fitted import Calibration

# The probit rule: a logit of variance v is softened by √(1 + πv/8).
PROBIT = math.pi / 8

Fit = tuple[Tensor, NoiseLaw | None]


@dataclass(frozen=True)
class ValidationRows:
    """Labelled validation rows, or positions, in random order.

    Attributes:
        output: The model's, `(rows, channels)`.
        target: `(rows, channels)`, or `(rows, 1)` for class indices.
        raw: The method's variance `V` before calibration, `(rows, channels)`.
        distance: From the training data, `(rows, 1)`, where the method measures one.
        own_noise: The noise variance `(channels,)` of a method that has fitted one itself, as a GP has.
    """

    output: Tensor
    target: Tensor
    raw: Tensor
    distance: Tensor | None = None
    own_noise: Tensor | None = None

    def __getitem__(self, rows: Tensor | slice) -> "ValidationRows":
        distance = None if self.distance is None else self.distance[rows]
        return ValidationRows(self.output[rows], self.target[rows], self.raw[rows], distance, self.own_noise)


class Task(ABC):
    prediction_type: type[Prediction]
    # Whether targets are labels, and whether an example's outputs compete for one label.
    has_classes = exclusive = False
    # The names in `metrics.LOGGED` of the scores of its distribution.
    metrics: tuple[str, ...]

    def channel_axis(self, output: Tensor, target: Tensor, last_layer: int | None) -> int | None:
        return last_layer

    def targets(self, target: Tensor, shape: torch.Size, class_axis: int | None) -> Tensor:
        """Checked targets, with the axes of an output of this shape."""
        return aligned(target, shape)

    def check_labels(self, target: Tensor, channels: int) -> None:  # noqa: B027
        """What can be told from the targets alone."""

    def labelled(self, target: Tensor, positional: bool) -> Tensor:
        """Which rows of `(..., channels)` targets have a label. NaN marks an entry that has none."""
        known = ~target.isnan().all(-1)
        return known & (target != IGNORED).all(-1) if positional else known

    def pooled(self, variance: Tensor, class_axis: int | None = -1) -> Tensor:
        """The variance that each output's distribution takes."""
        return variance

    @abstractmethod
    def nll(self, output: Tensor, target: Tensor, total: Tensor, robust: bool = False) -> Tensor:
        """The loss that θ and the variational parameters are fitted by. `robust` suits heavy tails."""

    @abstractmethod
    def fit_weights(self, rows: ValidationRows, terms: Tensor, offset: Tensor, robust: bool) -> Tensor:
        """θ, with one entry on its first axis for each term."""

    @abstractmethod
    def skill(self, output: Tensor, target: Tensor) -> tuple[float, str]:
        """How much better the output is than a constant, from 0 (not at all) to 1, and the score in words."""

    def fit_baseline(self, rows: ValidationRows) -> Tensor:
        """The total of the baseline, which is the same for every row."""
        ones = torch.ones_like(self.pooled(rows.raw.double()))
        return self.fit_weights(rows, ones[None], 0 * ones, False)[0]

    def fit(self, rows: ValidationRows, terms: Tensor, offset: Tensor, law: type[NoiseLaw]) -> Fit:
        return self.fit_weights(rows, terms, offset, False), None

    @abstractmethod
    def predict(self, fitted: "Calibration", layout: Any, mean: Tensor, added: Tensor, **shared: Any) -> Any:
        """`added` is the total without its constant, and `shared` holds the fields of every prediction."""


class Regression(Task):
    """Each output is an amount, with a variance and a noise law of its own."""

    prediction_type, metrics = RegressionPrediction, ("nll", "crps", "cqm", "coverage90", "width90")

    def nll(self, output: Tensor, target: Tensor, total: Tensor, robust: bool = False) -> Tensor:
        loss = weights.student_nll if robust else weights.gaussian_nll
        return loss((target - output).nan_to_num(0).square(), total) * ~target.isnan()

    def skill(self, output: Tensor, target: Tensor) -> tuple[float, str]:
        return skill.of_amounts(output, target)

    def fit_baseline(self, rows: ValidationRows) -> Tensor:
        return _squared_residuals(rows).nanmean(0)

    def fit_weights(self, rows: ValidationRows, terms: Tensor, offset: Tensor, robust: bool) -> Tensor:
        if rows.own_noise is not None:
            return torch.stack([rows.own_noise, torch.ones_like(rows.own_noise)])
        return weights.fit_variance_weights(terms, _squared_residuals(rows), offset, robust)

    def fit(self, rows: ValidationRows, terms: Tensor, offset: Tensor, law: type[NoiseLaw]) -> Fit:
        """θ, the law, θ under that law, and the law again.

        The Gaussian NLL lets a few large residuals set θ, which leaves the narrowest intervals too narrow.
        """
        residuals = rows.target - rows.output.double()

        def with_law(theta: Tensor) -> tuple[Tensor, NoiseLaw]:
            noise, factor = law.fit(residuals / ((theta[:, None] * terms).sum(0) + offset).sqrt())
            return theta * factor, noise

        theta, noise = with_law(self.fit_weights(rows, terms, offset, False))
        if noise.is_gaussian or rows.own_noise is not None:
            return theta, noise
        return with_law(weights.refit_variance_weights(theta, terms, residuals, offset, noise))

    def predict(self, fitted: "Calibration", layout: Any, mean: Tensor, added: Tensor, **shared: Any) -> Any:
        shared |= {"_constant": fitted.baseline, "_noise": fitted.noise, "_positional": layout.positional}
        return RegressionPrediction(mean, added + fitted.constant.to(added.dtype), added, **shared)


class Binary(Task):
    """One logit for each label. Each is softened by its own variance, and all share θ."""

    prediction_type, metrics = ClassPrediction, ("nll", "brier", "ece")
    has_classes = True

    def targets(self, target: Tensor, shape: torch.Size, class_axis: int | None) -> Tensor:
        return targets.class_labels(target, shape, class_axis)

    def check_labels(self, target: Tensor, channels: int) -> None:
        targets.checked_labels(target, channels if self.exclusive else 2)

    def labelled(self, target: Tensor, positional: bool) -> Tensor:
        return (target != IGNORED).any(-1)

    def nll(self, output: Tensor, target: Tensor, total: Tensor, robust: bool = False) -> Tensor:
        return weights.class_nll(output / self.pooled(total).sqrt(), target, not self.exclusive)

    def skill(self, output: Tensor, target: Tensor) -> tuple[float, str]:
        return skill.of_labels(output, target, not self.exclusive)

    def fit_weights(self, rows: ValidationRows, terms: Tensor, offset: Tensor, robust: bool) -> Tensor:
        # The fit starts at a temperature of 1. A method that regresses on one-hot targets, and so has a noise
        # of its own, gives scores that are far smaller than logits.
        logits = rows.output.double()
        unit = 1.0 if rows.own_noise is None else max(float(logits.square().mean()), 1e-300) / 8
        scaled = logits / math.sqrt(unit), rows.target, offset / unit
        return unit * weights.fit_temperature_weights(terms, *scaled, not self.exclusive)

    def predict(self, fitted: "Calibration", layout: Any, mean: Tensor, added: Tensor, **shared: Any) -> Any:
        temperature = (fitted.constant.to(added.dtype) + self.pooled(added, layout.class_axis)).sqrt()
        shared |= {
            "_constant": fitted.baseline.sqrt(),
            "_class_axis": layout.class_axis,
            "_link": layout.link,
        }
        variance = added / PROBIT
        return ClassPrediction(mean, variance, variance, _temperature=temperature, **shared)


class Classification(Binary):
    """One class out of several. All logits are divided by one number, which keeps the winner."""

    exclusive = True

    def channel_axis(self, output: Tensor, target: Tensor, last_layer: int | None) -> int | None:
        one_hot = [last_layer or 1] if target.shape == output.shape and output[0].numel() > 1 else []
        if not (axes := _class_axes(output, target) or one_hot):
            raise GAPAError(
                f"The model's output has shape {tuple(output.shape)} and the targets {tuple(target.shape)}. "
                'Pass class indices and a logit for each class or, for one logit, task="binary".'
            )
        return last_layer if last_layer in axes else axes[0]

    def pooled(self, variance: Tensor, class_axis: int | None = -1) -> Tensor:
        return variance.mean(class_axis, keepdim=True)


TaskName = Literal["regression", "classification", "binary"]
TASKS: dict[str, Task] = {"regression": Regression(), "classification": Classification(), "binary": Binary()}


def task_of(prediction: Prediction) -> Task:
    return next(task for task in TASKS.values() if isinstance(prediction, task.prediction_type))


def infer_task(output: Tensor, target: Tensor) -> str:
    if _class_axes(output, target) and not target.is_floating_point():
        return "classification"
    if _class_axes(output, target) and (target == target.round()).all():
        raise GAPAError(
            'The targets are whole floats, one for each row. For classes pass task="classification"; '
            "otherwise pick the output that predicts them with output=."
        )
    target = aligned(target, output.shape)
    labels = target if target.dtype is torch.bool else target[target.double() != IGNORED]
    labels = labels[labels != UNLABELLED_PIXEL] if target.ndim > 2 else labels
    if not ((labels == 0) | (labels == 1)).all():
        return "regression"
    one_hot = any(target.shape[axis] > 1 and is_one_hot(target, axis) for axis in range(1, target.ndim))
    if target.is_floating_point() or one_hot:
        raise GAPAError(
            'The targets are all 0 or 1, so the task is ambiguous. Pass task="binary" for one logit per '
            'label, task="classification" for one-hot classes, or task="regression".'
        )
    return "binary"


def _class_axes(output: Tensor, target: Tensor) -> list[int]:
    axes = [axis for axis in range(1, output.ndim) if output.shape[axis] > 1]
    return [a for a in axes if targets.same_but_for_ones(targets.without_axis(output.shape, a), target.shape)]


def _squared_residuals(rows: ValidationRows) -> Tensor:
    # A perfect fit is still only as exact as the output's rounding.
    output = rows.output.double()
    rounding = torch.finfo(torch.float64).eps ** 0.5 * output.abs().mean(0).clamp_min(1e-10)
    return (rows.target - output).square() + rounding.square()
