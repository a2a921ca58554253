"""A small file of every stored format, with its predictions, and the public names with their signatures.

To pin a release, check it out and run `python -m tests.storage.release tests/formats/COMMIT`. Only public
names are used, so the same code reads the files in every later release.
"""

import contextlib
import importlib
import inspect
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gapa_lightning as gl
from gapa_lightning.cli import main
from tests.tables import houses

PUBLIC = ["", ".metrics", ".datamodules", ".callbacks", ".plots"]
X = torch.tensor([[-1.0, 0.5], [0.2, 0.1], [6.0, -4.0]])
OUTPUTS = {"regression": 2, "classification": 3, "binary": 2, "tokens": 3}
LAWS = [("regression", "learned"), ("regression", "gaussian"), ("classification", "learned")]
CALIBRATIONS = [
    (method, task, noise)
    for method in ("free", "variational")
    for task, noise in [*LAWS, ("binary", "learned"), ("tokens", "learned")]
]
SMALL = {"inducing_points": 4, "stored_vectors": 8}


def network(task):
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, OUTPUTS[task]))


def inputs(task, x=X):
    return torch.stack([x, x.flip(1)], 1) if task == "tokens" else x


def rows(model, task, count):
    x = inputs(task, torch.randn(count, 2))
    output = model(x).detach()
    noisy = output + (0.1 + 0.3 * x[..., :1].abs()) * (torch.empty_like(output).exponential_() - 1)
    return x, noisy if task == "regression" else (noisy > 0).long() if task == "binary" else noisy.argmax(-1)


def loaders(model, task):
    return [DataLoader(TensorDataset(*rows(model, task, count)), 50) for count in (60, 120)]


def fitted(module, data, path=None):
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = Trainer(accelerator="cpu", max_epochs=10, **dict.fromkeys(off, False))
    trainer.fit(module, *data)
    if path:
        trainer.save_checkpoint(path)
    return module


def command(*words):
    with mock.patch.object(sys, "argv", ["gapa", *map(str, words)]):
        main()


def figures(prediction):
    values = {name: getattr(prediction, name) for name in ("mean", "variance", "epistemic")}
    with contextlib.suppress(gl.GAPAError):
        values["novelty"] = prediction.novelty
    if isinstance(prediction, gl.ClassPrediction):
        values |= {"probs": prediction.probs, "set": prediction.prediction_set(0.8)}
        values["baseline"] = prediction.baseline.probs
    else:
        values["lower"], values["upper"] = prediction.interval(0.9)
        values |= {"crps": prediction.crps(0.3), "log_prob": prediction.log_prob(0.3)}
        values["conformal"] = prediction.interval(0.8, conformal=True)[1]
        values["baseline"] = prediction.baseline.variance
    return {name: value.flatten().double().tolist() for name, value in values.items()}


def write(folder):
    torch.manual_seed(0)
    models = {task: network(task) for task in OUTPUTS}
    data = {task: loaders(model, task) for task, model in models.items()}
    torch.save({task: model.state_dict() for task, model in models.items()}, folder / "weights.pt")
    objects = {}
    for method, task, noise in CALIBRATIONS:
        gapa = gl.fit(models[task], *data[task], method=method, noise=noise, **SMALL)
        gapa.save(folder / f"{method}_{task}_{noise}.pt")
    for task, noise in LAWS:
        model, name = models[task], f"{task}_{noise}.ckpt"
        objects[f"gapa {name}"] = fitted(
            gl.GAPAModule(model, noise=noise, steps=20, **SMALL), data[task], folder / f"gapa_{name}"
        )
        objects[f"laplace {name}"] = fitted(
            gl.LaplaceModule(model, noise=noise), data[task], folder / f"laplace_{name}"
        )
        module = fitted(gl.NNGPModule(depth=2, noise=noise), data[task], folder / f"nngp_{name}")
        module.nngp.save(folder / f"nngp_{task}_{noise}.pt")
        objects[f"nngp {name}"] = module.nngp
    objects = {name: value for name, value in objects.items() if "learned" in name}
    for task in ("regression", "classification"):
        gapa = gl.fit(models[task], *data[task], **SMALL)
        objects |= {f"prediction {task}": gapa(X), f"free {task}": gapa}
    torch.save(objects, folder / "pickles.pt")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        houses(80).to_csv("houses.csv", index=False)
        command(
            *("fit", "--model", "BackboneModule", "--model.width", 3, "--model.steps", 30),
            *("--data", "TableDataModule", "--data.path", "houses.csv", "--data.target", "price"),
            *("--trainer.accelerator", "cpu", "--trainer.callbacks+=GAPACallback"),
            *("--trainer.callbacks.inducing_points", 4, "--trainer.callbacks.stored_vectors", 8),
        )
        ignored = shutil.ignore_patterns("metrics.csv", "hparams.yaml")
        shutil.copytree("lightning_logs/version_0", folder / "run", ignore=ignored)
        shutil.copy("houses.csv", folder / "run")


def _model(folder, task):
    model = network(task)
    model.load_state_dict(torch.load(folder / "weights.pt")[task])
    return model


def read_calibrations(folder):
    return {
        f"{method} {task} {noise}": figures(
            gl.load(folder / f"{method}_{task}_{noise}.pt", _model(folder, task))(inputs(task))
        )
        for method, task, noise in CALIBRATIONS
    }


def read_checkpoints(folder):
    found = {}
    for task, noise in LAWS:
        for kind, module in {
            "gapa": gl.GAPAModule,
            "laplace": gl.LaplaceModule,
            "nngp": gl.NNGPModule,
        }.items():
            backbone = {} if kind == "nngp" else {"backbone": network(task)}
            loaded = module.load_from_checkpoint(folder / f"{kind}_{task}_{noise}.ckpt", "cpu", **backbone)
            found[f"{kind} {task} {noise}"] = figures(loaded(X))
        found[f"saved {task} {noise}"] = figures(gl.NNGP.load(folder / f"nngp_{task}_{noise}.pt")(X))
    return found


def read_pickles(folder):
    objects = torch.load(folder / "pickles.pt", weights_only=False)
    return {name: figures(value(X) if callable(value) else value) for name, value in objects.items()}


def read_run(folder):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copy(folder / "run" / "houses.csv", ".")
        (checkpoint,) = (folder / "run").glob("checkpoints/*.ckpt")
        command("predict", "--ckpt_path", checkpoint, "--input", "houses.csv", "--output", "out.csv")
        return {
            "table": pd.read_csv("out.csv")[["mean", "std", "lower", "upper", "novelty"]][:5].to_dict("list")
        }


READERS = [read_calibrations, read_checkpoints, read_pickles, read_run]


def public_objects():
    """Every public function and class, and the public members that our own classes define."""
    for package in PUBLIC:
        module = importlib.import_module(f"gapa_lightning{package}")
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            ours = [base for base in getattr(value, "__mro__", ()) if "gapa_lightning" in base.__module__]
            for member in sorted({key for base in ours for key in vars(base) if not key.startswith("_")}):
                yield f"{module.__name__}.{name}.{member}", getattr(value, member)


def signature(value):
    """Each parameter's name, kind and default. None for what is not called."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return None
    parameters = inspect.signature(value).parameters.values()
    return [
        f"{p.name} {p.kind.name} {'required' if p.default is p.empty else repr(p.default)}"
        for p in parameters
    ]


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    target.mkdir()
    write(target)
    (target / "predictions.json").write_text(json.dumps({read.__name__: read(target) for read in READERS}))
    names = {name: signature(value) for name, value in public_objects()}
    (target / "names.json").write_text(json.dumps(names, indent=0))
