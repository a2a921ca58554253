"""The tasks whose outputs are logits."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.compat.lightning import rank_zero_info
from gapa_lightning.core import skill, targets, weights
from gapa_lightning.core.conformal import ClassScores
from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.prediction import ClassPrediction
from gapa_lightning.core.rates import rates_are_off
from gapa_lightning.core.targets import IGNORED
from gapa_lightning.core.tasks.base import OutputBatch, Request, Task
from gapa_lightning.errors import GAPAError, GAPAWarning

# The probit rule: a logit of variance v is softened by √(1 + πv/8).
PROBIT = math.pi / 8


class Binary(Task, name="binary"):
    """One logit for each label. Each is softened by its own variance, and all share θ."""

    prediction_type = ClassPrediction
    metrics = ("nll", "brier", "ece")
    has_classes = True

    def targets(self, target: Tensor, shape: torch.Size, class_axis: int | None) -> Tensor:
        return targets.class_labels(target, shape, class_axis)

    def check_labels(self, target: Tensor, channels: int) -> None:
        targets.checked_labels(target, channels if self.exclusive else 2)

    def labelled(self, target: Tensor, positional: bool) -> Tensor:
        return (target != IGNORED).any(-1)

    def nll(self, output: Tensor, target: Tensor, total: Tensor, robust: bool = False) -> Tensor:
        return weights.class_nll(
            weights.finite_logits(output) / self.pooled(total).sqrt(), target, not self.exclusive
        )

    def skill(self, rows: ValidationRows) -> tuple[float, str]:
        if rows.log_counts is None or rows.classes is None:
            return skill.of_labels(rows.output, rows.target, not self.exclusive)
        known = rows.target[:, 0] != IGNORED
        return skill.of_bins(rows.output[known], rows.log_counts[known], rows.classes[known, 0])

    def row_nll(self, rows: ValidationRows, total: Tensor, robust: bool) -> Tensor:
        if rows.log_counts is None:
            return super().row_nll(rows, total, robust)
        return weights.class_nll(rows.output / total.sqrt() + rows.log_counts, rows.target, False)

    def check_request(self, request: Request, channels: int) -> None:
        if request.bounds not in (None, (None, None)):
            raise GAPAError("bounds is for a regression, and this is a classifier. Leave it out.")
        if request.missing:
            raise GAPAError(f"missing is for a regression. Mark a label to ignore with {IGNORED}.")

    def screened(self, rows: ValidationRows, *, warn: bool = False) -> ValidationRows:
        """A label that the model's mask rules out would flatten every probability."""
        logits, labels = rows.output, rows.target
        own = logits.gather(1, labels.clamp_min(0)) if self.exclusive else logits * (2 * labels - 1)
        ruled_out = (own <= -weights.MASKED) & (labels != IGNORED)
        if warn and ruled_out.any():
            warnings.warn(
                f"In {int(ruled_out.sum())} validation rows the model's mask rules out the true class. They "
                "were left out, and such rows get a probability of zero. Correct the labels or the mask.",
                GAPAWarning,
                stacklevel=2,
            )
        return replace(rows, target=labels.masked_fill(ruled_out, IGNORED))

    def fit_weights(self, rows: ValidationRows, terms: Tensor, offset: Tensor, robust: bool) -> Tensor:
        return self._fit(rows, terms, offset, None)[0]

    def fit(
        self, rows: ValidationRows, terms: Tensor, offset: Tensor, request: Request
    ) -> tuple[Tensor, dict[str, Any]]:
        earlier, zeros = request.earlier, terms.new_zeros(rows.output.shape[1])
        start = zeros if request.class_offsets else None
        if request.class_offsets is not False and earlier is not None and earlier.offsets is not None:
            start = earlier.offsets
        # A repair's few rows can tell the temperature's size, but not its terms.
        known = 1 if earlier is None else earlier.weights[: len(terms)]
        terms = terms if earlier is None else (terms * earlier.weights[: len(terms), None, None]).sum(0, True)
        theta, offsets = self._fit(rows, terms, offset, start)
        if request.class_offsets is None and start is None and rows.log_counts is None:
            temperature = ((theta[:, None, None] * terms).sum(0) + offset).sqrt()
            if rates_are_off(weights.finite_logits(rows.output) / temperature, rows.target, self.exclusive):
                theta, offsets = self._fit(rows, terms, offset, zeros)
                if not request.quiet:
                    rank_zero_info(
                        "GAPA: the classes' rates differ from their probabilities, as after training with "
                        "class weights, so each class gets an offset, unless class_offsets=False."
                    )
        return theta * known, {"offsets": offsets, "class_offsets": request.class_offsets}

    def _fit(
        self, rows: ValidationRows, terms: Tensor, offset: Tensor, offsets: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        # The fit starts at a temperature of 1. A method that regresses on one-hot targets, and so has a noise
        # of its own, gives scores that are far smaller than logits.
        logits = weights.finite_logits(rows.output.double())
        unit = 1.0 if rows.own_noise is None else max(float(logits.square().mean()), 1e-300) / 8
        scaled = logits / math.sqrt(unit), rows.target, offset / unit
        theta, offsets = weights.fit_temperature_weights(
            terms, *scaled, not self.exclusive, offsets, rows.log_counts
        )
        return unit * theta, offsets

    def from_reserved(self, prediction: Any, rows: ValidationRows, shape: list[int]) -> dict[str, Any]:
        target = rows.target
        classes = (
            (target if rows.classes is None else rows.classes)[:, 0]
            if self.exclusive
            else target + 2 * torch.arange(target.shape[1])
        )
        shape = shape if self.exclusive else [*shape, 2]
        return {"class_scores": ClassScores.from_scores(prediction._nonconformity(target), classes, shape)}

    def predict(self, fitted: Calibration, batch: OutputBatch, **shared: Any) -> Any:
        total, added = batch.seen.total, batch.added
        if batch.floor is not None:
            total, added = total + batch.floor, added + batch.floor
        shared |= {"_constant": fitted.baseline.sqrt(), "_class_axis": batch.class_axis, "_link": batch.link}
        shared |= {"_offsets": fitted.offsets, "_class_scores": fitted.class_scores}
        shared |= {"_acceptance": fitted.acceptance}
        variance = added / PROBIT
        return ClassPrediction(batch.seen.mean, variance, variance, _temperature=total.sqrt(), **shared)


class Classification(Binary, name="classification"):
    """One class out of several. All logits are divided by one number, which keeps the winner."""

    exclusive = True

    def channel_axis(self, output: Tensor, target: Tensor, last_layer: int | None) -> int | None:
        one_hot = [last_layer or 1] if target.shape == output.shape and output[0].numel() > 1 else []
        if not (axes := class_axes(output, target) or one_hot):
            raise GAPAError(
                f"The model's output has shape {tuple(output.shape)} and the targets {tuple(target.shape)}. "
                'Pass class indices and a logit for each class or, for one logit, task="binary".'
            )
        return last_layer if last_layer in axes else axes[0]

    def pooled(self, variance: Tensor, class_axis: int | None = -1) -> Tensor:
        return variance.mean(class_axis, keepdim=True)


def class_axes(output: Tensor, target: Tensor) -> list[int]:
    axes = [axis for axis in range(1, output.ndim) if output.shape[axis] > 1]
    return [a for a in axes if targets.same_but_for_ones(targets.without_axis(output.shape, a), target.shape)]
