"""Steps that cannot be followed, what the user says instead, and the checks of the result."""

import logging
import random
import re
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
from tests.observe import ways
from tests.observe.test_ways import problem, reference
from tests.support import Regressor, assert_same_prediction, loader, loaders, mlp, trainer

pytestmark = pytest.mark.filterwarnings("error::gapa_lightning.GAPAWarning")
X = torch.linspace(-2, 2, 30).reshape(10, 3)


def explained(net, rows=256):
    """Rows that the network predicts well."""
    x = torch.randn(rows, 3)
    y = net(x).detach()
    return x, y + 0.2 * y.std() * torch.randn_like(y)


class Stepping(Regressor):
    def __init__(self, loss, net=None):
        super().__init__(net, lr=0)
        self.loss, self.head = loss, nn.Linear(4, 2)

    def training_step(self, batch):
        return self.loss(self, *batch)


def test_a_trained_head_stops_the_run_before_training_with_lambdas_that_work():
    module = Stepping(lambda m, x, y: F.cross_entropy(m.head(m(x)), y), mlp(outputs=4))
    x = torch.randn(600, 3)
    module.head.bias.data -= module.head(module(x)).mean(0).detach()
    y = module.head(module(x)).argmax(1)
    data, run = (loader(x[:300], y[:300]), loader(x[300:], y[300:])), trainer(callbacks=[gl.GAPACallback()])
    with pytest.raises(gl.GAPAError, match=r"trained head(.|\n)*cross_entropy of \(64, 2\)") as caught:
        run.fit(module, *data)
    assert run.global_step == 0
    options = eval(f"dict({str(caught.value)[str(caught.value).index('predict=') :]})")
    trainer(callbacks=[callback := gl.GAPACallback(**options)]).fit(module, *data)
    expected = gl.fit(nn.Sequential(module.net, module.head), *data)(x).probs
    torch.testing.assert_close(callback.gapa((x,)).probs, expected)
    torch.testing.assert_close(callback.gapa.predict(loader(x)).probs, expected)
    with pytest.raises(gl.GAPAError, match=re.escape("gl.load(path, model, predict=...)")):
        gl.load(callback.path, module)
    torch.testing.assert_close(gl.load(callback.path, module, **options)((x,)).probs, expected)


DOUBTFUL = {
    "auxiliary loss": lambda m, x, y: F.mse_loss(m(x), y) + F.mse_loss(m.net[0](x)[:, :3], x),
    "loss in logarithms": lambda m, x, y: F.mse_loss((m(x) + 9).log(), (y + 9).log()),
    "clamp": lambda m, x, y: F.mse_loss(m(x).clamp(min=y.min() - 0.01), y),
    "average of two views": lambda m, x, y: F.mse_loss((m(x) + m(1.01 * x)) / 2, y),
    "two views": lambda m, x, y: F.mse_loss(m(x), y) + F.mse_loss(m(x.flip(1)), y),
    "two targets": lambda m, x, y: F.mse_loss(m(x), y) + F.mse_loss(m(x), x[:, :1]),
    "running sum": lambda m, x, y: F.mse_loss(m(x).cumsum(0), y.cumsum(0)),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_in_doubt_the_batchs_form_is_kept_only_if_it_beats_a_constant(name, caplog):
    module = Stepping(DOUBTFUL[name])
    data = [loader(*explained(module)) for _ in range(2)]
    with caplog.at_level(logging.INFO):
        assert_same_prediction(gl.fit(module, *data)(X), gl.fit(module.net, *data)(X))
    assert "cannot be followed" in caplog.text
    x, y = explained(module)
    with pytest.raises(gl.GAPAError, match=r"no better than a constant(.|\n)*predict=lambda"):
        gl.fit(module, data[0], loader(x, y + 1))


def test_loaders_that_were_made_to_suit_the_batchs_form_give_what_they_gave():
    way, _, clean = problem(ways.UnscaledInPlace)
    data = [[(x, y) for (x,), y in part] for part in clean[:2]]
    assert_same_prediction(gl.fit(way, *data)(X), reference(way, clean)(X))


def test_a_forward_for_deployment_is_still_what_is_called():
    class Deployed(Stepping):
        def forward(self, x):
            return self.net(x).exp()

    module = Deployed(lambda m, x, y: F.mse_loss(m.net(x), y.log()))
    data = [loader(*explained(module)) for _ in range(2)]
    assert torch.equal(gl.fit(module, *data)(X).mean, module(X))


def test_target_alone_settles_the_targets_and_leaves_the_inputs_to_the_step():
    module = Stepping(lambda m, x, y: F.mse_loss(m(x / 64).exp(), y))
    parts = [explained(module) for _ in range(2)]
    gapa = gl.fit(module, *(loader(64 * x, y.exp()) for x, y in parts), target=lambda batch: batch[1].log())
    assert_same_prediction(gapa(X), gl.fit(module.net, *(loader(*part) for part in parts))(X), rtol=1e-3)


def test_a_quantile_head_without_a_median_is_a_doubt():
    levels = torch.tensor([0.1, 0.9])
    module = Stepping(
        lambda m, x, y: (levels * (y - m(x))).maximum((levels - 1) * (y - m(x))).mean(), mlp(outputs=2)
    )
    with pytest.raises(gl.GAPAError, match="median is not among them"):
        gl.fit(module, *loaders(mlp()))


def test_each_output_is_calibrated_on_the_rows_that_have_its_label():
    module = Stepping(lambda m, x, y: (m(x) - y).square().nanmean(), mlp(outputs=2))
    x = torch.randn(9000, 3)
    y = module(x).detach() + torch.tensor([0.002, 0.02]) * (torch.empty(9000, 2).exponential_() - 1)
    gaps = y.masked_fill(torch.rand_like(y) < torch.tensor([0.1, 0.6]), torch.nan)
    prediction = gl.fit(module, loader(x[:500], gaps[:500]), loader(x[500:5000], gaps[500:5000]))(x[5000:])
    for conformal in (False, True):
        lower, upper = prediction.interval(0.9, conformal)
        covered = ((lower <= y[5000:]) & (y[5000:] <= upper)).float().mean(0)
        assert covered.tolist() == pytest.approx([0.9, 0.9], abs=0.03)
    assert prediction.std.median(0).values.tolist() == pytest.approx([0.002, 0.02], rel=0.15)
    gaps[:, 1] = torch.nan
    with pytest.raises(gl.GAPAError, match="Output 1, counting from 0, has 0 labelled"):
        gl.fit(module, loader(x[:500], gaps[:500]), loader(x[500:900], gaps[500:900]))


@pytest.mark.parametrize("method", ["free", "variational"])
@pytest.mark.parametrize("classes", [False, True])
def test_a_model_that_is_no_better_than_a_constant_draws_a_warning(method, classes, few_steps):
    net, x = mlp(outputs=3), torch.randn(600, 3)
    y = torch.randint(3, (600,)) if classes else torch.randn(600, 3)
    with pytest.warns(gl.GAPAWarning, match="no better than a constant"):
        gl.fit(net, loader(x[:200], y[:200]), loader(x[200:], y[200:]), method=method)


def test_a_classifier_for_a_rare_class_that_was_trained_with_weights_draws_none():
    net, x = mlp(), torch.randn(3000, 3)
    net[4].bias.data -= net(x).median().detach()
    y = (net(x) > 0) & (torch.rand(3000, 1) < 0.1)
    with warnings.catch_warnings(record=True) as caught:
        gl.fit(net, loader(x[:200], y[:200]), loader(x[200:], y[200:]), class_offsets=True)
    assert not caught


@pytest.mark.parametrize("method", ["free", "variational"])
def test_pooled_loaders_with_different_errors_draw_a_warning_and_one_can_be_chosen(method, few_steps):
    net = mlp()
    train, val, (x, y) = loader(*explained(net)), loader(*explained(net)), explained(net)
    stress = loader(x, y + 0.6 * y.std() * torch.randn_like(y))
    gl.fit(net, train, [val, loader(x, y)], method=method)
    with pytest.warns(gl.GAPAWarning, match="loader 1 has.*loader 0 has.*calibrate_on=1"):
        gl.fit(net, train, [stress, val], method=method)
    expected = gl.fit(net, train, val, method=method)(X)
    for choice in (0, "usual", ["usual"]):
        chosen = gl.fit(net, train, {"usual": val, "stress": stress}, method=method, calibrate_on=choice)
        assert_same_prediction(chosen(X), expected)
    with pytest.raises(gl.GAPAError, match="The validation loaders are 0, 1:"):
        gl.fit(net, train, [val, stress], method=method, calibrate_on=2)


class Busy(Regressor):
    """Its steps do everything that must not happen twice."""

    shared = []  # noqa: RUF012

    def __init__(self):
        super().__init__(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.1), mlp()))
        self.error, self.kept = MeanSquaredError(), []
        self.register_buffer("steps", torch.zeros(()))

    def training_step(self, batch):
        self.steps += 1
        self.kept.append(random.random() + np.random.rand() + torch.rand(()).item())
        self.shared.append(len(self.kept))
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


def test_following_the_step_leaves_no_trace():
    warnings.simplefilter("ignore", gl.GAPAWarning)
    results = []
    for callbacks in ([], [gl.GAPACallback()]):
        seed_everything(1)
        Busy.shared.clear()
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
                [*Busy.shared],
            )
        )
    torch.testing.assert_close(results[0][:3], results[1][:3], rtol=0, atol=0)
    assert results[0][3:] == results[1][3:]
