"""The coordinates in which a layer's vectors are compared with the training data."""

import torch
from torch import Tensor

from gapa_lightning.compat.torch import exact_matmul
from gapa_lightning.storage.records import Record

MAX_DIRECTIONS = 256
# A wider layer's directions are searched in a subspace of this size, found from this many rows.
WIDE, SUBSPACE, SUBSPACE_ROWS = 512, 288, 2048
# A direction with less than this share of the largest variance holds only rounding.
RANK_TOLERANCE = 1e-10
# Whitening adds this share of the mean variance to each, so that no direction is stretched without bound.
RIDGE = 0.1
# A direction is divided by its variance to this power: 1/2 whitens fully. These and the weight of a
# classifier's log length were chosen on validation data.
REGRESSION_POWER, CLASSIFIER_POWER = 0.5, 0.125
LENGTH_WEIGHT = 0.3


class Embedding(Record, schema="embedding"):
    """Principal directions, with the weak ones stretched: that is where a broken correlation shows.

    A first layer spans no more directions than the input has, which makes the search cheap. Whatever lies
    outside the kept directions becomes one more coordinate, its length.

    A classifier's vectors grow with its confidence, so that in plain distance unfamiliar inputs huddle near
    the origin. They are compared by direction, and by the logarithm of their length.
    """

    origin: Tensor
    # Orthonormal, `(neurons, directions)`.
    basis: Tensor
    # One for each direction, and a last one for what lies outside.
    gains: Tensor
    angular: bool

    def __call__(self, h: Tensor, error: Tensor | None = None) -> Tensor:
        """Rounding moves `h` off the directions by up to `error`, `(batch, 1)`."""
        h = h.to(self.origin.dtype) - self.origin
        points = exact_matmul(h, self.basis)
        if self.basis.shape[1] < self.basis.shape[0]:
            outside = (h - exact_matmul(points, self.basis.T)).norm(dim=1, keepdim=True)
            if error is not None:
                outside = (outside.square() - error.square()).clamp_min(0).sqrt()
            points = torch.cat([points, outside], 1)
        points = points * self.gains[: points.shape[1]]
        if not self.angular:
            return points
        length = points.norm(dim=1, keepdim=True).clamp_min(1e-12)
        return torch.cat([points / length, LENGTH_WEIGHT * length.log()], 1)


def fit_embedding(sample: Tensor, classifier: bool) -> Embedding:
    mean = sample.mean(0)
    variances, directions = _principal(sample, mean)
    kept = int((variances > RANK_TOLERANCE * variances[-1]).sum().clamp(1, MAX_DIRECTIONS))
    variances = torch.cat([variances[-kept:], variances.new_zeros(1)])
    ridge = RIDGE * float(variances[:-1].mean()) or 1.0
    gains = (variances + ridge) ** -(CLASSIFIER_POWER if classifier else REGRESSION_POWER)
    origin = torch.zeros_like(mean) if classifier else mean
    return Embedding(origin, directions[:, -kept:].to(mean).contiguous(), gains.to(mean), classifier)


def _principal(sample: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Variances, ascending, and their directions. Time and memory are linear in a wide layer's width."""
    if sample.shape[1] <= WIDE:
        centred = sample.double() - mean
        return torch.linalg.eigh(centred.T @ centred / len(sample))
    centred = sample[:SUBSPACE_ROWS] - mean
    # The rows are in random order, so the first span a random subspace, which one power step improves.
    basis = torch.linalg.qr(exact_matmul(centred.T, exact_matmul(centred, centred[:SUBSPACE].T)).double()).Q
    points = centred.double() @ basis
    variances, directions = torch.linalg.eigh(points.T @ points / len(points))
    return variances, basis @ directions
