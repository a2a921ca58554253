"""`callback.predictions` describes what `trainer.predict` returned."""

import pickle

import numpy as np
import pytest
import torch

import gapa_lightning as gl
from tests.support import Regressor, assert_same_prediction, loader, loaders, mlp, trainer

pytestmark = pytest.mark.filterwarnings("error::gapa_lightning.GAPAWarning")


class Forecaster(Regressor):
    def predict_step(self, batch, batch_idx=0, dataloader_idx=0):
        return self.step(self, *batch)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Predicts 21 rows in batches of 10, and gives what was returned, the callback and the network's bars."""
    torch.manual_seed(0)
    module, callback = Forecaster(mlp(outputs=3), lr=0), gl.GAPACallback(noise="gaussian")
    root = tmp_path_factory.mktemp("run")
    own = trainer(callbacks=[callback], max_epochs=1, enable_checkpointing=False, default_root_dir=root)
    own.fit(module, *loaders(module.net))
    x, extra = torch.randn(21, 3), 1 + torch.rand(21, 1)

    def run(step):
        module.step = step
        return own.predict(module, loader(x, extra, batch_size=10)), callback, callback.gapa(x), extra

    return run


STEPS = {
    "exponential": lambda out, extra: (4 * out + 12).expm1(),
    "baseline from the batch": lambda out, extra: out * extra + 100 * extra,
    "last positions": lambda out, extra: 2 * out[:, 1:],
    "one column": lambda out, extra: out[:, 2],
    "other axes": lambda out, extra: out.flip(1)[..., None].double(),
    "rows again": lambda out, extra: out.repeat_interleave(2, 0) + 1,
    "written in place": lambda out, extra: out.clone().mul_(3).add_(extra),
    "numpy scaler": lambda out, extra: torch.tensor(out.numpy() * np.array([2.0, 30.0, 400.0]) + 1e3),
    "numpy array": lambda out, extra: torch.tensor(7 * out.numpy()).numpy(),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_error_bars_go_through_what_the_step_does(run, name):
    own, callback, plain, extra = run(lambda m, x, extra: {"extra": extra, "y": STEPS[name](m(x), extra)})
    prediction = pickle.loads(pickle.dumps(callback.predictions))
    assert torch.equal(prediction.mean, torch.cat([torch.as_tensor(part["y"]) for part in own]))
    for end, plain_end in zip(prediction.interval(0.9), plain.interval(0.9), strict=True):
        expected = torch.as_tensor(STEPS[name](plain_end, extra))
        torch.testing.assert_close(end, expected, rtol=1e-3, atol=1e-5, check_dtype=False)
    np.testing.assert_allclose(prediction.cdf(prediction.quantile(0.3)), 0.3, atol=1e-3)
    assert torch.equal(prediction[3:5].quantile(0.7), prediction.quantile(0.7)[3:5])


def test_a_clamp_holds_also_in_batches_where_it_changes_nothing(run):
    _, callback, plain, _ = run(lambda m, x, extra: m(x).clamp_min(-0.5))
    assert (plain.quantile(0.001) < -0.6).any() and callback.predictions.quantile(0.001).min() == -0.5


SAME = {
    "the output": lambda m, x, extra: m(x),
    "beside another": lambda m, x, extra: (out := m(x), out.exp()),
    "a copy": lambda m, x, extra: m(x).cpu().clone(),
    "past forward": lambda m, x, extra: m.net(x),
    "no tensor": lambda m, x, extra: m(x).tolist(),
}


@pytest.mark.parametrize("name", SAME)
def test_nothing_changes_for_the_networks_own_output(run, name):
    _, callback, plain, _ = run(SAME[name])
    assert type(callback.predictions) is gl.RegressionPrediction
    assert_same_prediction(callback.predictions, plain)


def test_draws_for_repeated_rows_get_one_error_bar_for_each_row(run):
    def step(m, x, extra):
        return torch.cat([2 * m(x.repeat(count, 1)).view(count, len(x), 3) for count in (3, 2)])

    _, callback, plain, _ = run(step)
    torch.testing.assert_close(callback.predictions.std, 2 * plain.std)


UNRELATED = {
    "a sum": lambda m, x, extra: m(x).sum(1),
    "decreasing": lambda m, x, extra: -m(x),
    "a draw": lambda m, x, extra: m(x) + torch.randn(len(x), 3),
    "two views": lambda m, x, extra: m(x) + m(x.flip(1)),
    "a curve in numpy": lambda m, x, extra: torch.tensor(np.exp(m(x).numpy())),
}


@pytest.mark.parametrize("name", UNRELATED)
def test_what_cannot_be_related_is_said_and_names_map(run, name):
    _, callback, plain, _ = run(UNRELATED[name])
    with pytest.warns(gl.GAPAWarning, match=r"cannot relate.*\.map\("):
        assert_same_prediction(callback.predictions, plain)


def test_steps_that_come_from_the_networks_own_predictions_get_no_error_bars(run):
    def step(m, x, extra, steps=5):
        first = m(x)
        return torch.cat([first, m(first)], 1)[:, :steps]

    own, callback, _, _ = run(step)
    assert own[0].shape == (10, 5)
    with pytest.raises(gl.GAPAError, match="reach 3 steps ahead"):
        callback.predictions  # noqa: B018
    _, callback, plain, _ = run(lambda *arguments: step(*arguments, 2))
    torch.testing.assert_close(callback.predictions.std, plain.std[:, :2])
