"""The callback inside projects that were not designed for it."""

import itertools
import os
import random
import socket
import types
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule, seed_everything
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import gapa_lightning as gl
from gapa_lightning.metrics import NLL
from tests.support import (
    Regressor,
    assert_same_prediction,
    exit_codes,
    loader,
    loaders,
    mlp,
    needs_recent_lightning,
    shorten_the_noise_fit,
    started,
    trainer,
)

X = torch.linspace(-2, 2, 30).reshape(10, 3)


@pytest.fixture
def data():
    return loaders(mlp())


def calibrated(module, *data, callbacks=(), options=None, **arguments):
    callback = gl.GAPACallback(**options or {})
    run = trainer(callbacks=[callback, *callbacks], **arguments)
    run.fit(module, *data)
    return callback.gapa, run


class Jittered(Dataset):
    """Augmentation from every source of randomness."""

    def __init__(self, x, y):
        self.x, self.y, self.own = x, y, np.random.default_rng(0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + 0.1 * (
            torch.randn(3) + random.random() + np.random.rand() + self.own.random()
        ), self.y[row]


@pytest.mark.parametrize("jitter", [False, True])
def test_taking_the_callback_out_changes_neither_the_weights_nor_the_checkpoint(jitter):
    results = []
    for callbacks in ([], [gl.GAPACallback()]):
        seed_everything(1)
        module = Regressor(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.2), mlp()))
        train, val = loaders(mlp(), shuffle=True, generator=torch.Generator().manual_seed(3))
        train = DataLoader(Jittered(*train.dataset.tensors), 64, shuffle=True) if jitter else train
        run = trainer(callbacks=callbacks, default_root_dir=f"run{len(callbacks)}")
        run.fit(module, train, val)
        checkpoint = torch.load(run.checkpoint_callback.best_model_path)
        results.append((module.state_dict(), checkpoint["state_dict"], torch.rand(3)))
        assert module.training and len(checkpoint["callbacks"]) == 1
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Named(Regressor):
    """Takes dicts, with the inputs in two parts."""

    def forward(self, left, right):
        return self.net(torch.cat([left, right], 1))

    def training_step(self, batch):
        return (self(batch["left"], batch["right"]) - batch["label"]).square().mean()


class Endless(IterableDataset):
    def __init__(self, x, y, rounds):
        self.x, self.y, self.rounds = x, y, rounds

    def __iter__(self):
        for _ in range(self.rounds):
            yield from zip(self.x, self.y, strict=True)


def rows(source, form):
    return DataLoader([form(x, y) for x, y in source.dataset], 64)


def test_every_form_of_batch_gives_the_plain_result(data):
    net, val_x, val_y = mlp(), *data[1].dataset.tensors
    expected = gl.fit(net, *data)(X)

    def same(*loaders, **options):
        assert_same_prediction(
            calibrated(Regressor(net, lr=0), *loaders, **options)[0](X), expected, rtol=1e-4
        )

    same(*(rows(part, lambda x, y: (x, y, "name.png")) for part in data))
    same(*(rows(part, lambda x, y: (x, y, 7)) for part in data), options={"unpack": lambda batch: batch[:2]})
    same(*(DataLoader(Endless(*part.dataset.tensors, 1), 64) for part in data))
    same(data[0], loader(val_x, val_y, batch_size=202))
    named = [rows(part, lambda x, y: {"id": 1, "right": x[1:], "left": x[:1], "label": y}) for part in data]
    assert_same_prediction(calibrated(Named(net, lr=0), *named)[0](X[:, :1], right=X[:, 1:]), expected)
    unnamed = [rows(part, lambda x, y: {"image": x, "target": y}) for part in data]
    assert_same_prediction(gl.fit(net, *unnamed)(X), expected)
    with pytest.raises(gl.GAPAError, match=r"keys a, b, y.*unpack="):
        gl.fit(net, data[0], rows(data[1], lambda x, y: {"a": x, "b": x, "y": y}))


def test_an_endless_stream_is_read_as_far_as_training_read_it(data):
    net, (x, y) = mlp(), data[0].dataset.tensors
    endless = DataLoader(Endless(x, y, 10**9), 64)
    gapa = calibrated(Regressor(net, lr=0), endless, data[1], max_steps=3, max_epochs=-1)[0]
    assert_same_prediction(gapa(X), gl.fit(net, loader(x[:192], y[:192]), data[1])(X))


def test_several_validation_loaders_all_count_and_test_loaders_are_scored_apart(data):
    module, (x, y) = Regressor(lr=0), data[1].dataset.tensors
    parts = [loader(x, y), loader(x, y + 5 * torch.randn_like(y))]
    run = trainer(callbacks=[callback := gl.GAPACallback(calibrate_on=[0, 1], noise="gaussian")])
    run.fit(module, data[0], parts)
    gapa = callback.gapa
    alone = [gl.fit(module, data[0], part, noise="gaussian")(x).variance.mean() for part in parts]
    assert gapa(x).variance.mean() == pytest.approx(float(sum(alone)) / 2, rel=0.3)
    scores = run.test(module, parts, verbose=False)
    for index, part in enumerate(parts):
        expected = float(NLL()(gapa(x), part.dataset.tensors[1]))
        assert (scores[0] | scores[1])[f"test_gapa_nll/dataloader_idx_{index}"] == pytest.approx(expected)


@pytest.mark.parametrize("owner", ["module", "datamodule"])
def test_batch_hooks_are_applied_without_their_augmentation(data, owner):
    class Hook:
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return 2 * batch[0] + 100 * self.trainer.training, batch[1]

    class Data(*[Hook] * (owner == "datamodule"), LightningDataModule):
        def train_dataloader(self):
            return data[0]

        def val_dataloader(self):
            return data[1]

    net = mlp()
    module = type("Hooked", (*[Hook] * (owner == "module"), Regressor), {})(net, lr=0)
    expected = gl.fit(net, *(loader(2 * part.dataset.tensors[0], part.dataset.tensors[1]) for part in data))
    assert_same_prediction(calibrated(module, Data())[0](X), expected(X))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_every_precision_calibrates_scores_and_trains_the_module(data, precision):
    module, (x, y) = Regressor(), data[1].dataset.tensors
    gapa, run = calibrated(module, *data, precision=precision)
    dtype = next(module.parameters()).dtype
    prediction = gapa(x.to(dtype))
    assert torch.equal(prediction.mean, module(x.to(dtype)))
    scores = run.test(module, data[1], verbose=False)[0]
    assert scores["test_gapa_nll"] == pytest.approx(float(NLL()(prediction, y.to(dtype))), abs=1e-4)
    variational = gl.GAPAModule(module, steps=10)
    trainer(precision=precision).fit(variational, *data)
    assert NLL()(variational(x.to(dtype)), y) < NLL()(prediction, y) + 0.05
    assert NLL()(prediction, y) == pytest.approx(float(NLL()(gl.fit(module.float(), *data)(x), y)), abs=0.03)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"callbacks": [EarlyStopping("val_loss", min_delta=10, patience=1)], "max_epochs": 9},
        lambda: {"enable_checkpointing": False},
        lambda: {"enable_checkpointing": False, "logger": CSVLogger("logs")},
        lambda: {"callbacks": [StochasticWeightAveraging(0.05, swa_epoch_start=1)], "max_epochs": 3},
        pytest.param(
            lambda: {"callbacks": [lightning.pytorch.callbacks.WeightAveraging()]},
            marks=needs_recent_lightning,
        ),
        lambda: {"check_val_every_n_epoch": 5, "num_sanity_val_steps": 0},
        lambda: {"fast_dev_run": True},
    ],
)
def test_the_calibration_is_for_the_weights_that_the_run_ends_with(data, arguments):
    module = Regressor()
    gapa, run = calibrated(module, *data, **arguments())
    assert_same_prediction(gapa(X), gl.fit(module, *data)(X))
    assert len(list(Path().rglob("gapa-*.pt"))) == (not run.fast_dev_run)
    assert not list(Path().rglob("before-gapa*"))


def test_limit_val_batches_limits_the_calibration_too(data):
    module, (x, y) = Regressor(), data[1].dataset.tensors
    gapa = calibrated(module, *data, limit_val_batches=2)[0]
    assert_same_prediction(gapa(X), gl.fit(module, data[0], loader(x[:128], y[:128]))(X))


@pytest.mark.parametrize("epochs", [2, 3])
def test_a_resumed_or_finished_run_is_calibrated(data, epochs):
    first = trainer()
    first.fit(Regressor(), *data)
    module, callback = Regressor(), gl.GAPACallback()
    trainer(callbacks=[callback], max_epochs=epochs).fit(
        module, *data, ckpt_path=first.checkpoint_callback.best_model_path
    )
    assert_same_prediction(callback.gapa(X), gl.fit(module, *data)(X))


def test_a_second_fit_calibrates_again_and_spoils_neither_earlier_result_nor_file(data):
    module = Regressor()
    earlier, run = calibrated(module, *data)
    before = earlier(X)
    run.fit_loop.max_epochs = 4
    run.fit(module, *data)
    assert_same_prediction(run.callbacks[0].gapa(X), gl.fit(module, *data)(X))
    assert_same_prediction(earlier(X), before)
    assert len(list(Path("checkpoints").glob("*.pt"))) == 2


class Keeping(Regressor):
    def training_step(self, batch):
        self.latest = [super().training_step(batch)]
        return self.latest[0]

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(self.current_epoch))


COMPILES_LOGGING = pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 fails to compile self.log")


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=COMPILES_LOGGING)])
def test_a_compiled_module_and_one_that_keeps_its_loss_are_calibrated_for_their_best_weights(data, compiled):
    module, saver = Keeping(), ModelCheckpoint(monitor="val_loss")
    gapa = calibrated(
        torch.compile(module, backend="eager") if compiled else module, *data, callbacks=[saver]
    )[0]
    best = Keeping.load_from_checkpoint(saver.best_model_path)
    assert not torch.equal(best(X), module.net(X))
    assert_same_prediction(gapa(X), gl.fit(best, *data)(X))


def test_what_cannot_be_supported_is_refused_before_training(data):
    class NoForward(Regressor):
        forward = LightningModule.forward

    closure = Regressor()
    closure.calls = [lambda x: closure.net(x)]
    closure.forward = lambda x: closure.calls[0](x)
    faults = [
        ("no forward method.*gl.fit", NoForward(), {}),
        ("still calls the original", closure, {}),
        ("ModelParallelStrategy is not supported", Regressor(), {"strategy": ModelParallelStrategy()}),
    ]
    for message, module, arguments in faults:
        run = trainer(**arguments)
        with pytest.raises(gl.GAPAError, match=message):
            gl.GAPACallback().setup(run, module, "fit") if arguments else calibrated(module, *data)


def node(rank, port):
    cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NODE_RANK": rank, "LOCAL_RANK": "0"}
    os.environ.update(cluster)
    Path(rank).mkdir()
    os.chdir(rank)
    # Lightning read the rank when it was imported.
    rank_zero_only.rank = int(rank)
    shorten_the_noise_fit()
    torch.manual_seed(0)
    data, callbacks = loaders(mlp()), [gl.GAPACallback(), ModelCheckpoint(monitor="val_loss")]
    trainer(callbacks=callbacks, num_nodes=2, devices=1, strategy="ddp").fit(Regressor(), *data)
    callbacks[0].gapa.save("own.pt")


def test_two_nodes_each_get_the_calibration_of_one_process(data):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    assert exit_codes(*(started(node, rank, port) for rank in "01")) == [0, 0]
    best = Regressor.load_from_checkpoint(next(Path("0").rglob("*.ckpt")))
    for rank in "01":
        assert_same_prediction(gl.load(Path(rank) / "own.pt", best)(X), gl.fit(best, *data)(X), rtol=1e-4)


def test_an_endless_sampler_is_read_as_far_as_training_read_it(data):
    class Round:
        def __iter__(self):
            return itertools.cycle(range(301))

    net, (x, y) = mlp(), data[0].dataset.tensors
    endless = DataLoader(data[0].dataset, 64, sampler=Round())
    gapa = calibrated(Regressor(net, lr=0), endless, data[1], max_steps=3, max_epochs=-1)[0]
    assert_same_prediction(gapa(X), gl.fit(net, loader(x[:192], y[:192]), data[1])(X))


def test_the_file_lies_beside_the_monitored_checkpoint_and_a_step_may_change_its_batch(data):
    class Changing(Regressor):
        def test_step(self, batch):
            batch.pop().mul_(10)

    savers = [ModelCheckpoint("periodic"), ModelCheckpoint("best", monitor="val_loss")]
    gapa, (x, y) = calibrated(Changing(), *data, callbacks=savers)[0], data[1].dataset.tensors
    later = trainer(callbacks=[gl.GAPACallback()])
    scores = later.test(Changing(), data[1], ckpt_path=savers[1].best_model_path, verbose=False)[0]
    assert scores["test_gapa_nll"] == pytest.approx(float(NLL()(gapa(x), y)))


def test_a_forward_that_reads_the_trainer_gets_an_error_and_no_wrong_mean(data):
    class Annealed(Regressor):
        def forward(self, x):
            return self.net(x) * (1 + self.current_epoch)

    with pytest.raises(gl.GAPAError, match="depends on its Trainer"):
        calibrated(Annealed(), *data)


def test_a_bad_label_in_a_late_batch_stops_the_run_before_training():
    x, y = torch.randn(400, 3), torch.randint(3, (400,))
    y[-1] = -1
    module = Regressor(mlp(outputs=3))
    module.training_step = types.MethodType(
        lambda self, batch: F.cross_entropy(self(batch[0]), batch[1]), module
    )
    data = loader(x, y.clamp_min(0)), loader(x, y)
    for options, message in (({}, "Target -1"), ({"unpack": tuple}, "label -1")):
        with pytest.raises((gl.GAPAError, IndexError), match=message):
            calibrated(module, *data, options=options, num_sanity_val_steps=0)
        assert module.global_step == 0


def test_lazy_layers_work_once_called_and_are_named_before_that():
    data = loaders(mlp())
    module = Regressor(nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 1)))
    with pytest.raises(gl.GAPAError, match="lazy layers"):
        trainer(callbacks=[gl.GAPACallback()], num_sanity_val_steps=0).fit(module, *data)
    with pytest.raises(gl.GAPAError, match="lazy layers"):
        gl.GAPAModule(module)
    trainer(callbacks=[callback := gl.GAPACallback()]).fit(module, *data)
    assert torch.equal(callback.gapa(X).mean, module(X))


def test_a_forward_that_takes_the_whole_batch_is_told_to_unpack():
    class Whole(Regressor):
        def forward(self, batch):
            return self.net(batch["x"])

    module = Whole()
    data = [[{"x": x, "y": y} for x, y in part] for part in loaders(module.net)]
    with pytest.raises((TypeError, IndexError), match=r"torch.Size\(\[64, 3\]\).*unpack="):
        gl.fit(nn.Sequential(module), *data)
    with pytest.raises(gl.GAPAError, match=r"fails with KeyError(.|\n)*unpack="):
        gl.fit(module, *data)
    gapa = gl.fit(module, *data, unpack=lambda batch: (batch, batch["y"]))
    assert torch.equal(gapa({"x": X}).mean, module.net(X))
