"""NNGPModule with no option on raw Concrete, over five random splits.

python -m benchmarks.nngp_concrete
"""

import time

import pandas as pd

import gapa_lightning as gl
from benchmarks.sets import Concrete, quiet_trainer
from gapa_lightning.metrics import Coverage

SHOWN = ["coverage90", "width90", "nll", "nll_constant", "crps", "crps_constant"]


def main():
    rows = []
    for seed in range(5):
        data, module, trainer, start = Concrete(seed), gl.NNGPModule(), quiet_trainer(), time.process_time()
        trainer.fit(module, data)
        seconds, (x, y) = time.process_time() - start, data.splits["test"]
        scores, prediction = trainer.test(module, data, verbose=False)[0], module(x)
        plain = gl.NNGP(module.nngp.kernel, scaling="auto").fit(*data.splits["train"])(x)
        rows.append(
            {name: scores[f"test_{name}"] for name in SHOWN}
            | {
                "conformal90": Coverage(conformal=True)(prediction, y).item(),
                "no_validation90": Coverage()(plain, y).item(),
                "rmse": (prediction.mean - y).square().mean().sqrt().item(),
                "depth": module.nngp.kernel.depth,
                "cpu_seconds": seconds,
            }
        )
    table = pd.DataFrame(rows)
    table.loc["mean"] = table.mean()
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
