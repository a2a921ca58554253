"""A short vector for each row, whose inner products are the posterior covariances between rows.

A GP's covariance has no low rank, so it is projected on the function's values at some landmarks. The
strongest directions are kept as they are. The others are mixed at random into the remaining entries, which
are scaled so that each row has its exact variance. Far from the landmarks, where the projection alone would
lose most of it, near rows then still share their error.

Nothing here is stored, but a calibration that was updated refers to these vectors. So they must stay the same
function of a fitted GP, in every release.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.core.sampling import scramble
from gapa_lightning.methods.nngp.cuts import cuts
from gapa_lightning.methods.nngp.gram import Gram, PreparedRows

LANDMARKS, STRONGEST, MIXED = 512, 168, 72
# A landmark lies on the line through two of the GP's rows, up to this share of their distance to either side
# of the first. Every third stays close to it.
REACH, CLOSE = 0.7, 0.2
# Variances below this share of the prior's are rounding.
ROUNDING = 1e-10
ROWS_AT_ONCE = 2048


class Projection(NamedTuple):
    """A row's projection is `K(x, landmarks) of_prior - K(x, X) of_data`.

    Attributes:
        noise: The variance that is the factors' unit.
    """

    landmarks: PreparedRows
    of_prior: Tensor
    of_data: Tensor
    noise: float

    def factors(self, gram: Gram, x: Tensor, explained: Tensor, variance: Tensor) -> Tensor:
        """For rows with this posterior `variance`. `explained` is the projection's second term."""
        factors = x.new_zeros(explained.shape, dtype=torch.float32)
        for rows in cuts(len(x), ROWS_AT_ONCE):
            prior = gram(gram.prepare(x[rows]), self.landmarks) @ self.of_prior
            strongest, mixed = (prior - explained[rows]).split([STRONGEST, MIXED], 1)
            left = (variance[rows] - strongest.square().sum(1)).clamp_min(0)
            mixed = left.sqrt()[:, None] * F.normalize(mixed, eps=1e-150)
            factors[rows] = torch.cat([strongest, mixed], 1) / math.sqrt(self.noise)
        return factors


def project(gram: Gram, solve: Callable[[Tensor], Tensor], noise: float, by_row: bool) -> Projection:
    """For the covariance `K(a, b) - K(a, X) solve(K(X, b))`, where `gram` has the rows `X`."""
    x = _landmarks(gram.rows.x)
    landmarks = gram.prepare(F.normalize(x) * math.sqrt(x.shape[1]) if by_row else x)
    cross = gram(gram.rows, landmarks)
    solved = solve(cross)
    covariance = gram(landmarks, landmarks, lower=True) - cross.T @ solved
    noise = max(noise, ROUNDING * float(gram.rows.diagonal.value.mean()))
    floor = ROUNDING * landmarks.diagonal.value
    # A landmark counts by the share of its predictive variance that is the function's.
    scale = (covariance.diagonal().clamp_min(0) + noise + floor).rsqrt()
    values, vectors = torch.linalg.eigh(scale[:, None] * covariance * scale)
    whitening = scale[:, None] * vectors * (values.clamp_min(0) + (floor * scale.square()).mean()).rsqrt()
    # Neither part depends on the signs that the eigensolver happens to give.
    mixing = vectors.T @ (_uniform(LANDMARKS, MIXED, 0) - 0.5).to(vectors)
    strongest = (whitening * mixing[:, 0].sign())[:, -STRONGEST:]
    of_prior = torch.cat([strongest, whitening[:, :-STRONGEST] @ mixing[:-STRONGEST]], 1)
    return Projection(landmarks, of_prior, solved @ of_prior, noise)


def _landmarks(x: Tensor) -> Tensor:
    draws = _uniform(LANDMARKS, 3, 1)
    first, second = (x[(len(x) * column).long()] for column in draws.T[:2])
    steps = REACH * (2 * draws[:, 2:] - 1)
    steps[::3] *= CLOSE
    return first + steps.to(x) * (first - second)


def _uniform(rows: int, columns: int, seed: int) -> Tensor:
    """Numbers in [0, 1) that look random, and are the same with any version of torch."""
    bits = scramble(torch.arange(rows * columns) + (seed << 32)) & (2**32 - 1)
    return bits.view(rows, columns).double() / 2**32
