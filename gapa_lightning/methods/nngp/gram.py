"""Large kernel matrices without gradients, tile by tile.

`down` is a slice of a matrix's rows, `across` one of its columns, and a tile is `matrix[down, across]`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from gapa_lightning.methods.nngp.angle_table import CELLS, AngleTable
from gapa_lightning.methods.nngp.convolution import ConvNetwork
from gapa_lightning.methods.nngp.costs import LINE
from gapa_lightning.methods.nngp.cuts import cuts
from gapa_lightning.methods.nngp.network import SAME, Diagonal, Network

# A CPU's tile and its temporaries stay in cache. A GPU needs more work for each launch.
CPU_TILE, GPU_TILE = (128, 512), (512, 2048)
# A tile of images has its windows cut out once for this many tiles of the others.
TILES_IN_BLOCK = 16

Advance = Callable[[float], object]


def _silent(done: float) -> None:
    pass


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


class Gram(ABC):
    """The kernel between the rows `x` and any others. A kernel's `gram` makes one."""

    def __init__(self, network: Network, x: Tensor) -> None:
        self.network = network
        self.rows = self.prepare(x)

    @abstractmethod
    def prepare(self, x: Tensor) -> PreparedRows: ...

    @abstractmethod
    def __call__(
        self, first: PreparedRows, second: PreparedRows, lower: bool = False, advance: Advance = _silent
    ) -> Tensor:
        """The matrix. `advance` is told each further number of its entries that is done.

        With `lower`, `first` is the end of `second`, and entries above the diagonal may be any finite number.
        """


class TiledGram(Gram):
    """Any kernel, from its `evaluate` alone."""

    def __init__(self, network: Network, x: Tensor, evaluate: Callable[..., Tensor]) -> None:
        self.evaluate = partial(evaluate, network)
        super().__init__(network, x)

    def prepare(self, x: Tensor) -> PreparedRows:
        value = torch.cat([self.evaluate(part, part).diagonal() for part in x.split(CPU_TILE[0])])
        return PreparedRows(x, Diagonal(x.new_empty(0, len(x)), value), False)

    def __call__(
        self, first: PreparedRows, second: PreparedRows, lower: bool = False, advance: Advance = _silent
    ) -> Tensor:
        matrix = first.x.new_zeros(len(first), len(second))
        for down, across in _tiles(matrix, lower):
            matrix[down, across] = self.evaluate(first.x[down], second.x[across])
        advance(matrix.numel())
        return matrix


class DenseGram(Gram):
    """One matrix product, then the recursion in place."""

    def __init__(self, network: Network, x: Tensor) -> None:
        self.mean_square = _mean_squares(x).median()
        super().__init__(network, x)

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

    def __call__(
        self, first: PreparedRows, second: PreparedRows, lower: bool = False, advance: Advance = _silent
    ) -> Tensor:
        matrix = _empty(len(first), len(second), first.x)
        torch.mm(first.x / first.x.shape[1], second.x.T, out=matrix)
        for down, across in _tiles(matrix, lower):
            tile = matrix[down, across]
            if first.on_sphere and second.on_sphere:
                tile.copy_(self.angle_table(tile))
            else:
                tile.copy_(self.network.covariance(tile, *_diagonals(first, second, down, across)))
        advance(matrix.numel())
        return matrix


class ConvGram(Gram):
    """Images are compared by their patches, which take many times an image's memory.

    So only one block of rows has its patches at a time, and the columns pass by it in narrow strips.
    """

    network: ConvNetwork

    def prepare(self, x: Tensor) -> PreparedRows:
        parts = [self.network.own(part) for part in x.split(min(self.network.pairs_at_once(x), 256))]
        stds, values = torch.cat([part.stds for part in parts], 1), torch.cat([part.value for part in parts])
        return PreparedRows(x, Diagonal(stds, values), False)

    def __call__(
        self, first: PreparedRows, second: PreparedRows, lower: bool = False, advance: Advance = _silent
    ) -> Tensor:
        network, matrix = self.network, first.x.new_zeros(len(first), len(second))
        height, width = self._tile_shape(matrix)
        for block in cuts(len(first), height * TILES_IN_BLOCK):
            downs = cuts(block.stop, height, start=block.start)
            rows = [(down, network.patches(first.x[down])) for down in downs]
            needed = _columns_needed(matrix, block, lower)
            for across in cuts(needed, width):
                column_patches = network.patches(second.x[across])
                for down, row_patches in rows:
                    if across.start < _columns_needed(matrix, down, lower):
                        products = network.products(row_patches, column_patches)
                        diagonals = _diagonals(first, second, down, across)
                        matrix[down, across] = network.covariance(products, *diagonals)
                advance(matrix[block, across].numel())
            # What lies above the diagonal is skipped, and counts as done.
            advance(matrix[block, needed:].numel())
        return matrix

    def _tile_shape(self, matrix: Tensor) -> tuple[int, int]:
        """Nearly square, and a whole number of vector registers wide."""
        side = math.isqrt(self.network.pairs_at_once(matrix))
        return side, side if side < 8 else 8 * round(side / 8)


def _tiles(matrix: Tensor, lower: bool) -> Iterator[tuple[slice, slice]]:
    height, width = CPU_TILE if matrix.is_cpu else GPU_TILE
    for down in cuts(len(matrix), height):
        for across in cuts(_columns_needed(matrix, down, lower), width):
            yield down, across


def _columns_needed(matrix: Tensor, down: slice, lower: bool) -> int:
    """All or, with `lower`, those up to the diagonal, which ends in the matrix's bottom right corner."""
    rows, columns = matrix.shape
    return columns - (rows - down.stop) if lower else columns


def _diagonals(
    first: PreparedRows, second: PreparedRows, down: slice, across: slice
) -> tuple[Diagonal, Diagonal]:
    """Those of a tile's rows and of its columns, shaped to broadcast against it."""
    return first.diagonal[..., down, None], second.diagonal[..., None, across]


def _empty(rows: int, columns: int, like: Tensor) -> Tensor:
    if not like.is_cpu:
        return like.new_empty(rows, columns)
    # Unlike torch, numpy asks Linux for huge pages, which are much quicker to fill and to walk.
    flat = torch.from_numpy(np.empty(rows * columns + LINE))
    to_next_cache_line = -flat.data_ptr() // flat.itemsize % LINE
    return flat[to_next_cache_line:][: rows * columns].view(rows, columns)


def _mean_squares(x: Tensor) -> Tensor:
    return torch.cat([part.square().mean(1) for part in x.split(1024)])
