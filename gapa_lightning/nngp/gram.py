"""Large kernel matrices without gradients: one matrix product, then the recursion in place, tile by tile."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gapa_lightning.nngp.angle_table import CELLS, AngleTable
from gapa_lightning.nngp.network import SAME, Diagonal, Network

# A CPU's tile and its temporaries stay in cache. A GPU needs more work for each launch.
CPU_TILE, GPU_TILE = (128, 512), (512, 2048)


@dataclass(frozen=True)
class PreparedRows:
    """Float64 inputs `(rows, features)`, with what the kernel needs of each."""

    x: Tensor
    diagonal: Diagonal
    # Whether they all have the norm that the angle table is for.
    on_sphere: bool

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice) -> "PreparedRows":
        return PreparedRows(self.x[rows], self.diagonal[..., rows], self.on_sphere)


class Gram:
    """The kernel between the rows `x` and any others."""

    def __init__(self, network: Network, x: Tensor) -> None:
        self.network = network
        self.mean_square = _mean_squares(x).median()
        self.rows = self.prepare(x)

    def prepare(self, x: Tensor) -> PreparedRows:
        squares = _mean_squares(x)
        # Below this size the angle table costs more than it saves.
        worthwhile = self.network.depth > 0 and len(x) ** 2 > 2 * CELLS
        if worthwhile and ((squares - self.mean_square).abs() < SAME * self.mean_square).all():
            one = self.angle_table.diagonal
            return PreparedRows(x, Diagonal(one.stds.expand(-1, len(x)), one.value.expand(len(x))), True)
        return PreparedRows(x, self.network.diagonal(squares), False)

    @cached_property
    def angle_table(self) -> AngleTable:
        return AngleTable(self.network, self.mean_square)

    def __call__(self, first: PreparedRows, second: PreparedRows) -> Tensor:
        matrix = (first.x / first.x.shape[1]) @ second.x.T
        height, width = CPU_TILE if matrix.is_cpu else GPU_TILE
        for top in range(0, len(first), height):
            for left in range(0, len(second), width):
                down, across = slice(top, top + height), slice(left, left + width)
                tile = matrix[down, across]
                if first.on_sphere and second.on_sphere:
                    tile.copy_(self.angle_table(tile))
                else:
                    diagonals = first.diagonal[..., down, None], second.diagonal[..., None, across]
                    tile.copy_(self.network.covariance(tile, *diagonals))
        return matrix


def _mean_squares(x: Tensor) -> Tensor:
    return torch.cat([part.square().mean(1) for part in x.split(1024)])
