"""Choosing the noise, the variances, the depth, the activation and the columns' weights."""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.kernel import NNGPKernel
from gapa_lightning.methods.nngp.relevance import Relevance, find_pattern, fit_relevance, fit_sine
from gapa_lightning.methods.nngp.scaling import Pair
from gapa_lightning.methods.nngp.scoring import Problem, Score, score_of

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
CHOSEN = (*LADDERS, "activation")


@dataclass(frozen=True)
class Choice:
    """`values` are the network's. `weights` multiply the columns."""

    values: dict[str, Any]
    noise: float
    weights: Tensor | None = None


def select(kernel: NetworkKernel, names: Collection[str], problem: Problem, weigh: bool) -> Choice:
    """The values of `names`, the noise variance, and with `weigh` a weight for each column."""
    if problem.noise is not None and not names:
        return Choice({}, problem.noise)
    if weigh:
        return _select_with_weights(kernel, names, problem.sample(NOISE_ROWS))
    rows = affordable(kernel, KERNEL_ROWS)
    values = _climb(kernel, names, problem.sample(rows).distinct()) if names else {}
    sample = problem.sample(affordable(kernel, NOISE_ROWS, NOISE_WORK))
    return Choice(values, _noise(kernel, values, sample))


def affordable(kernel: NetworkKernel, rows: int, work: float = KERNEL_WORK) -> int:
    """`rows`, or as many fewer as this kernel can compare with one another."""
    return min(rows, max(FEWEST_ROWS, math.isqrt(int(work / kernel.network().cost))))


def _noise(kernel: NetworkKernel, values: dict[str, float], problem: Problem) -> float:
    """Copies are left out where they would lower it."""
    if problem.noise is not None:
        return problem.noise
    noise, distinct = score_of(kernel, values, problem).noise, problem.distinct()
    if distinct is not problem and (without := score_of(kernel, values, distinct).noise) > NOTABLE * noise:
        return without
    return noise


class _Weighted(NamedTuple):
    """What a descent found. `problem` has the distinct rows under its weights, which `score` is of."""

    found: Relevance
    choice: Choice
    problem: Problem
    score: Score

    @classmethod
    def of(cls, found: Relevance, problem: Problem, **values: Any) -> "_Weighted":
        weights, weight, bias, noise = found.values()
        values |= {"depth": found.depth, "weight_variance": float(weight), "bias_variance": float(bias)}
        distinct = problem.distinct(weights).weighted(weights)
        score = score_of(NNGPKernel(), values, dataclasses.replace(distinct, validation=None))
        return cls(found, Choice(values, float(noise), weights), distinct, score)


def _select_with_weights(kernel: NetworkKernel, names: Collection[str], problem: Problem) -> Choice:
    """The dense ReLU kernel has the cheapest gradient. Any other takes its weights, and then climbs."""
    is_plain = (kernel.name, kernel.activation.name, kernel.ntk) == (NNGPKernel.name, "relu", False)
    depths = [int(depth) for depth in LADDERS["depth"]] if "depth" in names else [kernel.depth]
    problem = problem.distinct()
    best, (x, y) = _weighted_relu(problem, depths)
    if is_plain and {"activation", "depth"} <= set(names):
        best = _or_sine(best, x, y, problem)
    values, weights, score = best.choice.values, best.choice.weights, best.score
    assert weights is not None
    if "activation" not in values and (not is_plain or problem.validation is not None):
        # The ladders are for inputs of unit size.
        weights = weights / weights.square().mean().sqrt()
        distinct = problem.distinct(weights).weighted(weights)
        values = _climb(kernel, names, distinct.sample(KERNEL_ROWS))
        score = score_of(kernel, values, distinct)
    elif problem.validation is not None:
        score = score_of(kernel, values, best.problem)
    if problem.noise is not None or problem.validation is not None:
        return Choice(values, score.noise if problem.noise is None else problem.noise, weights)
    # Values that were fitted to few rows flatter them, by about this share (Akaike's final prediction error).
    freedom = min(best.found.freedom + len(LADDERS.keys() & names), y.numel() / 3)
    return Choice(values, score.noise + 2 * freedom / (y.numel() - freedom) * score.variance, weights)


def _weighted_relu(problem: Problem, depths: list[int]) -> tuple[_Weighted, Pair]:
    """With the rows that it was fitted to."""
    weights = None
    # Copies that differ in a column of no use, such as a serial number, show once it has lost its weight.
    for _ in range(2):
        rows = problem.distinct(weights).sample(KERNEL_ROWS).train
        best = _Weighted.of(fit_relevance(NNGPKernel().network(), *rows, problem.noise, depths), problem)
        weights, kept = best.choice.weights, len(best.problem.train[0]) / len(problem.train[0])
        if kept > 0.98 or best.score.noise < 2 * best.choice.noise:
            break
    return best, rows


def _or_sine(relu: _Weighted, x: Tensor, y: Tensor, problem: Problem) -> _Weighted:
    """ReLU's prior favours slow changes so much that it takes quick ones for noise, which a sine does not.

    ReLU carries trends beyond the data, so it stays unless the sine is also notably better on unseen rows.
    """
    network = NNGPKernel(activation="sine").network()
    residuals, weights = relu.score.residuals, relu.found.values()[0]
    seen = relu.problem.train[0][:KERNEL_ROWS] / weights
    start = find_pattern(network, seen, residuals[:KERNEL_ROWS], weights) if residuals.any() else None
    if start is None:
        return relu
    found = fit_sine(network, x, y, problem.noise, start, float(residuals.square().mean()) / 4)
    sine = _Weighted.of(found, problem, activation=network.activation)
    better = NOTABLE * sine.score.residuals.square().mean() < residuals.square().mean()
    return sine if better else relu


def _climb(kernel: NetworkKernel, chosen: Collection[str], problem: Problem) -> dict[str, float]:
    """A pattern search over the ladders, from the rungs nearest to the kernel's own values."""
    names = [name for name in chosen if name in LADDERS]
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
