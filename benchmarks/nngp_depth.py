"""The time of a fit on MNIST by depth: closed form against table, for equal and unequal norms.

python -m benchmarks.nngp_depth [--size 1000] [--cpu-time]
"""

import argparse
import time

import gapa_lightning as gl
from benchmarks.nngp_accuracy import mnist

# Standardising each image gives them all one norm.
COLUMNS = [("rows", False), ("rows", True), ("none", False), ("none", True)]


def seconds(clock, train, depth, scaling, table):
    """The best of three fits, or of fewer where they are long. A table is built once for each process."""
    kernel = gl.NNGPKernel(depth=depth, weight_variance=2.0, bias_variance=0.01, table=table)
    gp, times = gl.NNGP(kernel, noise_variance=1e-6, scaling=scaling, progress=False), []
    while len(times) < 3 and sum(times) < 6:
        start = clock()
        gp.fit(*train)
        times.append(clock() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000)
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 1, 4, 9, 100])
    parser.add_argument("--equal-norms", action="store_true", help="Leave out the unequal norms.")
    parser.add_argument("--cpu-time", action="store_true", help="For a busy machine, with one thread.")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    train, columns = mnist(options.size).splits["train"], COLUMNS[: 2 if options.equal_norms else 4]
    names = [
        f"{'equal' if s == 'rows' else 'unequal'}, {'table' if t else 'closed form'}" for s, t in columns
    ]
    print("| Depth |", " | ".join(names), "|")
    for depth in options.depths:
        times = [f"{seconds(clock, train, depth, *column):.3f}" for column in columns]
        print(f"| {depth} |", " | ".join(times), "|", flush=True)


if __name__ == "__main__":
    main()
