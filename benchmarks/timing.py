"""Time and memory, measured within one run."""

import ctypes
import statistics
import time
from pathlib import Path


def relative_times(calls, rounds, repeats=1, clock=time.perf_counter):
    """Each call's median time as a multiple of the first's, and the first's seconds.

    The calls take turns, so that a change in the machine's speed reaches them all.
    """
    times = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = clock()
            for _ in range(repeats):
                call()
            times[name].append((clock() - start) / repeats)
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    unit = next(iter(medians.values()))
    return {name: value / unit for name, value in medians.items()}, unit


def measured(work, clock=time.process_time):
    """The result, its seconds, and how far the process's memory rose, in MiB. It needs Linux."""

    def status(field):
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024

    # Memory that earlier work freed would otherwise be reused unseen.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = status("VmRSS:"), clock()
    result = work()
    return result, clock() - start, status("VmHWM:") - before
