"""A fitted GP's own prediction, alone or with ranks that each bring rows of their own."""

from typing import Any

import torch
from torch import Tensor

from gapa_lightning.core.prediction import Prediction
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.cholesky import Factor
from gapa_lightning.methods.nngp.fitted import Fitted
from gapa_lightning.methods.nngp.gram import Gram
from gapa_lightning.methods.nngp.posterior import factorised, posterior_mean, posterior_moments
from gapa_lightning.methods.nngp.scaling import finite_rows

# An all-zero row with no bias and no noise would otherwise have no density.
LEAST_VARIANCE = 1e-100


class Predictor:
    """`fitted`, and what is computed from it when first needed and is never stored."""

    def __init__(
        self, fitted: Fitted, kernel: NetworkKernel, gram: Gram | None = None, factor: Factor | None = None
    ) -> None:
        self.fitted, self.kernel, self._gram, self.factor = fitted, kernel, gram, factor

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_gram": None, "factor": None}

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
        return Predictor(fitted, self.kernel, self._gram, self.factor)

    @property
    def gram(self) -> Gram:
        if self._gram is None:
            inputs = self.fitted.scalers.inputs(self.fitted.inputs)
            self._gram = self.kernel.gram(inputs, **self.fitted.settings.variances)
        return self._gram

    def mean(self, x: Any, progress: bool) -> Tensor:
        mean = posterior_mean(self.gram, self.fitted.solution.weights, self.scaled(x), progress)
        return self.fitted.scalers.mean(mean)

    def for_own_rows(self, x: Any, ranks: Ranks, progress: bool) -> Prediction:
        """Every rank calls it with rows of its own, or calls `serve`."""
        shares = ranks.gather(lambda: self.scaled(x).cpu())
        start = sum(len(share) for share in shares[: ranks.rank] if share is not None)
        return self._together(shares, ranks, progress)[start : start + len(shares[ranks.rank])]

    def serve(self, ranks: Ranks, progress: bool) -> bool:
        """Answer one call of `for_own_rows` on other ranks, since a variance needs every rank's strips."""
        shares = ranks.gather(lambda: None)
        if asked := any(share is not None for share in shares):
            self._together(shares, ranks, progress)
        return asked

    def for_same_rows(self, inputs: Tensor, ranks: Ranks, progress: bool) -> Prediction:
        """For scaled inputs that every rank has."""
        scalers, solution, inducing = self.fitted.scalers, self.fitted.solution, self.fitted.inducing
        if inducing is None:
            factor = self._factor(ranks, progress)
            mean, epistemic = posterior_moments(self.gram, factor, solution.weights, inputs, progress)
        else:
            mean, epistemic = inducing.moments(self.gram, solution.weights, inputs, progress)
        kind = scalers.layout.task.prediction_type
        variance = (epistemic + solution.noise_variance).clamp_min(LEAST_VARIANCE)
        return kind(scalers.mean(mean), scalers.variance(variance), scalers.variance(epistemic))

    def scaled(self, x: Any) -> Tensor:
        x = finite_rows(x, "inputs")
        self.kernel.check_shape(x.shape[1:])
        return self.fitted.scalers.inputs(x)

    def _together(self, shares: list[Any], ranks: Ranks, progress: bool) -> Prediction:
        inputs = torch.cat([share for share in shares if share is not None])
        return self.for_same_rows(inputs.to(self.fitted.inputs.device), ranks, progress)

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
