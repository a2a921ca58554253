"""Choosing the noise, the variances and the depth, by marginal likelihood or on validation rows."""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.nngp.gram import Gram
from gapa_lightning.nngp.network import Network
from gapa_lightning.nngp.posterior import FIRST_NOISE, check_contrast

Pair = tuple[Tensor, Tensor]

# Each candidate kernel costs an eigendecomposition, so the choice is made on a sample of the rows.
KERNEL_ROWS, NOISE_ROWS = 1000, 2000
LADDERS: dict[str, list[float]] = {
    "depth": [1, 2, 3, 4, 6, 8, 12, 16],
    "weight_variance": [2 ** (step / 4) for step in range(-20, 21)],
    "bias_variance": [2 ** (step / 2) for step in range(-20, 11)],
}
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


def _sample(x: Tensor, y: Tensor, rows: int) -> Pair:
    chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:rows]
    return x[chosen], y[chosen]


def select(network: Network, names: Collection[str], problem: Problem) -> tuple[dict[str, float], float]:
    """The values of `names`, and the noise variance."""
    values = _climb(network, list(names), problem.sample(KERNEL_ROWS)) if names else {}
    if problem.noise is not None:
        return values, problem.noise
    return values, _loss_and_noise(with_values(network, values), problem.sample(NOISE_ROWS))[1]


def with_values(network: Network, values: dict) -> Network:
    return dataclasses.replace(network, **values)


def _climb(network: Network, names: list[str], problem: Problem) -> dict[str, float]:
    """A pattern search over the ladders, from the rungs nearest to the kernel's own values."""
    ladders = [LADDERS[name] for name in names]

    def values(rungs: tuple[int, ...]) -> dict[str, float]:
        return {name: ladder[rung] for name, ladder, rung in zip(names, ladders, rungs, strict=True)}

    @cache
    def loss(rungs: tuple[int, ...]) -> float:
        if not all(0 <= rung < len(ladder) for rung, ladder in zip(rungs, ladders, strict=True)):
            return math.inf
        try:
            return _loss_and_noise(with_values(network, values(rungs)), problem)[0]
        except GAPAError:
            # This kernel overflows or collapses. If they all do, the fit itself says so.
            return math.inf

    best = tuple(_nearest(LADDERS[name], getattr(network, name)) for name in names)
    for stride in (4, 2, 1):
        start = None
        while best != start:
            start = best
            for axis, name in enumerate(names):
                for step in (1, -1) if name == "depth" else (stride, -stride):
                    while loss(moved := (*best[:axis], best[axis] + step, *best[axis + 1 :])) < loss(best):
                        best = moved
    return values(best)


def _nearest(ladder: list[float], value: float) -> int:
    return min(range(len(ladder)), key=lambda rung: abs(ladder[rung] - value))


def _loss_and_noise(network: Network, problem: Problem) -> tuple[float, float]:
    """The loss at the best noise. One eigendecomposition serves every level of noise."""
    x, y = problem.train
    gram = Gram(network, x)
    check_contrast(gram)
    eigenvalues, vectors = torch.linalg.eigh(gram(gram.rows, gram.rows))
    noises = _noise_levels(float(gram.rows.diagonal.value.mean()), y, problem.noise)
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
    return float(losses[best]), float(noises[best])


def _noise_levels(prior: float, y: Tensor, given: float | None) -> Tensor:
    lowest = max(FIRST_NOISE * prior, 1e-300)
    if given is not None:
        return y.new_tensor([max(given, lowest)])
    highest = max(2 * float(y.square().mean()), lowest)
    return torch.linspace(math.log(lowest), math.log(highest), NOISE_STEPS, dtype=y.dtype).exp().to(y.device)
