"""GAPA, Laplace, variance heads and the noise law alone: all on the same backbones and splits.

python -m benchmarks.comparison airline flights taxi-sample --seeds 3

Each finished row is added to the results file, and a later run skips it. Times are CPU time on one thread,
so several sets can run side by side. Peak memory is read from Linux.
"""

import argparse
import itertools
from fnmatch import fnmatch
from pathlib import Path

import pandas as pd
import torch

from benchmarks.intervals import coverage_by_fifth
from benchmarks.rivals import REGRESSION_ONLY, rivals
from benchmarks.sets import SETS, trained
from benchmarks.timing import measured
from gapa_lightning.core import predicting
from gapa_lightning.core.conformal import is_reserved
from gapa_lightning.core.fitted import Measurement
from gapa_lightning.core.fitting import fit_calibration
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.sampling import scramble
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.metrics import CRPS, ECE, NLL, Brier, Coverage


def measure_rows(fitted, x, y):
    parts = zip(*map(fitted.measure, x.split(1024)), strict=True)
    output, raw, distance, features = (None if part[0] is None else torch.cat(part) for part in parts)
    distance = None if distance is None else distance[:, None]
    return ValidationRows(output, y.reshape(len(x), -1), raw, torch.arange(len(x)), distance, features)


def scores(fitted, splits, task):
    """Every method's variance goes through the same calibration on the same rows, under each noise law."""
    x, y = fitted.rows or splits["val"]
    order = scramble(torch.arange(len(x))).argsort()
    fitting, results = order[~is_reserved(order)], {}

    def predict(calibration, layout, split):
        rows = measure_rows(fitted, *splits[split])
        distance = None if rows.distance is None else rows.distance[:, 0]
        measurement = Measurement(rows.raw, distance, rows.features)
        return predicting.predict(calibration, layout, rows.output, measurement), splits[split][1]

    for law in ("gaussian", "learned") if task == "regression" else ("gaussian",):
        if fitted.tune:
            fitted.tune(x[fitting], measure_rows(fitted, x[fitting], y[fitting]), law == "learned")
        known = measure_rows(fitted, x, y)[order]
        layout = OutputLayout(task, 2, [known.output.shape[1]], False)
        calibration = fit_calibration(layout, known, Request(law, quiet=True), fitted.spread)
        test = predict(calibration, layout, "test")
        if task != "regression":
            return {metric.__name__: float(metric()(*test)) for metric in (NLL, Brier, ECE)}
        results["NLL, Gaussian" if law == "gaussian" else "NLL, learned"] = float(NLL()(*test))
    fifths = [100 * share for share in coverage_by_fifth(*test).values()]
    results |= {
        "CRPS, learned": float(CRPS()(*test)),
        "Worst fifth": min(fifths),
        "Fullest fifth": max(fifths),
    }
    if "shifted" in splits:
        shifted = predict(calibration, layout, "shifted")
        results |= {
            "Shifted NLL": float(NLL()(*shifted)),
            "Shifted coverage": 100 * float(Coverage()(*shifted)),
        }
    return results


def run_row(fit, model, data):
    x, y = data.splits["test"]
    task = "regression" if y.is_floating_point() else "classification"
    fitted, fit_seconds, fit_memory = measured(lambda: fit(model, data, task))
    x = x[: fitted.timed_rows]
    fitted.predict(x[:256])
    _, seconds, memory = measured(lambda: [fitted.predict(batch) for batch in x.split(256)])
    costs = {"fit s": fit_seconds, "fit MiB": fit_memory}
    costs |= {"ms per 256": 256_000 * seconds / len(x), "predict MiB": memory}
    return scores(fitted, data.splits, task) | costs | {"caps": fitted.caps}


def summary(results, order):
    """A Markdown table of means over the seeds. Scores also get their standard deviation."""
    results = results.dropna(axis=1, how="all").drop(columns=["set", "seed"])
    lines = [[*results, "seeds"], ["---"] * (len(results.columns) + 1)]
    for method in [method for method in order if method in set(results.method)]:
        rows = results[results.method == method]
        lines.append([*(cell(name, values) for name, values in rows.items()), str(len(rows))])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(name, values):
    if name in ("method", "caps"):
        return "; ".join(values.unique())
    if not name[0].isupper():
        return f"{values.mean():,.{int(values.mean() < 10 and 'MiB' not in name)}f}"
    digits = 2 if values.mean() >= 10 else 3 if " " in name else 4
    return f"{values.mean():.{digits}f}" + f" ± {values.std():.{digits}f}" * (len(values) > 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", default=["*"], help="rows to run, by name or by a pattern with *"
    )
    parser.add_argument("--jacobian-values", type=float, default=2e9, help="caps rows × weights × outputs")
    parser.add_argument("--valla-seconds", type=float, default=90)
    parser.add_argument("--dense-valla-seconds", type=float, default=1200)
    parser.add_argument("--results", type=Path, default=Path("runs/comparison.jsonl"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.results.parent.mkdir(parents=True, exist_ok=True)
    methods = rivals(args.jacobian_values, args.valla_seconds, args.dense_valla_seconds)

    def done():
        return pd.read_json(args.results, lines=True).to_dict("records") if args.results.is_file() else []

    for name in args.sets:
        for seed, method in itertools.product(range(args.seeds), methods):
            if name == "mnist" and method in REGRESSION_ONLY:
                continue
            key = {"set": name, "seed": seed, "method": method}
            if any(fnmatch(method, only) for only in args.only) and not any(
                key.items() <= row.items() for row in done()
            ):
                row = pd.DataFrame([key | run_row(methods[method], *trained(name, seed))])
                row.to_json(args.results, orient="records", lines=True, mode="a")
        if rows := [row for row in done() if row["set"] == name]:
            print(f"\n{name}\n\n{summary(pd.DataFrame(rows), methods)}", flush=True)


if __name__ == "__main__":
    main()
