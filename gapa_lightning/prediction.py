"""What every method returns. Tensors have the shape of the model's output, in the model's own units."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.conformal import Conformal, check_level
from gapa_lightning.errors import GAPAError
from gapa_lightning.noise import NoiseLaw
from gapa_lightning.records import Record
from gapa_lightning.targets import IGNORED, aligned, class_labels

_NEEDS_VALIDATION = "Fit again with validation data."


@dataclass(frozen=True, eq=False)
class Prediction(Record):
    """A batch of predictions. `prediction[rows]` selects examples and `.to(device)` moves them.

    Attributes:
        mean: The model's output; for a classifier, its logits.
        variance: The variance of a new observation; for a classifier, of the logits.
        epistemic: The part of `variance` that comes from the GPs.
    """

    mean: Tensor
    variance: Tensor
    epistemic: Tensor
    _novelty: Tensor | None = field(default=None, repr=False, kw_only=True)
    _conformal: Conformal | None = field(default=None, repr=False, kw_only=True)
    # The baseline's one fitted figure for each output: a variance, or a temperature.
    _constant: Tensor | None = field(default=None, repr=False, kw_only=True)

    _per_example: ClassVar[tuple[str, ...]] = ("mean", "variance", "epistemic", "_novelty")

    @property
    def novelty(self) -> Tensor:
        """For each example, the share of validation inputs that lie closer to the training data."""
        if self._novelty is None:
            raise GAPAError(
                "novelty was not fitted. It needs GAPA with joint=True, or an NNGP with validation data. "
                "LaplaceModule has none."
            )
        return self._novelty

    def __getitem__(self, rows: slice | Tensor) -> Self:
        values: dict[str, Any] = {name: getattr(self, name) for name in self._per_example}
        return dataclasses.replace(self, **{name: v[rows] for name, v in values.items() if v is not None})

    def _nonconformity(self, y: Tensor) -> Tensor:
        """The conformal score: larger for a worse prediction."""
        raise NotImplementedError

    def _threshold(self, level: float) -> Tensor:
        if self._conformal is None:
            raise GAPAError(f"Conformal prediction was not fitted. {_NEEDS_VALIDATION}")
        return self._conformal.threshold(level)

    def _fitted_constant(self) -> Tensor:
        if self._constant is None:
            raise GAPAError(f"The baseline was not fitted. {_NEEDS_VALIDATION}")
        return self._constant.to(self.variance.dtype)


@dataclass(frozen=True, eq=False)
class RegressionPrediction(Prediction):
    """A distribution for each output, with this mean and variance and the shape of the noise law."""

    _noise: NoiseLaw | None = field(default=None, repr=False, kw_only=True)
    # Whether the output runs along tokens or pixels.
    _positional: bool = field(default=False, repr=False, kw_only=True)

    @property
    def std(self) -> Tensor:
        return self.variance.sqrt()

    @property
    def baseline(self) -> "RegressionPrediction":
        """The same mean with a constant Gaussian variance, fitted on validation rows."""
        variance = self._fitted_constant().expand_as(self.variance)
        return RegressionPrediction(
            self.mean, variance, torch.zeros_like(variance), _positional=self._positional
        )

    def log_prob(self, y: Tensor | float) -> Tensor:
        return (self._law.log_prob(self._standardised(y)) - self.std.log()).to(self.variance.dtype)

    def cdf(self, y: Tensor | float) -> Tensor:
        return self._law.cdf(self._standardised(y)).to(self.variance.dtype)

    def crps(self, y: Tensor | float) -> Tensor:
        """The continuous ranked probability score, in the target's units."""
        return (self._law.crps(self._standardised(y)) * self.std).to(self.variance.dtype)

    def quantile(self, q: Tensor | float) -> Tensor:
        """`q` is one probability, or one for each output of each example."""
        levels = torch.as_tensor(q, dtype=torch.float64)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise GAPAError("A quantile's level lies between 0 and 1. For the median, pass 0.5.")
        return self._in_units(self._law.quantile(self._like_mean(levels)))

    def interval(self, level: float, conformal: bool = False) -> tuple[Tensor, Tensor]:
        """The central interval of this probability, as `(lower, upper)`.

        With `conformal=True` it is sized on the reserved validation rows, and so covers with probability
        at least `level`, on average over examples that are exchangeable with those rows.
        """
        check_level(level)
        if not conformal:
            lower, upper = self._law.central(level)
            return self._in_units(lower), self._in_units(upper)
        lower, upper = map(self._in_units, self._law.tails(-self._threshold(level)))
        rounding = 2 * torch.finfo(lower.dtype).eps * self.mean.abs()
        return lower - rounding, upper + rounding

    def _labelled(self, y: Tensor) -> Tensor | None:
        """Which targets count, where some may be marked as ignored."""
        return self._like_mean(y) != IGNORED if self._positional else None

    def _nonconformity(self, y: Tensor) -> Tensor:
        return -self._law.log_tail(self._standardised(y))

    @property
    def _law(self) -> NoiseLaw:
        return self._noise or NoiseLaw.gaussian(self.mean.device)

    def _like_mean(self, values: Tensor | float) -> Tensor:
        values = torch.as_tensor(values, dtype=torch.float64, device=self.mean.device)
        return aligned(values, self.mean.shape) if values.ndim else values

    def _standardised(self, y: Tensor | float) -> Tensor:
        return (self._like_mean(y) - self.mean.double()) / self.std

    def _in_units(self, z: Tensor) -> Tensor:
        return self.mean + z.to(self.variance.dtype) * self.std


@dataclass(frozen=True, eq=False)
class ClassPrediction(Prediction):
    """Class probabilities from the logits divided by a positive number, which keeps the winning class."""

    _temperature: Tensor | None = field(default=None, repr=False, kw_only=True)
    # Counted from the end. None means one logit for each label.
    _class_axis: int | None = field(default=-1, repr=False, kw_only=True)

    _per_example: ClassVar[tuple[str, ...]] = (*Prediction._per_example, "_temperature")

    @property
    def probs(self) -> Tensor:
        """The probability of each class; with one logit per label, that the label is 1."""
        return self._softened.sigmoid() if self._class_axis is None else self._log_probs.exp()

    @property
    def entropy(self) -> Tensor:
        """In nats, over the classes; with one logit per label, for each label."""
        return torch.special.entr(self._log_probs.exp()).sum(self._class_axis or -1)

    @property
    def baseline(self) -> "ClassPrediction":
        """The same logits with one temperature, fitted on validation rows."""
        zero = torch.zeros_like(self.variance)
        temperature = self._fitted_constant().expand_as(zero)
        return ClassPrediction(self.mean, zero, zero, _temperature=temperature, _class_axis=self._class_axis)

    def log_prob(self, y: Tensor) -> Tensor:
        """The log probability of each label, NaN where the label is ignored."""
        labels, axis = self._labels(y), self._class_axis or -1
        chosen = self._log_probs.gather(axis, labels.clamp_min(0))
        return chosen.masked_fill(labels == IGNORED, math.nan).squeeze(axis)

    def prediction_set(self, level: float) -> Tensor:
        """A mask over the classes that holds the true one with probability at least `level`, on average.

        With one logit per label, the mask has a further last axis for the outcomes 0 and 1.
        """
        threshold = self._threshold(level)
        return -self._log_probs <= (threshold[..., None] if self._class_axis is None else threshold)

    def _nonconformity(self, y: Tensor) -> Tensor:
        return -self.log_prob(y)

    def _labels(self, y: Tensor) -> Tensor:
        """Indices into `_log_probs` along its axis of outcomes."""
        labels = class_labels(torch.as_tensor(y, device=self.mean.device), self.mean.shape, self._class_axis)
        return labels[..., None] if self._class_axis is None else labels

    @property
    def _softened(self) -> Tensor:
        if self._temperature is None:
            raise GAPAError(f"Class probabilities were not calibrated. {_NEEDS_VALIDATION}")
        return self.mean.to(self._temperature.dtype) / self._temperature

    @property
    def _log_probs(self) -> Tensor:
        logits = self._softened
        if self._class_axis is None:
            return F.logsigmoid(torch.stack([-logits, logits], -1))
        return logits.log_softmax(self._class_axis)
