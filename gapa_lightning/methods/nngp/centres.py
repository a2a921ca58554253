"""Inducing points as the centres of clusters of training rows, by k-means."""

import torch
from torch import Tensor

from gapa_lightning.core.updates import LEAST_ROWS
from gapa_lightning.methods.groups import group_means, k_means, nearest

ROWS_AT_ONCE = 256


def centres(rows: Tensor, seen: Tensor, count: int) -> Tensor:
    """At most `count` distinct means `(centres, features)` of `rows`.

    Each is of at least ten rows or, where there are fewer for each, of as many as there are and at least two.

    Args:
        rows: `(rows, features)`, in random order.
        seen: The same rows in the space where they are clustered.
    """
    count = max(1, min(count, len(rows) // 2))
    seen = (seen - seen.mean(0)).float()
    starts = seen[_first_distinct(seen)[:count]]
    middles = k_means(torch.cat([starts, seen]), len(starts))
    cluster = nearest(seen, middles)
    means, least = group_means(rows.double(), cluster, len(middles)), min(LEAST_ROWS, len(rows) // count)
    sizes = cluster.bincount(minlength=len(middles))
    for small in (sizes < least).nonzero()[:, 0].split(ROWS_AT_ONCE):
        around = torch.cdist(middles[small], seen).topk(least, largest=False).indices
        means[small] = rows[around.sort().values].double().mean(1)
    return means[_first_distinct(means)]


def _first_distinct(x: Tensor) -> Tensor:
    """The position of each distinct row's first appearance, in order."""
    distinct, kinds = x.unique(dim=0, return_inverse=True)
    first = torch.full((len(distinct),), len(x)).scatter_reduce(0, kinds, torch.arange(len(x)), "amin")
    return first.sort().values
