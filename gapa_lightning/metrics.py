"""Scores of predictions, as torchmetrics. Each takes `update(prediction, target)`.

They are means over every output of every example, in the target's units. Ignored labels, and targets
of NaN, do not count. A third argument gives each example a weight.
"""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_auroc
from torchmetrics.utilities import dim_zero_cat

from gapa_lightning.compat.torch import KeepsPrecision
from gapa_lightning.core.conformal import check_level
from gapa_lightning.core.prediction import ClassPrediction, Prediction, RegressionPrediction
from gapa_lightning.core.targets import aligned
from gapa_lightning.errors import GAPAError, check_choice

__all__ = ["CQM", "CRPS", "ECE", "NLL", "Accuracy", "Brier", "Coverage", "IntervalWidth", "UnfamiliarAUROC"]


class _Mean(KeepsPrecision):
    """The mean of `_values` over the labelled targets, summed in float64 and across ranks."""

    full_state_update = False
    higher_is_better: bool | None = False
    total: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("total", torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def _values(self, prediction: Any, target: Tensor) -> Tensor:
        raise NotImplementedError

    def update(self, prediction: Prediction, target: Tensor, weight: Tensor | None = None) -> None:
        values = self._values(prediction, target).reshape(-1, *self.total.shape)
        labelled = prediction._labelled(target).flatten()
        weight = self.count.new_ones(1) if weight is None else weight.to(self.count).flatten()
        weight = weight.to(values.device).repeat_interleave(len(values) // len(weight))
        counted = labelled & (weight > 0)
        self.total += (values[counted].double() * weight[counted].view(-1, *[1] * self.total.ndim)).sum(0)
        self.count += weight[counted].sum()

    def compute(self) -> Tensor:
        return self.total / self.count


class NLL(_Mean):
    """Negative log likelihood in nats, for regression or classes. Lower is better.

    `update(prediction, target)` takes targets shaped like `prediction.mean`. The result is one number.

    Args:
        shape: The shape of the running sum, which other metrics need. Leave it out.
        **kwargs: Those of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> prediction = gl.RegressionPrediction(torch.zeros(2), torch.ones(2), torch.zeros(2))
        >>> from gapa_lightning.metrics import NLL
        >>> round(float(NLL()(prediction, torch.tensor([0.0, 2.0]))), 3)
        1.919
    """

    def _values(self, prediction: Any, target: Tensor) -> Tensor:
        return -prediction.log_prob(target)


class CRPS(_Mean):
    """Continuous ranked probability score, for regression, in the target's units. Lower is better.

    `update(prediction, target)` takes targets shaped like `prediction.mean`. The result is one number.

    Args:
        shape: The shape of the running sum, which other metrics need. Leave it out.
        **kwargs: Those of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> prediction = gl.RegressionPrediction(torch.zeros(2), torch.ones(2), torch.zeros(2))
        >>> from gapa_lightning.metrics import CRPS
        >>> round(float(CRPS()(prediction, torch.tensor([0.0, 2.0]))), 3)
        0.843
    """

    def _values(self, prediction: RegressionPrediction, target: Tensor) -> Tensor:
        return prediction.crps(target)


class CQM(_Mean):
    """Error of coverage, for regression: `0.1 Σ |coverage(k/10) - k/10|` for `k = 1 … 9`. 0 is ideal.

    `update(prediction, target)` takes targets shaped like `prediction.mean`. The result is one number.

    Args:
        **kwargs: Those of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> prediction = gl.RegressionPrediction(torch.zeros(2), torch.ones(2), torch.zeros(2))
        >>> from gapa_lightning.metrics import CQM
        >>> round(float(CQM()(prediction, torch.tensor([0.0, 2.0]))), 3)
        0.2
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__((9,), **kwargs)

    @property
    def _levels(self) -> Tensor:
        return torch.arange(1, 10, dtype=torch.float64, device=self.device) / 10

    def _values(self, prediction: RegressionPrediction, target: Tensor) -> Tensor:
        return prediction._needed(target)[..., None] <= self._levels

    def compute(self) -> Tensor:
        return 0.1 * (super().compute() - self._levels).abs().sum()


class _AtLevel(_Mean):
    higher_is_better = None

    def __init__(self, level: float = 0.9, *, conformal: bool = False, **kwargs: Any) -> None:
        check_level(level)
        super().__init__(**kwargs)
        self.level, self.conformal = level, conformal


class Coverage(_AtLevel):
    """The share of regression targets inside the central interval. It should be near `level`.

    `update(prediction, target)` takes targets shaped like `prediction.mean`. The result is one number.

    Args:
        level: The probability of the interval.
        conformal: Score the conformal interval.
        **kwargs: Those of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> prediction = gl.RegressionPrediction(torch.zeros(2), torch.ones(2), torch.zeros(2))
        >>> from gapa_lightning.metrics import Coverage
        >>> round(float(Coverage()(prediction, torch.tensor([0.0, 2.0]))), 3)
        0.5
    """

    def _values(self, prediction: RegressionPrediction, target: Tensor) -> Tensor:
        lower, upper = prediction.interval(self.level, self.conformal)
        target = aligned(target, lower.shape)
        return (lower <= target) & (target <= upper)


class IntervalWidth(_AtLevel):
    """The mean width of the central interval, in the target's units.

    `update(prediction, target)` takes targets shaped like `prediction.mean`. The result is one number.

    Args:
        level: The probability of the interval.
        conformal: Score the conformal interval.
        **kwargs: Those of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> prediction = gl.RegressionPrediction(torch.zeros(2), torch.ones(2), torch.zeros(2))
        >>> from gapa_lightning.metrics import IntervalWidth
        >>> round(float(IntervalWidth()(prediction, torch.tensor([0.0, 2.0]))), 3)
        3.29
    """

    def _values(self, prediction: RegressionPrediction, target: Tensor) -> Tensor:
        lower, upper = prediction.interval(self.level, self.conformal)
        return upper - lower


class Accuracy(_Mean):
    """The share of labels that are the most probable class. It needs no calibrated probabilities.

    `update(prediction, target)` takes class indices, or 0 and 1 for a binary task. The result is one number.

    Args:
        shape: The shape of the running sum, which other metrics need. Leave it out.
        **kwargs: Those of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = (x[:, 0] + 0.3 * torch.randn(400) > 0).long()
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> from gapa_lightning.metrics import Accuracy
        >>> float(Accuracy()(prediction, target)) > 0.8
        True
    """

    higher_is_better = True

    def _values(self, prediction: ClassPrediction, target: Tensor) -> Tensor:
        labels, axis = prediction._labels(target), prediction._class_axis
        return prediction._chosen.unsqueeze(axis or -1) == labels


class Brier(_Mean):
    """Squared error of the probabilities, summed over classes; with one logit per label, `(p - y)²`.

    `update(prediction, target)` takes class indices, or 0 and 1 for a binary task. The result is one number.

    Args:
        shape: The shape of the running sum, which other metrics need. Leave it out.
        **kwargs: Those of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = (x[:, 0] + 0.3 * torch.randn(400) > 0).long()
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> from gapa_lightning.metrics import Brier
        >>> float(Brier()(prediction, target)) < 0.3
        True
    """

    def _values(self, prediction: ClassPrediction, target: Tensor) -> Tensor:
        log_probs, labels = _flattened(prediction, target)
        errors = (log_probs.exp() - torch.nn.functional.one_hot(labels, log_probs.shape[1])).square()
        return errors[:, 1] if prediction._class_axis is None else errors.sum(1)


class ECE(_Mean):
    """Expected calibration error of the predicted class, in 15 equal bins of confidence.

    It keeps one sum for each bin, where torchmetrics' own keeps every prediction.

    `update(prediction, target)` takes class indices, or 0 and 1 for a binary task. The result is one number.

    Args:
        **kwargs: Those of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = (x[:, 0] + 0.3 * torch.randn(400) > 0).long()
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> from gapa_lightning.metrics import ECE
        >>> float(ECE()(prediction, target)) < 0.15
        True
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__((15,), **kwargs)

    def _values(self, prediction: ClassPrediction, target: Tensor) -> Tensor:
        log_probs, labels = _flattened(prediction, target)
        confidence, chosen = log_probs.exp().max(1)
        bins = len(self.total)
        inside = (confidence * bins).floor().clamp_max(bins - 1)[:, None] == torch.arange(bins).to(labels)
        return inside * (confidence - (chosen == labels).to(confidence))[:, None]

    def compute(self) -> Tensor:
        return super().compute().abs().sum()


class UnfamiliarAUROC(KeepsPrecision):
    """How well a score tells unfamiliar inputs from familiar ones: 0.5 is chance, and 1 is perfect.

    Call `update(prediction, unfamiliar=False)` for one set, and with `unfamiliar=True` for the other.

    Args:
        score: "novelty", or a classifier's "entropy".
        **kwargs: Those of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = x[:, 0] + 0.1 * torch.randn(400)
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> from gapa_lightning.metrics import UnfamiliarAUROC
        >>> metric = UnfamiliarAUROC()
        >>> metric.update(prediction, unfamiliar=False)
        >>> metric.update(gp(x[300:] + 10), unfamiliar=True)
        >>> float(metric.compute()) > 0.95
        True
    """

    full_state_update = False
    higher_is_better = True
    scores: list[Tensor]
    labels: list[Tensor]

    def __init__(self, score: str = "novelty", **kwargs: Any) -> None:
        check_choice("score", score, ("novelty", "entropy"))
        super().__init__(**kwargs)
        self.score = score
        self.add_state("scores", [], dist_reduce_fx="cat")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, prediction: Prediction, unfamiliar: bool) -> None:
        scores = torch.atleast_1d(getattr(prediction, self.score))
        self.scores.append(scores.reshape(len(scores), -1).double().mean(1))
        self.labels.append(torch.full((len(scores),), int(unfamiliar), device=scores.device))

    def compute(self) -> Tensor:
        labels = dim_zero_cat(self.labels)
        if len(labels.unique()) < 2:
            raise GAPAError("AUROC needs both sets. Update it with unfamiliar=False and unfamiliar=True.")
        return binary_auroc(dim_zero_cat(self.scores), labels)


# By the names under which they are logged.
LOGGED: dict[str, type[Metric]] = {m.__name__.lower(): m for m in (NLL, CRPS, CQM, Accuracy, Brier, ECE)}
LOGGED |= {"coverage90": Coverage, "width90": IntervalWidth}


def metrics_for(prediction: Prediction) -> dict[str, Metric]:
    """Whatever the prediction can be scored by. A name that ends in `_constant` is for its baseline."""
    kinds = {name: LOGGED[name.removesuffix("_constant")] for name in prediction._metrics}
    return {name: kind(sync_on_compute=False).to(prediction.mean.device) for name, kind in kinds.items()}


def _flattened(prediction: ClassPrediction, target: Tensor) -> tuple[Tensor, Tensor]:
    """Log probabilities `(labels, outcomes)` and the labels. Ignored ones are 0 until `update` drops them."""
    log_probs = prediction._log_probs.movedim(prediction._class_axis or -1, -1)
    return log_probs.reshape(-1, log_probs.shape[-1]), prediction._labels(target).flatten().clamp_min(0)
