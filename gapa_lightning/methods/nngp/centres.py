"""Inducing points as the centres of clusters of training rows, by k-means."""

import torch
from torch import Tensor

# A centre averages at least this many rows, where the data has as many for each.
LEAST_ROWS = 10
# Later steps hardly move the centres.
STEPS = 8
ROWS_AT_ONCE = 256


def centres(rows: Tensor, seen: Tensor, count: int) -> Tensor:
    """At most `count` distinct means `(centres, features)` of two or more `rows` each.

    Args:
        rows: `(rows, features)`, in random order.
        seen: The same rows in the space where they are clustered.
    """
    count = max(1, min(count, len(rows) // 2))
    seen = (seen - seen.mean(0)).float()
    middles = seen[_first_distinct(seen)[:count]]
    for _ in range(STEPS):
        cluster = torch.cat([_distances(part, middles).argmin(1) for part in seen.split(ROWS_AT_ONCE)])
        sizes = torch.bincount(cluster, minlength=len(middles))
        middles = _means(seen, cluster, sizes).where(sizes[:, None] > 0, middles)
    means, least = _means(rows.double(), cluster, sizes), min(LEAST_ROWS, len(rows) // count)
    for small in (sizes < least).nonzero()[:, 0].split(ROWS_AT_ONCE):
        nearest = _distances(middles[small], seen).topk(least, largest=False).indices
        means[small] = rows[nearest.sort().values].double().mean(1)
    return means[_first_distinct(means)]


def _first_distinct(x: Tensor) -> Tensor:
    """The position of each distinct row's first appearance, in order."""
    distinct, kinds = x.unique(dim=0, return_inverse=True)
    first = torch.full((len(distinct),), len(x)).scatter_reduce(0, kinds, torch.arange(len(x)), "amin")
    return first.sort().values


def _distances(x: Tensor, others: Tensor) -> Tensor:
    """Squared, less a constant for each row of `x`."""
    return torch.addmm(others.square().sum(1), x, others.T, alpha=-2)


def _means(x: Tensor, cluster: Tensor, sizes: Tensor) -> Tensor:
    return x.new_zeros(len(sizes), x.shape[1]).index_add_(0, cluster, x) / sizes.clamp_min(1)[:, None]
