import copy
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import gapa_lightning as gl
from gapa_lightning.metrics import CRPS, NLL
from tests.support import Regressor, assert_same_prediction, loader, loaders, mlp, needs_cuda, noisy, trainer

X = torch.linspace(-2, 2, 30).reshape(10, 3)


class BestFirst(Regressor):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(self.current_epoch))


@pytest.fixture
def data():
    return loaders(mlp())


def test_the_callback_gives_what_gl_fit_gives_and_saves_it_beside_the_checkpoint(data):
    module, callback = Regressor(), gl.GAPACallback()
    trainer(callbacks=[callback]).fit(module, *data)
    assert_same_prediction(callback.gapa(X), gl.fit(module, *data)(X))
    assert torch.equal(callback.gapa(X).mean, module(X))
    assert sorted(path.suffix for path in Path("checkpoints").iterdir()) == [".ckpt", ".pt"]
    assert_same_prediction(gl.load(callback.path, module)(X), callback.gapa(X))


@pytest.mark.parametrize("weights", [None, "best", "last"])
def test_it_calibrates_the_best_weights_unless_asked_for_the_last(data, weights):
    module, callback, saver = (
        BestFirst(),
        gl.GAPACallback(weights=weights),
        ModelCheckpoint(monitor="val_loss"),
    )
    run = trainer(callbacks=[callback, saver], max_epochs=3)
    run.fit(module, *data)
    best = BestFirst.load_from_checkpoint(saver.best_model_path)
    assert not torch.equal(best(X), module(X))
    assert_same_prediction(callback.gapa(X), gl.fit(module if weights == "last" else best, *data)(X))
    right, wrong = (None, "best") if weights == "last" else ("best", None)
    with pytest.raises(gl.GAPAError, match="other weights"):
        run.test(copy.deepcopy(module), data[1], ckpt_path=wrong)
    assert "test_gapa_nll" in run.test(module, data[1], ckpt_path=right, verbose=False)[0]


def test_a_fresh_callback_finds_the_calibration_beside_a_moved_checkpoint(data):
    callback = gl.GAPACallback()
    trainer(callbacks=[callback]).fit(Regressor(), *data)
    shutil.move("checkpoints", "elsewhere")
    checkpoint, fresh = next(Path("elsewhere").glob("*.ckpt")), gl.GAPACallback()
    x, y = noisy(mlp(), 150)
    scores = trainer(callbacks=[fresh]).test(Regressor(), loader(x, y), ckpt_path=checkpoint, verbose=False)[
        0
    ]
    assert scores["test_gapa_nll"] == pytest.approx(float(NLL()(callback.gapa(x), y)))
    assert scores["test_gapa_crps_constant"] == pytest.approx(float(CRPS()(callback.gapa(x).baseline, y)))
    fresh = gl.GAPACallback()
    trainer(callbacks=[fresh]).predict(Regressor(), loader(x, y), ckpt_path=checkpoint)
    assert_same_prediction(fresh.gapa(X), callback.gapa(X))
    next(Path("elsewhere").glob("*.pt")).unlink()
    with pytest.raises(gl.GAPAError, match="no GAPA calibration in elsewhere"):
        trainer(callbacks=[gl.GAPACallback()]).test(Regressor(), loader(x, y), ckpt_path=checkpoint)


def test_what_can_be_known_fails_before_the_first_step(data):
    train, val = data
    x, y = val.dataset.tensors
    holed = x.clone()
    holed[-1] = torch.nan
    faults = [
        ("no validation data", Regressor(), train, None, {}),
        ("is not in the model", Regressor(), train, val, {"layers": ["nett.1"]}),
        ("validation inputs hold NaN", Regressor(), train, loader(holed, y), {}),
        ("training inputs hold NaN", Regressor(), loader(holed, y, shuffle=True), val, {}),
        ("training targets hold infinity", Regressor(), loader(x, y / 0), val, {}),
        ("each prediction with several targets", Regressor(), train, loader(x, x), {}),
        ("each prediction with several targets", Regressor(), train, loader(x, y[:, 0]), {}),
        ("monitors a score", Regressor(), train, val, {"weights": "best"}),
    ]
    for message, *arguments, options in faults:
        run = trainer(callbacks=[gl.GAPACallback(**options)], num_sanity_val_steps=0)
        with pytest.raises(gl.GAPAError, match=message):
            run.fit(*arguments)
        assert run.global_step == 0


def test_the_trained_weights_are_on_disk_when_calibration_fails(data):
    class Spoiler(Regressor):
        def on_train_end(self):
            data[1].dataset.tensors[0][5] = torch.nan

    module = Spoiler()
    with pytest.raises(gl.GAPAError, match="inputs hold NaN") as caught:
        trainer(callbacks=[gl.GAPACallback()], enable_checkpointing=False).fit(module, *data)
    (rescue,) = Path().glob("*.ckpt")
    assert rescue.name in caught.value.__notes__[0]
    assert torch.equal(Regressor.load_from_checkpoint(rescue)(X), module(X))


def test_there_is_no_result_before_a_fit():
    with pytest.raises(gl.GAPAError, match="no result yet"):
        _ = gl.GAPACallback().gapa


@needs_cuda
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_gpu_run_gives_the_calibration_of_the_cpu(data, precision):
    module, callback = Regressor(), gl.GAPACallback()
    run = trainer(callbacks=[callback], accelerator="cuda", devices=1, precision=precision)
    run.fit(module, *data)
    scores = run.test(module, data[1], verbose=False)[0]
    expected, (x, y) = gl.fit(module, *data), data[1].dataset.tensors
    assert_same_prediction(callback.gapa(X), expected(X), rtol=1e-3)
    assert scores["test_gapa_nll"] == pytest.approx(float(NLL()(expected(x), y)), abs=1e-3)
