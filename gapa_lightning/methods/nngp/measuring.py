"""The NNGP as the pipeline sees it, and labelled rows as the pipeline takes them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.core.covariance import Covariance
from gapa_lightning.core.fitted import Calibration, Measurement
from gapa_lightning.core.predicting import predict
from gapa_lightning.core.prediction import RegressionPrediction
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.methods.method import Measured, Method
from gapa_lightning.methods.nngp.predictor import LEAST_VARIANCE, Plain, Predictor
from gapa_lightning.methods.nngp.scaling import Scalers
from gapa_lightning.methods.tally import Tally

# So that hashing never holds a second copy of all the inputs.
ROWS_AT_ONCE = 1024


class NNGPMethod(Method):
    """Each rank brings rows of its own or, with `same_rows`, they all bring the same."""

    def __init__(self, predictor: Predictor, ranks: Ranks, progress: bool, same_rows: bool = False) -> None:
        self.predictor, self.progress, self.same_rows = predictor, progress, same_rows
        fitted = predictor.fitted
        # With inducing points each rank holds the whole GP.
        self.ranks = ranks if fitted.inducing is None else Ranks()
        self.layout, self.device = fitted.scalers.layout, fitted.inputs.device
        self.hashes, self.extent = fitted.hashes, fitted.extent
        noise = max(fitted.solution.noise_variance, LEAST_VARIANCE)
        self.own_noise = noise * fitted.scalers.target_scale.square().cpu()

    def measure(self, inputs: Inputs) -> Measured:
        plain = self._plain(inputs)
        mean = plain.prediction.mean
        return Measured(mean, mean, _measurement(plain), self.predictor.scaled(*inputs.args))

    def predict(self, calibration: Calibration | None, inputs: Inputs) -> Any:
        """A GP has a distribution of its own, so it needs no calibration."""
        plain = self._plain(inputs)
        own = plain.prediction
        if calibration is None:
            if isinstance(own, RegressionPrediction):
                covariance = Covariance.plain().to(self.device)
                return replace(own, _factors=plain.factors, _covariance=covariance, _axes=own.mean.ndim)
            return own
        prediction = predict(calibration, self.layout, own.mean, _measurement(plain), inputs=inputs)
        if not self.layout.task.has_classes:
            return prediction
        # A class's score keeps the GP's own variance, since it is no logit.
        return replace(prediction, variance=own.variance, epistemic=own.epistemic)

    def serve(self) -> bool:
        return self.predictor.serve(self.ranks, self.progress)

    def _plain(self, inputs: Inputs) -> Plain:
        (x,) = inputs.args
        factors = self.all_factors or not self.layout.task.has_classes
        if self.same_rows or self.ranks.size == 1:
            return self.predictor.for_same_rows(self.predictor.scaled(x), self.ranks, self.progress, factors)
        return self.predictor.for_own_rows(x, self.ranks, self.progress, factors)


def _measurement(plain: Plain) -> Measurement:
    """The GP's variance is its distance too. The outputs share a kernel, so the first stands for all."""
    epistemic = plain.prediction.epistemic
    variances = epistemic.reshape(len(epistemic), epistemic.shape[1:].numel())
    return Measurement(epistemic, variances[:, 0].contiguous(), factors=plain.factors)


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
