"""Forecasts, and how an example's outputs vary together."""

import math

import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.callbacks import ReportWriter
from tests.core.known import Known, covered, fitted, rows
from tests.support import Regressor, loader, trainer


def walk(*shape):
    def truth(x):
        steps = 0.1 * torch.randn(len(x), *shape) * (torch.arange(shape[-1]) + 1.0 if len(shape) > 1 else 1)
        return x[:, 0].view(-1, *[1] * len(shape)) + steps.cumsum(1)

    return truth


@pytest.mark.parametrize("shape", [(12,), (12, 1), (12, 3)])
def test_each_step_the_whole_path_and_its_sum_are_covered(shape, tmp_path):
    gapa, (x, y) = fitted(walk(*shape), 1500, *shape), rows(walk(*shape), 2000)
    gapa.save(tmp_path / "gapa.pt")
    prediction = gl.load(tmp_path / "gapa.pt", gapa.model)(x)
    assert (covered(prediction, y).mean(0) - 0.9).abs().max() < 0.04
    for conformal in (False, True):
        inside = covered(prediction, y, simultaneous=True, conformal=conformal)
        assert inside.flatten(1).amin(1).mean() == pytest.approx(0.9, abs=0.04)
    samples = prediction[:1000].sample(200)
    assert samples.shape == (200, 1000, *shape)
    lower, upper = samples.sum(2).quantile(torch.tensor([0.05, 0.95]), 0)
    assert ((lower <= y[:1000].sum(1)) & (y[:1000].sum(1) <= upper)).float().mean() == pytest.approx(
        0.9, abs=0.04
    )


@pytest.mark.parametrize(("outputs", "count", "missing"), [(6, 200, 0), (6, 1000, 0.3), (400, 300, 0)])
def test_a_shared_error_is_found_with_few_rows_gaps_or_many_outputs(outputs, count, missing):
    def truth(x, missing=missing):
        y = x[:, :1] + 0.3 * torch.randn(len(x), 1) + 0.2 * torch.randn(len(x), outputs)
        return y.masked_fill(torch.rand(y.shape) < missing, math.nan)

    gapa, (x, y) = fitted(truth, count, outputs), rows(lambda x: truth(x, 0), 1000)
    correlations = gapa(x[:1]).sample(4000)[:, 0].T.corrcoef()
    assert correlations[~torch.eye(outputs, dtype=torch.bool)].mean() == pytest.approx(9 / 13, abs=0.07)
    assert covered(gapa(x), y, simultaneous=True).amin(1).mean() == pytest.approx(0.9, abs=0.06)
    assert covered(gapa(x), y, simultaneous=True, conformal=True).amin(1).mean() > (0.89 if missing else 0.8)


def test_samples_follow_their_generator():
    prediction = fitted(walk(3), 100, 3)(torch.randn(4, 3))
    first, second = (prediction.sample(5, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second) and not torch.equal(first, prediction.sample(5))


def test_another_horizon_is_said_to_be_one():
    gapa, x = fitted(walk(8, 1), 300, 8, 1), torch.randn(5, 3)
    whole, gapa.model.shape = gapa(x), (4, 1)
    assert gapa(x).std.shape == (5, 4, 1) and (gapa(x).std[:, -1] < whole.std[:, -1]).all()
    with pytest.raises(gl.GAPAError, match=r"had the shape \(8, 1\).*recalibrate"):
        gapa(x).sample(3)
    gapa.model.shape = (10, 1)
    with pytest.raises(gl.GAPAError, match="10 steps, and the error bars reach 8"):
        gapa(x)


def test_the_report_shows_coverage_by_step_and_by_predicted_value(tmp_path):
    data = [loader(*rows(walk(5, 1), 200)) for _ in range(3)]
    module, run = (
        Regressor(Known(5, 1), lr=0),
        trainer(
            max_epochs=1,
            default_root_dir=tmp_path,
            callbacks=[gl.GAPACallback(), ReportWriter(tmp_path / "r.html")],
        ),
    )
    run.fit(module, *data[:2])
    run.test(module, data[2], verbose=False)
    page = (tmp_path / "r.html").read_text()
    assert ">step<" in page and ">predicted value<" in page


def test_batches_of_one_from_a_model_that_squeezes_are_joined_as_rows():
    class Squeezing(Known):
        def forward(self, x):
            return super().forward(x).squeeze()

    gapa, x = gl.fit(Squeezing(3), [rows(walk(3), 50)], [rows(walk(3), 50)]), torch.randn(4, 3)
    torch.testing.assert_close(
        gapa.predict(loader(x, batch_size=1)).interval(0.9), gapa(x).interval(0.9), rtol=1e-3, atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:Validation targets lie far")
def test_a_simultaneous_conformal_interval_allows_for_wild_targets():
    def truth(x):
        wild = (torch.rand(len(x), 12) < 0.005) * (50 + 10 * torch.rand(len(x), 12))
        return x[:, :1] + 0.1 * torch.randn(len(x), 12) + wild

    gapa, (x, y) = fitted(truth, 4000, 12, noise="gaussian"), rows(truth, 5000)
    inside = covered(gapa(x), y, conformal=True, simultaneous=True).all(1)
    assert inside.float().mean() == pytest.approx(0.9, abs=0.025)
