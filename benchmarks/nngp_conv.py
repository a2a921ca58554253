"""The convolutional NNGP on MNIST: its accuracy and time, and the choice of its defaults.

python -m benchmarks.nngp_conv [--sizes 1000 10000]
python -m benchmarks.nngp_conv --tune
"""

import argparse
import time

import torch

import gapa_lightning as gl
from benchmarks.nngp_accuracy import accuracy, mnist, peak_gib

# Each changes the kernel's defaults.
CANDIDATES = [
    {},
    {"kernel_size": [7, 3, 3], "stride": [2, 2, 1]},
    {"kernel_size": [6, 3, 3], "stride": [2, 1, 1], "padding": ["valid", "same", "same"], "pool_size": 2},
    {"depth": 2},
    {"depth": 5},
    {"bias_variance": 0.3},
    {"kernel_size": [8, 3], "stride": [4, 1], "padding": ["valid", "same"], "pooling": True},
]


def tune(candidates):
    """On 1,000 training images and the validation images. The test images are not read."""
    splits = mnist(1000).splits
    print("| Options | Covariances for each pair | Validation accuracy | CPU s |")
    for options in candidates:
        kernel, start = gl.ConvNNGPKernel((1, 28, 28), **options), time.process_time()
        gp = gl.NNGP(kernel, scaling="auto", progress=False).fit(*splits["train"])
        score, seconds = accuracy(gp.mean(splits["val"][0]), splits["val"][1]), time.process_time() - start
        print(f"| {options} | {kernel.network().cost} | {score:.2f} | {seconds:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    if options.tune:
        return tune(CANDIDATES)
    kernel = gl.ConvNNGPKernel((1, 28, 28))
    print(
        f"| Images | Accuracy | Fit, CPU s | Means, CPU s | Peak GiB | on {torch.get_num_threads()} threads"
    )
    for size in options.sizes:
        splits, start = mnist(size).splits, time.process_time()
        gp = gl.NNGP(kernel, scaling="auto").fit(*splits["train"])
        fitted = time.process_time()
        score = accuracy(gp.mean(splits["test"][0]), splits["test"][1])
        seconds = f"{fitted - start:.0f} | {time.process_time() - fitted:.0f}"
        print(f"| {size:,} | {score:.2f} | {seconds} | {peak_gib():.2f} |", flush=True)


if __name__ == "__main__":
    main()
