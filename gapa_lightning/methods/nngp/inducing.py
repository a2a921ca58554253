"""The GP through inducing points `Z` (Titsias, AISTATS 2009), in memory that does not grow with the rows.

With `L Lᵀ = K(Z, Z)`, the features `L⁻¹ K(Z, x)` have independent standard normal weights. What they leave of
the prior variance stays in each prediction's.
"""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gapa_lightning.core.ranks import Ranks
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.cuts import cuts
from gapa_lightning.methods.nngp.gram import Gram
from gapa_lightning.methods.nngp.posterior import FIRST_NOISE, Solution, check_contrast
from gapa_lightning.methods.nngp.progress import progress_bar
from gapa_lightning.methods.nngp.scoring import noise_levels
from gapa_lightning.storage.records import Record

# Rows whose features are held at once, and the height of the strips in which one triangle is added up.
BATCH, STRIP = 2048, 128
# On the diagonal of `K(Z, Z)`, as shares of the prior variance. Each is tried in turn.
JITTERS = (1e-12, 1e-10, 1e-8, 1e-6)


class Inducing(Record, schema="inducing"):
    """`K(x, Z) basis` are features whose weights stay independent after the fit.

    Attributes:
        explained: `(points,)`, the share of each weight's prior variance that the training rows took away.
        rows: The number of training rows.
    """

    basis: Tensor
    explained: Tensor
    rows: int

    def solve(self, targets: Tensor) -> Tensor:
        """What `(K + σ²I)⁻¹ targets` is to the exact GP."""
        return self.basis @ (self.explained[:, None] * (self.basis.T @ targets))

    def moments(self, gram: Gram, weights: Tensor, x: Tensor, progress: bool) -> tuple[Tensor, Tensor]:
        """The mean `(rows, outputs)` and the variance `(rows,)` of the function."""
        mean, variance = x.new_zeros(len(x), weights.shape[1]), x.new_zeros(len(x))
        with progress_bar(f"predicting {len(x):,} rows", len(x) * len(weights), progress) as bar:
            for rows in cuts(len(x), BATCH):
                new = gram.prepare(x[rows])
                cross, prior = gram(new, gram.rows, advance=bar.update), new.diagonal.value
                mean[rows] = cross @ weights
                left = prior - (cross @ self.basis).square_() @ self.explained
                variance[rows] = left.maximum(prior * torch.finfo(prior.dtype).eps)
        return mean, variance


class Solved(NamedTuple):
    """`surprise` is `yᵀ(Q + σ²I)⁻¹y / rows` for each output, where `Q` holds the features' inner products."""

    solution: Solution
    inducing: Inducing
    surprise: Tensor


class Sums:
    """All that the posterior needs of the training rows. `gram` is the kernel of the inducing points."""

    def __init__(self, gram: Gram, outputs: int) -> None:
        check_contrast(gram)
        self.gram, self.prior = gram, float(gram.rows.diagonal.value.mean())
        self.factor, points = _factor(gram, self.prior), len(gram.rows)
        # One tensor, which the ranks reduce in one call.
        sizes = [points**2, points * outputs, outputs, 1, 1]
        self.flat = gram.rows.x.new_zeros(sum(sizes))
        products, projections, self.squares, self.variances, self.rows = self.flat.split(sizes)
        self.products, self.projections = products.view(points, points), projections.view(points, outputs)

    def add(self, x: Tensor, y: Tensor) -> None:
        """Scaled inputs and targets. Whitening before the sum keeps the condition number from squaring."""
        new = self.gram.prepare(x)
        cross = self.gram(self.gram.rows, new)
        features = torch.linalg.solve_triangular(self.factor.T, cross.T, upper=True, left=False).T
        for strip in cuts(len(features), STRIP):
            self.products[strip, : strip.stop].addmm_(features[strip], features[: strip.stop].T)
        self.projections.addmm_(features, y)
        self.squares += y.square().sum(0)
        self.variances += new.diagonal.value.sum()
        self.rows += len(x)

    def reduce(self, ranks: Ranks) -> None:
        if ranks.size > 1:
            dist.all_reduce(self.flat)

    def solve(self, noise: float, chosen: bool) -> Solved:
        """A noise variance that was `chosen` on a sample is chosen again, by the likelihood of all rows."""
        rows, outputs = int(self.rows), len(self.squares)
        eigenvalues, vectors = torch.linalg.eigh(self.products)
        eigenvalues, rotated = eigenvalues.clamp_min(0), vectors.T @ self.projections
        # The prior variance that the features miss, for the average row.
        missed = max(0.0, float(self.variances - self.products.diagonal().sum()) / rows)

        def likelihood(ridge: float) -> tuple[float, Tensor]:
            fitted = (rotated.square() / (eigenvalues + ridge)[:, None]).sum(0)
            surprise = (self.squares - fitted).clamp_min(0) / (ridge * rows)
            determinant = (eigenvalues / ridge).log1p().sum() + rows * math.log(2 * math.pi * ridge)
            return -0.5 * float(rows * surprise.sum() + outputs * determinant), surprise

        ridge = used = max(noise, FIRST_NOISE * self.prior)
        if chosen:
            levels = noise_levels(self.prior, (self.squares / rows).sqrt(), None).tolist()
            ridge = max(levels, key=lambda level: likelihood(level)[0])
            # The ladder is coarse for so many rows. At the best level the surprise is 1.
            ridge = max(levels[0], ridge * float(likelihood(ridge)[1].mean()))
            # It takes in what the features miss, which each prediction adds by itself.
            used = max(ridge - missed, min(used, ridge))
        value, surprise = likelihood(ridge)
        basis = torch.linalg.solve_triangular(self.factor.T, vectors, upper=True)
        weights = basis @ (rotated / (eigenvalues + ridge)[:, None])
        bound = value - outputs * rows * missed / (2 * ridge)
        solution = Solution(weights, used, 0.0 if chosen else used - noise, bound)
        return Solved(solution, Inducing(basis, eigenvalues / (eigenvalues + ridge), rows), surprise)


def _factor(gram: Gram, prior: float) -> Tensor:
    matrix = gram(gram.rows, gram.rows, lower=True)
    for jitter in JITTERS:
        matrix.diagonal().copy_(gram.rows.diagonal.value + jitter * prior)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            return factor
    raise GAPAError(
        "The kernel matrix of the inducing points is not positive definite. Standardise the inputs, and "
        "check that the activation is a fixed function of each value."
    )
