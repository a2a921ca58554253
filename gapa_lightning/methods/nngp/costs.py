"""What a fit costs each rank. `benchmarks.nngp_ranks` checks the counts against runs."""

import math
from dataclasses import dataclass

from gapa_lightning.methods.nngp.cholesky import STRIP, strips
from gapa_lightning.methods.nngp.cuts import cuts

# Rows that are predicted together: at least the first number, and as many more as make the matrix products
# quicker while their kernel on one rank stays within `CHUNK_VALUES`.
CHUNK, WIDEST, CHUNK_VALUES = 1024, 4096, 2**25
# The float64 values in a cache line. Matrix products are quicker where rows start on one.
LINE = 8


def chunks(new: int, rows: int, ranks: int) -> list[slice]:
    """Even parts of `new` rows, for a GP on `rows`."""
    count = max(1, math.ceil(new / _widest(rows, ranks)))
    return cuts(new, LINE * max(1, math.ceil(new / count / LINE)))


def _widest(rows: int, ranks: int) -> int:
    return min(WIDEST, max(CHUNK, CHUNK_VALUES * ranks // max(rows, 1)))


def needed_bytes(rows: int, features: int, ranks: int) -> float:
    """For each rank: its share of the triangle and of one chunk's kernel, a strip in transit, the inputs."""
    shared = rows * (rows + STRIP) / 2 + rows * _widest(rows, ranks)
    return 8 * (shared / ranks + rows * (STRIP + 2 * features))


@dataclass(frozen=True)
class Work:
    """Of one rank, in computing its strips and factorising them.

    The other ranks wait while it does its `alone` flops, which finish the strips that it then sends.
    """

    entries: int
    flops: float
    alone: float
    sent: int
    received: int


def work_of_ranks(rows: int, features: int, ranks: int) -> list[Work]:
    """`flops` counts the inputs' products, but not the kernel's recursion."""
    entries, flops, alone = [0] * ranks, [0.0] * ranks, [0.0] * ranks
    for own, owner in strips(rows, ranks):
        height = own.stop - own.start
        pivot = 2 * height**2 * own.start + height**3 / 3
        entries[owner] += height * own.stop
        flops[owner] += height * (2 * features * own.stop + own.start**2) + pivot
        alone[owner] += pivot
    moved = [8 * count * (ranks > 1) for count in entries]
    return [Work(entries[r], flops[r], alone[r], moved[r], sum(moved) - moved[r]) for r in range(ranks)]
