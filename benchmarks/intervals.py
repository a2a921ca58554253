"""Test scores and coverage of both methods, beside a constant variance.

python -m benchmarks.intervals airline flights taxi-sample
python -m benchmarks.intervals concrete --seeds 5
"""

import argparse

import pandas as pd

import gapa_lightning as gl
from benchmarks.sets import SETS, trained
from gapa_lightning.metrics import CQM, CRPS, NLL, Coverage


def predict(gapa, x):
    return gapa.predict([(part,) for part in x.split(1024)])


def coverage_by_fifth(prediction, y):
    """Of the 90% interval, in the fifths of the rows by predicted value and by width."""
    lower, upper = prediction.interval(0.9)
    covered = ((lower <= y) & (y <= upper)).float()
    return {
        f"{name} {number}": float(covered[rows].mean())
        for name, key in (("value", prediction.mean), ("width", upper - lower))
        for number, rows in enumerate(key[:, 0].argsort(stable=True).tensor_split(5), 1)
    }


def scores(prediction, y):
    metrics = {"nll": NLL(), "crps": CRPS(), "cqm": CQM()}
    metrics |= {f"cover{level:.0%}": Coverage(level) for level in (0.5, 0.9, 0.99)}
    row = {name: float(metric(prediction, y)) for name, metric in metrics.items()}
    return row | coverage_by_fifth(prediction, y)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--split", default="test", choices=["val", "test"])
    parser.add_argument("--noise", default="learned", choices=["learned", "gaussian"])
    args = parser.parse_args()
    for name in args.sets:
        rows = []
        for seed in range(args.seeds):
            model, data = trained(name, seed)
            x, y = data.splits[args.split]
            for method in ("free", "variational"):
                gapa = gl.fit(
                    model, data.train_dataloader(), data.val_dataloader(), method=method, noise=args.noise
                )
                prediction = predict(gapa, x)
                if method == "free":
                    rows.append({"method": "constant", **scores(prediction.baseline, y)})
                rows.append({"method": method, **scores(prediction, y)})
        print(f"\n{name}, {args.split} rows, mean of {args.seeds} seeds")
        print(pd.DataFrame(rows).groupby("method", sort=False).mean().round(4).to_string(), flush=True)


if __name__ == "__main__":
    main()
