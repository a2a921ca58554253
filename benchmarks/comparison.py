"""The GAPA paper's table, plus a variance head: every method on the same backbones, splits and noise laws.

python -m benchmarks.comparison airline airline-paper flights taxi-sample mnist --seeds 3

Each finished row is added to the results file, and a later run skips it. Peak memory is read from Linux.
"""

import argparse
import functools
import time
from pathlib import Path

import pandas as pd
import torch

import gapa_lightning as gl
from benchmarks.sets import SETS, quiet_trainer, trained
from benchmarks.variance_head import fit_variance_head
from gapa_lightning.conformal import is_reserved
from gapa_lightning.gapa.backbone import borrowed
from gapa_lightning.gapa.head import Rows, fit_head
from gapa_lightning.gapa.outputs import OutputLayout
from gapa_lightning.gapa.plan import trace
from gapa_lightning.metrics import CQM, CRPS, ECE, NLL, Brier
from gapa_lightning.unpacking import Inputs

PAPER = {"layers": "first", "joint": False}


class Calibrated:
    """Any `x -> (mean, variance, distance)`, under each noise law. No method gets help that another lacks."""

    def __init__(self, measure, x, y, task, familiarity=None):
        parts = [measure(batch) for batch in x.split(1024)]
        output, variance = (torch.cat([part[i] for part in parts]) for i in range(2))
        distance = torch.cat([part[2] for part in parts]) if familiarity else torch.zeros(len(x))
        rows, reserved = (
            Rows(output, y.reshape(len(x), -1), variance, distance[:, None]),
            is_reserved(torch.arange(len(x))),
        )
        fitting = rows[~reserved][torch.randperm(int((~reserved).sum()))]
        self.measure, self.layout = measure, OutputLayout(task, 2, [output.shape[1]], False)
        laws = ["gaussian", "learned"] if task == "regression" else ["gaussian"]
        self.heads = {law: fit_head(self.layout, fitting, rows[reserved], familiarity, law) for law in laws}

    def scores(self, x, y):
        kinds = (NLL, CRPS, CQM) if self.layout.task == "regression" else (NLL, Brier, ECE)
        metrics = {(law, kind.__name__): kind() for law in self.heads for kind in kinds}
        for inputs, target in zip(x.split(1024), y.split(1024), strict=True):
            measured = self.measure(inputs)
            for (law, _), metric in metrics.items():
                metric.update(self.heads[law].predict(self.layout, *measured), target)
        return {
            f"{name} {law}" if len(self.heads) > 1 else name: float(m.compute())
            for (law, name), m in metrics.items()
        }


# Each method returns its `measure`, its familiarity, and what a user would call to predict.


def constant(model, data, task):
    def measure(x):
        with torch.no_grad():
            return (output := model(x)), torch.zeros_like(output), None

    return measure, None, measure


def variance_head(model, data, task):
    head = fit_variance_head(model, data, task)
    return lambda x: (*head(x), None), None, head


def gapa(model, data, task, **options):
    fitted = gl.fit(model, data.train_dataloader(), data.val_dataloader(), **options)
    posterior = fitted._calibration.posterior

    def measure(x):
        with borrowed(model) as names:
            seen = trace(model, names, posterior.plan, Inputs((x,)))
            return seen.output.detach(), *posterior.measure(seen)

    return measure, fitted._calibration.head.familiarity, fitted


def laplace(model, data, task, **options):
    module = gl.LaplaceModule(model, **options)
    quiet_trainer(accelerator="cpu", check_val_every_n_epoch=10**9, num_sanity_val_steps=0, max_epochs=1).fit(
        module, data
    )
    approximation = module._build()[0]
    return torch.no_grad()(lambda x: (model(x), approximation.variance(x), None)), None, module


def methods(args):
    """For each row: how to fit it, and the caps that it runs under."""
    caps = {"train_rows": args.peer_rows, "val_rows": args.peer_rows}
    capped = f"{args.peer_rows:,} training and validation rows" if args.peer_rows else ""
    rows = {"Constant": (constant, "")}
    for label, method in {"diagonal": "diag", "KFAC": "kfac"}.items():
        rows[f"Laplace, {label}"] = functools.partial(laplace, method=method, **caps), capped
    for label, method in {"last layer": "last_layer", "last layer KFAC": "last_layer_kfac"}.items():
        rows[f"Laplace, {label}"] = functools.partial(laplace, method=method), ""
    rows["ELLA"] = functools.partial(laplace, method="ella", **caps), capped
    for points in (100, 200):
        options = {"inducing_points": points, "seconds": args.valla_seconds, "val_rows": args.peer_rows}
        note = f"{args.valla_seconds:g} s" + (
            f", {args.peer_rows:,} validation rows" if args.peer_rows else ""
        )
        rows[f"VaLLA, {points}"] = functools.partial(laplace, method="valla", **options), note
    rows["Variance head"] = variance_head, ""
    for method in ("free", "variational"):
        rows[f"GAPA-{method.title()}, paper"] = functools.partial(gapa, method=method, **PAPER), ""
        rows[f"GAPA-{method.title()}"] = functools.partial(gapa, method=method), ""
    return rows


def measured(work):
    """The result, its seconds, and how far the process's memory rose, in MiB."""

    def status(field):
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before, start = status("VmRSS:"), time.perf_counter()
    result = work()
    return result, time.perf_counter() - start, status("VmHWM:") - before


def run_row(name, seed, fit, capped, args):
    model, data = trained(name, seed)
    (val_x, val_y), (x, y) = data.splits["val"], data.splits["test"]
    task = "regression" if y.is_floating_point() else "classification"
    (measure, familiarity, call), fit_seconds, fit_memory = measured(lambda: fit(model, data, task))
    call(x[:256])
    _, seconds, memory = measured(lambda: [call(batch) for batch in x[:1024].split(256)])
    if capped and args.peer_rows:
        val_x, val_y = (spread(part, args.peer_rows) for part in (val_x, val_y))
    x, y = (spread(part, args.test_rows) for part in (x, y))
    scores = Calibrated(measure, val_x, val_y, task, familiarity).scores(x, y)
    costs = {"fit s": fit_seconds, "fit MiB": fit_memory, "ms per 256": seconds * 250, "predict MiB": memory}
    return scores | costs | {"test rows": len(x)}


def spread(rows, count):
    return rows if not count or count >= len(rows) else rows[torch.arange(count) * len(rows) // count]


def summary(results):
    """Means over seeds, with the standard deviation where there are several."""
    groups = results.dropna(axis=1, how="all").fillna({"caps": ""}).drop(columns=["set", "seed"])
    groups = groups.groupby([column for column in ("method", "caps") if column in groups], sort=False)
    table = groups.mean().map("{:.4g}".format) + groups.std().map(
        lambda s: "" if pd.isna(s) else f" ± {s:.1g}"
    )
    return table.assign(seeds=groups.size()).to_string()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="the rows to run, by the start of their names")
    parser.add_argument("--peer-rows", type=int, help="a cap on the rows for the all-weights methods")
    parser.add_argument("--test-rows", type=int, help="score every method on this many evenly spread rows")
    parser.add_argument("--valla-seconds", type=float, default=1800)
    parser.add_argument("--results", type=Path, default=Path("runs/comparison.jsonl"))
    args = parser.parse_args()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    done = pd.read_json(args.results, lines=True).to_dict("records") if args.results.is_file() else []
    for name in args.sets:
        for seed in range(args.seeds):
            for method, (fit, caps) in methods(args).items():
                key = {"set": name, "seed": seed, "method": method}
                if any(key.items() <= row.items() for row in done) or not method.startswith(
                    tuple(args.only or [""])
                ):
                    continue
                done.append(key | {"caps": caps} | run_row(name, seed, fit, bool(caps), args))
                pd.DataFrame(done[-1:]).to_json(args.results, orient="records", lines=True, mode="a")
        print(f"\n{name}\n{summary(pd.DataFrame([row for row in done if row['set'] == name]))}", flush=True)


if __name__ == "__main__":
    main()
