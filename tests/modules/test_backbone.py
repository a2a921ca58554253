import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from gapa_lightning.datamodules import ToyDataModule
from gapa_lightning.errors import GAPAError
from gapa_lightning.modules.backbone import BackboneModule
from tests.support import QUICK, SAFELY

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/formats/backbone_v1.ckpt"
QUIET = dict(accelerator="cpu", logger=False, enable_progress_bar=False, enable_model_summary=False)


def trainer(**options):
    return Trainer(**{**QUIET, "enable_checkpointing": False, **options})


def small(**options):
    return BackboneModule(**{"recipe": "plain", "depth": 1, "width": 16, **options})


def loader(x, y, batch_size=32):
    return DataLoader(TensorDataset(x, y), batch_size)


def table(rows=64):
    """Columns in very different units, one of them constant."""
    z = torch.randn(rows, 2)
    x = torch.stack([1e6 + 1e3 * z[:, 0], 1e-4 * z[:, 1], torch.full((rows,), 0.1)], 1)
    return x, 5000 + 300 * (z[:, :1] - z[:, 1:])


def rmse(module, x, y):
    return (module(x) - y).square().mean().sqrt().item()


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, *_):
        self.seen.append(trainer.optimizers[0].param_groups[0]["lr"])


def cosine(steps):
    return [3e-3 * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


def test_it_learns_from_raw_columns_and_scores_in_the_targets_units():
    x, y = table(70)
    module, run = small(learning_rate=0.03, steps=100), trainer()
    run.fit(module, loader(x, y))
    torch.testing.assert_close(module.input_mean, x.mean(0))
    torch.testing.assert_close(module.input_scale[:2], x[:, :2].std(0, correction=0), rtol=1e-5, atol=0)
    assert module.input_scale[2] == 1
    [scores] = run.test(module, loader(x, y), verbose=False)
    assert scores["test_rmse"] == pytest.approx(rmse(module, x, y), rel=1e-4)
    assert scores["test_loss"] == pytest.approx((rmse(module, x, y) / y.numpy().std()) ** 2, rel=1e-4)
    assert scores["test_rmse"] < 0.1 * y.std()


def test_flat_targets_train_as_a_column_does():
    x, y = table()
    modules = []
    for target in (y, y[:, 0]):
        torch.manual_seed(1)
        modules.append(small(steps=5))
        trainer().fit(modules[-1], loader(x, target))
    assert torch.equal(modules[0](x), modules[1](x))


def test_integer_targets_are_classes_and_images_are_flattened():
    labels = torch.arange(60) % 3
    images = torch.randn(60, 1, 2, 2) + 5 * labels.view(-1, 1, 1, 1)
    module, run = small(learning_rate=0.05, steps=40), trainer()
    run.fit(module, loader(images, labels))
    assert module(images).shape == (60, 3)
    wrong = torch.cat([(labels[:15] + 1) % 3, labels[15:]])
    [scores] = run.test(module, loader(images, wrong), verbose=False)
    loss = nn.functional.cross_entropy(module(images), wrong).item()
    assert scores == pytest.approx({"test_accuracy": 0.75, "test_loss": loss}, rel=1e-5)


@pytest.mark.parametrize(
    ("steps", "limits", "expected"),
    [
        (7, {}, 7),
        (7, {"max_steps": 9}, 9),
        (7, {"max_epochs": 5}, 10),
        (7, {"max_epochs": 2, "max_steps": 9}, 4),
    ],
)
def test_the_cosine_spans_the_real_run_and_the_trainers_limits_win(steps, limits, expected):
    rates = Rates()
    trainer(callbacks=[rates], **limits).fit(small(steps=steps), loader(*table()))
    assert rates.seen == pytest.approx(cosine(expected))


def test_the_cosine_spans_a_stream_with_no_length():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*table(), strict=True)

    rates = Rates()
    trainer(callbacks=[rates], max_epochs=3).fit(small(), DataLoader(Stream(), 32))
    assert rates.seen == pytest.approx(cosine(6))


def test_small_data_gets_200_epochs_by_default():
    run = trainer()
    run.fit(small(), loader(*table(8)))
    assert run.global_step == 200


def test_weights_that_end_inside_an_epoch_are_validated_and_saved():
    x, y = table()
    module, run = small(steps=3), trainer(enable_checkpointing=True)
    run.fit(module, loader(x, y), loader(x, y))
    assert run.callback_metrics["val_rmse"].item() == pytest.approx(rmse(module, x, y), rel=1e-5)
    saved = BackboneModule.load_from_checkpoint(run.checkpoint_callback.best_model_path, weights_only=True)
    assert torch.equal(saved(x), module(x))


def test_a_resumed_run_continues_along_its_new_cosine():
    rows, first, rates = loader(*table()), trainer(), Rates()
    first.fit(small(steps=4), rows)
    first.save_checkpoint("first.ckpt")
    trainer(callbacks=[rates]).fit(small(steps=10), rows, ckpt_path="first.ckpt", **SAFELY)
    assert rates.seen == pytest.approx(cosine(10)[4:])


def test_inside_another_module_it_leaves_the_trainers_limits_alone():
    class Outer(LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, self.layer = small(), nn.Linear(3, 1)

        def training_step(self, batch):
            self.trainer.should_stop = True
            return self.layer(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.layer.parameters())

    run = trainer()
    run.fit(Outer(), loader(*table()))
    assert (run.max_epochs, run.max_steps) == (1000, -1)


def test_weights_load_into_a_fresh_instance_alone_or_nested():
    x, y = table()
    module = small(steps=2, activation="relu")
    trainer().fit(module, loader(x, y))
    fresh, nested = BackboneModule(**module.hparams), nn.Sequential(BackboneModule(**module.hparams))
    fresh.load_state_dict(module.state_dict())
    nested.load_state_dict(nn.Sequential(module).state_dict())
    assert all(torch.equal(other(x), module(x)) for other in (fresh, nested, copy.deepcopy(fresh)))
    assert isinstance(fresh.get_submodule("network.activation1"), nn.ReLU)


def test_further_training_keeps_the_scalers():
    x, y = table()
    module = small(steps=1)
    trainer().fit(module, loader(x, y))
    trainer().fit(module, loader(x, y + 1000))
    assert module.target_mean.item() == pytest.approx(y.mean().item())


@pytest.mark.parametrize("preset", ["backbone", "backbone_paper"])
def test_a_presets_checkpoint_is_tested_from_the_command_line(preset, monkeypatch):
    def command(*args):
        model = ["--model", str(ROOT / f"models/{preset}.yaml"), "--data", str(ROOT / "datamodules/toy.yaml")]
        monkeypatch.setattr("sys.argv", ["gapa", *args, *model])
        return LightningCLI(trainer_defaults=QUIET, save_config_callback=None, seed_everything_default=0)

    fitted = command("fit", "--trainer.max_steps=2")
    tested = command("test", "--ckpt_path", fitted.trainer.checkpoint_callback.best_model_path)
    expected = rmse(fitted.model, *fitted.datamodule.splits["test"])
    assert tested.trainer.callback_metrics["test_rmse"].item() == pytest.approx(expected, rel=1e-5)


def test_two_ranks_return_their_weights_and_score_each_row_once():
    data = ToyDataModule()
    data.setup()
    x, y = (part[:5].clone() for part in data.splits["val"])
    # The sampler repeats the first row to give both ranks three.
    y[0] += 10
    data.splits["val"] = x, y
    # As spawning would hand them to a worker.
    module, data = pickle.loads(pickle.dumps((small(recipe="table", steps=3), data)))
    run = trainer(strategy=QUICK, devices=2)
    run.fit(module, data)
    torch.testing.assert_close(module.target_mean, data.splits["train"][1].mean(0))
    assert run.callback_metrics["val_rmse"].item() == pytest.approx(rmse(module, x, y), rel=1e-5)


def test_a_version_1_checkpoint_still_predicts_the_same():
    module = BackboneModule.load_from_checkpoint(STORED, weights_only=True)
    assert module(torch.tensor([[-2.0], [1.5]])).flatten().tolist() == pytest.approx(
        [-0.135762, -0.065056], abs=1e-5
    )


@pytest.mark.parametrize(
    ("stamp", "message"),
    [({"kind": "backbone", "version": 3}, "Upgrade"), ({"kind": "gapa", "version": 1}, "not written by")],
)
def test_newer_and_foreign_checkpoints_are_refused(stamp, message):
    torch.save({**torch.load(STORED, weights_only=True), "gapa_lightning": stamp}, "other.ckpt")
    with pytest.raises(GAPAError, match=message):
        BackboneModule.load_from_checkpoint("other.ckpt", weights_only=True)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ((torch.tensor([[1, 2], [3, math.nan]]), torch.ones(2)), "inputs hold NaN or infinity in column 1"),
        ((torch.ones(2, 2), torch.tensor([1, math.inf])), "targets hold NaN or infinity"),
        ((torch.ones(2, 2), torch.tensor([-1, 1])), "convert the targets to floats"),
        ((torch.ones(2, 2), torch.tensor([250_000, 310_000])), "convert the targets to floats"),
        ((torch.ones(2, 2), torch.ones(2), torch.ones(2)), "not a pair of tensors"),
        ((torch.ones(0, 2), torch.ones(0)), "no batches"),
    ],
)
def test_bad_training_data_is_refused(tensors, message):
    with pytest.raises(GAPAError, match=message):
        trainer().fit(small(), DataLoader(TensorDataset(*tensors)))


def test_inputs_that_the_network_cannot_take_are_explained():
    with pytest.raises(GAPAError, match="no weights yet"):
        small()(torch.ones(2, 3))
    with pytest.raises(GAPAError, match=r"Pass a batch shaped \(batch, 1\)"):
        BackboneModule.load_from_checkpoint(STORED, weights_only=True)(torch.ones(2, 3))


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 0},
        {"steps": 0},
        {"weight_decay": -1},
        {"activation": "tan"},
        {"schedule": "step"},
        {"recipe": "tree"},
    ],
)
def test_impossible_options_are_named(options):
    with pytest.raises(GAPAError, match=next(iter(options))):
        BackboneModule(**options)


def started(module, x, y):
    """The module as it is built, before any weight has moved."""
    trainer(max_epochs=0).fit(module, DataLoader(TensorDataset(x, y), batch_size=32))
    return module


def test_images_share_one_mean_and_scale_so_a_nearly_blank_pixel_is_not_magnified():
    x = torch.rand(100, 1, 3, 3)
    x[:, 0, 0, 0] = 1e-3 * (torch.arange(100) == 0)
    module = started(small(), x, torch.arange(100) % 2)
    torch.testing.assert_close(module.input_mean, x.mean().expand(9))
    torch.testing.assert_close(module.input_scale, x.std(correction=0).expand(9))


def test_weights_and_biases_start_with_the_variances_asked_for():
    module = BackboneModule(depth=2, width=1000, weight_variance=3.0, bias_variance=0.2)
    network = started(module, torch.randn(20, 50), torch.randn(20)).network
    for layer in (network.linear1, network.linear2):
        assert layer.weight.var().item() * layer.in_features == pytest.approx(3.0, rel=0.03)
        assert layer.bias.var().item() == pytest.approx(0.2, rel=0.15)


def test_the_mse_loss_fits_centred_one_hot_targets():
    x, module = torch.eye(4), small(width=32, class_loss="mse", learning_rate=0.03)
    trainer(max_steps=100).fit(module, DataLoader(TensorDataset(x, torch.arange(4)), batch_size=4))
    torch.testing.assert_close(module(x), x - 0.25, atol=0.02, rtol=0)
