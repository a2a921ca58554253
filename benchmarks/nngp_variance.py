"""Predicted variance against squared error on MNIST, in bins of 100 test images ranked by variance.

python -m benchmarks.nngp_variance [--size 10000] [--plot runs/nngp_variance.png]
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from benchmarks.nngp_accuracy import accuracy, mnist, published_gp
from gapa_lightning.metrics import ECE, NLL

BIN = 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=10_000, choices=[100, 1000, 5000, 10_000])
    parser.add_argument("--plot", type=Path, default=Path("runs/nngp_variance.png"))
    options = parser.parse_args()
    splits = mnist(options.size).splits
    x, y = splits["test"]
    prediction = published_gp(options.size).fit(*splits["train"], validation=splits["val"])(x)

    errors = (prediction.mean - F.one_hot(y) + 0.1).square().mean(1)
    variances, order = prediction.variance[:, 0].sort()
    binned = torch.stack([variances, errors[order]]).reshape(2, -1, BIN).mean(2)
    correlation = binned.corrcoef()[0, 1].item()
    print(
        f"{options.size:,} images: accuracy {accuracy(prediction.mean, y):.2f}, correlation {correlation:.3f}"
    )
    for name, scored in {"by variance": prediction, "constant": prediction.baseline}.items():
        print(f"Temperature {name}: NLL {NLL()(scored, y):.4f}, ECE {ECE()(scored, y):.4f}")
    sets = prediction.prediction_set(0.99)
    print(f"99% sets: cover {sets[range(len(y)), y].double().mean():.2%}, size {sets.sum() / len(y):.2f}")

    figure = Figure(figsize=(5, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.scatter(*binned, s=14)
    title = f"MNIST, {options.size:,} images: correlation {correlation:.3f}"
    axes.set(xlabel="Predicted variance", ylabel="Mean squared error", title=title)
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
