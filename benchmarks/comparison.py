"""The GAPA paper's table, plus a variance head: every method on the same backbones, splits and noise laws.

python -m benchmarks.comparison airline airline-paper flights taxi-sample mnist --seeds 3

Each finished row is added to the results file, and a later run skips it. Times are CPU time on one thread,
so several sets can run side by side. Peak memory is read from Linux.
"""

import argparse
import itertools
from pathlib import Path

import pandas as pd
import torch

from benchmarks.rivals import REGRESSION_ONLY, rivals
from benchmarks.sets import SETS, trained
from benchmarks.timing import measured
from gapa_lightning.calibration.conformal import is_reserved
from gapa_lightning.calibration.fitted import fit_calibration
from gapa_lightning.calibration.layout import OutputLayout
from gapa_lightning.calibration.tasks import ValidationRows
from gapa_lightning.metrics import CQM, CRPS, ECE, NLL, Brier


def measure_rows(fitted, x, y):
    outputs, variances, distances = zip(*map(fitted.measure, x.split(1024)), strict=True)
    distance = torch.cat(distances)[:, None] if fitted.spread else None
    return ValidationRows(torch.cat(outputs), y.reshape(len(x), -1), torch.cat(variances), distance)


def scores(fitted, val, test, task):
    """Every method's variance goes through the same calibration on the same rows, under each noise law."""
    reserved = is_reserved(torch.arange(len(val[0])))
    fitting = (~reserved).nonzero()[:, 0]
    fitting = fitting[torch.randperm(len(fitting), generator=torch.Generator().manual_seed(0))]
    known, rows = measure_rows(fitted, *val), measure_rows(fitted, *test)
    layout, results = OutputLayout(task, 2, [known.output.shape[1]], False), {}
    regression = task == "regression"
    for law in ("gaussian", "learned") if regression else ("gaussian",):
        if fitted.tune:
            fitted.tune(val[0][fitting], known[fitting], law == "learned")
            known, rows = measure_rows(fitted, *val), measure_rows(fitted, *test)
        order = torch.cat([fitting, reserved.nonzero()[:, 0]])
        calibration = fit_calibration(layout, known[order], reserved[order], law, fitted.spread)
        distance = rows.distance[:, 0] if fitted.spread else None
        prediction = calibration.predict(layout, rows.output, rows.raw, distance)
        for metric in (NLL, CRPS, CQM) if regression else (NLL, Brier, ECE):
            results[f"{metric.__name__} {law}" if regression else metric.__name__] = float(
                metric()(prediction, test[1])
            )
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
    return scores(fitted, data.splits["val"], data.splits["test"], task) | costs | {"caps": fitted.caps}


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
    parser.add_argument("--only", nargs="+", default=[""], help="rows to run, by the start of their names")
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
            if method.startswith(tuple(args.only)) and not any(key.items() <= row.items() for row in done()):
                row = pd.DataFrame([key | run_row(methods[method], *trained(name, seed))])
                row.to_json(args.results, orient="records", lines=True, mode="a")
        if rows := [row for row in done() if row["set"] == name]:
            print(f"\n{name}\n\n{summary(pd.DataFrame(rows), methods)}", flush=True)


if __name__ == "__main__":
    main()
