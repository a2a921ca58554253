"""Calibrated class probabilities."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import field
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.compat.lightning import rank_zero_warn
from gapa_lightning.core.acceptance import Acceptance
from gapa_lightning.core.conformal import ClassScores
from gapa_lightning.core.links import logits_behind
from gapa_lightning.core.prediction.base import NEEDS_REPAIR, NEEDS_VALIDATION, Prediction
from gapa_lightning.core.prediction.columns import Columns, class_column, number_columns
from gapa_lightning.core.targets import IGNORED, class_labels
from gapa_lightning.errors import GAPAError


class ClassPrediction(Prediction, schema="class prediction"):
    """Calibrated class probabilities. The logits are divided by a positive number, which keeps the winner.

    Where the validation rows show that the classes' rates are off, each gets an offset, which may change it.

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
    _offsets: Tensor | None = field(default=None, repr=False, kw_only=True)
    _class_scores: ClassScores | None = field(default=None, repr=False, kw_only=True)
    _acceptance: Acceptance | None = field(default=None, repr=False, kw_only=True)

    _per_example: ClassVar[tuple[str, ...]] = (*Prediction._per_example, "_temperature")

    @property
    def probs(self) -> Tensor:
        """Each class's probability, shaped like `mean`. For a binary task, that the label is 1."""
        return (
            self._softened.sigmoid() if self._class_axis is None else self._softened.softmax(self._class_axis)
        )

    @property
    def entropy(self) -> Tensor:
        """The entropy in nats, shaped like `mean` without any class axis."""
        return torch.special.entr(self._log_probs.exp()).sum(self._class_axis or -1)

    @property
    def baseline(self) -> "ClassPrediction":
        """The same logits with one temperature, fitted on validation rows."""
        temperature = self._fitted_constant().expand_as(self.mean)
        zero = temperature.new_zeros(()).expand_as(temperature)
        shared: Any = {"_class_axis": self._class_axis, "_link": self._link}
        return ClassPrediction(self.mean, zero, zero, _temperature=temperature, **shared)

    def log_prob(self, y: Tensor) -> Tensor:
        """The log probability of each label in `y`, shaped like `entropy`. NaN for the label -100."""
        labels, axis = self._labels(y), self._class_axis or -1
        chosen = self._log_probs.gather(axis, labels.clamp_min(0))
        return chosen.masked_fill(labels == IGNORED, math.nan).squeeze(axis)

    def prediction_set(self, level: float, *, by_class: bool = False) -> Tensor:
        """The classes that cannot be ruled out, by conformal prediction. The most probable is always one.

        Args:
            level: The set holds the true class with at least this probability, on average.
            by_class: Make that hold for each true class, so that a rare one is not sacrificed. A class with
                too few reserved rows is then always in the set.

        Returns:
            A boolean mask shaped like `probs`. For a binary task it has a further last axis, for the outcomes
            0 and 1: `probs` of `(batch, 1, height, width)` gives `(batch, 1, height, width, 2)`.
        """
        if by_class and self._conformal is not None:
            if self._class_scores is None:
                raise GAPAError(f"The reserved rows' classes were not kept. {NEEDS_REPAIR}")
            threshold = self._class_scores.thresholds(level)
        else:
            threshold = self._threshold(level)
            threshold = threshold[..., None] if self._class_axis is None else threshold
        axis = self._class_axis or -1
        return (-self._log_probs <= threshold).scatter(axis, self._chosen.unsqueeze(axis), True)

    def accept(self, risk: float) -> Tensor:
        """The rows that can go through without review. The reserved validation rows decide how many.

        Args:
            risk: Among accepted rows the most probable class is wrong in at most this share, such as 0.05,
                with 90% confidence. That holds for rows like the validation rows.

        Returns:
            A boolean mask shaped like `entropy`. If the reserved rows cannot support the risk it is all
            False, and a warning says how many rows that would need.
        """
        if self._acceptance is None:
            remedy = NEEDS_VALIDATION if self._conformal is None else NEEDS_REPAIR
            raise GAPAError(f"The reserved rows' errors were not counted. {remedy}")
        return self._doubt <= self._acceptance.cut(risk)

    @property
    def _doubt(self) -> Tensor:
        return -self._log_probs.amax(self._class_axis or -1)

    def _nonconformity(self, y: Tensor) -> Tensor:
        return -self.log_prob(y)

    def _labelled(self, y: Tensor) -> Tensor:
        return self._labels(y).squeeze(self._class_axis or -1) != IGNORED

    @property
    def _metrics(self) -> list[str]:
        calibrated = [] if self._temperature is None else self._and_baseline(["nll", "brier", "ece"])
        return ["accuracy", *calibrated]

    def _columns(
        self, level: float, conformal: bool, targets: list[str] | None, classes: list[str] | None
    ) -> Columns:
        chosen, axis = self._chosen, self._class_axis
        columns = class_column(chosen, classes) if classes and axis else number_columns({"class": chosen})
        if self._temperature is None:
            rank_zero_warn("Only the class is written. For probabilities and sets, fit with validation data.")
            return columns
        columns |= number_columns({"probability": self.probs}, classes if axis else None)
        try:
            sets = self.prediction_set(level).movedim(axis or -1, -1).cpu().numpy()
        except GAPAError as error:
            rank_zero_warn(f"No prediction set is written. {error}")
            return columns
        names = np.array(classes or [str(number) for number in range(sets.shape[-1])], object)
        places = sets.reshape(len(sets), -1, len(names)).swapaxes(0, 1)
        for place, masks in enumerate(places):
            name = "prediction_set" if len(places) == 1 else f"prediction_set_{place}"
            columns[name] = np.array([" | ".join(names[mask]) for mask in masks], object)
        return columns

    def _outcomes(self, y: Tensor, level: float, levels: Sequence[float]) -> dict[str, Tensor]:
        axis = self._class_axis or -1
        columns = {"target": self._labels(y).squeeze(axis), "chosen": self._chosen}
        if self._temperature is None:
            return columns
        columns["confidence"] = self._log_probs.amax(axis).exp()
        columns["doubt"] = 1 - columns["confidence"]
        if self._constant is not None:
            columns["confidence_constant"] = self.baseline._log_probs.amax(axis).exp()
        scores, right = self._nonconformity(y), columns["target"] == columns["chosen"]
        # The first level that the reserved rows cannot support ends the loop.
        with suppress(GAPAError):
            for each in levels:
                inside = (scores <= self._threshold(each)) | right
                needed = columns.get("needed", torch.full_like(scores, math.inf, dtype=torch.float64))
                columns["needed"] = torch.where(inside, needed.clamp_max(each), needed)
                columns["reach"] = torch.full_like(needed, each)
                if each == level:
                    columns["set_size"] = self.prediction_set(level).sum(axis)
        return columns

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
    def _chosen(self) -> Tensor:
        """The most probable outcome, shaped like `entropy`. It needs no calibration."""
        logits = self._logits if self._offsets is None else self._softened
        return (logits > 0).long() if self._class_axis is None else logits.argmax(self._class_axis)

    @property
    def _softened(self) -> Tensor:
        if self._temperature is None:
            raise GAPAError(f"Class probabilities were not calibrated. {NEEDS_VALIDATION}")
        logits = self._logits.to(self._temperature.dtype) / self._temperature
        return logits if self._offsets is None else logits + self._offsets.to(logits.dtype)

    @property
    def _log_probs(self) -> Tensor:
        logits = self._softened
        if self._class_axis is None:
            return F.logsigmoid(torch.stack([-logits, logits], -1))
        return logits.log_softmax(self._class_axis)
