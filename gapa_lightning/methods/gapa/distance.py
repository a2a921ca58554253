"""The joint variance: how far a layer's whole pre-activation vector lies from the training data."""

from functools import cached_property

import torch
from torch import Tensor

from gapa_lightning.compat.torch import exact_matmul
from gapa_lightning.core.updates import LEAST_ROWS
from gapa_lightning.methods.gapa.embedding import Embedding, fit_embedding
from gapa_lightning.methods.gapa.plan import Plan, Trace
from gapa_lightning.methods.groups import group_means, grouped, k_means, tightened
from gapa_lightning.observe.tracing.ragged import uneven_weights
from gapa_lightning.storage.records import Record

SEARCHED_ROWS = 512
LEADING_DIRECTIONS = 16
# In so few dimensions stored vectors lie too close together for a float32 search, and float64 is cheap.
FEW_DIMENSIONS = 5
# These three were chosen on validation data. The ridge is a share of a variance, and bounds any stretch.
PLANE_DIRECTIONS, METRIC_STEPS, METRIC_RIDGE = 4, 3, 0.01
# A variance under this share of the data's is rounding.
ROUNDING = 1e-8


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
    """Means of groups of near training rows, in the embedding's coordinates and relative to their centre.

    A mean lies further from a new row than the nearest training row does. So distance counts for less along
    the directions in which groups are wide: all groups by `metric`, and each one by its `planes`.
    """

    embedding: Embedding
    centre: Tensor
    vectors: Tensor
    # The root mean square distance of the training data from the centre.
    spread: float
    # `(coordinates, coordinates)`. Distances are taken after it.
    metric: Tensor | None = None
    # `(directions, vectors, coordinates)`. Squared distances lose the squares along these, up to `width`.
    planes: Tensor | None = None
    width: float = 0.0
    # Whether most groups are copies of one row.
    discrete: bool = False

    def measure(self, h: Tensor, rounding: float = 0.0) -> tuple[Tensor, Tensor]:
        """`r`, and the coordinates along the strongest directions, which the noise law may depend on.

        `rounding` is the relative error of an `h` that was computed in half precision. It is no novelty.
        """
        error = rounding * h.norm(dim=1, keepdim=True) if rounding else None
        points, directions = self.embedding(h, error) - self.centre, self.embedding.basis.shape[1]
        distance = self.distance(points)
        if error is not None and self.discrete:
            blur = rounding if self.embedding.angular else error[:, 0] * self.embedding.gains[:-1].mean()
            distance = distance.masked_fill(distance < blur, 0).clamp_min(self._resolution)
        return distance, points[:, max(0, directions - LEADING_DIRECTIONS) : directions]

    def distance(self, points: Tensor) -> Tensor:
        """`r`, `(batch,)`: the distance to the nearest stored vector."""
        points = points.to(self.vectors.dtype).to(self._searched.dtype)
        points = points if self.metric is None else exact_matmul(points, self.metric)
        # Pixels come in hundreds of thousands. A program for export has no number of rows to split by.
        many = isinstance(points.shape[0], int) and points.shape[0] > SEARCHED_ROWS
        nearest = torch.cat([*map(self._least, points.split(SEARCHED_ROWS))]) if many else self._least(points)
        return (nearest + points.square().sum(1)).clamp_min(self._resolution**2).sqrt().float()

    def _least(self, points: Tensor) -> Tensor:
        """The least squared distance, less the point's own squared length."""
        squares = torch.addmm(self._norms, points, self._searched.T, alpha=-2)
        if self.planes is not None:
            along = torch.addmm(self._planes[1], points, self._planes[0]).unflatten(1, self.planes.shape[:2])
            squares = squares - along.square().sum(1).clamp_max(self.width)
        return squares.amin(1)

    @property
    def _resolution(self) -> float:
        """Distances below the search's rounding error count as equal, or ties would be ranked by chance."""
        return (1e-5 if self.vectors.dtype is torch.float64 else 3e-3) * self.spread

    @cached_property
    def _searched(self) -> Tensor:
        # A GPU may be set to multiply float32 matrices with only ten bits.
        vectors = self.vectors if self.vectors.is_cpu else self.vectors.double()
        return vectors if self.metric is None else exact_matmul(vectors, self.metric)

    @cached_property
    def _norms(self) -> Tensor:
        return self._searched.square().sum(1)

    @cached_property
    def _planes(self) -> tuple[Tensor, Tensor]:
        assert self.planes is not None
        planes = self.planes.to(self._searched.dtype)
        return planes.flatten(0, 1).T, -(planes * self._searched).sum(2).flatten()


def store_vectors(sample: Tensor, most: int, classifier: bool) -> StoredVectors | None:
    """At most `most` vectors for a sample `(rows, neurons)` in random order. None for under ten rows."""
    if not (count := min(most, len(sample) // LEAST_ROWS)):
        return None
    embedding = fit_embedding(sample, classifier)
    points = embedding(sample)
    centre = points.mean(0)
    points = points - centre
    points = points.double() if points.shape[1] <= FEW_DIMENSIONS else points
    # Planes take the room that the vectors leave. A classifier's many directions gain nothing from them.
    directions = 0 if classifier else min(PLANE_DIRECTIONS, embedding.basis.shape[1] // 2, most // count - 1)
    # A regression with all the vectors that it asked for does as well without a metric, and has a lower NLL.
    stretched, metric = classifier or count < most, torch.eye(points.shape[1]).to(points)
    moved, size = points, float(points.square().sum(1).mean()) or 1.0
    for _ in range(METRIC_STEPS if directions else 1):
        group = grouped(moved, k_means(moved, count))
        group = tightened(moved, group) if directions else group
        vectors = group_means(points, group, count)
        metric = _metric(points - vectors[group], size) if stretched else metric
        moved = points @ metric
    offsets, spread = (points - vectors[group]) @ metric, float(moved.square().sum(1).mean().sqrt()) or 1.0
    squares = offsets.square().sum(1)
    planes = _planes(offsets, group, directions, size) if directions else None
    discrete = bool(squares.median() <= ROUNDING * size)
    width = float(squares.quantile(0.99))
    return StoredVectors(
        embedding, centre, vectors, spread, metric if stretched else None, planes, width, discrete
    )


def _metric(offsets: Tensor, size: float) -> Tensor:
    """It whitens the rows' offsets from their groups' means, and leaves an average direction as it is."""
    variances, directions = torch.linalg.eigh(offsets.double().T @ offsets.double() / len(offsets))
    variances = variances + METRIC_RIDGE * variances.mean() + ROUNDING * size
    return (directions * (variances / variances.mean()).rsqrt() @ directions.T).to(offsets.dtype)


def _planes(offsets: Tensor, group: Tensor, count: int, size: float) -> Tensor:
    """Each group's widest directions, with a length that is near 1 where the others are far thinner."""
    planes = []
    for rows in offsets[group.argsort(stable=True)].double().split(group.bincount().tolist()):
        _, values, directions = torch.linalg.svd(rows, full_matrices=False)
        wide, rest = values.square().split([count, len(values) - count])
        thin = rest.sum() / (rows.shape[1] - count) + METRIC_RIDGE * wide[0] + ROUNDING * size
        planes.append(directions[:count] * (wide / (wide + thin)).sqrt()[:, None])
    return torch.stack(planes, 1).to(offsets.dtype)
