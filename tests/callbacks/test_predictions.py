"""Getting results out of the callback and of a GAPA, and two callbacks in one run."""

import copy
import pickle

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler

import gapa_lightning as gl
from gapa_lightning.callbacks import PredictionWriter
from tests.support import QUICK, Regressor, assert_same_prediction, loader, loaders, mlp, noisy, trainer

X = torch.linspace(-2, 2, 393).reshape(131, 3)


@pytest.fixture
def fitted():
    module, callback = Regressor(), gl.GAPACallback()
    trainer(callbacks=[callback]).fit(module, *loaders(mlp()))
    return module, callback


def test_a_loader_is_predicted_whole_and_in_order_with_or_without_labels(fitted):
    gapa = fitted[1].gapa
    dataset = loader(X).dataset
    for batches in (
        loader(X, X[:, :1]),
        loader(X, shuffle=True, drop_last=True),
        DataLoader(dataset, 8, sampler=DistributedSampler(dataset, 2, 1)),
        X.split(65),
    ):
        assert_same_prediction(gapa.predict(batches), gapa(X))
    assert_same_prediction(gapa.predict(DataLoader(dataset, sampler=[5, 2])), gapa(X[[5, 2]]))
    torch.testing.assert_close(gapa.predict(loader(X)).interval(0.8, True), gapa(X).interval(0.8, True))


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_predictions_are_in_the_loaders_order_on_any_number_of_ranks(fitted, devices):
    module, callback = fitted
    with pytest.raises(gl.GAPAError, match="no predictions yet"):
        _ = callback.predictions
    run = trainer(callbacks=[callback], devices=devices, strategy=QUICK if devices > 1 else "auto")
    batches = DataLoader([(x,) for x in X.split(30)], batch_size=None)
    returned = run.predict(module, [loader(X[:129], X[:129, :1]), batches])
    assert_same_prediction(callback.predictions[0], callback.gapa(X[:129]))
    assert_same_prediction(callback.predictions[1], callback.gapa(X))
    assert devices > 1 or torch.equal(torch.cat(returned[1]), callback.predictions[1].mean)


def test_the_inputs_are_those_of_the_predict_step_and_a_failure_waits_to_be_asked_for():
    class Raw(Regressor):
        def predict_step(self, batch):
            return self(batch["raw"] / 64) if "raw" in batch else "nothing"

    module, callback = Raw(), gl.GAPACallback()
    run = trainer(callbacks=[callback])
    run.fit(module, *loaders(mlp()))
    run.predict(module, DataLoader([{"raw": 64 * x} for x in X], 50))
    assert_same_prediction(callback.predictions, callback.gapa(X))
    assert run.predict(module, DataLoader([{"name": "a"}])) == ["nothing"]
    with pytest.raises(gl.GAPAError, match=r"got no error bars.*keys name"):
        _ = callback.predictions


def test_unpack_serves_batches_that_lack_the_target():
    module, data = Regressor(), loaders(mlp())
    module.predict_step = lambda batch: None
    options = {"unpack": lambda batch: (2 * batch["a"], batch["b"].float().log())}
    gapa = gl.fit(module, *([{"a": x, "b": y.exp()} for x, y in part] for part in data), **options)
    new = DataLoader([{"a": x} for x in X], 50)
    assert_same_prediction(gapa.predict(new), gapa(2 * X))
    gapa.save("gapa-by-hand.pt")
    for bare in (gl.load("gapa-by-hand.pt", module), copy.deepcopy(gapa)):
        assert_same_prediction(bare(X), gapa(X))
    assert_same_prediction(copy.deepcopy(gapa).predict(new), gapa(2 * X))
    assert_same_prediction(gl.load("gapa-by-hand.pt", module, **options).predict(new), gapa(2 * X))
    del module.predict_step
    with pytest.raises(gl.GAPAError, match="fitted with unpack="):
        pickle.loads(pickle.dumps(gapa)).predict(new)


def test_a_datamodules_batch_hook_is_applied_to_new_rows_too():
    class Halving(LightningDataModule):
        def train_dataloader(self):
            return loaders(mlp())[0]

        def val_dataloader(self):
            return loaders(mlp())[1]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] / 2, *batch[1:]]

    module, callback = Regressor(), gl.GAPACallback()
    trainer(callbacks=[callback]).fit(module, Halving())
    assert_same_prediction(callback.gapa.predict(loader(X)), callback.gapa(X / 2))
    with pytest.raises(gl.GAPAError, match="fitted with datamodule="):
        gl.load(callback.path, module).predict(loader(X))
    loaded = gl.load(callback.path, module, datamodule=Halving())
    assert_same_prediction(loaded.predict(loader(X)), callback.gapa(X / 2))


def test_arrays_and_other_floats_are_converted_and_several_levels_are_refused(fitted):
    gapa = fitted[1].gapa
    for x in (X.numpy(), X.double().numpy(), X.double(), pd.DataFrame(X.numpy())):
        assert_same_prediction(gapa(x), gapa(X), rtol=0)
    assert_same_prediction(gapa(X.half()), gapa(X.half().float()), rtol=0)
    for levels in ([0.5, 0.9], torch.tensor([0.5, 0.9])):
        with pytest.raises(gl.GAPAError, match="one is taken at a time"):
            gapa(X).interval(levels)


def test_a_run_that_streams_to_a_writer_keeps_nothing(fitted):
    module, callback = fitted
    trainer(callbacks=[callback, PredictionWriter("out.csv")]).predict(
        module, loader(X), return_predictions=False
    )
    assert pd.read_csv("out.csv")["std"].tolist() == pytest.approx(
        callback.gapa(X).std[:, 0].tolist(), rel=1e-5
    )
    with pytest.raises(gl.GAPAError, match="kept none"):
        _ = callback.predictions


def test_the_result_of_a_librarys_copy_is_found_unless_there_are_several():
    callback = gl.GAPACallback()
    copies = [copy.deepcopy(callback) for _ in range(2)]
    trainer(callbacks=copies[:1]).fit(Regressor(), *loaders(mlp()))
    assert callback.gapa is copies[0].gapa
    trainer(callbacks=copies[1:]).fit(Regressor(), *loaders(mlp()))
    with pytest.raises(gl.GAPAError, match="2 of the copies"):
        _ = callback.gapa


class TwoHeads(Regressor):
    def forward(self, x):
        amount, logits = self.net(x).split([1, 3], 1)
        return {"amount": amount, "kind": logits}

    def training_step(self, batch):
        output = self(batch[0])
        return F.mse_loss(output["amount"], batch[1]) + F.cross_entropy(output["kind"], batch[2])


def test_two_callbacks_keep_their_own_heads_files_and_scores():
    module = TwoHeads(mlp(outputs=4))
    parts = [noisy(module.net, 300, seed=seed) for seed in range(2)]
    data = [loader(x, y[:, :1], y[:, 1:].argmax(1)) for x, y in parts]
    with pytest.raises(gl.GAPAError, match="several outputs, 'amount' and 'kind'"):
        trainer(callbacks=[gl.GAPACallback()]).fit(module, *data)
    callbacks = [gl.GAPACallback(output=name) for name in ("amount", "kind")]
    run = trainer(callbacks=[*callbacks])
    run.fit(module, *data)
    for column, (name, callback) in enumerate(zip(("amount", "kind"), callbacks, strict=True), 1):
        expected = gl.fit(module, *data, output=name, unpack=lambda batch, c=column: (batch[0], batch[c]))
        assert_same_prediction(gl.load(callback.path, module)(X), expected(X))
    path = run.checkpoint_callback.best_model_path
    later = [gl.GAPACallback(output=name) for name in ("kind", "amount")]
    (scores,) = trainer(callbacks=later).test(module, data[1], ckpt_path=path, verbose=False)
    assert {"test_gapa_amount_crps", "test_gapa_kind_accuracy"} < set(scores)
    (single,) = trainer(callbacks=[gl.GAPACallback(output="kind")]).test(module, data[1], path, verbose=False)
    assert single["test_gapa_nll"] == scores["test_gapa_kind_nll"]
