"""The NNGP as the pipeline sees it, and the user's labelled rows as the pipeline takes them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gapa_lightning.core.fitted import Calibration, Measurement
from gapa_lightning.core.predicting import predict
from gapa_lightning.core.prediction import Prediction
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.method import Measured, Method
from gapa_lightning.methods.nngp.predictor import LEAST_VARIANCE, Predictor
from gapa_lightning.methods.nngp.scaling import Pair, Scalers
from gapa_lightning.methods.pipeline import read_alone
from gapa_lightning.methods.tally import Tally
from gapa_lightning.observe.tracing.call import BoundCall

# So that hashing never holds a second copy of all the inputs.
ROWS_AT_ONCE = 1024


class NNGPMethod(Method):
    """Each rank brings rows of its own or, with `same_rows`, they all bring the same."""

    def __init__(self, predictor: Predictor, ranks: Ranks, progress: bool, same_rows: bool = False) -> None:
        self.predictor, self.ranks, self.progress, self.same_rows = predictor, ranks, progress, same_rows
        fitted = predictor.fitted
        self.layout, self.device = fitted.scalers.layout, fitted.inputs.device
        self.hashes, self.extent = fitted.hashes, fitted.extent
        noise = max(fitted.solution.noise_variance, LEAST_VARIANCE)
        self.own_noise = noise * fitted.scalers.target_scale.square().cpu()

    def measure(self, inputs: Inputs) -> Measured:
        plain = self._plain(inputs)
        return Measured(plain.mean, plain.mean, _measurement(plain), self.predictor.scaled(*inputs.args))

    def predict(self, calibration: Calibration | None, inputs: Inputs) -> Any:
        """A GP has a distribution of its own, so it needs no calibration."""
        plain = self._plain(inputs)
        if calibration is None:
            return plain
        prediction = predict(calibration, self.layout, plain.mean, _measurement(plain), inputs=inputs)
        if not self.layout.task.has_classes:
            return prediction
        # A class's score keeps the GP's own variance, since it is no logit.
        return replace(prediction, variance=plain.variance, epistemic=plain.epistemic)

    def _plain(self, inputs: Inputs) -> Prediction:
        (x,) = inputs.args
        if self.same_rows or self.ranks.size == 1:
            return self.predictor.for_same_rows(self.predictor.scaled(x), self.ranks, self.progress)
        return self.predictor.for_own_rows(x, self.ranks, self.progress)


def _measurement(plain: Prediction) -> Measurement:
    """The GP's variance is its distance too. The outputs share a kernel, so the first stands for all."""
    variances = plain.epistemic.reshape(len(plain.mean), plain.mean.shape[1:].numel())
    return Measurement(plain.epistemic, variances[:, 0].contiguous())


def tallied(
    scalers: Scalers, x: Tensor, y: Tensor, missing: list[float] | None
) -> tuple[Tensor, Tensor | None]:
    """The rows' hashes and their targets' extent, as `read_validation` finds them."""
    tally = Tally(scalers.layout, missing)
    for inputs, targets in zip(x.split(ROWS_AT_ONCE), y.split(ROWS_AT_ONCE), strict=True):
        tally.add(targets, scalers.inputs(inputs))
    return Tally.merged([tally])


def as_rows(x: Tensor, y: Tensor) -> list[Rows]:
    """One batch, since the GP cuts its work up itself, and its ranks must make equally many calls."""
    return [Rows(Inputs((x,)), y, place=torch.arange(len(x)))]


def read_pair(data: Any, network: BoundCall | None = None) -> tuple[Any, Any]:
    """`(x, y)` as it is, or all the rows of a loader. `network` brings any hooks that change batches."""
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    if is_pair and all(isinstance(part, Tensor | np.ndarray) for part in data):
        return data[0], data[1]
    reader = read_alone(network or BoundCall(_OneInput()), "regression", data)
    return in_order([(rows.place, *rows.inputs.tensors(), rows.target) for rows in reader], reader.name)


def in_order(batches: list[tuple[Tensor, ...]], name: str) -> Pair:
    """The inputs and targets of batches `(place, x, y)`, in the data's own order."""
    if not batches:
        raise GAPAError(f"The {name} loader yields no batches. Give it data.")
    places, x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
    order = places.argsort()
    return x[order], y[order]


class _OneInput(nn.Module):
    """Batches are split to suit a model's `forward`, and a GP is no module."""

    def forward(self, x: Tensor) -> Tensor:
        return x
