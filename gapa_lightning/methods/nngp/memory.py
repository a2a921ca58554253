"""Refusing a fit that the memory cannot hold, before any of it is allocated."""

import math
import os
import re
import socket
import sys
from pathlib import Path

import torch

from gapa_lightning.core.ranks import Ranks
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.costs import needed_bytes

GIB = 2**30
# The square matrices that a fit with inducing points holds at once, with the eigensolver's.
INDUCING_MATRICES = 6
# The limit, the usage and the name of the reclaimable part of the usage, in cgroup versions 2 and 1.
CGROUPS = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


def free_bytes(device: torch.device) -> float:
    """Infinite where the system does not tell."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if sys.platform == "win32":
        return math.inf
    import resource

    limits: list[float] = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(1024 * _number("/proc/meminfo", "MemAvailable:", math.inf))
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space - 1024 * _number("/proc/self/status", "VmSize:", 0))
    for limit, usage, cache in CGROUPS:
        folder = Path("/sys/fs/cgroup")
        used = _number(folder / usage, "", 0) - _number((folder / usage).with_name("memory.stat"), cache, 0)
        limits.append(_number(folder / limit, "", math.inf) - used)
    return max(0, min(limits))


def _number(file: str | Path, label: str, default: float) -> float:
    try:
        found = re.search(rf"^{label}\s*(\d+)", Path(file).read_text(), re.MULTILINE)
    except OSError:
        return default
    return int(found[1]) if found else default


def budget(ranks: Ranks, device: torch.device) -> float:
    """The bytes that every rank can count on. Ranks on one machine's CPU, or on one GPU, share them."""

    def own() -> tuple[str, float]:
        gpu = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else ""
        return f"{socket.gethostname()} {gpu}", free_bytes(device)

    reports = ranks.gather(own)
    places = [place for place, _ in reports]
    return min(free / places.count(place) for place, free in reports)


def check_memory(rows: int, features: int, ranks: int, free: float, *, about: str = "") -> None:
    """`about` qualifies a number of rows that is an estimate."""
    needed = needed_bytes(rows, features, ranks)
    if needed <= free:
        return
    fitting = rows
    while fitting and needed_bytes(fitting, features, ranks) > free:
        fitting = int(fitting * 0.98)
    each = f" on each of {ranks} ranks" if ranks > 1 else ""
    raise GAPAError(
        f"An exact GP on {about}{rows:,} rows needs {needed / GIB:,.1f} GiB{each}, and {free / GIB:,.1f} GiB "
        f"is free, enough for about {round(fitting, -2):,} rows. Pass inducing_points=1000, which uses all "
        "rows in little memory. Fit on fewer (a Trainer takes a share with limit_train_batches), or spread "
        "the matrix over more GPUs or machines with the Trainer's devices and num_nodes, to stay exact."
    )


def check_inducing_memory(points: int, free: float) -> None:
    if (needed := 8 * INDUCING_MATRICES * points**2) > free:
        most = round(math.sqrt(free / 8 / INDUCING_MATRICES), -2)
        raise GAPAError(
            f"{points:,} inducing points need {needed / GIB:,.1f} GiB, and {free / GIB:,.1f} GiB is free. "
            f"Lower inducing_points to under {most:,.0f}."
        )
