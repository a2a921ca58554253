"""What every method returns. Tensors have the shape of the model's output, in the model's own units."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.calibration.conformal import Conformal, check_level
from gapa_lightning.calibration.links import logits_behind
from gapa_lightning.calibration.noise import GAUSSIAN, NoiseLaw
from gapa_lightning.errors import GAPAError
from gapa_lightning.loading.targets import IGNORED, aligned, class_labels
from gapa_lightning.storage.records import Record

_NEEDS_VALIDATION = "Fit again with validation data."


class Prediction(Record, schema="prediction"):
    """A batch of predictions, and the base of `RegressionPrediction` and `ClassPrediction`.

    `prediction[rows]` selects examples with a slice, a mask or indices. `.to(device)` moves them.

    Args:
        mean: The model's output, `(batch, ...)`. For a classifier, its logits or its own probabilities.
        variance: The variance of a new observation, shaped like `mean`. For a classifier, that of the logits.
        epistemic: The part of `variance` that comes from the GPs, shaped like `mean`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = x[:, 0] + 0.1 * torch.randn(400)
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> isinstance(prediction, gl.Prediction)
        True
        >>> prediction[prediction.novelty.argsort()[-3:]].mean.shape  # the three most unfamiliar rows
        torch.Size([3])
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
        """For each example, the share of validation inputs that lie closer to the training data, `(batch,)`.

        It is spread evenly from 0 to 1 for familiar inputs, and is near 1 for unfamiliar ones.
        """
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

    @staticmethod
    def _joined(parts: Sequence["Prediction"]) -> Any:
        """All examples of several batches. Those with fewer positions are filled up with NaN."""
        values: dict[str, Any] = {}
        for name in parts[0]._per_example:
            if getattr(parts[0], name) is not None:
                values[name] = _padded_cat([getattr(part, name) for part in parts])
        return dataclasses.replace(parts[0], **values)

    def _exported(self, level: float) -> dict[str, Tensor]:
        return {"mean": self.mean, "variance": self.variance}

    def _threshold(self, level: float) -> Tensor:
        if self._conformal is None:
            raise GAPAError(f"Conformal prediction was not fitted. {_NEEDS_VALIDATION}")
        return self._conformal.threshold(level)

    def _fitted_constant(self) -> Tensor:
        if self._constant is None:
            raise GAPAError(f"The baseline was not fitted. {_NEEDS_VALIDATION}")
        return self._constant.to(self.variance.dtype)


class RegressionPrediction(Prediction, schema="regression prediction"):
    """A distribution for each output, in the model's units and with the shape of the fitted noise law.

    Built by hand, it is Gaussian. Every result has the shape of `mean`. A target `y` is one number, or has
    that shape, give or take axes of size 1.

    Args:
        mean: The model's output, `(batch, ...)`.
        variance: The variance of a new observation, shaped like `mean`.
        epistemic: The part of `variance` that comes from the GPs.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> prediction = gl.RegressionPrediction(torch.tensor([10.0]), torch.tensor([4.0]), torch.zeros(1))
        >>> prediction.interval(0.95)
        (tensor([6.0801]), tensor([13.9199]))
        >>> prediction.cdf(10), prediction.quantile(0.5), prediction.std
        (tensor([0.5000]), tensor([10.]), tensor([2.]))
        >>> prediction.log_prob(12), prediction.crps(12)
        (tensor([-2.1121]), tensor([1.2049]))
    """

    _noise: NoiseLaw | None = field(default=None, repr=False, kw_only=True)
    # Whether the output runs along tokens or pixels.
    _positional: bool = field(default=False, repr=False, kw_only=True)

    @property
    def std(self) -> Tensor:
        """The standard deviation of a new observation: the root of `variance`."""
        return self.variance.sqrt()

    @property
    def baseline(self) -> "RegressionPrediction":
        """The same mean with a constant Gaussian variance, fitted on validation rows."""
        variance = self._fitted_constant().expand_as(self.variance)
        return RegressionPrediction(self.mean, variance, 0 * variance, _positional=self._positional)

    def log_prob(self, y: Tensor | float) -> Tensor:
        """The log density of the targets `y`, in nats."""
        return (self._law.log_prob(self._standardised(y)) - self.std.log()).to(self.variance.dtype)

    def cdf(self, y: Tensor | float) -> Tensor:
        """The probability that a new observation is at most `y`."""
        return self._law.cdf(self._standardised(y)).to(self.variance.dtype)

    def crps(self, y: Tensor | float) -> Tensor:
        """The continuous ranked probability score of the targets `y`, in their units. Lower is better."""
        return (self._law.crps(self._standardised(y)) * self.std).to(self.variance.dtype)

    def quantile(self, q: Tensor | float) -> Tensor:
        """The value with probability `q` below it. `q` is a number, or shaped like `mean`."""
        levels = torch.as_tensor(q, dtype=torch.float64)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise GAPAError("A quantile's level lies between 0 and 1. For the median, pass 0.5.")
        return self._in_units(self._law.quantile(self._like_mean(levels)))

    def interval(self, level: float, conformal: bool = False) -> tuple[Tensor, Tensor]:
        """The central interval that holds a new observation with probability `level`.

        Args:
            level: Between 0 and 1, such as 0.9.
            conformal: Size it on the reserved validation rows. It then covers with probability at least
                `level` even if the noise law is wrong, on average over examples like those rows.

        Returns:
            `(lower, upper)`, each shaped like `mean`.
        """
        check_level(level)
        if not conformal:
            lower, upper = self._law.central(level)
            return self._in_units(lower), self._in_units(upper)
        lower, upper = map(self._in_units, self._law.tails(-self._threshold(level)))
        rounding = 2 * torch.finfo(lower.dtype).eps * self.mean.abs()
        return lower - rounding, upper + rounding

    def _exported(self, level: float) -> dict[str, Tensor]:
        return super()._exported(level) | dict(zip(("lower", "upper"), self.interval(level), strict=True))

    def _labelled(self, y: Tensor) -> Tensor:
        """Which targets count. NaN never does, nor -100 for a token or a pixel."""
        y = self._like_mean(y)
        return ~y.isnan() & (y != IGNORED) if self._positional else ~y.isnan()

    def _nonconformity(self, y: Tensor) -> Tensor:
        return -self._law.log_tail(self._standardised(y))

    @property
    def _law(self) -> NoiseLaw:
        return self._noise or GAUSSIAN

    def _like_mean(self, values: Tensor | float) -> Tensor:
        values = torch.as_tensor(values, dtype=torch.float64, device=self.mean.device)
        return aligned(values, self.mean.shape) if values.ndim else values

    def _standardised(self, y: Tensor | float) -> Tensor:
        return (self._like_mean(y) - self.mean.double()) / self.std

    def _in_units(self, z: Tensor) -> Tensor:
        return self.mean + z.to(self.variance.dtype) * self.std


class ClassPrediction(Prediction, schema="class prediction"):
    """Calibrated class probabilities. The logits are divided by a positive number, which keeps the winner.

    Args:
        mean: The model's logits: `(batch, classes)`, with further axes for tokens or pixels. With
            `task="binary"`, one logit for each label. Where the network ends in a softmax or a sigmoid, it
            is still that output.
        variance: The variance of the logits, shaped like `mean`.
        epistemic: The part of `variance` that comes from the GPs.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = (x[:, 0] + 0.3 * torch.randn(400) > 0).long()
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> prediction.probs.shape, prediction.prediction_set(0.9).shape
        (torch.Size([100, 2]), torch.Size([100, 2]))
        >>> prediction.entropy.shape, prediction.log_prob(target).shape
        (torch.Size([100]), torch.Size([100]))
    """

    _temperature: Tensor | None = field(default=None, repr=False, kw_only=True)
    # Counted from the end. None means one logit for each label.
    _class_axis: int | None = field(default=-1, repr=False, kw_only=True)
    _link: str | None = field(default=None, repr=False, kw_only=True)

    _per_example: ClassVar[tuple[str, ...]] = (*Prediction._per_example, "_temperature")

    @property
    def probs(self) -> Tensor:
        """Each class's probability, shaped like `mean`. For a binary task, that the label is 1."""
        return self._softened.sigmoid() if self._class_axis is None else self._log_probs.exp()

    @property
    def entropy(self) -> Tensor:
        """The entropy in nats, shaped like `mean` without any class axis."""
        return torch.special.entr(self._log_probs.exp()).sum(self._class_axis or -1)

    @property
    def baseline(self) -> "ClassPrediction":
        """The same logits with one temperature, fitted on validation rows."""
        zero = torch.zeros_like(self.variance)
        temperature = self._fitted_constant().expand_as(zero)
        shared: Any = {"_class_axis": self._class_axis, "_link": self._link}
        return ClassPrediction(self.mean, zero, zero, _temperature=temperature, **shared)

    def log_prob(self, y: Tensor) -> Tensor:
        """The log probability of each label in `y`, shaped like `entropy`. NaN for the label -100."""
        labels, axis = self._labels(y), self._class_axis or -1
        chosen = self._log_probs.gather(axis, labels.clamp_min(0))
        return chosen.masked_fill(labels == IGNORED, math.nan).squeeze(axis)

    def prediction_set(self, level: float) -> Tensor:
        """The classes that cannot be ruled out, by conformal prediction.

        Args:
            level: The set holds the true class with at least this probability, on average.

        Returns:
            A boolean mask shaped like `probs`. For a binary task it has a further last axis, for the outcomes
            0 and 1.
        """
        threshold = self._threshold(level)
        return -self._log_probs <= (threshold[..., None] if self._class_axis is None else threshold)

    def _nonconformity(self, y: Tensor) -> Tensor:
        return -self.log_prob(y)

    def _exported(self, level: float) -> dict[str, Tensor]:
        return super()._exported(level) | {"probs": self.probs}

    def _labels(self, y: Tensor) -> Tensor:
        """Indices into `_log_probs` along its axis of outcomes."""
        labels = class_labels(torch.as_tensor(y, device=self.mean.device), self.mean.shape, self._class_axis)
        return labels[..., None] if self._class_axis is None else labels

    @property
    def _logits(self) -> Tensor:
        return logits_behind(self.mean, self._link)

    @property
    def _softened(self) -> Tensor:
        if self._temperature is None:
            raise GAPAError(f"Class probabilities were not calibrated. {_NEEDS_VALIDATION}")
        return self._logits.to(self._temperature.dtype) / self._temperature

    @property
    def _log_probs(self) -> Tensor:
        logits = self._softened
        if self._class_axis is None:
            return F.logsigmoid(torch.stack([-logits, logits], -1))
        return logits.log_softmax(self._class_axis)


def _padded_cat(tensors: list[Tensor]) -> Tensor:
    # A model's own squeeze() takes the batch axis from a batch of one.
    ndim = max(1, *(tensor.ndim for tensor in tensors))
    tensors = [tensor.reshape(*[1] * (ndim - tensor.ndim), *tensor.shape) for tensor in tensors]
    sizes = [max(tensor.shape[axis] for tensor in tensors) for axis in range(ndim)]
    pads = [[n for axis in range(ndim - 1, 0, -1) for n in (0, sizes[axis] - t.shape[axis])] for t in tensors]
    return torch.cat(
        [F.pad(t, pad, value=math.nan) if any(pad) else t for t, pad in zip(tensors, pads, strict=True)]
    )


# The task is known only at run time. To a type checker, a call's result has the methods of both kinds.
if TYPE_CHECKING:

    class AnyPrediction(RegressionPrediction, ClassPrediction): ...  # type: ignore[misc]
else:
    AnyPrediction = Prediction
