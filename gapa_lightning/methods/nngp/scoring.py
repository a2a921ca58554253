"""How well one kernel suits some rows, at its best noise: by marginal likelihood or on validation rows."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.posterior import FIRST_NOISE, check_contrast
from gapa_lightning.methods.nngp.repeats import originals
from gapa_lightning.methods.nngp.scaling import Pair

# The targets of copies agree to this share of their spread. With too few distinct rows, all are kept.
AGREEMENT, FEWEST_DISTINCT = 0.02, 10
NOISE_STEPS = 121


@dataclass(frozen=True)
class Problem:
    """Scaled inputs and targets. With `validation` its rows are the judge, and otherwise the likelihood."""

    train: Pair
    validation: Pair | None
    classes: bool
    noise: float | None

    def sample(self, rows: int) -> "Problem":
        validation = None if self.validation is None else _sample(*self.validation, rows)
        return dataclasses.replace(self, train=_sample(*self.train, rows), validation=validation)

    def weighted(self, weights: Tensor | None) -> "Problem":
        if weights is None:
            return self
        validation = None if self.validation is None else (self.validation[0] * weights, self.validation[1])
        return dataclasses.replace(
            self, train=(self.train[0] * weights, self.train[1]), validation=validation
        )

    def distinct(self, weights: Tensor | None = None) -> "Problem":
        """Without the copies among the training rows, as they look under `weights`."""
        x, y = self.weighted(weights).train
        kept = originals(x, y, AGREEMENT * y.std(0)) == torch.arange(len(x), device=x.device)
        if kept.all() or kept.sum() < FEWEST_DISTINCT:
            return self
        return dataclasses.replace(self, train=(self.train[0][kept], y[kept]))


def _sample(x: Tensor, y: Tensor, rows: int) -> Pair:
    chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:rows]
    return x[chosen], y[chosen]


class Score(NamedTuple):
    """At the best noise. `variance` and `residuals` are the GP's for training rows that it had not seen."""

    loss: float
    noise: float
    variance: float
    residuals: Tensor


def score_of(kernel: NetworkKernel, values: dict[str, float], problem: Problem) -> Score:
    """One eigendecomposition serves every level of noise."""
    x, y = problem.train
    gram = kernel.gram(x, **values)
    check_contrast(gram)
    eigenvalues, vectors = torch.linalg.eigh(gram(gram.rows, gram.rows, lower=True))
    noises = noise_levels(float(gram.rows.diagonal.value.mean()), y, problem.noise)
    spectra, rotated = eigenvalues.clamp_min(0) + noises[:, None], vectors.T @ y
    if problem.validation is None:
        losses = (rotated.square().mean(1) / spectra + spectra.log()).mean(1)
    else:
        new, targets = gram.prepare(problem.validation[0]), problem.validation[1]
        cross = gram(new, gram.rows) @ vectors
        errors = (torch.einsum("mn,snk->smk", cross, rotated / spectra[..., None]) - targets).square().mean(2)
        variances = (new.diagonal.value - spectra.reciprocal() @ cross.square().T).clamp_min(0)
        variances += noises[:, None]
        # Class probabilities get their own calibration, so only the scores' error matters.
        losses = (errors if problem.classes else errors / variances + variances.log()).mean(1)
    best = losses.nan_to_num(math.inf).argmin()
    left_out = (vectors.square() @ spectra[best].reciprocal()).reciprocal()
    residuals = left_out[:, None] * (vectors @ (rotated / spectra[best, :, None]))
    return Score(float(losses[best]), float(noises[best]), float(left_out.median()), residuals)


def noise_levels(prior: float, y: Tensor, given: float | None) -> Tensor:
    """The noise variances to try, from rounding error up to all of the targets' size."""
    lowest = max(FIRST_NOISE * prior, 1e-300)
    if given is not None:
        return y.new_tensor([max(given, lowest)])
    highest = max(2 * float(y.square().mean()), lowest)
    return torch.linspace(math.log(lowest), math.log(highest), NOISE_STEPS, dtype=y.dtype).exp().to(y.device)
