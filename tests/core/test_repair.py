"""`recalibrate`."""

from pathlib import Path

import pytest
import torch
from torch import nn

import gapa_lightning as gl
from tests.core.known import Known, covered, fitted, plain, rows, width
from tests.storage.release import X, _model
from tests.support import Regressor, loader, trainer

RELEASE = Path(__file__).parents[1] / "formats" / "2e4d4a9"


def heavy(x):
    return x[:, :1] + 0.1 * (0.5 * x[:, 1:2]).exp() * torch.distributions.StudentT(4).sample((len(x), 1))


@pytest.fixture(scope="module")
def gapa():
    torch.manual_seed(0)
    return fitted(heavy, 3000)


@pytest.mark.parametrize(("shift", "factor"), [(0.5, 1), (0, 3), (0, 1)])
def test_200_rows_repair_a_shift_or_a_growth_and_keep_what_was_learned(gapa, shift, factor):
    def truth(x):
        return x[:, :1] + shift + factor * (heavy(x) - x[:, :1])

    x, y = rows(truth, 5000)
    before = gapa(x)
    repaired = [gapa.recalibrate(loader(*rows(truth, 200)))(x) for _ in range(6)]
    for conformal in (False, True):
        assert sum(covered(p, y, conformal=conformal).mean() for p in repaired) / 6 == pytest.approx(
            0.9, abs=0.035
        )
    assert sum(map(width, repaired)) / 6 == pytest.approx(factor * width(before), rel=0.15)
    after = repaired[0]
    assert torch.equal(after.novelty, before.novelty) and torch.equal(after.mean, before.mean)
    assert torch.stack([after.std.log(), x[:, 1:2]])[..., 0].corrcoef()[0, 1] > 0.7
    assert torch.equal(gapa(x).variance, before.variance)


def test_a_repair_is_saved_and_has_only_its_own_conformal_rows(gapa, tmp_path):
    x = torch.randn(5, 3)
    repaired = gapa.recalibrate([rows(heavy, 40)])
    repaired.save(tmp_path / "new.pt")
    torch.testing.assert_close(
        gl.load(tmp_path / "new.pt", gapa.model)(x).interval(0.9), repaired(x).interval(0.9)
    )
    gapa(x).interval(0.99, conformal=True)
    with pytest.raises(gl.GAPAError, match="needs 99 reserved rows, and there are 11"):
        repaired(x).interval(0.99, conformal=True)
    with pytest.raises(gl.GAPAError, match="has 5 labelled rows, and GAPA needs at least 10"):
        gapa.recalibrate([rows(heavy, 5)])


def test_labelled_rows_far_from_the_training_data_lose_their_floor_but_not_their_novelty(gapa):
    x = torch.randn(2200, 3) + torch.tensor([0, 0, 30])
    y = heavy(x)
    prediction = gapa.recalibrate([(x[:200], y[:200])])(x[200:])
    assert (
        covered(prediction, y[200:]).mean() == pytest.approx(0.9, abs=0.06)
        and (prediction.novelty == 1).all()
    )


def test_a_gaussian_is_only_rescaled_and_a_crossed_bound_is_dropped():
    x = torch.randn(300, 3)
    prediction = fitted(plain, 200, noise="gaussian").recalibrate([(x, x[:, :1] + torch.randn(300, 1))])(x)
    assert prediction.std.median() == pytest.approx(1, rel=0.15) and not prediction.bias.any()
    bounded = fitted(lambda x: plain(x).clamp_min(0), 200)
    assert bounded(x).quantile(0.01).min() == 0 > bounded.recalibrate([(x, plain(x))])(x).quantile(0.01).min()


def test_a_repair_follows_the_modules_own_step(tmp_path):
    class InLogs(Regressor):
        def training_step(self, batch):
            return nn.functional.mse_loss(self(batch[0]), batch[1].log())

    callback, data = gl.GAPACallback(), [loader(*rows(lambda x: plain(x).exp(), 200)) for _ in range(2)]
    trainer(max_epochs=1, default_root_dir=tmp_path, callbacks=[callback]).fit(InLogs(Known(), lr=0), *data)
    x, y = rows(lambda x: (plain(x) + 1).exp(), 200)
    assert callback.gapa.recalibrate(loader(x, y))(x).bias.mean() == pytest.approx(1, abs=0.1)


def test_a_released_file_names_recalibrate_for_what_it_lacks_and_then_has_it():
    x = torch.randn(300, 2)
    old = gl.load(RELEASE / "free_regression_learned.pt", _model(RELEASE, "regression"))
    for ask in (lambda p: p.sample(3), lambda p: p.interval(0.9, simultaneous=True)):
        with pytest.raises(gl.GAPAError, match="recalibrate"):
            ask(old(X))
    y = old(x).quantile(torch.rand(old(x).mean.shape))
    new = old.recalibrate([(x, y)])
    assert new(X).sample(3).shape == (3, *old(X).mean.shape)
    assert width(new(x)) == pytest.approx(width(old(x)), rel=0.25)
    old = gl.load(RELEASE / "free_classification_learned.pt", _model(RELEASE, "classification"))
    with pytest.raises(gl.GAPAError, match="recalibrate"):
        old(X).prediction_set(0.5, by_class=True)
    labels = torch.multinomial(old(x).probs, 1)[:, 0]
    assert old.recalibrate([(x, labels)])(X).prediction_set(0.5, by_class=True).any()
