"""Whatever Lightning accepts of plugins, loaders and compilation."""

from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import WeightedRandomSampler

import gapa_lightning as gl
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.observe.loading.sources import IndexedSource
from tests.support import (
    Regressor,
    assert_same_prediction,
    loader,
    loaders,
    mlp,
    needs_recent_lightning,
    noisy,
    trainer,
)

X = torch.linspace(-2, 2, 30).reshape(10, 3)
Callback, fit = partial(gl.GAPACallback, noise="gaussian"), partial(gl.fit, noise="gaussian")


class Marker:
    """It leaves a file behind when it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


class SavesAnObject(Regressor):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["object"] = Marker()


@needs_recent_lightning
@pytest.mark.parametrize("weights_only", [True, None, False])
@pytest.mark.parametrize("monitor", [None, "val_loss"])
def test_a_file_that_a_resumed_checkpoint_names_is_trusted_only_as_the_user_says(monitor, weights_only):
    data, saver = loaders(mlp()), ModelCheckpoint("old", monitor=monitor)
    trainer(callbacks=[saver], max_epochs=1).fit(Regressor(), *data)
    content = torch.load(saver.best_model_path, weights_only=True)
    torch.save(content | {"object": Marker()}, "elsewhere.ckpt")
    content["callbacks"][saver.state_key]["best_model_path"] = "elsewhere.ckpt"
    torch.save(content, "given.ckpt")
    run = trainer(callbacks=[callback := Callback(), ModelCheckpoint("new", monitor=monitor)], max_epochs=1)
    run.fit(module := Regressor(), *data, ckpt_path="given.ckpt", weights_only=weights_only)
    assert Path("unpickled").exists() == (weights_only is False)
    assert_same_prediction(gl.load(callback.path, module)(X), callback.gapa(X))


@pytest.mark.parametrize("plugins", [list, lambda: [AsyncCheckpointIO()]], ids=["plain", "async"])
def test_the_runs_own_best_checkpoint_may_hold_objects(plugins):
    saver = ModelCheckpoint("run", monitor="val_loss", mode="max")
    run = trainer(callbacks=[callback := Callback(), saver], plugins=plugins())
    run.fit(module := SavesAnObject(), *loaders(mlp()))
    assert not torch.equal(callback.gapa(X).mean, module(X))
    module.load_state_dict(torch.load(saver.best_model_path, weights_only=False)["state_dict"])
    assert torch.equal(callback.gapa(X).mean, module(X))
    assert {*Path("run").absolute().iterdir()} == {Path(saver.best_model_path), callback.path}


class Batches:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class TakesSeveral(Regressor):
    def __init__(self, pick):
        super().__init__()
        self.pick = pick

    def training_step(self, batch):
        return sum(Regressor.training_step(self, part) for part in self.pick(batch))

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", Regressor.training_step(self, batch))


def test_nested_training_loaders_and_several_plain_iterables():
    net, callback = mlp(), Callback()
    first, second, third, fourth = (loader(*noisy(net, 100, seed=seed)) for seed in range(4))
    module = TakesSeveral(lambda batch: batch["a"])
    trainer(callbacks=[callback]).fit(module, {"a": [first, second]}, [Batches(third), Batches(fourth)])
    assert_same_prediction(callback.gapa(X), fit(module, [first, second], [third, fourth])(X))
    assert_same_prediction(callback.gapa(X), fit(module, {"a": [first, second]}, [third, fourth])(X))


@pytest.mark.parametrize("wrap", [lambda batches: batches, Batches], ids=["in memory", "stream"])
@pytest.mark.parametrize("views", [1, 2])
def test_a_training_loader_without_targets_is_left_out(views, wrap, caplog):
    (train, val), callback = loaders(mlp()), Callback()
    module = TakesSeveral(lambda batch: [batch["labelled"]])
    with caplog.at_level("INFO"):
        other = wrap(loader(*5 + torch.randn(views, 100, 3)))
        trainer(callbacks=[callback]).fit(module, {"other": other, "labelled": train}, val)
    assert "leaves out training loader 0" in caplog.text
    assert_same_prediction(callback.gapa(X), fit(module, [train], val)(X), rtol=0.2)


class TestsBoth(Regressor):
    __test__ = False

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.training_step(batch["a"]) + self.training_step(batch["b"]))


@pytest.mark.parametrize(
    ("kind", "mode"), [(TestsBoth, "min_size"), (Regressor, "max_size"), (None, "max_size")]
)
def test_the_rows_of_all_parts_of_a_combined_loader_are_scored(kind, mode):
    net, callback = mlp(), Callback()
    x, y = noisy(net, 256 if mode == "min_size" else 170)
    combined = partial(CombinedLoader, {"a": loader(x[:128], y[:128]), "b": loader(x[128:], y[128:])}, mode)
    module = gl.NNGPModule(depth=1, noise="gaussian") if kind is None else kind(net)
    run, (train, val) = trainer(callbacks=[] if kind is None else [callback]), loaders(net, train=60)
    run.fit(module, train, combined() if kind is None else val)
    scores = run.test(module, combined(), verbose=False)[0]
    predictor, name = (module, "test_nll") if kind is None else (callback.gapa, "test_gapa_nll")
    assert scores[name] == pytest.approx(-float(predictor(x).log_prob(y).mean()), abs=1e-4)


def test_rows_of_weight_zero_are_never_read():
    sampler = WeightedRandomSampler([0, 1, 0, 1e-6, 2, 0], 3)
    for given in (sampler, DistributedSamplerWrapper(sampler, num_replicas=2, rank=0)):
        source = IndexedSource(loader(torch.arange(8), sampler=given), 0, Ranks(), 1.0)
        assert [raw.content[0].tolist() for raw in source.raw()] == [[1, 3, 4]]


def test_compiling_the_error_bars_changes_nothing():
    gapa = fit(net := mlp(), *loaders(net))
    assert_same_prediction(torch.compile(gapa, backend="eager")(X), gapa(X), rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        partial(gl.GAPAModule, steps=3),
        gl.LaplaceModule,
        lambda _, **options: gl.NNGPModule(depth=1, **options),
    ],
    ids=["gapa", "laplace", "nngp"],
)
def test_compiling_a_module_changes_nothing(make):
    net, found = mlp(), []
    for wrap in (lambda module: module, partial(torch.compile, backend="eager")):
        torch.manual_seed(0)
        module, run, data = wrap(make(net, noise="gaussian")), trainer(), loaders(net, train=60)
        run.fit(module, *data)
        run.test(module, data[1], verbose=False)
        found += [module(X), *run.predict(module, loader(X))]
    for prediction in found[1:]:
        assert_same_prediction(prediction, found[0])
