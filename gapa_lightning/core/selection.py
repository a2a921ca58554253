"""Choosing rows to label that lie far from the labelled ones, where the pool has many such rows.

The distance between two rows' loadings is the standard deviation of the difference between their errors.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from tqdm.auto import tqdm

from gapa_lightning.core.sampling import Sample, scramble, uniform
from gapa_lightning.errors import GAPAError

# The choice is made among this many rows, and keeps away from a sample of this many labelled ones.
CANDIDATES, LABELLED = 2**15, 2**13
# Or among this many for each row to choose. Without the labelled rows it is never more: each round would
# find the pool's same far corners again.
CANDIDATES_PER_ROW = 4
# A row's shared variance counts as at most this many times its noise, or a few wild rows would be all.
MOST_VARIANCE = 100.0


def select(pool: Iterable[Tensor], count: int, labelled: Iterable[Tensor] | None, progress: bool) -> Tensor:
    """Positions in the pool, best first. Batches are loadings, `(rows, rank)` in units of a label's noise."""
    known = Sample(LABELLED)
    candidates = Sample(max(CANDIDATES_PER_ROW * count, 0 if labelled is None else CANDIDATES))
    for positions, loadings in _numbered(labelled or (), "labelled rows"):
        known.add(scramble(positions), loadings)
    rows = 0
    for positions, loadings in _numbered(pool, "pool"):
        # A row's chance goes with its squared variance, which keeps rare, informative ones.
        keys = -uniform(positions).log() / loadings.double().square().sum(1).square().clamp_min(1e-300)
        # Positive floats are ordered as their bits are.
        candidates.add(keys.view(torch.long), loadings, positions[:, None])
        rows += len(positions)
    if count > rows:
        raise GAPAError(f"The pool has {rows} rows, so {count} cannot be chosen. Ask for fewer.")
    loadings, positions = Sample.merged([candidates])
    # The origin stands for the rows whose error is known.
    centres = torch.cat([torch.zeros_like(loadings[:1]), *Sample.merged([known])])
    return positions[furthest_in_largest_clusters(loadings, centres, count, progress), 0]


def _numbered(batches: Iterable[Tensor], name: str) -> Iterable[tuple[Tensor, Tensor]]:
    start = 0
    for batch in batches:
        loadings = batch.cpu().double()
        if (broken := ~loadings.sum(1).isfinite()).any():
            raise GAPAError(
                f"The model gives NaN or infinity for row {start + int(broken.nonzero()[0])} of the {name}. "
                "Correct that row, or leave it out."
            )
        loadings = loadings * (MOST_VARIANCE / loadings.square().sum(1, True)).clamp_max(1).sqrt()
        yield torch.arange(start, start + len(loadings)), loadings.float()
        start += len(loadings)


def furthest_in_largest_clusters(
    points: Tensor, centres: Tensor, count: int, progress: bool = False
) -> Tensor:
    """LCMD (Holzmüller et al., arXiv 2203.09410). Each point belongs to the cluster of its nearest centre.

    The cluster with the largest sum of squared distances gives its furthest point, which becomes a centre.
    """
    nearest = [torch.cdist(part, centres).square().min(1) for part in points.split(1024)]
    squares, cluster = (torch.cat(part) for part in zip(*nearest, strict=True))
    norms, free, chosen = points.square().sum(1), torch.ones_like(cluster, dtype=torch.bool), []
    for number in tqdm(range(count), "GAPA: choosing rows", leave=False, disable=not progress):
        largest = cluster == cluster.bincount(squares * free).argmax()
        best = int((squares * largest).masked_fill(~free, -1).argmax())
        new = (torch.addmv(norms, points, points[best], alpha=-2) + norms[best]).clamp_min(0)
        cluster[new < squares], free[best] = len(centres) + number, False
        squares = squares.minimum(new)
        chosen.append(best)
    return torch.tensor(chosen)
