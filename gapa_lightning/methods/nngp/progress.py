"""Telling the user how long a fit will take, and how far it has come."""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm.auto import tqdm

from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.costs import needed_bytes, work_of_ranks
from gapa_lightning.methods.nngp.memory import GIB

DELAY_SECONDS = 5
# Below this many rows a fully connected kernel is quick enough to need no estimate.
MANY_ROWS = 15_000
# The estimate times a square of the matrix with about this many of the activation's expectations.
TRIAL_WORK, TRIAL_ROWS = 1e7, 1024


def progress_bar(doing: str, total: float, shown: bool) -> tqdm:
    """It appears only once the work has taken some seconds, and never in a log file."""
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    # The margin is for the rounding of a sum of shares.
    total = 1.001 * max(total, 1)
    return tqdm(
        None,
        f"NNGP: {doing}",
        total,
        False,
        bar_format=layout,
        delay=DELAY_SECONDS,
        disable=None if shown else True,
    )


def announce(kernel: NetworkKernel, x: Tensor, ranks: int) -> None:
    """Print a fit's memory and time, from a small trial."""
    cost = kernel.network().cost
    if cost == 1 and len(x) < MANY_ROWS:
        return
    # The values do not matter to the time, and unscaled ones might overflow.
    trial = torch.rand(_trial_rows(cost, x), x.shape[1:].numel(), generator=torch.Generator()).double()
    gram = kernel.gram(trial.to(x.device))
    entry = _seconds(lambda: gram(gram.rows, gram.rows)) / len(gram.rows) ** 2
    square = gram.rows.x.new_ones(TRIAL_ROWS, TRIAL_ROWS)
    flop = _seconds(lambda: square @ square) / (2 * TRIAL_ROWS**3)
    fit = max(work.entries * entry + work.flops * flop for work in work_of_ranks(len(x), 0, ranks))
    thousand = 1000 * len(x) * (entry + len(x) * flop) / ranks
    memory = needed_bytes(len(x), trial.shape[1], ranks) / GIB
    tqdm.write(
        f"NNGP: {len(x):,} rows need about {memory:.2f} GiB{' on each rank' * (ranks > 1)} and "
        f"{tqdm.format_interval(max(fit, 1))} to fit, then {tqdm.format_interval(max(thousand, 1))} for each "
        "1,000 validation or new rows.",
        file=sys.stderr,
    )


def _trial_rows(cost: int, x: Tensor) -> int:
    return min(len(x), TRIAL_ROWS, max(2, int((TRIAL_WORK / cost) ** 0.5)))


def _seconds(work: Callable[[], Tensor]) -> float:
    """The better of two tries. Reading the result waits for a GPU."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        float(work()[0, 0])
        times.append(time.perf_counter() - start)
    return min(times)
