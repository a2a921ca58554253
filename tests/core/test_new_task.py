"""A task is one `Task` and one `Prediction`. Nothing outside this file knows of the one here."""

import pytest
import torch
from torch.distributions import NegativeBinomial

import gapa_lightning as gl
from gapa_lightning.callbacks.columns import prediction_table
from gapa_lightning.core.minimise import minimise
from gapa_lightning.core.prediction.columns import number_columns
from gapa_lightning.core.tasks.base import TASKS, Task
from gapa_lightning.metrics import metrics_for
from gapa_lightning.plots.outcomes import outcomes
from tests.support import loader, mlp


def counts(log_rate, dispersion):
    """With the variance `rate + dispersion · rate²`."""
    return NegativeBinomial(1 / dispersion, logits=log_rate + dispersion.log())


class CountPrediction(gl.Prediction):
    _metrics = ("nll",)

    def log_prob(self, y):
        return counts(self.mean, self.variance).log_prob(y)

    def _nonconformity(self, y):
        return -self.log_prob(y)

    def _labelled(self, y):
        return ~y.isnan()

    def _columns(self, level, conformal, targets, classes):
        return number_columns({"rate": self.mean.exp()}, targets)

    def _outcomes(self, y, level, levels):
        return {"target": y, "doubt": self.variance}


@pytest.fixture
def count_task():
    class Counts(Task, name="counts"):
        prediction_type = CountPrediction

        def nll(self, output, target, total, robust=False):
            return -counts(output, total).log_prob(target)

        def fit_weights(self, rows, terms, offset, robust):
            def loss(logs):
                return self.row_nll(rows, (logs.exp()[:, None] * terms).sum(0) + offset, robust).mean()

            return minimise(loss, torch.full_like(terms[:, 0], -2), steps=20).exp()

        def skill(self, rows):
            correlation = float(torch.stack([rows.output[:, 0], rows.target[:, 0]]).corrcoef()[0, 1])
            return correlation, f"correlation {correlation:.2f}"

        def predict(self, fitted, batch, **shared):
            return CountPrediction(batch.seen.mean, batch.seen.total, batch.added, **shared)

    yield
    del TASKS["counts"]


@pytest.mark.usefixtures("count_task")
@pytest.mark.parametrize("outputs", [1])
def test_a_new_task_is_fitted_saved_scored_and_written(outputs):
    model, x = mlp(outputs=outputs).requires_grad_(False), torch.randn(3000, 3)
    model[-1].weight.mul_(4)
    model[-1].bias.fill_(2)
    truth = counts(model(x), torch.tensor(0.3))
    y = truth.sample()
    gapa = gl.fit(model, loader(x[:200], y[:200]), loader(x[200:], y[200:], batch_size=700), task="counts")
    gapa.save("counts.pt")
    prediction = gl.load("counts.pt", model)(x)
    assert isinstance(prediction, CountPrediction) and torch.equal(prediction.variance, gapa(x).variance)
    assert float(prediction.variance.mean()) == pytest.approx(0.3, rel=0.15)
    scores = {name: float(metric(prediction, y)) for name, metric in metrics_for(prediction).items()}
    assert scores == {"nll": pytest.approx(float(-truth.log_prob(y).mean()), abs=0.01)}
    table = prediction_table(prediction, None, level=0.9, conformal=False, risk=None)
    assert table[0].to_pylist() == pytest.approx(truth.mean[:, 0].tolist(), rel=1e-4)
    assert outcomes(prediction, y)["target"].tolist() == y.flatten().tolist()
