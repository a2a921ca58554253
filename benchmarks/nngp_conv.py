"""The convolutional NNGP on MNIST: its accuracy and time, and the choice of its defaults.

python -m benchmarks.nngp_conv [--sizes 1000 10000] [--pooling]
python -m benchmarks.nngp_conv --tune
"""

import argparse
import time

import torch

import gapa_lightning as gl
from benchmarks.nngp_accuracy import accuracy, mnist, peak_gib

ROWS = {"scaling": "rows"}
# Windows, strides, σ_w², σ_b² and other options.
CANDIDATES = [
    ([7, 3, 3], [2, 2, 1], 2, 0.01),
    ([7, 1, 1], [2, 1, 1], 2, 0.01),
    ([9, 1, 1], [3, 1, 1], 2, 0.01),
    ([11, 1, 1], [3, 1, 1], 2, 0.01),
    ([7, 3, 3], [2, 2, 1], 2, 0.3),
    ([7, 3, 3], [2, 2, 1], 2, 0.01, {"ntk": True}),
    ([7, 3, 3], [2, 2, 1], 2, 0.01, ROWS),
    ([7, 3, 3], [2, 2, 1], 2, 0.0, ROWS),
    ([5, 3, 3], [2, 2, 1], 2, 0.01, ROWS),
    ([7, 3], [2, 2], 2, 0.01, ROWS),
    ([7, 3, 3, 3, 3], [2, 2, 1, 1, 1], 2, 0.01, ROWS),
    ([7, 3, 3], [2, 1, 1], 2, 0.01, ROWS),
]
POOLED = {"kernel_size": [8, 3], "stride": [4, 1], "padding": ["valid", "same"], "pooling": True}


def tune(candidates):
    """On 1,000 training and 2,000 validation images. The test images are not read."""
    splits = mnist(1000).splits
    x, y = (part[:2000] for part in splits["val"])
    print("| Windows | Strides | σ_w² | σ_b² | Positions | Validation accuracy | Squared error |")
    for windows, strides, weight, bias, *more in candidates:
        values = {"weight_variance": weight, "bias_variance": bias} | dict(*more)
        scaling = values.pop("scaling", "none")
        kernel = gl.ConvNNGPKernel((1, 28, 28), kernel_size=windows, stride=strides, **values)
        gp = gl.NNGP(kernel, noise_variance=1e-8, scaling=scaling, progress=False).fit(*splits["train"])
        scores = gp.mean(x)
        error = (scores + 0.1 - torch.eye(10)[y]).square().sum(1).mean()
        row = windows, strides, weight, bias, *more, kernel.network().cost, f"{accuracy(scores, y):.2f}"
        print("|", " | ".join(map(str, row)), f"| {error:.4f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--scaling", default="auto")
    parser.add_argument("--pooling", action="store_true")
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    if options.tune:
        return tune(CANDIDATES)
    kernel = gl.ConvNNGPKernel((1, 28, 28), **POOLED if options.pooling else {})
    print(f"| Images | Accuracy | Fit, CPU s | Means, CPU s | Peak GiB | on {torch.get_num_threads()} threads")
    for size in options.sizes:
        splits, start = mnist(size).splits, time.process_time()
        gp = gl.NNGP(kernel, scaling=options.scaling).fit(*splits["train"])
        fitted = time.process_time()
        score = accuracy(gp.mean(splits["test"][0]), splits["test"][1])
        seconds = f"{fitted - start:.0f} | {time.process_time() - fitted:.0f}"
        print(f"| {size:,} | {score:.2f} | {seconds} | {peak_gib():.2f} |", flush=True)


if __name__ == "__main__":
    main()
