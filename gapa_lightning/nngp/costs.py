"""What a fit costs each rank. `benchmarks.nngp_ranks` checks the counts against runs."""

from dataclasses import dataclass

from gapa_lightning.nngp.cholesky import STRIP, strips

# Rows that are predicted together.
CHUNK = 1024


def needed_bytes(rows: int, features: int, ranks: int) -> float:
    """For each rank: its share of the triangle and of one chunk's kernel, a strip in transit, the inputs."""
    shared = rows * (rows + STRIP) / 2 + rows * CHUNK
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
