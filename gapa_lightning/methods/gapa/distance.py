"""The joint variance: how far a layer's whole pre-activation vector lies from the training data."""

from functools import cached_property

import torch
from torch import Tensor

from gapa_lightning.methods.gapa.embedding import Embedding, fit_embedding
from gapa_lightning.methods.gapa.plan import Plan, Trace
from gapa_lightning.observe.tracing.ragged import uneven_weights
from gapa_lightning.storage.records import Record

KMEANS_STEPS, SEARCHED_ROWS = 6, 512
LEADING_DIRECTIONS = 16
# In so few dimensions stored vectors lie too close together for a float32 search, and float64 is cheap.
FEW_DIMENSIONS = 5


def joint_vectors(trace: Trace, plan: Plan) -> Tensor:
    """The joint site's pre-activations: `(batch, positions, neurons)` for a plan `by_position`.

    Otherwise they are `(batch, neurons)`, averaged over positions but not over padding.
    """
    assert plan.joint_site is not None
    pre = trace.pre(plan.joint_site)
    if plan.by_position:
        return pre.flatten(1, -2) if pre.ndim > 2 else pre[:, None]
    if not plan.joint_sequence:
        return pre if pre.ndim == 2 else pre.mean(tuple(range(1, pre.ndim - 1)))
    # A position that the output does not depend on is padding, however the model masks it.
    live = (trace.pull_back([plan.joint_site], uneven_weights(trace.output))[0] != 0).any(-1)
    if (unpadded := trace.unpadded(plan.joint_site)) is not None:
        live &= unpadded
    return torch.where(live[..., None], pre, 0).sum(1) / live.sum(1, keepdim=True).clamp_min(1)


class StoredVectors(Record, schema="stored vectors"):
    """Vectors that cover the training data, in the embedding's coordinates and relative to their centre."""

    embedding: Embedding
    centre: Tensor
    vectors: Tensor
    # The root mean square distance of the training data from the centre.
    spread: float

    def points(self, h: Tensor) -> Tensor:
        return self.embedding(h) - self.centre

    def leading(self, points: Tensor) -> Tensor:
        """The coordinates along the strongest directions, which the noise law may depend on."""
        directions = self.embedding.basis.shape[1]
        return points[:, max(0, directions - LEADING_DIRECTIONS) : directions]

    def distance(self, points: Tensor) -> Tensor:
        """`r`, `(batch,)`: the distance to the nearest stored vector."""
        points = points.to(self.vectors.dtype)
        # Distances below the search's rounding error count as equal, or ties would be ranked by chance.
        resolution = 1e-5 if points.dtype is torch.float64 else 3e-3
        points = points.to(self._searched.dtype)
        # Pixels come in hundreds of thousands. A program for export has no number of rows to split by.
        many = isinstance(points.shape[0], int) and points.shape[0] > SEARCHED_ROWS
        parts = [
            torch.addmm(self._norms, part, self._searched.T, alpha=-2).amin(1)
            for part in (points.split(SEARCHED_ROWS) if many else [points])
        ]
        nearest = torch.cat(parts) if many else parts[0]
        return (nearest + points.square().sum(1)).clamp_min((resolution * self.spread) ** 2).sqrt().float()

    @cached_property
    def _searched(self) -> Tensor:
        # A GPU may be set to multiply float32 matrices with only ten bits.
        return self.vectors if self.vectors.is_cpu else self.vectors.double()

    @cached_property
    def _norms(self) -> Tensor:
        return self._searched.square().sum(1)


def store_vectors(sample: Tensor, count: int, classifier: bool) -> StoredVectors:
    """At most `count` k-means centres of a sample `(rows, neurons)` that is in random order."""
    embedding = fit_embedding(sample, classifier)
    points = embedding(sample)
    centre = points.mean(0)
    points = points - centre
    spread = float(points.square().sum(1).mean().sqrt()) or 1.0
    points = points.double() if points.shape[1] <= FEW_DIMENSIONS else points
    return StoredVectors(embedding, centre, k_means(points, count), spread)


def k_means(points: Tensor, count: int) -> Tensor:
    centres = points[:count].clone()
    for _ in range(KMEANS_STEPS if len(points) > count else 0):
        norms = centres.square().sum(1)
        nearest = torch.cat([torch.addmm(norms, p, centres.T, alpha=-2).min(1)[1] for p in points.split(512)])
        members = nearest.bincount(minlength=count)[:, None]
        sums = torch.zeros_like(centres).index_add_(0, nearest, points)
        centres = torch.where(members > 0, sums / members.clamp_min(1), centres)
    return centres
