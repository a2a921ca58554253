"""How much larger a model's errors are on some rows than on its usual ones."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor
from torch.nn import functional as F

# A regression's errors are compared at this quantile, which a few wild ones do not move.
LEVEL = 0.9
# Where the usual errors are next to nothing, their ratio to any others has no meaning.
MOST_GROWTH = 1e4


@dataclass(frozen=True)
class Errors:
    """`values` is `(rows, 1)` absolute errors or, with `classes`, `(rows, classes)` logits."""

    values: Tensor
    classes: Tensor | None = None

    @classmethod
    def of(cls, output: Tensor, target: Tensor) -> list["Errors"]:
        """One for each target of a regression, or one for a classifier. Both are `(rows, _)`."""
        if not target.is_floating_point():
            return [cls(output.double(), target[:, 0])]
        return [cls(column[~column.isnan(), None]) for column in (output.double() - target).abs().T]

    def size(self) -> float:
        """The quantile of the errors, or the temperature that suits the logits."""
        if self.classes is None:
            return max(float(self.values.quantile(LEVEL)), 1e-30)
        unit = max(float(self.values.std()), 1e-30)
        found = minimize_scalar(
            lambda log: self._loss(unit * math.exp(log)), bounds=(-5, 5), method="bounded"
        )
        return unit * math.exp(found.x)

    def growth(self, usual: float, terms: Tensor) -> Tensor:
        """`g ≥ 0`, `(terms,)`, for which the size `usual √(1 + terms @ g)` suits these errors best."""

        def weights(roots: np.ndarray) -> Tensor:
            return torch.from_numpy(roots).square().clamp_max(MOST_GROWTH)

        def loss(roots: np.ndarray) -> float:
            return self._loss(usual * (1 + terms.double() @ weights(roots)).sqrt()[:, None])

        options = {
            "xatol": 0.01,
            "fatol": math.inf,
            "initial_simplex": np.eye(terms.shape[1] + 1)[:, 1:] + 0.5,
        }
        return weights(minimize(loss, np.ones(terms.shape[1]), method="Nelder-Mead", options=options).x)

    def _loss(self, size: Tensor | float) -> float:
        if self.classes is not None:
            # One row's worth of smoothed labels keeps the temperature above zero when every row is right.
            smoothing = 1 / (len(self.classes) + 1)
            return float(F.cross_entropy(self.values / size, self.classes, label_smoothing=smoothing))
        beyond = self.values - size
        return float(torch.maximum(LEVEL * beyond, (LEVEL - 1) * beyond).mean())
