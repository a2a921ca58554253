"""The rows of the comparison: how each method is fitted, and the caps that it runs under."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils.data import DataLoader

import gapa_lightning as gl
from benchmarks.layerwise import JudgedLayerwise, Layerwise
from benchmarks.sets import PAPER, quiet_trainer
from benchmarks.variance_head import fit_variance_head, with_last_features
from gapa_lightning.core.rows import Inputs
from gapa_lightning.methods.gapa.plan import trace
from gapa_lightning.methods.laplace.approximation import Approximation
from gapa_lightning.observe.tracing.borrowing import borrowed

# Classes have one loss, so these rows would repeat others.
REGRESSION_ONLY = (
    "Law on last features",
    "Law on last features, training rows",
    "Variance head, Student-t",
    "GAPA-Variational, Gaussian loss",
)


@dataclass
class Fitted:
    # What a user would call, and how many rows of it are timed.
    predict: Callable
    # `x -> (output, uncalibrated variance, distance or None, features or None)`.
    measure: Callable
    caps: str = ""
    timed_rows: int = 2560
    # Of the training data, in the distance's units.
    spread: float | None = None
    # `(x, rows, robust)`: further tuning on validation data for each noise law, which is not timed.
    tune: Callable | None = None
    # `(x, y)` to calibrate on in place of the validation rows.
    rows: tuple | None = None


def constant(model, data, task):
    forward = torch.no_grad()(model)
    return Fitted(forward, lambda x: (output := forward(x), torch.zeros_like(output), None, None))


def law_on_features(model, data, task, training_rows=False):
    """No GAPA: the noise law reads the predicted value and the last layer's activations."""
    run = functools.partial(with_last_features, model)

    def measure(x):
        output, features = run(x)
        return output, torch.zeros_like(output), None, features

    rows = tuple(spread(part, 2**17) for part in data.splits["train"]) if training_rows else None
    return Fitted(run, measure, rows=rows)


def variance_head(model, data, task, robust=False):
    head = fit_variance_head(model, data, task, robust)
    return Fitted(head, lambda x: (*head(x), None, None))


def gapa(model, data, task, **options):
    fitted = gl.fit(model, data.train_dataloader(), data.val_dataloader(), **options)
    posterior = fitted._fitted.posterior

    def measure(x):
        with borrowed(model) as names:
            seen = trace(fitted._network, names, posterior.plan, Inputs((x,)))
            return seen.output.detach(), *posterior.measure(seen)[:3]

    return Fitted(fitted, measure, spread=posterior.stored and posterior.stored.spread)


def laplace(model, data, task, *, method, values=None, kind=Approximation, **options):
    """`values` bounds the dense Jacobians of the training rows, and a fiftieth of it those of validation."""
    (x, y), (val_x, val_y) = data.splits["train"], data.splits["val"]
    caps = [f"{options['seconds']:g} s"] if "seconds" in options else []
    if values and method != "valla":
        rows = int(values / sum(p.numel() for p in model.parameters()) / len(model.target_mean))
        val_x, val_y = (spread(part, max(64, rows // 50)) for part in (val_x, val_y))
        caps.append(f"timed with {len(val_x):,} validation rows")
        if method in ("diag", "ella") and rows < len(x):
            x, y = spread(x, rows), spread(y, rows)
            caps.append(f"{rows:,} training rows")
    loaders = (
        DataLoader(list(zip(a.split(1024), b.split(1024), strict=True)), batch_size=None)
        for a, b in ((x, y), (val_x, val_y))
    )
    module = gl.LaplaceModule(model, method=method, noise="gaussian", train_rows=len(x), **options)
    trainer = quiet_trainer(accelerator="cpu", check_val_every_n_epoch=10**9, num_sanity_val_steps=0)
    made = []

    def make(*args):
        made.append(kind(*args))
        return made[-1]

    with (
        mock.patch("gapa_lightning.methods.laplace.fitting.Approximation", make),
        # A busy machine must not shorten VaLLA's training.
        mock.patch(
            "gapa_lightning.methods.laplace.approximation.time", SimpleNamespace(monotonic=time.process_time)
        ),
    ):
        trainer.fit(module, *loaders)
        module(x[:1])
    scored = Layerwise.of(made[0])
    return Fitted(
        module,
        torch.no_grad()(lambda x: (model(x), scored.variance(x), None, None)),
        ", ".join(caps),
        min(256, made[0].rows) if values else 2560,
        tune=scored.tune,
    )


def spread(rows, count):
    return rows if count >= len(rows) else rows[torch.arange(count) * len(rows) // count]


def rivals(values, seconds, dense_seconds):
    dense = functools.partial(laplace, values=values)
    valla = functools.partial(laplace, method="valla", kind=Layerwise, seconds=seconds)
    return {
        "Constant": constant,
        "Law on last features": law_on_features,
        "Law on last features, training rows": functools.partial(law_on_features, training_rows=True),
        "Laplace, diagonal": functools.partial(dense, method="diag"),
        "Laplace, KFAC": functools.partial(dense, method="kfac"),
        "Laplace, last layer": functools.partial(laplace, method="last_layer"),
        "Laplace, last layer KFAC": functools.partial(laplace, method="last_layer_kfac"),
        "ELLA": functools.partial(dense, method="ella"),
        "VaLLA 100": functools.partial(valla, inducing_points=100),
        "VaLLA 200": functools.partial(valla, inducing_points=200),
        "Dense VaLLA 100": functools.partial(
            dense, method="valla", kind=JudgedLayerwise, seconds=dense_seconds
        ),
        "Variance head": variance_head,
        # The loss that GAPA-Variational trains with by default.
        "Variance head, Student-t": functools.partial(variance_head, robust=True),
        "GAPA-Free, paper": functools.partial(gapa, **PAPER),
        "GAPA-Free": gapa,
        "GAPA-Variational, paper": functools.partial(gapa, method="variational", **PAPER),
        "GAPA-Variational, Gaussian loss": functools.partial(gapa, method="variational", noise="gaussian"),
        "GAPA-Variational": functools.partial(gapa, method="variational"),
    }
