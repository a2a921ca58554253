"""Timing one call against another in the same run."""

import statistics
import time


def relative_times(calls, rounds, repeats=1):
    """Each call's median time as a multiple of the first's, and the first's seconds.

    The calls take turns, so that a change in the machine's speed reaches them all.
    """
    times = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append((time.perf_counter() - start) / repeats)
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    unit = next(iter(medians.values()))
    return {name: value / unit for name, value in medians.items()}, unit
