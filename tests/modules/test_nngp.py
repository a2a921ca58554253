"""Several checks share each launch of processes. The row counts divide evenly between no ranks."""

import os
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningDataModule
from torch.utils.data import DataLoader, IterableDataset

import gapa_lightning as gl
from gapa_lightning.callbacks import PredictionWriter
from gapa_lightning.cli import main
from gapa_lightning.methods.nngp.gram import DenseGram
from tests.support import QUICK, loader, trainer

GIVEN = {"depth": 2, "weight_variance": 1.5, "bias_variance": 0.1}
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")


def data(rows, seed, classes=False):
    generator = torch.Generator().manual_seed(seed)
    x = 100 + 20 * torch.randn(rows, 3, generator=generator)
    y = (x[:, 0] - 100).abs() + x[:, 1] + 3 * torch.randn(rows, generator=generator)
    return x, torch.bucketize(y, torch.tensor([105.0, 125.0])) if classes else y


def fitted(module, classes=False, **options):
    run = trainer(**options)
    run.fit(
        module, loader(*data(203, 1, classes), shuffle=True), loader(*data(61, 2, classes), batch_size=10)
    )
    return run


def assert_same(first, second):
    fields = [[p.mean, p.variance, p.novelty] for p in (first, second)]
    torch.testing.assert_close(*fields, rtol=1e-8, atol=1e-10)


class Uneven(IterableDataset):
    """The first rank gets no row and the last nearly all."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        bounds = [*[0, 0, 3][:size], len(self.x)]
        rows = slice(bounds[rank], bounds[rank + 1])
        return zip(self.x[rows], self.y[rows], strict=True)


class NoteShare(Callback):
    def on_train_end(self, trainer, pl_module):
        Path(f"share{trainer.global_rank}").write_text(str(pl_module.nngp._fitted.factor.nbytes))

    def on_test_epoch_end(self, trainer, pl_module):
        # A user's callback may well wait for all ranks here.
        trainer.strategy.barrier()


@pytest.mark.parametrize(
    ("devices", "accelerator", "classes"),
    [(2, "cpu", False), (3, "cpu", True), pytest.param(2, "cuda", False, marks=TWO_GPUS)],
)
def test_several_ranks_give_the_fit_scores_and_file_of_one(devices, accelerator, classes):
    alone, sharded, (x, y) = gl.NNGPModule(**GIVEN), gl.NNGPModule(**GIVEN), data(25, 3, classes)
    one = fitted(alone, classes, callbacks=[PredictionWriter("one.csv")])
    callbacks = [NoteShare(), PredictionWriter("many.csv")]
    many = fitted(
        sharded, classes, callbacks=callbacks, devices=devices, accelerator=accelerator, strategy=QUICK
    )
    assert_same(sharded(x), alone(x))
    assert sharded.nngp.log_marginal_likelihood == pytest.approx(
        alone.nngp.log_marginal_likelihood, rel=1e-10
    )
    assert_same(
        gl.NNGPModule.load_from_checkpoint(many.checkpoint_callback.best_model_path).cpu()(x), alone(x)
    )
    triangle = 8 * 203 * 204 / 2
    assert all(int(Path(f"share{rank}").read_text()) < 1.2 * triangle / devices for rank in range(devices))

    # The checkpoint of one process, on ranks with different numbers of batches.
    uneven = DataLoader(Uneven(x, y), batch_size=4)
    scores = many.test(gl.NNGPModule(), uneven, one.checkpoint_callback.best_model_path, verbose=False)
    assert scores[0] == pytest.approx(one.test(alone, uneven, verbose=False)[0], rel=1e-6)
    one.predict(alone, loader(x, batch_size=4))
    many.predict(sharded, loader(x, batch_size=4), return_predictions=False)
    pd.testing.assert_frame_equal(pd.read_csv("many.csv"), pd.read_csv("one.csv"), rtol=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"image_shape": [1, 3], "kernel_size": [2, 2]}], ids=["table", "images"]
)
def test_two_ranks_make_the_choices_of_one(options):
    alone, sharded, x = gl.NNGPModule(**options), gl.NNGPModule(**options), data(25, 3)[0]
    fitted(alone)
    path = fitted(sharded, devices=2, strategy=QUICK).checkpoint_callback.best_model_path
    loaded = gl.NNGPModule.load_from_checkpoint(path)
    torch.testing.assert_close(loaded.nngp.relevance, alone.nngp.relevance)
    assert (alone.nngp.relevance is None) == bool(options)
    assert_same(loaded(x), alone(x))


class BreakRank(Callback):
    def __init__(self, how):
        self.how = how

    def on_train_start(self, trainer, pl_module):
        def fail(*_, **__):
            if self.how == "dies":
                os._exit(9)
            raise MemoryError("no room for a strip")

        if trainer.global_rank == 1:
            DenseGram.__call__ = fail

    def on_exception(self, trainer, pl_module, exception):
        Path(f"error{trainer.global_rank}").write_text(str(exception))


@pytest.mark.parametrize("how", ["raises", "dies"])
def test_a_rank_that_fails_ends_the_fit_on_all(how):
    module = gl.NNGPModule(**GIVEN)
    with pytest.raises(Exception, match="no room for a strip" if how == "raises" else "code 9|onnection"):
        fitted(module, callbacks=[BreakRank(how)], devices=2, strategy=QUICK)
    assert not Path("checkpoints").exists()


def test_fit_is_one_step_that_equals_the_plain_gp_and_survives_casts_and_autocast():
    module, x = gl.NNGPModule(**GIVEN), data(9, 3)[0]
    run = fitted(module, max_epochs=None, precision="bf16-mixed")
    plain = gl.NNGP(module.nngp.kernel, scaling="columns").fit(*data(203, 1), data(61, 2))
    assert run.global_step == 1 and run.callback_metrics["val_nll"] < 3.5
    assert_same(module.half()(x), plain(x))
    assert_same(gl.NNGP.load(run.checkpoint_callback.best_model_path)(x), plain(x))


def test_without_validation_data_several_outputs_get_a_mean_and_variance():
    (x, y), module = data(50, 1), gl.NNGPModule(**GIVEN)
    batches = loader(x, torch.stack([y, -y], 1))
    run = trainer()
    run.fit(module, batches)
    assert module(x).variance.shape == (50, 2)
    assert run.test(module, batches, verbose=False)[0]["test_coverage90"] > 0.8


def test_an_activation_of_the_users_stays_out_of_the_checkpoint():
    module, x = gl.NNGPModule(activation=lambda z: z.abs(), **GIVEN), data(4, 3)[0]
    path = fitted(module).checkpoint_callback.best_model_path
    assert_same(
        gl.NNGPModule.load_from_checkpoint(path, activation=torch.abs, weights_only=True)(x), module(x)
    )
    with pytest.raises(gl.GAPAError, match="same function again"):
        gl.NNGPModule.load_from_checkpoint(path)


def test_too_many_rows_are_refused_after_one_batch():
    class Huge(torch.utils.data.Dataset):
        def __len__(self):
            return 2_000_000

        def __getitem__(self, index):
            assert index < 128
            return torch.zeros(3), torch.zeros(())

    with pytest.raises(gl.GAPAError, match=r"at least 1,999,936 rows needs .* GiB.*limit_train_batches"):
        trainer().fit(gl.NNGPModule(), DataLoader(Huge(), batch_size=64))


def test_an_unfitted_module_and_a_foreign_checkpoint_are_named():
    with pytest.raises(gl.GAPAError, match="not fitted"):
        trainer().test(gl.NNGPModule(), loader(*data(5, 1)))
    with pytest.raises(gl.GAPAError, match="was not written by NNGPModule"):
        gl.NNGPModule().load_state_dict(gl.BackboneModule().state_dict())


@pytest.mark.full_law
def test_the_command_line_fits_tests_and_predicts_with_no_option(monkeypatch):
    def gapa(*arguments):
        monkeypatch.setattr(sys, "argv", ["gapa", *arguments, "--trainer.accelerator=cpu"])
        main()

    gapa("fit", "--model=NNGPModule", "--data=ToyDataModule", "--trainer.limit_train_batches=1")
    (checkpoint,) = map(str, Path().glob("lightning_logs/version_0/checkpoints/*.ckpt"))
    gapa("test", "--ckpt_path", checkpoint)
    scores = pd.read_csv("lightning_logs/version_1/metrics.csv")
    assert scores["test_nll"].item() < -0.7 and 0.85 < scores["test_coverage90"].item() < 0.95
    gapa("predict", "--ckpt_path", checkpoint, "--output", "out.csv")
    assert len(pd.read_csv("out.csv")) == 500


class Bars(LightningDataModule):
    """A bright row or a bright column, at one of four places."""

    def train_dataloader(self):
        x, y = torch.rand(24, 1, 28, 28, generator=torch.Generator().manual_seed(0)), torch.arange(24) % 2
        for number, image in enumerate(x[:, 0]):
            (image.T if y[number] else image)[6 * (number // 2 % 4)] += 2
        return loader(x, y)


def test_the_convolutional_preset_has_the_kernels_defaults(monkeypatch):
    preset = Path(__file__).parents[2] / "models/nngp_conv.yaml"
    arguments = ["fit", f"--model={preset}", f"--data={__name__}.Bars", "--trainer.accelerator=cpu"]
    monkeypatch.setattr(sys, "argv", ["gapa", *arguments])
    main()
    (checkpoint,) = Path().glob("lightning_logs/version_0/checkpoints/*.ckpt")
    x, y = Bars().train_dataloader().dataset.tensors
    direct = gl.NNGP(gl.ConvNNGPKernel((1, 28, 28)), scaling="auto", progress=False).fit(x, y)
    scores = gl.NNGP.load(checkpoint).mean(x.mT)
    torch.testing.assert_close(scores, direct.mean(x.mT))
    assert scores.argmax(1).equal(1 - y)
