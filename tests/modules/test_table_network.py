import json
import pickle
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback

import gapa_lightning as gl
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.modules.folds import TrainingRows
from gapa_lightning.modules.recipes import SHRINKAGE
from gapa_lightning.modules.table_network import ALL_RAMPS, MEMBERS, RAMP_HEIGHT, ColumnEmbedding
from gapa_lightning.storage.formats import upgraded_config
from tests.modules.test_backbone import loader, rmse, table, trainer
from tests.support import SAFELY

FORMATS = Path(__file__).parents[1] / "formats"
RUN = FORMATS / "2e4d4a9/run"
POINTS = torch.tensor([[-2.0], [1.5]])


def small(**options):
    return gl.BackboneModule(**{"depth": 2, "width": 8, **options})


def fitted(module, *loaders, **options):
    trainer(**options).fit(module, *loaders)
    return module


def staircase(rows):
    """Steps in a column with a wild value, an effect of a category, and a column that says nothing."""
    x = torch.cat([torch.rand(rows, 2), (torch.rand(rows, 1) < 0.3).float()], 1)
    y = 100 * ((6 * x[:, :1]).floor() % 2 + x[:, 2:])
    x[0, 0] = 1e4
    return x, y


@pytest.fixture(scope="module")
def stairs():
    torch.manual_seed(0)
    train, val = loader(*staircase(1000), 250), loader(*staircase(300), 300)
    return fitted(gl.BackboneModule(width=8, steps=120), train), train, val


def test_it_learns_steps_beside_a_wild_value_and_predicts_the_mean_of_its_members(stairs):
    module, _, val = stairs
    x, y = val.dataset[1:]
    assert rmse(module, x, y) < 0.25 * y.std()
    members = module.network.members((x - module.input_mean) / module.input_scale)
    assert members.std(1).min() > 0
    torch.testing.assert_close(
        module.target_mean + module.target_scale * members.mean(1), module(x), atol=1e-3, rtol=0
    )
    assert module.training and torch.equal(module(x), module(x))


def test_gapa_traces_and_exports_it_and_notices_rows_outside_the_training_range(stairs):
    module, train, val = stairs
    layers = ["network.linear1", "network.linear2", "network.activation3"]
    gapa, x = gl.fit(module, train, val, layers=layers, noise="gaussian"), val.dataset[1:9][0]
    assert torch.equal(gapa(x).mean, module(x))
    far = gapa(x + torch.tensor([0, 1000.0, 0]))
    assert far.novelty.min() > 0.95 and (far.epistemic > gapa(x).epistemic).all()
    exported = gapa.export(x).module()(x)
    torch.testing.assert_close(exported["variance"], gapa(x).variance, rtol=1e-3, atol=0)


def test_only_numbers_get_ramps_and_each_rises_between_two_values():
    x = torch.tensor([[1.0, 0, 7], [2, 1, 7], [10, 0, 7], [2, 0, 7]])
    embedding = ColumnEmbedding.from_sample(x)
    ramps = embedding(x)[:, 3:] + embedding.offset
    torch.testing.assert_close(ramps, RAMP_HEIGHT * torch.tensor([[0.0, 0], [1, 0], [1, 1], [1, 0]]))
    assert ColumnEmbedding.from_sample(x[:, 1:])(x[:, 1:]).shape == (4, 2)
    assert ALL_RAMPS / 2 < len(ColumnEmbedding.from_sample(torch.randn(100, 300)).start) <= ALL_RAMPS


def test_each_row_is_left_out_by_one_member_in_any_batch_unless_it_has_many_copies():
    x, y = torch.cat([torch.ones(9, 2), torch.randn(500, 2)]), torch.ones(509, 1)
    rows = TrainingRows()
    list(rows.recording([(x, y)], lambda batch: batch))
    trained, scored = rows.folds(None, None).masks(x, y)
    assert trained[:9].all() and torch.equal(trained[9:], ~scored[9:])
    assert (scored.sum(1) == 1).all() and scored.sum(0).min() > 0.7 * 500 / MEMBERS
    assert torch.equal(rows.folds(None, None).masks(x.flip(0)[:50], y[:50])[1], scored.flip(0)[:50])


def test_on_noise_it_stops_early_and_saves_its_best_epoch_whatever_the_validation_rows_hold():
    x, labels, modules = torch.randn(300, 4), torch.randint(2, (300,)), []
    for val_labels in (labels[200:], 1 - labels[200:]):
        torch.manual_seed(0)
        module, run = small(), trainer(enable_checkpointing=True, check_val_every_n_epoch=20)
        run.fit(module, loader(x[:200], labels[:200], 200), loader(x[200:], val_labels, 100))
        modules.append(module)
    assert run.global_step < 100
    assert torch.nn.functional.cross_entropy(module(x[200:]), labels[200:]) < 0.75
    saved = gl.BackboneModule.load_from_checkpoint(run.checkpoint_callback.best_model_path, weights_only=True)
    assert torch.equal(saved(x), module(x)) and torch.equal(modules[0](x), module(x))


def test_a_run_that_gets_no_better_cools_down_and_ends_and_one_that_does_goes_on():
    class Rates(Callback):
        def on_train_batch_end(self, trainer, *_):
            rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    x, steps = torch.rand(3000, 1), []
    for noise in (0.0, 1.0):
        rates, run = [], trainer(callbacks=[Rates()])
        run.fit(module := small(), loader(x, 3 * x + noise * torch.randn_like(x), 3000))
        steps.append(run.global_step)
        assert rates[-1] < 0.2 * max(rates) and (module(x) - 3 * x).square().mean().sqrt() < 0.15
    assert steps[0] == 200 and steps[1] < 100


def test_the_penalty_for_classes_overfits_useless_columns_less_than_that_for_numbers(monkeypatch):
    x = torch.rand(2400, 8)
    labels = (torch.rand(2400) < torch.where(x[:, 0] > 0.5, 0.85, 0.15)).long()

    def new_rows_loss():
        torch.manual_seed(0)
        module = fitted(gl.BackboneModule(width=8, steps=120), loader(x[:400], labels[:400], 100))
        return torch.nn.functional.cross_entropy(module(x[400:]), labels[400:])

    own = new_rows_loss()
    monkeypatch.setattr("gapa_lightning.modules.backbone.CLASS_SHRINKAGE", SHRINKAGE)
    assert own < new_rows_loss() - 0.005


def test_training_goes_on_from_its_own_weights_and_not_from_those_it_showed():
    class Weights(Callback):
        def __init__(self):
            self.before, self.after = [], []

        def on_before_backward(self, trainer, module, loss):
            self.before.append(module.network.output.weight.clone())

        def on_train_batch_end(self, trainer, module, *_):
            self.after.append(module.network.output.weight.clone())

    seen = Weights()
    module = fitted(small(steps=7), loader(*table()), callbacks=[seen])
    assert len(seen.after) == 7 and all(map(torch.equal, seen.before[1:], seen.after))
    assert not torch.equal(module.network.output.weight, seen.after[-1])


def test_images_get_the_plain_recipe():
    module = fitted(gl.BackboneModule(steps=1), loader(torch.rand(8, 1, 3, 3), torch.arange(8) % 2))
    assert (module.recipe, module.hparams.width, module.activation) == ("plain", 200, "tanh")


class Raised(gl.BackboneModule):
    def forward(self, x):
        return super().forward(x) + 1


def test_a_subclass_gets_the_table_recipe_and_is_trained_through_its_own_forward():
    x = torch.randn(256, 2)
    module = fitted(Raised(width=8, steps=60), loader(x, x[:, :1]), max_epochs=None)
    assert module.recipe == "table"
    assert (module(x) - x[:, :1]).mean().abs() < 0.2


def test_a_subclass_predicts_as_it_did_from_weights_of_the_plain_recipe():
    x = torch.randn(64, 2)
    earlier, module = fitted(Raised(recipe="plain", steps=1), loader(x, x[:, :1])), Raised()
    module.load_state_dict(earlier.state_dict())
    assert torch.equal(module(x), earlier(x))


def test_images_get_the_table_network_when_it_is_asked_for():
    x = torch.rand(8, 1, 3, 3)
    module = fitted(small(recipe="table", steps=1), loader(x, torch.arange(8) % 2))
    assert module.network.embedding.column.unique().tolist() == list(range(9)) and module(x).shape == (8, 2)


def test_released_weights_load_into_a_default_module_and_resume_by_the_released_recipe():
    [path] = (RUN / "checkpoints").glob("*.ckpt")
    stored, module = (
        gl.BackboneModule.load_from_checkpoint(path, weights_only=True),
        gl.BackboneModule(width=3),
    )
    module.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    x = stored.input_mean + stored.input_scale * torch.randn(4, 1)
    assert torch.equal(module(x), stored(x))
    resumed, run = gl.BackboneModule(width=3, steps=31), trainer()
    run.fit(resumed, TableDataModule(RUN / "houses.csv", target="price"), ckpt_path=path, **SAFELY)
    assert (resumed.recipe, resumed.learning_rate, run.global_step) == ("plain", 3e-3, 31)
    assert type(run.optimizers[0]) is torch.optim.Adam


def test_a_released_config_trains_the_released_network():
    config = yaml.safe_load((RUN / "config.yaml").read_text())
    arguments = upgraded_config(config, 1, "config.yaml")["model"]["init_args"]
    assert gl.BackboneModule(**arguments).recipe == "plain"


def test_a_version_2_checkpoint_predicts_the_same_and_resumes_with_its_own_embedding():
    path = FORMATS / "backbone_v2.ckpt"
    module = pickle.loads(pickle.dumps(gl.BackboneModule.load_from_checkpoint(path, weights_only=True)))
    expected = json.loads(path.with_suffix(".json").read_text())
    assert module(POINTS).flatten().tolist() == pytest.approx(expected, abs=1e-5)
    resumed, run = gl.BackboneModule(depth=2, width=2, steps=22), trainer()
    run.fit(resumed, loader(torch.arange(5.0)[:, None], torch.arange(5.0)), ckpt_path=path, **SAFELY)
    assert run.global_step == 22 and torch.equal(
        resumed.network.embedding.start, module.network.embedding.start
    )
