"""The cost of predicting and of fitting GAPA-Free, in forward passes of the 3×200 MLP on Airline.

python -m benchmarks.speed
"""

import copy
import functools
import time

import pandas as pd
import torch
from laplace import Laplace
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gapa_lightning as gl
from benchmarks.sets import PAPER, trained
from benchmarks.timing import measured, relative_times

SETTINGS = {
    "the paper's method": PAPER,
    "+ learned noise": PAPER | {"noise": "learned"},
    "+ all layers": {"joint": False},
    "+ joint variance (the defaults)": {},
}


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


def main():
    model, data = trained("airline")
    train, val = (
        list(zip(*(part.split(256) for part in data.splits[s]), strict=True)) for s in ("train", "val")
    )
    forward, fitted = torch.no_grad()(model), {}

    def fit(name):
        fitted[name] = gl.fit(Wrapped(model), train, val, **SETTINGS[name])

    calls = {"": lambda: [forward(x) for x, _ in train + val]} | {n: lambda n=n: fit(n) for n in SETTINGS}
    table = {}
    table["fit"], seconds = relative_times(calls, 2)
    print(f"One pass over the data takes {seconds:.2f} s, on {torch.get_num_threads()} threads")
    for name, gapa in list(fitted.items()):
        fitted[name] = lambda x, gapa=gapa: gapa(x).interval(0.9)
        if SETTINGS[name] in (PAPER, {}):
            fitted[f"{name}, exported"] = gapa.export(train[0][0]).module()
    peer = functools.partial(laplace, model, *(part[:2048] for part in data.splits["train"]))
    fitted["Laplace, last layer"] = peer("last_layer", "full", 4096)
    fitted["Laplace, last layer KFAC"] = peer("last_layer", "kron", 4096)
    dense = peer("all", "kron", 32)
    for rows, rounds, repeats in ((1, 21, 30), (256, 61, 10), (4096, 15, 2)):
        x = data.splits["test"][0][:rows]
        calls = {name: functools.partial(call, x) for name, call in ({"": forward} | fitted).items()}
        table[f"predict {rows}"], seconds = relative_times(calls, rounds, repeats)
        print(f"One forward pass of {rows} rows takes {seconds * 1000:.3f} ms")
        if rows <= 256:
            table[f"predict {rows}"]["Laplace, KFAC"] = (
                relative_times({"": lambda x=x: dense(x)}, 3)[1] / seconds
            )
    print(pd.DataFrame(table).iloc[1:].round(2).to_string())
    for share in (10, 1):
        parts = train[: len(train) // share], val[: len(val) // share]
        _, seconds, memory = measured(functools.partial(gl.fit, model, *parts), time.perf_counter)
        print(f"Fitting the defaults on 1/{share} of the rows takes {seconds:.2f} s and {memory:.0f} MiB")
    print(f"Ten times the width takes {cost_of_width():.1f} times as long to fit")


def cost_of_width():
    x, y = torch.randn(2000, 8), torch.randn(2000, 1)
    data = [
        list(zip(x[rows].split(256), y[rows].split(256), strict=True))
        for rows in (slice(1000), slice(1000, None))
    ]
    models = {
        width: nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 1)) for width in (300, 3000)
    }
    return relative_times({w: functools.partial(gl.fit, m, *data) for w, m in models.items()}, 3)[0][3000]


if __name__ == "__main__":
    main()
