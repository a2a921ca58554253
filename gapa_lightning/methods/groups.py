"""Cutting a sample into groups of at least ten near rows, so that no stored vector gives one row away."""

import torch
from torch import Tensor

from gapa_lightning.core.updates import LEAST_ROWS

KMEANS_STEPS, CLAIM_STEPS, ROWS_AT_ONCE = 5, 2, 512
# Swaps compare all pairs of rows. They matter only where rows are few.
SWAP_STEPS, SWAPPED_ROWS = 12, 1200


def grouped(points: Tensor, centres: Tensor) -> Tensor:
    """Each point's group, `(rows,)`. There must be ten points for each of these first centres."""
    for _ in range(CLAIM_STEPS):
        group, taken = nearest(points, centres), points.new_zeros(len(points))
        norms = points.square().sum(1)
        # Small groups claim their ten first, since few other points are near them.
        for numbers in group.bincount(minlength=len(centres)).argsort(stable=True).split(ROWS_AT_ONCE):
            distances = torch.addmm(norms, centres[numbers], points.T, alpha=-2)
            for number, row in zip(numbers.tolist(), distances, strict=True):
                claimed = row.add_(taken).topk(LEAST_ROWS, largest=False, sorted=False).indices
                group[claimed], taken[claimed] = number, torch.inf
        centres = group_means(points, group, len(centres))
    return group


def tightened(points: Tensor, group: Tensor) -> Tensor:
    """Groups of the same sizes, after swaps of two points that lower the summed squared offsets."""
    if len(points) > SWAPPED_ROWS:
        return group
    group, inverse = group.clone(), 1 / group.bincount()
    apart = torch.cdist(points, points).square()
    for _ in range(SWAP_STEPS):
        moves = torch.cdist(points, group_means(points, group, len(inverse))).square()
        # A swap also moves both means towards their new points.
        changes = (moves - moves.gather(1, group[:, None]))[:, group] - apart * inverse[group]
        change, partner = (changes + changes.T).masked_fill_(group == group[:, None], 0).min(1)
        if not len(gaining := (change < -1e-6 * moves.mean()).nonzero()[:, 0]):
            break
        before, partners, touched = group.tolist(), partner.tolist(), set[int]()
        for row in gaining[change[gaining].argsort(stable=True)].tolist():
            own, other = before[row], before[partners[row]]
            if touched.isdisjoint((own, other)):
                touched.update((own, other))
                group[row], group[partners[row]] = other, own
    return group


def group_means(points: Tensor, group: Tensor, count: int) -> Tensor:
    """A group with no points gets NaN."""
    sums = points.new_zeros(count, *points.shape[1:]).index_add_(0, group, points)
    return sums / group.bincount(minlength=count).view(-1, *[1] * (points.ndim - 1))


def k_means(points: Tensor, count: int) -> Tensor:
    centres = points[:count].clone()
    for _ in range(KMEANS_STEPS if len(points) > count else 0):
        means = group_means(points, nearest(points, centres), count)
        centres = centres.where(means.isnan(), means)
    return centres


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    norms = centres.square().sum(1)
    return torch.cat(
        [torch.addmm(norms, p, centres.T, alpha=-2).min(1)[1] for p in points.split(ROWS_AT_ONCE)]
    )
