"""NNGPModule on several CPU processes against one: the share of the factor, and the results.

python -m benchmarks.nngp_ranks [--size 2000] [--devices 2 3]
"""

import argparse

from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader, TensorDataset

import benchmarks.sets  # noqa: F401  (it quietens Lightning)
import gapa_lightning as gl
from benchmarks.nngp_accuracy import mnist


class Compare(Callback):
    """Runs in the worker processes, where the strips are."""

    def __init__(self, alone, x):
        self.x, self.expected, self.whole = x, alone(x), alone._fitted.factor.nbytes

    def on_train_end(self, trainer, pl_module):
        gp = pl_module.nngp
        share = pl_module.all_gather(gp._fitted.factor.nbytes / self.whole).max()
        gp.sharded = True
        actual = gp(self.x)
        mean = (actual.mean - self.expected.mean).abs().max()
        variance = (actual.variance / self.expected.variance - 1).abs().max()
        pl_module.print(f"| {trainer.world_size} | {share:.1%} | {mean:.0e} | {variance:.0e} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2000)
    parser.add_argument("--devices", type=int, nargs="+", default=[2, 3])
    options = parser.parse_args()
    splits = mnist(options.size).splits
    settings = {"depth": 3, "weight_variance": 0.8, "bias_variance": 0.07}
    alone = gl.NNGP(gl.NNGPKernel(**settings), noise_variance=1e-10, scaling="rows").fit(*splits["train"])
    compare = Compare(alone, splits["test"][0][:200].clone())
    print(
        "| Ranks | Largest share of one process's factor | Mean, absolute | Variance, relative |", flush=True
    )
    for devices in options.devices:
        off = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        trainer = Trainer(
            accelerator="cpu", devices=devices, strategy="ddp_spawn", callbacks=[compare], **off
        )
        loader = DataLoader(TensorDataset(*splits["train"]), batch_size=256)
        trainer.fit(gl.NNGPModule(noise_variance=1e-10, **settings), loader)


if __name__ == "__main__":
    main()
