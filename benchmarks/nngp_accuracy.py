"""The NNGP's test accuracy on MNIST with the published settings, and the memory that it takes.

python -m benchmarks.nngp_accuracy                      # ReLU and tanh, up to 10,000 images
python -m benchmarks.nngp_accuracy --sizes 50000        # 11 GiB
"""

import argparse
import resource
import sys
import time

import gapa_lightning as gl
from gapa_lightning.datamodules import MNISTDataModule

# Images, activation: depth, σ_w², σ_b², published accuracy.
PUBLISHED = {
    (100, "relu"): (12, 1.52, 1.2, 69.45),
    (1000, "relu"): (5, 1.0, 0.28, 92.14),
    (1000, "tanh"): (20, 1.96, 0.62, 92.66),
    (5000, "relu"): (2, 0.61, 0.07, 96.03),
    (10_000, "relu"): (3, 0.8, 0.07, 97.37),
    (10_000, "tanh"): (2, 1.62, 0.28, 97.73),
    (50_000, "relu"): (1, 0.10, 0.48, 98.75),
}


def mnist(size):
    # There are too few fives for a balanced 50,000.
    data = MNISTDataModule(train_size=size, balanced=size < 50_000)
    data.setup()
    return data


def published_gp(size, activation="relu"):
    depth, weight, bias, _ = PUBLISHED[size, activation]
    kernel = gl.NNGPKernel(depth=depth, activation=activation, weight_variance=weight, bias_variance=bias)
    return gl.NNGP(kernel, noise_variance=1e-10, scaling="rows")


def accuracy(scores, labels):
    return 100 * (scores.argmax(1) == labels).double().mean().item()


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000, 5000, 10_000])
    sizes = parser.parse_args().sizes
    print("| Images | Activation | Accuracy | Published | Added noise | Fit, CPU seconds | Peak GiB so far |")
    for (size, activation), (*_, published) in PUBLISHED.items():
        if size in sizes:
            splits, start = mnist(size).splits, time.process_time()
            gp = published_gp(size, activation).fit(*splits["train"])
            seconds = time.process_time() - start
            score = accuracy(gp.mean(splits["test"][0]), splits["test"][1])
            figures = f"{score:.2f} | {published} | {gp.added_noise:.0e} | {seconds:.1f} | {peak_gib():.2f}"
            print(f"| {size:,} | {activation} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
