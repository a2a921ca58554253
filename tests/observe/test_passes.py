"""The user's steps run as they would without the callback, but for the passes that the docs list."""

import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torchmetrics import MeanSquaredError

import gapa_lightning as gl
from gapa_lightning.callbacks import PredictionWriter, ReportWriter
from gapa_lightning.metrics import NLL
from tests.support import Regressor, assert_same_prediction, loader, loaders, mlp, noisy, trainer

START = ["on_validation_model_eval", "on_validation_start", "on_validation_epoch_start"]
END = ["on_validation_epoch_end", "on_validation_end"]


def note(event):
    with open("events", "a") as file:
        file.write(f"{event}\n")


class Writing(Regressor):
    """Each step and each validation hook leaves a line in a file."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def loss(self, step, batch, batch_idx):
        note(f"{step} {batch_idx}")
        torch.save(batch[1], f"{step}_{batch_idx}.pt")
        return F.mse_loss(self(batch[0] / self.scale), batch[1] / self.scale)

    def training_step(self, batch, batch_idx):
        return self.loss("training", batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss("validation", batch, batch_idx))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss("test", batch, batch_idx))

    def predict_step(self, batch, batch_idx):
        note(f"predict {batch_idx}")
        return self.forward(batch[0] / self.scale)

    def on_validation_batch_start(self, batch, batch_idx):
        note(f"start {batch_idx}")

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        note(f"end {batch_idx}")


for hook in START + END:
    setattr(Writing, hook, lambda self, hook=hook: note(hook))


def validation_pass(batches):
    return [
        *START,
        *(f"{event} {n}" for n in range(batches) for event in ("start", "validation", "end")),
        *END,
    ]


@pytest.mark.parametrize("scale", [1, 2], ids=["the batch as it is", "a step that scales it"])
def test_predict_and_test_steps_run_once_and_the_added_passes_are_those_of_the_docs(scale):
    train, val, test = (loader(*noisy(mlp(), rows), batch_size=8) for rows in (24, 8 * 34, 16))
    events = []
    for callbacks in ([], [ReportWriter("report.html"), gl.GAPACallback(), PredictionWriter("out.csv")]):
        module, run = Writing(scale), trainer(callbacks=callbacks, max_epochs=1, num_sanity_val_steps=0)
        for loop, data in ((run.fit, (train, val)), (run.test, (test,)), (run.predict, (test,))):
            loop(module, *data)
            events.append(Path("events").read_text().splitlines())
            Path("events").unlink()
        assert {"forward", "log", "test_step", "predict_step"}.isdisjoint(vars(module))
    assert events[4:] == events[1:3] == [["test 0", "test 1"], ["predict 0", "predict 1"]]
    training = [START[0], *(f"training {n}" for n in range(3))] * (scale != 1)
    before, after = (
        validation_pass(4) + validation_pass(32),
        validation_pass(4) + training + validation_pass(34),
    )
    assert events[3] == before + events[0] + after
    for step, batches in {"training": train, "validation": val, "test": test}.items():
        assert len(list(Path().glob(f"{step}_*.pt"))) == len(batches)
        assert all(torch.load(f"{step}_{n}.pt").equal(y) for n, (_, y) in enumerate(batches))


def test_predicting_a_loader_stops_the_step_at_its_call_of_the_network():
    class Late(Regressor):
        def training_step(self, batch):
            loss = F.mse_loss(self(batch[0] / 2), batch[1])
            note("after the call")
            return loss

    gapa, x = gl.fit(Late(), *loaders(mlp())), torch.randn(100, 3)
    Path("events").unlink()
    assert_same_prediction(gapa.predict(loader(x, x[:, :1])), gapa(x / 2))
    assert not Path("events").exists()


@pytest.mark.parametrize("compiled", [False, True])
def test_the_test_steps_own_mask_and_inputs_count_also_when_it_is_compiled(compiled):
    class Masking(Regressor):
        def test_step(self, batch, batch_idx):
            known = batch[1] != -7
            return F.l1_loss(self(-batch[0])[known], batch[1][known])

    module, callback, (x, y) = Masking(), gl.GAPACallback(), noisy(mlp(), 100)
    run = trainer(callbacks=[callback])
    run.fit(module, *loaders(mlp()))
    module = torch.compile(module, backend="eager") if compiled else module
    (scores,) = run.test(module, loader(-x, y.masked_fill(x[:, :1] > 1, -7)), verbose=False)
    kept = x[:, 0] <= 1
    assert scores["test_gapa_nll"] == pytest.approx(float(NLL()(callback.gapa(x[kept]), y[kept])), abs=1e-5)
    run.predict(module, loader(x))
    assert_same_prediction(callback.predictions, callback.gapa(x))


def test_a_step_that_fails_leaves_the_module_as_it_was():
    class Failing(Regressor):
        def predict_step(self, batch):
            raise KeyError(self(batch[0]).shape)

    module, run = Failing(), trainer(callbacks=[gl.GAPACallback()])
    run.fit(module, *loaders(mlp()))
    before = [set(vars(part)) for part in module.modules()]
    with pytest.raises(KeyError):
        run.predict(module, loader(torch.zeros(4, 3)))
    assert [set(vars(part)) for part in module.modules()] == before


class Busy(Regressor):
    """Its steps do everything that must not happen twice."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.1), mlp()))
        self.error, self.kept = MeanSquaredError(), []
        self.register_buffer("steps", torch.zeros(()))

    def training_step(self, batch):
        self.steps += 1
        self.kept.append(random.random() + np.random.rand() + torch.rand(()).item())
        self.logger.log_metrics({"kept": len(self.kept)})
        output = self(batch[0].mul_(0.5))
        self.error.update(output, batch[1] * 2)
        return F.mse_loss(output, batch[1] * 2)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch))
        self.trainer.should_stop = len(self.kept) > 10**3

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.training_step(batch))

    def predict_step(self, batch):
        return self.training_step(batch)


def test_the_added_passes_leave_the_modules_state_the_logs_and_the_generators_alone():
    warnings.simplefilter("ignore", gl.GAPAWarning)
    results = []
    for callbacks in ([], [gl.GAPACallback()]):
        seed_everything(1)
        module, logger = Busy(), CSVLogger("logs", version=len(callbacks))
        data = [torch.utils.data.DataLoader(list(part), batch_size=None) for part in loaders(mlp())]
        run = trainer(callbacks=[*callbacks, ModelCheckpoint()], logger=logger, log_every_n_steps=1)
        run.fit(module, *data)
        logs = Path(logger.log_dir, "metrics.csv").read_text()
        run.test(module, data[1], verbose=False)
        states = torch.rand(3), random.random(), np.random.rand(), module.error.compute()
        results.append(
            (
                module.state_dict(),
                [batch[0] for batch in data[1].dataset],
                states,
                logs,
                module.kept,
            )
        )
    torch.testing.assert_close(results[0][:3], results[1][:3], rtol=0, atol=0)
    assert results[0][3:] == results[1][3:]
