"""Finite ReLU networks on MNIST with the published sizes and initialisation, beside the NNGP.

python -m benchmarks.nngp_finite [--sizes 100 1000]
"""

import argparse
import time

import torch
from lightning.pytorch import seed_everything

import gapa_lightning as gl
from benchmarks.nngp_accuracy import accuracy, mnist, published_gp
from benchmarks.sets import quiet_trainer

# Images: depth, width, σ_w², σ_b², published accuracy, then our batch size and steps.
NETWORKS = {
    100: (2, 5000, 0.10, 0.11, 69.33, 100, 40),
    1000: (2, 5000, 3.19, 0.0, 89.26, 250, 60),
    5000: (3, 2000, 2.92, 0.22, 94.71, 128, 240),
    10_000: (2, 2000, 0.42, 0.16, 96.51, 128, 400),
}
RATES = [1e-4, 3e-4, 1e-3]


def trained(size, data, rate):
    depth, width, weight, bias, _, data.batch_size, steps = NETWORKS[size]
    seed_everything(0, verbose=False)
    network = gl.BackboneModule(
        depth=depth,
        width=width,
        activation="relu",
        weight_variance=weight,
        bias_variance=bias,
        class_loss="mse",
        learning_rate=rate,
    )
    quiet_trainer(max_steps=steps, limit_val_batches=0).fit(network, data)
    return network.eval()


@torch.no_grad()
def score(network, x, y):
    return accuracy(torch.cat([network(part) for part in x.split(1000)]), y)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=list(NETWORKS), choices=list(NETWORKS))
    parser.add_argument("--rates", type=float, nargs="+", default=RATES)
    options = parser.parse_args()
    print("| Images | Validation accuracy by rate | Rate | Network | Published | NNGP | CPU seconds |")
    for size in options.sizes:
        data, start, scores = mnist(size), time.process_time(), {}
        for rate in options.rates:
            network = trained(size, data, rate)
            scores[rate] = score(network, *data.splits["val"])
            if scores[rate] == max(scores.values()):
                chosen, best = rate, network
        seconds, (x, y) = time.process_time() - start, data.splits["test"]
        gp = accuracy(published_gp(size).fit(*data.splits["train"]).mean(x), y)
        tried = ", ".join(f"{rate:g}: {value:.1f}" for rate, value in scores.items())
        figures = f"{score(best, x, y):.2f} | {NETWORKS[size][4]} | {gp:.2f} | {seconds:.0f}"
        print(f"| {size:,} | {tried} | {chosen:g} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
