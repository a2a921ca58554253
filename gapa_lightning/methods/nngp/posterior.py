"""Exact GP regression with a zero mean. All ranks call these functions together, with the same arguments."""

import math

import torch
from torch import Tensor

from gapa_lightning.core.ranks import Ranks
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.cholesky import STRIP, Factor
from gapa_lightning.methods.nngp.costs import chunks, work_of_ranks
from gapa_lightning.methods.nngp.gram import Advance, Gram
from gapa_lightning.methods.nngp.memory import budget, check_memory
from gapa_lightning.methods.nngp.progress import progress_bar
from gapa_lightning.storage.records import Record

# As shares of the prior variance. A pivot below the first is rounding error.
SMALLEST_PIVOT, FIRST_NOISE = 1e-13, 1e-10
# The kernel of distinct rows must differ by more than this share for the solve to have any digits left.
SMALLEST_CONTRAST = 1e-11


class Solution(Record, schema="solution"):
    """`weights = (K + noise_variance I)⁻¹ y`, shaped `(rows, outputs)`."""

    weights: Tensor
    # With the part that had to be added.
    noise_variance: float
    added_noise: float
    log_marginal_likelihood: float


def solve(gram: Gram, targets: Tensor, noise: float, ranks: Ranks, progress: bool) -> tuple[Solution, Factor]:
    """The noise grows tenfold while the factorisation fails."""
    ranks.gather(lambda: check_contrast(gram))
    prior, used = float(gram.rows.diagonal.value.mean()), noise
    while (factor := factorised(gram, used, ranks, progress, SMALLEST_PIVOT)) is None:
        if used > prior:
            raise GAPAError(
                f"The kernel matrix is not positive definite even with a noise variance of {used:.3g}. "
                "Standardise the inputs, and check that the activation is a fixed function of each value."
            )
        used = max(10 * used, FIRST_NOISE * prior)
    weights = factor.solve(targets)
    normaliser = targets.shape[1] * (factor.log_determinant() + len(targets) * math.log(2 * math.pi))
    likelihood = -0.5 * (float((targets * weights).sum()) + normaliser)
    return Solution(weights, used, used - noise, likelihood), factor


def factorised(
    gram: Gram, noise: float, ranks: Ranks, progress: bool, smallest_pivot: float
) -> Factor | None:
    """The factor of `K + noise I`, or None if it has none."""
    rows, x = gram.rows, gram.rows.x

    def strip(own: slice) -> Tensor:
        values = gram(rows[own], rows[: own.stop], lower=True, advance=bar.update)
        values[:, own].diagonal().copy_(rows[own].diagonal.value + noise)
        return values

    check_memory(len(x), x.shape[1], ranks.size, budget(ranks, x.device))
    shown, entries = progress and ranks.rank == 0, work_of_ranks(len(x), 0, ranks.size)[0].entries
    with progress_bar(f"the kernel of {len(x):,} rows", entries, shown) as bar:
        factor = Factor(len(x), strip, ranks, x.device)
    with progress_bar(f"factorising {len(x):,} rows", 1, shown) as bar:
        return factor if factor.factorise(smallest_pivot, bar.update) else None


def check_contrast(gram: Gram) -> None:
    """Deep in the ordered phase every input gives the same output, and the GP would be sure of a constant."""
    sample = gram.rows[:: math.ceil(len(gram.rows) / 64)]
    if gram.network.depth == 0 or (sample.x == sample.x[0]).all():
        return
    values = gram(sample, sample)
    if values.max() < 1e-200 or values.max() - values.min() < SMALLEST_CONTRAST * values.max():
        raise GAPAError(
            f"At depth {gram.network.depth} the kernel is the same for all pairs of rows, to rounding, "
            "so the GP cannot tell them apart. Lower depth, or move weight_variance to the edge of chaos: 2 "
            "for ReLU, and a little over 1 for tanh with a small bias_variance. If the inputs are tiny, "
            "standardise them."
        )


def posterior_mean(gram: Gram, weights: Tensor, x: Tensor, progress: bool) -> Tensor:
    """`K(x, X) weights`. It needs no factor and no other rank."""
    means = [weights.new_zeros(0, weights.shape[1])]
    with progress_bar(f"predicting {len(x):,} rows", len(x) * len(weights), progress) as bar:
        for start in range(0, len(x), STRIP):
            means.append(
                gram(gram.prepare(x[start : start + STRIP]), gram.rows, advance=bar.update) @ weights
            )
    return torch.cat(means)


def posterior_moments(
    gram: Gram, factor: Factor, weights: Tensor, x: Tensor, progress: bool
) -> tuple[Tensor, Tensor]:
    """The mean `(rows, outputs)`, and the variance `(rows,)` of the function: `k(x, x) - |L⁻¹ K(X, x)|²`."""
    mean, variance = x.new_zeros(len(x), weights.shape[1]), x.new_zeros(len(x))
    entries = len(x) * sum(len(strip) for strip in factor.own.values())
    with progress_bar(f"predicting {len(x):,} rows", entries, progress and factor.ranks.rank == 0) as bar:
        for chunk in chunks(len(x), factor.size, factor.ranks.size):
            mean[chunk], variance[chunk] = _chunk_moments(gram, factor, weights, x[chunk], bar.update)
    return mean, variance


def _chunk_moments(
    gram: Gram, factor: Factor, weights: Tensor, x: Tensor, advance: Advance
) -> tuple[Tensor, Tensor]:
    new = gram.prepare(x)
    cross = factor.for_own_strips(lambda own: gram(gram.rows[own], new, advance=advance))
    mean = x.new_zeros(len(x), weights.shape[1])
    for number in cross:
        mean.addmm_(cross[number].T, weights[factor.layout[number][0]])
    prior = new.diagonal.value
    explained = sum(block.square().sum(0) for block in factor.whitened(cross, len(x)))
    # The difference is no more exact than the prior's last digit.
    return factor.summed(mean), (prior - explained).maximum(prior * torch.finfo(prior.dtype).eps)
