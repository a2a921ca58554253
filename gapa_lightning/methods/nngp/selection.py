"""Choosing the noise, the variances, the depth and the columns' weights."""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.kernel import NNGPKernel
from gapa_lightning.methods.nngp.relevance import fit_relevance
from gapa_lightning.methods.nngp.scoring import Problem, score_of

# Each candidate kernel costs an eigendecomposition, so the choice is made on a sample of the rows.
KERNEL_ROWS, NOISE_ROWS = 1000, 2000
# A slow kernel gets fewer: rows² times its work for each pair stays under these.
KERNEL_WORK, NOISE_WORK, FEWEST_ROWS = 5e7, 1e9, 100
# More than one step of the noise's ladder.
NOTABLE = 1.3
LADDERS: dict[str, list[float]] = {
    "depth": [1, 2, 3, 4, 6, 8, 12, 16],
    "weight_variance": [2 ** (step / 4) for step in range(-20, 21)],
    "bias_variance": [2 ** (step / 2) for step in range(-20, 11)],
}


@dataclass(frozen=True)
class Choice:
    """`values` are the network's. `weights` multiply the columns."""

    values: dict[str, float]
    noise: float
    weights: Tensor | None = None


def select(kernel: NetworkKernel, names: Collection[str], problem: Problem, weigh: bool) -> Choice:
    """The values of `names`, the noise variance, and with `weigh` a weight for each column."""
    if problem.noise is not None and not names:
        return Choice({}, problem.noise)
    if weigh:
        return _select_with_weights(kernel, list(names), problem.sample(NOISE_ROWS))
    rows = _affordable(kernel, KERNEL_ROWS, KERNEL_WORK)
    values = _climb(kernel, list(names), problem.sample(rows).distinct()) if names else {}
    sample = problem.sample(_affordable(kernel, NOISE_ROWS, NOISE_WORK))
    return Choice(values, _noise(kernel, values, sample))


def _affordable(kernel: NetworkKernel, rows: int, work: float) -> int:
    return min(rows, max(FEWEST_ROWS, math.isqrt(int(work / kernel.network().cost))))


def _noise(kernel: NetworkKernel, values: dict[str, float], problem: Problem) -> float:
    """Copies are left out where they would lower it."""
    if problem.noise is not None:
        return problem.noise
    noise, distinct = score_of(kernel, values, problem).noise, problem.distinct()
    if distinct is not problem and (without := score_of(kernel, values, distinct).noise) > NOTABLE * noise:
        return without
    return noise


def _select_with_weights(kernel: NetworkKernel, names: list[str], problem: Problem) -> Choice:
    """The dense ReLU kernel has the cheapest gradient. Any other takes its weights, and then climbs."""
    plain = NNGPKernel()
    depths = [int(depth) for depth in LADDERS["depth"]] if "depth" in names else [kernel.depth]
    weights, problem = torch.ones_like(problem.train[0][0]), problem.distinct()
    # Copies that differ in a column of no use, such as a serial number, show once it has lost its weight.
    for _ in range(2):
        x, y = problem.distinct(weights).sample(KERNEL_ROWS).train
        found = fit_relevance(plain.network(), x, y, problem.noise, depths)
        weights, weight, bias, noise = found.values()
        values = {"depth": found.depth, "weight_variance": float(weight), "bias_variance": float(bias)}
        distinct = problem.distinct(weights).weighted(weights)
        score = score_of(plain, values, dataclasses.replace(distinct, validation=None))
        if len(distinct.train[0]) > 0.98 * len(problem.train[0]) or score.noise < 2 * float(noise):
            break
    is_plain = (kernel.name, kernel.activation.name, kernel.ntk) == (plain.name, "relu", False)
    if not is_plain or problem.validation is not None:
        # The ladders are for inputs of unit size.
        weights = weights / weights.square().mean().sqrt()
        distinct = problem.distinct(weights).weighted(weights)
        values = _climb(kernel, names, distinct.sample(KERNEL_ROWS))
        score = score_of(kernel, values, distinct)
    if problem.noise is not None or problem.validation is not None:
        return Choice(values, score.noise if problem.noise is None else problem.noise, weights)
    # Values that were fitted to few rows flatter them, by about this share (Akaike's final prediction error).
    freedom = min(found.freedom + len(names), y.numel() / 3)
    return Choice(values, score.noise + 2 * freedom / (y.numel() - freedom) * score.variance, weights)


def _climb(kernel: NetworkKernel, names: list[str], problem: Problem) -> dict[str, float]:
    """A pattern search over the ladders, from the rungs nearest to the kernel's own values."""
    ladders = [LADDERS[name] for name in names]

    def values(rungs: tuple[int, ...]) -> dict[str, float]:
        return {name: ladder[rung] for name, ladder, rung in zip(names, ladders, rungs, strict=True)}

    @cache
    def loss(rungs: tuple[int, ...]) -> float:
        if not all(0 <= rung < len(ladder) for rung, ladder in zip(rungs, ladders, strict=True)):
            return math.inf
        try:
            return score_of(kernel, values(rungs), problem).loss
        except GAPAError:
            # This kernel overflows or collapses. If they all do, the fit itself says so.
            return math.inf

    best = tuple(_nearest(LADDERS[name], getattr(kernel.network(), name)) for name in names)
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
