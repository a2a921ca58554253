"""laplace-torch's approximations, with their prior tuned on validation data."""

import copy
import dataclasses
import time
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from gapa_lightning.core.fitting import validation_nll
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.tasks import TASKS
from gapa_lightning.core.updates import LEAST_ROWS
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.groups import group_means, grouped, k_means
from gapa_lightning.observe.tracing.outputs import select_output
from gapa_lightning.storage.records import Record

METHODS: dict[str, dict[str, Any]] = {
    "diag": {"subset_of_weights": "all", "hessian_structure": "diag"},
    "kfac": {"subset_of_weights": "all", "hessian_structure": "kron"},
    "last_layer": {"subset_of_weights": "last_layer", "hessian_structure": "full"},
    "last_layer_kfac": {"subset_of_weights": "last_layer", "hessian_structure": "kron"},
    "ella": {"subset_of_weights": "all", "hessian_structure": "gp", "functional_approximation": "nystrom"},
    "valla": {
        "subset_of_weights": "all",
        "hessian_structure": "gp",
        "functional_approximation": "variational",
    },
}
PRIOR_PRECISIONS = [10.0**power for power in range(-2, 7)]
# A Jacobian over all weights has this many values at most, which bounds the rows of a batch.
JACOBIAN_VALUES = 2**24
KMEANS_VALUES = 2**26
ELLA_ROWS, ELLA_EIGENVALUES = 500, 20
# The covariance between rows goes through this many landmarks, found among this many rows.
LANDMARKS, LANDMARK_ROWS = 64, 2048
# A landmarks' direction with under this share of the largest variance holds only rounding.
ROUNDING = 1e-5
VALLA_BATCH, VALLA_PATIENCE, VALLA_LEARNING_RATE = 100, 5, 0.01


class Units(Record, schema="units"):
    """laplace-torch's defaults, and VaLLA's step size, assume inputs and noise of size 1."""

    input_mean: Tensor
    input_scale: Tensor
    noise: Tensor

    def scaled(self, x: Tensor) -> Tensor:
        return (x - self.input_mean) / self.input_scale


class InUnits(nn.Module):
    def __init__(self, model: nn.Module, units: Units, output: Any) -> None:
        super().__init__()
        self.model, self.units, self.output = copy.deepcopy(model).requires_grad_(), units, output

    def forward(self, z: Tensor) -> Tensor:
        result = select_output(self.model(z * self.units.input_scale + self.units.input_mean), self.output)
        return result.reshape(z.shape[0], -1) / self.units.noise


class Approximation:
    """One laplace-torch estimator around its own copy of the network.

    Args:
        weights: The only parameters with a posterior. Their Jacobian then runs through the whole network.
    """

    # Validation rows behind each score, and VaLLA's steps between two scores.
    tuning_rows, round_steps = 2048, 50
    # Whether the score is the Student-t loss, which GAPA-Variational is judged by under learned noise.
    robust = False
    # Scaled inputs, each the mean of at least ten training rows.
    landmarks: Tensor | None = None

    def __init__(
        self,
        model: nn.Module,
        method: str,
        task: str,
        units: Units,
        output: Any,
        points: int,
        weights: list[str] | None = None,
    ) -> None:
        self.method, self.task, self.units = method, task, units
        sizes: dict[str, dict[str, Any]] = {
            "ella": {"subsample_size": points, "n_eigenvalues": min(points, ELLA_EIGENVALUES)},
            "valla": {"inducing_locations": "kmeans", "num_inducing": points},
        }
        settings = METHODS[method] | sizes.get(method, {})
        network = InUnits(model, units, output).eval()
        if weights is not None:
            settings["subset_of_weights"] = "all"
            for name, parameter in network.named_parameters():
                parameter.requires_grad_(name in weights)
        self.estimator = import_laplace().Laplace(network, task, **settings)
        count = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
        self.rows = max(1, JACOBIAN_VALUES // (count * len(units.noise)))
        if "last_layer" in method:
            self.rows = 1024 if weights is None else min(self.rows, 1024)

    def variance(self, x: Tensor) -> Tensor:
        """The variance of the linearised network, `(batch, outputs)`, up to the factor θ₁."""
        parts = [self._marginals(z) for z in self.units.scaled(x).split(self.rows)]
        return torch.cat(parts).detach().clamp_min(0) * self.units.noise.square()

    def _marginals(self, z: Tensor) -> Tensor:
        if self.method in ("ella", "valla"):
            # This call, unlike the one below, takes up a new prior precision.
            return self.estimator.predictive_moments(z)[1].diagonal(dim1=1, dim2=2)
        # The public call gives a classifier's probabilities, not the variances of its logits.
        return self.estimator._glm_predictive_marginals(z)[1]

    def factors(self, x: Tensor) -> Tensor:
        """Of the posterior's covariance `C`, by Nyström's rule: `C(x, Z) C(Z, Z)^(-1/2)` at the landmarks."""
        assert self.landmarks is not None
        parts = [
            self._covariance(torch.cat([z, self.landmarks]))[: len(z), len(z) :] @ self._whitener
            for z in self.units.scaled(x).split(min(self.rows, 2 * LANDMARKS))
        ]
        return torch.cat(parts).float()

    @cached_property
    def _whitener(self) -> Tensor:
        assert self.landmarks is not None
        variances, directions = torch.linalg.eigh(self._covariance(self.landmarks))
        variances = variances.clamp_min(0) + ROUNDING * variances[-1] + 1e-30
        return directions * variances.rsqrt() @ directions.T

    def _covariance(self, z: Tensor) -> Tensor:
        """Between rows, as a mean over the outputs."""
        if self.method in ("ella", "valla"):
            joint = self.estimator.predictive_moments(z, joint=True)[1]
        else:
            joint = self.estimator._glm_predictive_distribution(z, joint=True)[1]
        outputs = len(joint) // len(z)
        return joint.detach().view(len(z), outputs, len(z), outputs).diagonal(0, 1, 3).double().mean(2)

    def _place_landmarks(self, z: Tensor) -> None:
        # Their Jacobians join those of every batch.
        if count := min(LANDMARKS, len(z) // LEAST_ROWS, max(8, 4 * self.rows)):
            points = z.reshape(len(z), -1).cpu().double()
            means = group_means(points, grouped(points, k_means(points, count)), count)
            self.landmarks = means.view(count, *z.shape[1:]).to(z)

    def fit(self, x: Tensor, y: Tensor, val_x: Tensor, val: ValidationRows, seconds: float | None) -> None:
        """`y` is `(rows, outputs)`, or `(rows, 1)` for classes. Both sets of rows are in random order."""
        y = y[:, 0] if TASKS[self.task].has_classes else y / self.units.noise
        data = TensorDataset(self.units.scaled(x), y)
        self._place_landmarks(data.tensors[0][:LANDMARK_ROWS])
        if self.method == "valla":
            self._train_valla(data, val_x, val, seconds)
        else:
            self.estimator.fit(DataLoader(data, 1024 if "kfac" in self.method else self.rows))
            self.tune_prior(val_x, val)

    def tune_prior(self, val_x: Tensor, val: ValidationRows) -> None:
        # The noise enters the variance only through its product with the prior precision and as a factor,
        # so this grid and the θ that `_score` refits tune both.
        scores = {}
        for precision in PRIOR_PRECISIONS:
            try:
                self.estimator.prior_precision = precision
                scores[precision] = self._score(val_x, val)
            except torch.linalg.LinAlgError:
                continue
        self.estimator.prior_precision = min(scores, key=scores.__getitem__)

    def _train_valla(
        self, data: TensorDataset, val_x: Tensor, val: ValidationRows, seconds: float | None
    ) -> None:
        """VaLLA learns its own noise and prior. It stops early, or after the round that runs out of time."""
        end = time.monotonic() + (torch.inf if seconds is None else seconds)
        points = self.estimator.num_inducing
        # Its k-means holds rows × inducing points × inputs values at once, so it starts on part of the rows.
        start = TensorDataset(*data[: max(points, KMEANS_VALUES // (points * data[0][0].numel()))])
        self.estimator.fit(DataLoader(start, VALLA_BATCH), iterations=1, lr=VALLA_LEARNING_RATE)
        loader = DataLoader(data, VALLA_BATCH, shuffle=True)
        best, lowest, misses = None, torch.inf, 0
        while best is None or (misses < VALLA_PATIENCE and time.monotonic() < end):
            self.estimator.fit(loader, iterations=self.round_steps, lr=VALLA_LEARNING_RATE, override=False)
            misses += 1
            if (current := self._score(val_x, val)) < lowest or best is None:
                best, lowest, misses = self.estimator.state_dict(), current, 0
        self.estimator.load_state_dict(best)

    def _score(self, val_x: Tensor, val: ValidationRows) -> float:
        variance = self.variance(val_x[: self.tuning_rows]).cpu()
        rows = dataclasses.replace(val[: self.tuning_rows], raw=variance)
        return float(validation_nll(TASKS[self.task], rows, self.robust).mean().nan_to_num(torch.inf))


def import_laplace() -> Any:
    try:
        import laplace
    except ImportError as error:
        raise GAPAError('laplace-torch is missing. In a clone, run pip install ".[laplace]".') from error
    return laplace
