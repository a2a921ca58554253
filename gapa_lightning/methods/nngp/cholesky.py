"""One triangle of a matrix, in strips of rows that are dealt out to the ranks and factorised in place.

Strip `i` holds rows `start:stop` and columns `:stop`. All ranks call every method together.
"""

import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.linalg import solve_triangular

from gapa_lightning.core.ranks import Ranks
from gapa_lightning.methods.nngp.cuts import cuts

# Matrix products reach full speed at about this height.
STRIP = 512
# A small matrix is cut finer, so that the ranks' shares stay even.
STRIPS_PER_RANK = 8


def strips(size: int, ranks: int) -> list[tuple[slice, int]]:
    """The rows of each strip, and the rank that holds it."""
    height = STRIP if ranks == 1 else min(STRIP, math.ceil(size / (STRIPS_PER_RANK * ranks)))
    rows = cuts(size, height)
    # Strips grow longer down the triangle, so they are dealt back and forth, from the longest.
    turns = [*range(ranks), *reversed(range(ranks))]
    owners = [turns[number % len(turns)] for number in reversed(range(len(rows)))]
    return list(zip(rows, owners, strict=True))


class Factor:
    """`L` with `L Lᵀ = A`, once `factorise` has succeeded.

    Args:
        strip: Computes the strip of `A` for a slice of rows. Each rank calls it for its own strips alone.
    """

    def __init__(
        self, size: int, strip: Callable[[slice], Tensor], ranks: Ranks, device: torch.device
    ) -> None:
        self.size, self.ranks, self.device = size, ranks, device
        self.layout = strips(size, ranks.size)
        self.own = self.for_own_strips(strip)

    @property
    def nbytes(self) -> int:
        """What this rank holds."""
        return sum(strip.untyped_storage().nbytes() for strip in self.own.values())

    def for_own_strips(self, compute: Callable[[slice], Tensor]) -> dict[int, Tensor]:
        """`compute(rows)` by the number of the strip. If one rank fails they all raise."""
        results: dict[int, Tensor] = {}
        mine = [(i, rows) for i, (rows, owner) in enumerate(self.layout) if owner == self.ranks.rank]
        self.ranks.gather(lambda: results.update((i, compute(rows)) for i, rows in mine))
        return results

    def factorise(self, smallest_pivot: float, advance: Callable[[float], object]) -> bool:
        """Overwrite `A` with `L`, one block column at a time. False if `A` is not positive definite.

        Args:
            smallest_pivot: A squared pivot below this share of its diagonal entry is rounding, and fails.
            advance: Is told each further share of the work that is done.
        """
        transit = self._empty(self.layout[0][0], self.size * (self.ranks.size > 1)).flatten()
        for j, (columns, owner) in enumerate(self.layout):
            before, height = slice(0, columns.start), columns.stop - columns.start
            pivot = self.own[j] if j in self.own else transit[: height * columns.stop].view(height, -1)
            if j in self.own:
                floor = smallest_pivot * pivot[:, columns].diagonal()
                block = pivot[:, columns].addmm(pivot[:, before], pivot[:, before].T, alpha=-1)
                block, info = torch.linalg.cholesky_ex(block)
                sound = (info == 0) & (block.diagonal().square() > floor).all()
                pivot[:, columns] = block.where(sound, math.nan)
            self._broadcast(pivot, owner)
            if not pivot[-1, -1].isfinite():
                return False
            upper = pivot[:, columns].contiguous().T
            for i, strip in self.own.items():
                if i > j:
                    block = strip[:, columns].addmm(strip[:, before], pivot[:, before].T, alpha=-1)
                    strip[:, columns] = solve_triangular(upper, block, upper=True, left=False)
            start, stop = columns.start / self.size, columns.stop / self.size
            advance(stop**2 * (3 - 2 * stop) - start**2 * (3 - 2 * start))
        return True

    def whitened(self, pending: dict[int, Tensor], width: int) -> Iterator[Tensor]:
        """The blocks of `L⁻¹ B` in order, on every rank. It uses up `pending`, this rank's blocks of `B`."""
        for j, (columns, owner) in enumerate(self.layout):
            if j in self.own:
                # The transposed system suits LAPACK's column order, and so is solved in place.
                upper, block = self.own[j][:, columns].contiguous().T, pending.pop(j)
                solve_triangular(upper, transposed := block.T, upper=True, left=False, out=transposed)
            else:
                block = self._empty(columns, width)
            self._broadcast(block, owner)
            for i, rest in pending.items():
                rest.addmm_(self.own[i][:, columns], block, alpha=-1)
            yield block

    def solve(self, targets: Tensor) -> Tensor:
        """`A⁻¹ targets`, for targets `(size, outputs)` that every rank has."""
        pending = self.for_own_strips(lambda rows: targets[rows].clone(memory_format=torch.contiguous_format))
        solution = torch.cat(list(self.whitened(pending, targets.shape[1])))
        explained = torch.zeros_like(solution)
        for j, (rows, owner) in reversed(list(enumerate(self.layout))):
            solution[rows] -= self.summed(explained[rows])
            if j in self.own:
                strip = self.own[j]
                solution[rows] = solve_triangular(strip[:, rows].T, solution[rows], upper=True)
                explained[: rows.start].addmm_(strip[:, : rows.start].T, solution[rows])
            self._broadcast(solution[rows], owner)
        return solution

    def log_determinant(self) -> float:
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for i, strip in self.own.items():
            total += 2 * strip[:, self.layout[i][0]].diagonal().log().sum()
        return float(self.summed(total))

    def summed(self, tensor: Tensor) -> Tensor:
        """In place, over the ranks."""
        if self.ranks.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def _broadcast(self, tensor: Tensor, owner: int) -> None:
        if self.ranks.size > 1:
            dist.broadcast(tensor, owner)

    def _empty(self, rows: slice, width: int) -> Tensor:
        return torch.empty(rows.stop - rows.start, width, dtype=torch.float64, device=self.device)
