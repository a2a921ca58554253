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
    1000: (2, 5000, 3.19, 0.0, 89.26, 100, 120),
    5000: (3, 2000, 2.92, 0.22, 94.71, 128, 400),
    10_000: (2, 2000, 0.42, 0.16, 96.51, 128, 400),
}
RATES = [1e-4, 3e-4, 1e-3]


class Decaying(gl.BackboneModule):
    """Large initial weights give a random function that training alone never forgets, so they decay."""

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.learning_rate, (0.9, 0.9), fused=True)

    def on_before_optimizer_step(self, optimizer):
        super().on_before_optimizer_step(optimizer)
        group, warm_up = optimizer.param_groups[0], self.trainer.max_steps / 4
        # Full steps on large activations kill the ReLUs. Meanwhile the weights shrink by e⁻² in all.
        group["lr"] *= min(1, (self.global_step + 1) / warm_up) ** 2
        group["weight_decay"] = 2 / (warm_up * group["lr"]) if self.global_step < warm_up else 0


def trained(size, data, rate):
    depth, width, weight, bias, _, data.batch_size, steps = NETWORKS[size]
    seed_everything(0, verbose=False)
    network = (Decaying if weight > 1 else gl.BackboneModule)(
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
