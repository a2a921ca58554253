"""What GAPA, the NNGP and Laplace each hand to the one calibration."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gapa_lightning.core.fitted import Calibration, Measurement
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.predicting import predict
from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.core.rows import Inputs


class Measured(NamedTuple):
    """What a method makes of one batch.

    Attributes:
        mean: The model's own result.
        output: The same with its batch axis and, for a classifier, as logits.
        marks: `(batch, *positions, width)`. Values by which an example is recognised in other data.
        unpadded: `(batch, positions)`, where some of the marks' positions may be padding.
    """

    mean: Tensor
    output: Tensor
    measurement: Measurement
    marks: Tensor
    unpadded: Tensor | None = None


class Method(ABC):
    """A method that has seen the training data, bound to its model. It is never stored.

    Attributes:
        device: Where its measurements are, and so where its calibration belongs.
        hashes: The smallest hashes of the training rows, from a `Tally`.
        extent: The lowest and highest training targets of a regression, `(2, channels)`.
        spread: The size of the training data in the distance's units. Given, the distance adds variance.
        own_noise: The noise variance `(channels,)`, where the method has fitted one itself.
        all_factors: Whether the factors are wanted even where a prediction can do without them.
    """

    layout: OutputLayout
    device: torch.device
    hashes: Tensor | None = None
    extent: Tensor | None = None
    spread: float | None = None
    own_noise: Tensor | None = None
    all_factors = False

    def running(self) -> AbstractContextManager[Any]:
        """What batches are read and measured in."""
        return torch.no_grad()

    @abstractmethod
    def measure(self, inputs: Inputs) -> Measured: ...

    def predict(self, calibration: Calibration, inputs: Inputs) -> AnyPrediction:
        with self.running():
            return self.predicted(calibration, self.measure(inputs), inputs)

    def predicted(self, calibration: Calibration, measured: Measured, inputs: Inputs) -> AnyPrediction:
        mean, measurement, raw = measured.mean, measured.measurement, measured.measurement.raw
        if mean.ndim < raw.ndim:
            # The model has squeezed a batch of one.
            measurement = measurement._replace(raw=raw.reshape(raw.shape[raw.ndim - mean.ndim :]))
        return predict(calibration, self.layout, mean, measurement, inputs=inputs)


def labelled_rows(layout: OutputLayout, target: Tensor, unpadded: Tensor | None) -> Tensor:
    """`(batch, positions)`: which rows of an arranged target are neither ignored nor padding."""
    known = layout.task.labelled(target, layout.positional)
    if not layout.positional or unpadded is None or unpadded.shape != known.shape:
        return known
    return known & unpadded
