"""Rows that copy other rows. A GP takes a copy for a second measurement without noise.

Rows with near inputs and different targets are no copies: they are the best evidence of the noise.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gapa_lightning.methods.nngp.cuts import cuts

# Inputs are near within this share of the rows' usual spacing, and the same within `SAME` of their spread.
NEAR, SAME = 0.25, 1e-5
# Targets that so large a share of the distinct rows has, as zero does among counts, agree by chance.
COMMON = 0.02
# Fewer rows that agree with a neighbour, or under half of those that have one, may be chance too.
FEWEST_COPIES = 5
# Once the noise is known, the targets of copies agree to this share of its deviation.
OF_NOISE = 0.1
ROWS_AT_ONCE, SPREAD_ROWS = 256, 500
# Rows are compared within cells of at most this many. Each tree of cells cuts at its own share of the rows.
CELL_ROWS, CUTS = 2048, (0.5, 0.41, 0.62)


def identify(rows: list[tuple[Tensor, Tensor]], noise: float) -> Tensor:
    """`originals` for the training rows and then for any validation rows, which never judge the former."""

    def of(x: Tensor, y: Tensor) -> Tensor:
        return originals(x, y.nan_to_num(math.inf), y.new_tensor(OF_NOISE * math.sqrt(noise)), sure=True)

    training = of(*rows[0])
    if len(rows) == 1:
        return training
    kept = (training == torch.arange(len(training), device=training.device)).nonzero()[:, 0]
    together = of(*(torch.cat([part[kept], other]) for part, other in zip(*rows, strict=True)))
    places = torch.cat([kept, len(training) + torch.arange(len(rows[1][0]), device=kept.device)])
    return torch.cat([training, places[together[len(kept) :]]])


def originals(x: Tensor, y: Tensor, tolerance: Tensor, *, sure: bool = False) -> Tensor:
    """For each row the first that it copies, or itself: all rows near it must have its target.

    Args:
        x: Inputs `(rows, features)`, as the kernel sees them.
        y: Targets `(rows, outputs)`.
        tolerance: How far the targets of copies may differ, for each output.
        sure: Leave the rows alone that chance could explain.
    """
    first = own = torch.arange(len(x), device=x.device)
    x = x - x.mean(0)
    spread, dimensions = _spread(x[:: len(x) // SPREAD_ROWS + 1])
    for same in (True, False):
        left = (first == own).nonzero()[:, 0]
        radius = spread * (SAME if same else NEAR * len(left) ** (-1 / dimensions))
        earliest, agreed, accompanied = _neighbours(x[left], y[left], radius, tolerance)
        if not sure or (agreed.sum() >= FEWEST_COPIES and 2 * agreed.sum() >= accompanied.sum()):
            first = own.index_put((left,), left[earliest].where(agreed, left))[first]
    if sure:
        value = y.unique(dim=0, return_inverse=True)[1]
        counts = torch.zeros_like(own).index_add_(0, value, (first == own).long())
        first = own.where(counts[value] > 1 + COMMON * counts.sum(), first)
    return first


def _spread(x: Tensor) -> tuple[float, float]:
    """The rows' distance from their centre, and the number of directions in which they really vary."""
    products = x @ x.T / len(x)
    total = float(products.trace())
    return total**0.5, max(1.0, total**2 / max(float(products.square().sum()), 1e-300))


def _neighbours(x: Tensor, y: Tensor, radius: float, tolerance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's first neighbour, whether it has others that all agree with it, and whether it has any."""
    own = torch.arange(len(x), device=x.device)
    first, others, differing = own.clone(), torch.zeros_like(own), torch.zeros_like(own)
    for cell in _cells(x):
        members = x[cell]
        squares = members.square().sum(1)
        for rows in cuts(len(cell), ROWS_AT_ONCE):
            gaps = torch.addmm(squares, members[rows], members.T, alpha=-2)
            down, across = (gaps <= (radius**2 - squares[rows])[:, None]).nonzero().T
            row, other = cell[rows][down], cell[across]
            first.scatter_reduce_(0, row, other, "amin")
            others.index_add_(0, row, (row != other).long())
            differing.index_add_(0, row, ((y[row] - y[other]).abs() > tolerance).any(1).long())
    return first, (others > 0) & (differing == 0), others > 0


def _cells(x: Tensor) -> Iterator[Tensor]:
    """Groups of rows that lie together, so that the time of comparing them grows with the rows, not faster.

    The rows are halved again and again along random directions. Near rows that one such tree happens to part
    meet in another, which cuts elsewhere.
    """
    generator = torch.Generator().manual_seed(0)
    for share in CUTS if len(x) > CELL_ROWS else CUTS[:1]:
        pending = [torch.arange(len(x), device=x.device)]
        while pending:
            if len(cell := pending.pop()) <= CELL_ROWS:
                yield cell
                continue
            direction = torch.randn(x.shape[1], generator=generator).to(x)
            ordered = cell[(x[cell] @ direction).argsort(stable=True)]
            pending += ordered.tensor_split([int(share * len(cell))])
