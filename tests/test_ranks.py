"""Two processes against one, with row counts that do not divide evenly."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import gapa_lightning as gl
from gapa_lightning.callbacks import PredictionWriter
from gapa_lightning.metrics import CRPS, NLL
from tests.support import QUICK, Regressor, assert_same_prediction, loader, loaders, mlp, noisy, trainer

X = torch.linspace(-2, 2, 30).reshape(10, 3)
TWO_GPUS = pytest.param(
    "cuda", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
)
ACCELERATORS = pytest.mark.parametrize("accelerator", ["cpu", TWO_GPUS])


class Counting(Regressor):
    """Notes how many rows each process reads after training."""

    rows = 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.rows += len(batch[0])
        return batch

    def on_train_end(self):
        self.rows = 0

    def on_fit_end(self):
        Path(f"rows{self.global_rank}").write_text(str(self.rows))


class Stream(IterableDataset):
    def __init__(self, x, y, sharded):
        self.x, self.y, self.sharded = x, y, sharded

    def __iter__(self):
        rank, size = (torch.distributed.get_rank(), 2) if self.sharded else (0, 1)
        return zip(self.x[rank::size], self.y[rank::size], strict=True)


@pytest.mark.full_law
@ACCELERATORS
def test_the_callback_on_two_ranks_gives_the_calibration_metrics_and_file_of_one(accelerator):
    module, callback, data = Counting(), gl.GAPACallback(), loaders(mlp(), 1301, 203, shuffle=True)
    run = trainer(
        callbacks=[callback, PredictionWriter("out.csv")],
        accelerator=accelerator,
        devices=2,
        strategy="ddp_spawn",
    )
    run.fit(module, *data)
    assert all(int(Path(f"rows{rank}").read_text()) < 0.7 * 1504 for rank in range(2))
    alone = gl.fit(module, *data)
    assert_same_prediction(callback.gapa(X), alone(X), rtol=1e-4)
    assert_same_prediction(callback.gapa(X).total(), alone(X).total(), rtol=1e-3)
    assert torch.allclose(callback.gapa(X).novelty, alone(X).novelty, atol=0.01)
    # Rank 0 has a batch more than rank 1 has real rows for.
    x, y = noisy(module, 129)
    run = trainer(callbacks=run.callbacks, accelerator=accelerator, devices=2, strategy=QUICK)
    scores = run.test(module, loader(x, y), verbose=False)[0]
    assert scores["test_gapa_nll"] == pytest.approx(float(NLL()(alone(x), y)), abs=1e-5)
    assert scores["test_gapa_crps"] == pytest.approx(float(CRPS()(alone(x), y)), abs=1e-5)
    run.predict(module, loader(x, y))
    written = torch.tensor(pd.read_csv("out.csv")["std"].to_numpy(), dtype=torch.float32)
    torch.testing.assert_close(written, alone(x).std[:, 0], rtol=1e-4, atol=0)


def test_streams_are_read_once_whether_or_not_the_ranks_share_them():
    module, callback = Regressor(), gl.GAPACallback()
    train, val = noisy(module, 256, seed=1), noisy(module, 203, seed=2)
    streams = DataLoader(Stream(*train, sharded=True), 32), DataLoader(Stream(*val, sharded=False), 32)
    trainer(callbacks=[callback], devices=2, strategy=QUICK).fit(module, *streams)
    assert_same_prediction(callback.gapa(X), gl.fit(module, loader(*train), loader(*val))(X), rtol=1e-4)


@ACCELERATORS
def test_the_module_on_two_ranks_learns_what_one_does_from_the_same_batches(accelerator):
    net = mlp()
    modules = [gl.GAPAModule(net, steps=20) for _ in range(2)]
    one = trainer(max_epochs=20, default_root_dir="one")
    one.fit(modules[0], *loaders(net, batch_size=301))
    two = trainer(max_epochs=20, accelerator=accelerator, devices=2, strategy=QUICK)
    # As spawning would hand it to a worker.
    modules[1] = pickle.loads(pickle.dumps(modules[1]))
    two.fit(modules[1], *loaders(net, batch_size=151))
    assert not torch.allclose(modules[0](X).variance, gl.fit(net, *loaders(net))(X).variance, rtol=0.05)
    assert_same_prediction(modules[1](X), modules[0](X), rtol=2e-3)
    assert abs(two.callback_metrics["val_nll"] - one.callback_metrics["val_nll"]) < 2e-4
    loaded = gl.GAPAModule.load_from_checkpoint(two.checkpoint_callback.best_model_path, backbone=mlp())
    assert_same_prediction(loaded.cpu()(X), modules[1](X))


def test_a_fault_that_only_one_rank_sees_stops_both():
    train, val = loaders(mlp())
    val.dataset.tensors[1][70] = torch.inf
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="targets hold infinity"):
        trainer(callbacks=[gl.GAPACallback()], devices=2, strategy=QUICK).fit(Regressor(), train, val)


class Normalised(Regressor):
    """Tests in the worker that trained it, as under `ddp`."""

    def __init__(self):
        super().__init__(torch.nn.Sequential(torch.nn.BatchNorm1d(3), mlp()))

    def teardown(self, stage):
        callback = self.trainer.callbacks[0]
        assert callback.gapa is callback.gapa
        Path(f"weights{self.global_rank}").write_text(callback.gapa._fingerprint)


def test_all_ranks_calibrate_the_batch_norm_statistics_that_are_checkpointed():
    module, callback, data = Normalised(), gl.GAPACallback(), loaders(mlp())
    trainer(callbacks=[callback], devices=2, strategy=QUICK, max_steps=2).fit(module, *data)
    assert Path("weights0").read_text() == Path("weights1").read_text()
    assert_same_prediction(callback.gapa(X), gl.fit(module, *data)(X), rtol=1e-4)
