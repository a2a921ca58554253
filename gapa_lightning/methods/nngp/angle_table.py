"""Depth for free: between rows of one norm, the whole recursion is a function of the angle between them."""

import math

import torch
from torch import Tensor

from gapa_lightning.methods.nngp.network import SAME, Network

CELLS, ROOT = 4096, math.sqrt(2)
# Of the kernel's range rather than its size, since a deep kernel's values differ only in late digits.
TOLERANCE = 1e-11
ROUNDING = 32 * torch.finfo(torch.float64).eps


class AngleTable:
    """A cubic for each cell of the angle. A cell that fails its check against the recursion is not used.

    The cells are even in `√(1 − cos) − √(1 + cos)`, which is smooth in the angle and quicker than arccos.
    """

    def __init__(self, network: Network, mean_square: Tensor) -> None:
        self.network, self.mean_square = network, mean_square
        self.diagonal = network.diagonal(mean_square.reshape(1))
        steps = torch.arange(2 * CELLS + 1).to(mean_square)
        even = steps / CELLS - 1
        exact = self._recursion(-even * (2 - even.square()).sqrt())
        knots, middles = exact[::2], exact[1::2]
        self.cubics = _cubics(knots)
        error = (self._interpolated(steps[1::2] / 2) - middles).abs()
        unreliable = error > TOLERANCE * (knots.max() - knots.min()) + ROUNDING * knots.abs().max()
        # The last entry is for the angle π itself.
        self.unreliable = torch.cat([unreliable, unreliable[-1:]]) if unreliable.any() else None

    def __call__(self, products: Tensor) -> Tensor:
        """The kernel from `x·x′ / d`."""
        gap = torch.threshold_(torch.rsub(products / self.mean_square, 1), SAME, 0).flatten()
        position = gap.sqrt().sub_(torch.rsub(gap, 2).relu_().sqrt_()).add_(ROOT).mul_(CELLS / (2 * ROOT))
        values = self._interpolated(position)
        if self.unreliable is not None:
            again = self.unreliable.index_select(0, position.int())
            if again.any() and (again := again & (gap > 0)).any():
                values[again] = self._recursion(1 - gap[again])
        return values.view_as(products)

    def _recursion(self, cosine: Tensor) -> Tensor:
        return self.network.covariance(cosine * self.mean_square, self.diagonal, self.diagonal)

    def _interpolated(self, position: Tensor) -> Tensor:
        cell, t = position.int(), position.frac()
        values = self.cubics[3].index_select(0, cell)
        for power in (2, 1, 0):
            values = self.cubics[power].index_select(0, cell).addcmul_(values, t)
        return values


def _cubics(knots: Tensor) -> Tensor:
    """Coefficients `(4, knots)` of the cubic through the four knots around each cell, from its left end."""
    cells = torch.arange(len(knots), device=knots.device)
    around = (cells - 1).clamp(0, len(knots) - 4)[:, None] + cells[:4]
    powers = (around - cells[:, None]).to(knots)[..., None] ** cells[1:4]
    vandermonde = torch.cat([torch.ones_like(powers[..., :1]), powers], -1)
    cubics = torch.linalg.solve(vandermonde, knots[around] - knots[:, None]).T.contiguous()
    cubics[0] = knots
    return cubics
