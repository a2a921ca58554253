"""The cost of predicting and of fitting GAPA-Free, in forward passes of the 3×200 MLP on Airline.

python -m benchmarks.speed [ROWS]

It measures CPU time on one thread. ROWS limits the training and the validation rows of the fits.
"""

import copy
import functools
import sys
import time

import pandas as pd
import torch
from laplace import Laplace
from lightning.pytorch import seed_everything
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gapa_lightning as gl
from benchmarks.sets import PAPER, quiet_trainer
from benchmarks.timing import measured, relative_times
from gapa_lightning.datamodules import AirlineDataModule
from gapa_lightning.methods.gapa import replay

SETTINGS = {"the paper's method": PAPER, "the defaults": {}}


class Wrapped(nn.Module):
    """The network behind a forward of its own, as in a user's project."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)


def laplace(model, x, y, weights, hessian, rows):
    """laplace-torch's own call on the bare layers, `rows` at a time, with none of our code around it."""
    estimator = Laplace(copy.deepcopy(model.network), "regression", weights, hessian)
    estimator.fit(DataLoader(TensorDataset(model._standardised(x), y), 256))

    @torch.no_grad()
    def predict(x):
        return [estimator(part, diagonal_output=True) for part in model._standardised(x).split(rows)]

    return predict


def with_interval(gapa, x):
    return gapa(x).interval(0.9)


def main():
    torch.set_num_threads(1)
    seed_everything(0, verbose=False)
    # Longer training would not change what a pass costs.
    model, data = gl.BackboneModule(recipe="plain", steps=500), AirlineDataModule()
    quiet_trainer(limit_val_batches=0).fit(model, data)
    model.cpu().eval()
    limit = int(sys.argv[1]) if sys.argv[1:] else None
    train, val = (
        list(zip(*(part[:limit].split(256) for part in data.splits[s]), strict=True))
        for s in ("train", "val")
    )
    forward, predictors, table = torch.no_grad()(model), {}, {"fit": {"": 1.0}}
    _, one_pass, _ = measured(lambda: [forward(x) for x, _ in train + val])
    print(f"One pass over the data takes {one_pass:.2f} s")
    for name, options in SETTINGS.items():
        gapa, seconds, memory = measured(functools.partial(gl.fit, Wrapped(model), train, val, **options))
        print(f"Fitting {name} takes {seconds:.1f} s and {memory:.0f} MiB")
        table["fit"][name], predictors[name] = seconds / one_pass, functools.partial(with_interval, gapa)
        predictors[f"{name}, exported"] = gapa.export(train[0][0]).module()
    unrecorded = copy.deepcopy(gapa)
    unrecorded(train[0][0])
    unrecorded._replays.pays = False
    predictors["the defaults, first calls"] = functools.partial(with_interval, unrecorded)
    peer = functools.partial(laplace, model, *(part[:2048] for part in data.splits["train"]))
    predictors["Laplace, last layer"] = peer("last_layer", "full", 4096)
    predictors["Laplace, last layer KFAC"] = peer("last_layer", "kron", 4096)
    dense, timed = peer("all", "kron", 32), functools.partial(relative_times, clock=time.process_time)
    for rows, rounds, repeats in ((1, 21, 10), (256, 31, 3), (4096, 7, 1)):
        x = data.splits["test"][0][:rows]
        calls = {name: functools.partial(call, x) for name, call in ({"": forward} | predictors).items()}
        if rows <= 256:
            timed({name: calls[name] for name in SETTINGS}, replay.CALLS_BEFORE_RECORDING)
        column, seconds = timed(calls, rounds, repeats)
        print(f"One forward pass of {rows} rows takes {seconds * 1000:.3f} ms")
        if rows <= 256:
            column["Laplace, KFAC"] = timed({"": lambda x=x: dense(x)}, 2)[1] / seconds
        table[f"predict {rows}"] = column
    print(pd.DataFrame(table).iloc[1:].round(2).to_string())


if __name__ == "__main__":
    main()
