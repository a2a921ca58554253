"""The NNGP's costs for each rank: as counted, as measured on CPU processes, and as estimated for many GPUs.

python -m benchmarks.nngp_ranks [--size 8000] [--devices 1 2 4]

It needs Linux, and no other traffic between the machine's processes.
"""

import argparse
import bisect
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.nngp_accuracy import mnist, published_gp
from benchmarks.timing import measured
from gapa_lightning.methods.nngp.costs import needed_bytes, work_of_ranks
from gapa_lightning.methods.nngp.memory import GIB

# Torch counts matrix products by itself. These are the textbook counts, from the shapes that are passed.
SOLVERS = {
    torch.ops.aten.linalg_solve_triangular: lambda triangle, other, **_: triangle[0] * other[0] * other[1],
    torch.ops.aten.linalg_cholesky_ex: lambda square, **_: square[0] ** 3 // 3,
}
# Assumed of each GPU, not measured: free bytes, float64 flops and kernel entries in a second, and by the
# number of GPUs the bytes that a broadcast delivers in a second.
GPU_BYTES, GPU_FLOPS, GPU_ENTRIES, BROADCAST = 75 * GIB, 30e12, 2e9, {8: 150e9, 64: 20e9}


def loopback_bytes():
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def one_rank(rank, ranks, size, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/{ranks}", rank=rank, world_size=ranks)
    (x, y), new, gp = *torch.load(f"{folder}/data.pt"), published_gp(10_000)
    gp.sharded, gp.progress = True, False
    # The first call loads what the others need.
    gp.fit(x[:: size // 200], y[:: size // 200])(new[:100])
    with FlopCounterMode(display=False, custom_mapping=SOLVERS) as counter:
        dist.barrier()
        traffic = -loopback_bytes()
        gp.fit(x, y)
        traffic += loopback_bytes()
    gp._predictor = None
    prediction, _, memory = measured(lambda: gp.fit(x, y)(new[: len(new) // ranks]))
    figures = torch.tensor([memory * 2**20, counter.get_total_flops(), traffic], dtype=torch.float64)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    if rank == 0:
        torch.save(
            (figures.tolist(), prediction.mean[:100], prediction.variance[:100]), f"{folder}/result.pt"
        )
    dist.destroy_process_group()


def compare(size, devices, folder):
    splits, first = mnist(size).splits, None
    torch.save((splits["train"], splits["test"][0][:4096].clone()), f"{folder}/data.pt")
    print("| Ranks | MiB: counted, measured | Gflop | MB sent | Mean, absolute | Variance, relative |")
    for ranks in devices:
        torch.multiprocessing.spawn(one_rank, (ranks, size, folder), ranks)
        (memory, flops, traffic), mean, variance = torch.load(f"{folder}/result.pt")
        work, first = work_of_ranks(size, 784, ranks), first or (mean, variance)
        print(
            f"| {ranks} | {needed_bytes(size, 784, ranks) / 2**20:.0f}, {memory / 2**20:.0f} "
            f"| {max(own.flops for own in work) / 1e9:.1f}, {flops / 1e9:.1f} "
            f"| {sum(own.received for own in work) / 1e6:.0f}, {traffic / 1e6:.0f} "
            f"| {(mean - first[0]).abs().max():.0e} | {(variance / first[1] - 1).abs().max():.0e} |",
            flush=True,
        )


def estimate(ranks, features):
    """The ranks share the work on a strip only after its owner has finished it and sent it."""
    sizes = range(1000, 10**7, 1000)
    rows = sizes[bisect.bisect(sizes, GPU_BYTES, key=lambda n: needed_bytes(n, features, ranks)) - 1]
    work = work_of_ranks(rows, features, ranks)
    shared = max((own.flops - own.alone) / GPU_FLOPS + own.entries / GPU_ENTRIES for own in work)
    alone = sum(own.alone for own in work) / GPU_FLOPS
    sending = sum(own.sent for own in work) / BROADCAST[ranks]
    seconds = " | ".join(f"{part:.0f}" for part in (shared, alone, sending, shared + alone + sending))
    print(f"| {ranks} | {features:,} | {rows:,} | {seconds} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8000)
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2, 4])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(options.size, options.devices, folder)
    print("| GPUs | Features | Largest fit | Seconds: shared work | One rank alone | Sending | In all |")
    for ranks in BROADCAST:
        for features in (20, 784):
            estimate(ranks, features)


if __name__ == "__main__":
    main()
