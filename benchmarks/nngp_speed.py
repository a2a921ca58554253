"""Fit, mean and variance on MNIST: against neural-tangents, and against the matrix arithmetic alone.

python -m benchmarks.nngp_speed --neural-tangents PYTHON
python -m benchmarks.nngp_speed --neural-tangents PYTHON --convolutional --size 1000 --batches 20 100

PYTHON has `neural-tangents==0.6.5 jax==0.4.30 jaxlib==0.4.30 "numpy<2.1"`. Run it on an idle Linux machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.nngp_accuracy import mnist


def flops_per_second(clock):
    """The best of five float64 products of 3,000 × 3,000 matrices."""
    matrix, times = torch.randn(3000, 3000, dtype=torch.float64), []
    product = torch.empty_like(matrix)
    for _ in range(5):
        start = clock()
        torch.mm(matrix, matrix, out=product)
        times.append(clock() - start)
    return 2 * len(matrix) ** 3 / min(times)


def floor_seconds(n, features, new, clock):
    # Half a Gram matrix, the cross matrix, the factorisation and one triangular solve for each test row.
    flops, speed = features * n * (n + 2 * new) + n**3 / 3 + n**2 * new, flops_per_second(clock)
    print(f"floor: {flops:.3g} flops at {speed / 1e9:.1f} Gflop/s on {torch.get_num_threads()} threads")
    return flops / speed


def standardised(images):
    x = images.flatten(1).double()
    return ((x - x.mean(1, keepdim=True)) / x.std(1, correction=0, keepdim=True)).numpy()


def timed(python, library, folder, batch, convolutional):
    command = [python, str(Path(__file__).with_name("nngp_peer.py")), library, folder, str(batch)]
    command += ["convolutional"] * convolutional
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    print(
        "{}: {seconds:.1f} s, {cpu_seconds:.1f} CPU s, {gib:.2f} GiB".format(library, **figures), flush=True
    )
    return figures, dict(np.load(Path(folder) / f"{library}.npz"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neural-tangents", metavar="PYTHON", help="Left out, only ours is timed.")
    parser.add_argument("--size", type=int, default=10_000, help="Training images, and as many test images.")
    parser.add_argument("--batches", type=int, nargs="+", default=[1000], help="Test images in its calls.")
    parser.add_argument("--convolutional", action="store_true", help="Time only a CNN's kernel matrix.")
    parser.add_argument("--cpu-time", action="store_true", help="For a busy machine, pinned to one core.")
    options = parser.parse_args()
    clock, key = (time.process_time, "cpu_seconds") if options.cpu_time else (time.perf_counter, "seconds")
    n, splits = options.size, mnist(options.size).splits
    x, y, new = standardised(splits["train"][0]), splits["train"][1], standardised(splits["test"][0][:n])
    floor = None if options.convolutional else floor_seconds(*x.shape, len(new), clock)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder) / "data.npz", x=x, y=F.one_hot(y).numpy() - 0.1, new=new)
        ours, result = timed(sys.executable, "ours", folder, 0, options.convolutional)
        if floor:
            print(f"  {ours[key] / floor:.2f} times the floor of {floor:.1f} s")
        for batch in options.batches if options.neural_tangents else []:
            theirs, reference = timed(
                options.neural_tangents, "neural-tangents", folder, batch, options.convolutional
            )
            gaps = ", ".join(f"{name} {abs(result[name] - reference[name]).max():.1e}" for name in result)
            print(
                f"  in batches of {batch:,}: {theirs[key] / ours[key]:.2f} times our time, "
                f"{theirs['gib'] / ours['gib']:.2f} times our memory; largest differences: {gaps}"
            )


if __name__ == "__main__":
    main()
