"""Finding a checkpoint's calibration, and never losing a run."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, callbacks
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import gapa_lightning as gl
from gapa_lightning.callbacks import gapa
from tests.support import Regressor, assert_same_prediction, exit_codes, loaders, mlp, started, trainer

X = torch.linspace(-2, 2, 30).reshape(10, 3)


def test_a_checkpoint_leads_to_its_calibration_after_the_folder_has_moved():
    callback, saver = gl.GAPACallback(), ModelCheckpoint("run", monitor="val_loss")
    trainer(callbacks=[callback, saver]).fit(Regressor(), *loaders(mlp()))
    path = Path(shutil.move("run", "moved")) / Path(saver.best_model_path).name
    assert_same_prediction(gl.load(path, Regressor.load_from_checkpoint(path))(X), callback.gapa(X))
    with pytest.raises(gl.GAPAError, match="holds other weights"):
        gl.load(path, Regressor())
    next(path.parent.glob("gapa-*.pt")).unlink()
    with pytest.raises(gl.GAPAError, match="There is no GAPA calibration in moved"):
        gl.load(path, Regressor.load_from_checkpoint(path))


def test_a_variational_checkpoint_is_loaded_around_its_backbone():
    net, run = mlp(), trainer()
    run.fit(module := gl.GAPAModule(net, steps=10), *loaders(net))
    assert_same_prediction(gl.load(run.checkpoint_callback.best_model_path, net)(X), module(X))


def averager(kind):
    if kind == "swa":
        return callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)
    if not hasattr(callbacks, "WeightAveraging"):
        pytest.skip("needs Lightning 2.6")
    return callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))


@pytest.mark.parametrize("monitor", [None, "val_loss"])
@pytest.mark.parametrize("kind", ["swa", "ema"])
def test_after_weight_averaging_the_named_file_holds_the_calibrated_weights(kind, monitor, caplog):
    def make():
        chosen = [gl.GAPACallback(), averager(kind), ModelCheckpoint("run", monitor=monitor)]
        return trainer(callbacks=chosen, max_epochs=4), chosen[0]

    (run, callback), data = make(), loaders(mlp())
    with caplog.at_level("INFO"):
        run.fit(Regressor(), *data)
    named = re.search(r"for the weights in (\S+)", caplog.text)[1]
    assert_same_prediction(gl.load(named, Regressor.load_from_checkpoint(named))(X), callback.gapa(X))
    with pytest.raises(gl.GAPAError, match="other weights") as error:
        run.test(Regressor(), data[1])
    advised = re.search(r"ckpt_path='(.*?)'", str(error.value))[1]
    expected = -float(callback.gapa.predict(data[1]).log_prob(data[1].dataset.tensors[1]).mean())
    for tester in (run, make()[0]):
        scores = tester.test(Regressor(), data[1], ckpt_path=advised, verbose=False)[0]
        assert scores["test_gapa_nll"] == pytest.approx(expected, abs=1e-4)


class SavesOnlyItsHead(Regressor):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)
        self.strict_loading = False

    def state_dict(self, *args, **kwargs):
        return {k: v for k, v in super().state_dict(*args, **kwargs).items() if not k.startswith("net.0")}


def test_a_frozen_part_that_the_state_dict_leaves_out_is_checked_too():
    module, callback = SavesOnlyItsHead(), gl.GAPACallback()
    run = trainer(callbacks=[callback])
    run.fit(module, *loaders(mlp()))
    other = SavesOnlyItsHead()
    other.load_state_dict(module.state_dict(), strict=False)
    with pytest.raises(gl.GAPAError, match=r"net\.0"):
        gl.load(callback.path, other)
    with pytest.raises(gl.GAPAError, match=r"net\.0"):
        run.test(other, loaders(mlp())[1])
    other.net[0].load_state_dict(module.net[0].state_dict())
    assert_same_prediction(gl.load(callback.path, other)(X), callback.gapa(X))


class LosesFolder(Callback):
    def __init__(self, blocked):
        self.blocked = blocked

    def on_train_end(self, trainer, pl_module):
        shutil.rmtree("run")
        if self.blocked:
            Path("run").write_text("A file is in the folder's place, so it cannot be made again.")


@pytest.mark.parametrize("blocked", [False, True])
def test_a_vanished_folder_costs_neither_the_weights_nor_the_calibration(blocked):
    module, callback, data = Regressor(), gl.GAPACallback(), loaders(mlp())
    saver = ModelCheckpoint("run/checkpoints", monitor="val_loss")
    with pytest.warns(UserWarning) as caught:
        trainer(callbacks=[callback, saver, LosesFolder(blocked)]).fit(module, *data)
    assert any("callback.gapa.save(" in str(warning.message) for warning in caught) == blocked
    assert_same_prediction(callback.gapa(X), gl.fit(module, *data)(X))
    callback.gapa.save("elsewhere.pt")
    assert_same_prediction(gl.load(callback.path or "elsewhere.pt", module)(X), callback.gapa(X))


def test_a_full_disk_costs_neither(monkeypatch):
    def no_room(*args, **kwargs):
        raise RuntimeError("PytorchStreamWriter failed writing file")

    class FillsDisk(Callback):
        def on_train_end(self, trainer, pl_module):
            monkeypatch.setattr(torch, "save", no_room)

    module, callback, data = Regressor(), gl.GAPACallback(), loaders(mlp())
    with pytest.warns(UserWarning, match="could not write its calibration.*callback.gapa.save"):
        trainer(callbacks=[callback, FillsDisk()]).fit(module, *data)
    assert callback.path is None
    assert_same_prediction(callback.gapa(X), gl.fit(module, *data)(X))


def early_stopped(callback, **options):
    torch.manual_seed(0)
    module, data = Regressor(), loaders(mlp())
    stopper = EarlyStopping("val_loss", min_delta=100, patience=2)
    return trainer(callbacks=[callback, stopper], max_epochs=50, **options), module, data


def killed_in_calibration(number):
    fit_free = gapa.fit_free
    gapa.fit_free = lambda *args: os.kill(os.getpid(), number) or fit_free(*args)
    run, module, data = early_stopped(gl.GAPACallback(noise="gaussian"))
    run.fit(module, *data)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_after_a_signal_during_calibration_one_call_finishes_the_job(name):
    exit_codes(started(killed_in_calibration, getattr(signal, name)))
    # Lightning turns SIGTERM into a flag, so the calibration may have been finished.
    (path,) = [*Path("checkpoints").glob("before-gapa-*.ckpt")] or Path("checkpoints").glob("epoch*.ckpt")
    assert path.name.startswith("before") or (name == "SIGTERM" and any(path.parent.glob("gapa-*.pt")))
    run, module, data = early_stopped(whole := gl.GAPACallback(noise="gaussian"), default_root_dir="whole")
    run.fit(module, *data)
    if path.name.startswith("before"):
        resumed, module, data = early_stopped(gl.GAPACallback(noise="gaussian"))
        resumed.fit(module, *data, ckpt_path=path)
        assert resumed.global_step == run.global_step
        path = resumed.checkpoint_callback.best_model_path
    assert_same_prediction(gl.load(path, Regressor.load_from_checkpoint(path))(X), whole.gapa(X))
