"""Predicting with a fitted GP, alone or with ranks that each bring rows of their own."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.core.fitted import Measurement
from gapa_lightning.core.fitting import fit_calibration
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.predicting import predict
from gapa_lightning.core.prediction import Prediction
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.sampling import scramble
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.cholesky import Factor
from gapa_lightning.methods.nngp.fitted import Fitted
from gapa_lightning.methods.nngp.gram import Gram, gram_of
from gapa_lightning.methods.nngp.network import Network
from gapa_lightning.methods.nngp.posterior import factorised, posterior_mean, posterior_moments
from gapa_lightning.methods.nngp.scaling import finite_rows

# An all-zero row with no bias and no noise would otherwise have no density.
LEAST_VARIANCE = 1e-100


class Predictor:
    """`fitted`, and what is computed from it when first needed and is never stored."""

    def __init__(
        self, fitted: Fitted, network: Network, gram: Gram | None = None, factor: Factor | None = None
    ) -> None:
        self.fitted, self.network, self._gram, self.factor = fitted, network, gram, factor

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_gram": None, "factor": None}

    def to(self, device: torch.device | str) -> "Predictor":
        if torch.empty(0, device=device).device == self.fitted.inputs.device:
            return self
        return Predictor(self.fitted.to(device), self.network)

    @property
    def gram(self) -> Gram:
        if self._gram is None:
            self._gram = gram_of(self.network, self.fitted.scalers.inputs(self.fitted.inputs))
        return self._gram

    def mean(self, x: Any, progress: bool) -> Tensor:
        mean = posterior_mean(self.gram, self.fitted.solution.weights, self._scaled(x), progress)
        return self.fitted.scalers.mean(mean)

    def predict(self, x: Any, ranks: Ranks, progress: bool) -> Prediction:
        if ranks.size == 1:
            plain = self.plain(self._scaled(x), ranks, progress)
        else:
            shares = ranks.gather(lambda: self._scaled(x).cpu())
            start = sum(len(share) for share in shares[: ranks.rank] if share is not None)
            plain = self._together(shares, ranks, progress)[start : start + len(shares[ranks.rank])]
        if self.fitted.calibration is None:
            return plain
        layout, raw = self.fitted.scalers.layout, plain.epistemic
        prediction = predict(self.fitted.calibration, layout, plain.mean, Measurement(raw, _distance(plain)))
        # A class's score keeps the GP's own variance, since it is no logit.
        own: Any = {"variance": plain.variance, "epistemic": raw} if layout.task.has_classes else {}
        return dataclasses.replace(prediction, **own)

    def calibrate(self, x: Tensor, y: Tensor, request: Request, ranks: Ranks, progress: bool) -> None:
        """On validation rows that every rank has."""
        scalers, plain = self.fitted.scalers, self.plain(self._scaled(x), ranks, progress)
        layout, own_noise = scalers.layout, max(self.fitted.solution.noise_variance, LEAST_VARIANCE)
        parts = (plain.mean, layout.targets(y, plain.mean), plain.epistemic, _distance(plain))
        output, target, raw, distance = (part.reshape(len(x), -1).cpu() for part in parts)
        noise, place = own_noise * scalers.target_scale.square().cpu(), torch.arange(len(x))
        rows = ValidationRows(output, target, raw, place, distance, own_noise=noise)[
            scramble(place).argsort()
        ]
        calibration = fit_calibration(layout, rows, request).to(x.device)
        self.fitted = dataclasses.replace(self.fitted, calibration=calibration)

    def serve(self, ranks: Ranks, progress: bool) -> bool:
        """Answer one call of `predict` on other ranks, since every variance needs every rank's strips."""
        shares = ranks.gather(lambda: None)
        if asked := any(share is not None for share in shares):
            self._together(shares, ranks, progress)
        return asked

    def plain(self, inputs: Tensor, ranks: Ranks, progress: bool) -> Prediction:
        """The GP's own prediction, for scaled inputs that every rank has."""
        scalers, solution, factor = self.fitted.scalers, self.fitted.solution, self._factor(ranks, progress)
        mean, epistemic = posterior_moments(self.gram, factor, solution.weights, inputs, progress)
        kind = scalers.layout.task.prediction_type
        variance = (epistemic + solution.noise_variance).clamp_min(LEAST_VARIANCE)
        return kind(scalers.mean(mean), scalers.variance(variance), scalers.variance(epistemic))

    def _scaled(self, x: Any) -> Tensor:
        x = finite_rows(x, "inputs")
        if self.fitted.settings.convolutions is not None:
            self.fitted.settings.convolutions.check(x.shape[1:])
        return self.fitted.scalers.inputs(x)

    def _together(self, shares: list[Any], ranks: Ranks, progress: bool) -> Prediction:
        inputs = torch.cat([share for share in shares if share is not None])
        return self.plain(inputs.to(self.fitted.inputs.device), ranks, progress)

    def _factor(self, ranks: Ranks, progress: bool) -> Factor:
        if self.factor is None or self.factor.ranks != ranks:
            # The old one is freed first. The fit has judged the pivots, with a margin for other rounding.
            self.factor = None
            self.factor = factorised(self.gram, self.fitted.solution.noise_variance, ranks, progress, 0)
        if self.factor is None:
            raise GAPAError(
                "The kernel matrix is singular to this device's rounding. Fit again with a larger "
                "noise_variance."
            )
        return self.factor


def _distance(plain: Prediction) -> Tensor:
    """The GP's variance grows away from the data. The outputs share a kernel, so the first stands for all."""
    return plain.epistemic.reshape(len(plain.mean), plain.mean.shape[1:].numel())[:, 0].contiguous()
