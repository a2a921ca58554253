"""A fitted GP's own prediction, alone or with ranks that each bring rows of their own."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gapa_lightning.core.prediction import Prediction
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.cholesky import Factor
from gapa_lightning.methods.nngp.factors import Projection, project
from gapa_lightning.methods.nngp.fitted import Fitted
from gapa_lightning.methods.nngp.gram import Gram
from gapa_lightning.methods.nngp.posterior import factorised, posterior_mean, posterior_moments
from gapa_lightning.methods.nngp.scaling import finite_rows

# An all-zero row with no bias and no noise would otherwise have no density.
LEAST_VARIANCE = 1e-100


class Plain(NamedTuple):
    """The GP's own prediction and, where they were asked for, the `factors` of a `Measurement`."""

    prediction: Prediction
    factors: Tensor | None


class Predictor:
    """`fitted`, and what is computed from it when first needed and is never stored."""

    _projection: Projection | None = None

    def __init__(
        self, fitted: Fitted, kernel: NetworkKernel, gram: Gram | None = None, factor: Factor | None = None
    ) -> None:
        self.fitted, self.kernel, self._gram, self.factor = fitted, kernel, gram, factor

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_gram": None, "factor": None, "_projection": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A release pickled the network in place of the kernel.
        if (network := state.pop("network", None)) is not None:
            state["kernel"] = state["fitted"].settings.build(network.activation.function)
        vars(self).update(state)

    def to(self, device: torch.device | str) -> "Predictor":
        if torch.empty(0, device=device).device == self.fitted.inputs.device:
            return self
        return Predictor(self.fitted.to(device), self.kernel)

    def holding(self, fitted: Fitted) -> "Predictor":
        """For the same GP with another calibration."""
        predictor = Predictor(fitted, self.kernel, self._gram, self.factor)
        predictor._projection = self._projection
        return predictor

    @property
    def gram(self) -> Gram:
        if self._gram is None:
            inputs = self.fitted.scalers.inputs(self.fitted.inputs)
            self._gram = self.kernel.gram(inputs, **self.fitted.settings.variances)
        return self._gram

    def mean(self, x: Any, progress: bool) -> Tensor:
        mean = posterior_mean(self.gram, self.fitted.solution.weights, self.scaled(x), progress)
        return self.fitted.scalers.mean(mean)

    def for_own_rows(self, x: Any, ranks: Ranks, progress: bool, factors: bool) -> Plain:
        """Every rank calls it with rows of its own, or calls `serve`."""
        calls = ranks.gather(lambda: (self.scaled(x).cpu(), factors))
        start = sum(len(call[0]) for call in calls[: ranks.rank] if call is not None)
        own, found = slice(start, start + len(calls[ranks.rank][0])), self._together(calls, ranks, progress)
        return Plain(found.prediction[own], None if found.factors is None else found.factors[own])

    def serve(self, ranks: Ranks, progress: bool) -> bool:
        """Answer one call of `for_own_rows` on other ranks, since a variance needs every rank's strips."""
        calls = ranks.gather(lambda: None)
        if asked := any(call is not None for call in calls):
            self._together(calls, ranks, progress)
        return asked

    def for_same_rows(self, inputs: Tensor, ranks: Ranks, progress: bool, factors: bool) -> Plain:
        """For scaled inputs that every rank has."""
        scalers, solution, inducing = self.fitted.scalers, self.fitted.solution, self.fitted.inducing
        if inducing is None:
            factor = self._factor(ranks, progress)
            solve, moments = factor.solve, partial(posterior_moments, self.gram, factor)
        else:
            solve, moments = inducing.solve, partial(inducing.moments, self.gram)
        if factors and self._projection is None:
            self._projection = project(self.gram, solve, solution.noise_variance, scalers.by_row)
        weights, projection, found = solution.weights, self._projection if factors else None, None
        if projection is None:
            mean, epistemic = moments(weights, inputs, progress)
        else:
            # The projection needs the same kernel values as the mean, so it goes along as further outputs.
            both, epistemic = moments(torch.cat([weights, projection.of_data], 1), inputs, progress)
            mean, explained = both.tensor_split([weights.shape[1]], 1)
            found = projection.factors(self.gram, inputs, explained, epistemic)
        kind = scalers.layout.task.prediction_type
        variance = (epistemic + solution.noise_variance).clamp_min(LEAST_VARIANCE)
        return Plain(kind(scalers.mean(mean), scalers.variance(variance), scalers.variance(epistemic)), found)

    def scaled(self, x: Any) -> Tensor:
        x = finite_rows(x, "inputs")
        self.kernel.check_shape(x.shape[1:])
        return self.fitted.scalers.inputs(x)

    def _together(self, calls: list[Any], ranks: Ranks, progress: bool) -> Plain:
        shares, factors = zip(*(call for call in calls if call is not None), strict=True)
        return self.for_same_rows(
            torch.cat(shares).to(self.fitted.inputs.device), ranks, progress, any(factors)
        )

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
