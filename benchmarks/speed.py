"""The cost of predicting and of fitting GAPA-Free, in forward passes of the 3×200 MLP on Airline.

python -m benchmarks.speed
"""

import time

import pandas as pd
import torch

import gapa_lightning as gl
from benchmarks.sets import PAPER, trained
from benchmarks.timing import relative_times

SETTINGS = {
    "the paper's method": PAPER,
    "+ learned noise": PAPER | {"noise": "learned"},
    "+ all layers": {"joint": False},
    "+ joint variance (the defaults)": {},
}


def main():
    model, data = trained("airline")
    train, val = (
        list(zip(*(part.split(256) for part in data.splits[s]), strict=True)) for s in ("train", "val")
    )
    forward = torch.no_grad()(model)
    gl.fit(model, train[:20], val[:20])
    fitted, table = {}, {}

    def fit(name):
        fitted[name] = gl.fit(model, train, val, **SETTINGS[name])

    calls = {"": lambda: [forward(x) for x, _ in train + val]} | {n: lambda n=n: fit(n) for n in SETTINGS}
    table["fit"], seconds = relative_times(calls, 2)
    print(f"One pass over the data takes {seconds:.2f} s, on {torch.get_num_threads()} threads")
    for rows in (1, 256, 4096):
        x = data.splits["test"][0][:rows]
        calls = {"": lambda x=x: forward(x)} | {n: lambda g=g, x=x: g(x) for n, g in fitted.items()}
        table[f"predict {rows}"], seconds = relative_times(calls, 15, repeats=2 if rows > 256 else 30)
        print(f"One forward pass of {rows} rows takes {seconds * 1000:.3f} ms")
    print(pd.DataFrame(table).iloc[1:].round(2).to_string())
    for share in (10, 1):
        start = time.perf_counter()
        gl.fit(model, train[: len(train) // share], val[: len(val) // share])
        print(f"Fitting the defaults on 1/{share} of the rows takes {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
