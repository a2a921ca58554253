"""`update` follows drift, and says when it happens."""

import warnings

import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.core.alarm import Alarm
from gapa_lightning.core.conformal import Conformal
from tests.core.known import covered, fit_with, fitted, plain, rows, width
from tests.core.test_class_rates import Classifier
from tests.core.test_class_rates import fitted as classifier

CHANGED = "no longer look like the old ones"
pytestmark = pytest.mark.filterwarnings(f"ignore:The new errors {CHANGED}")


def drifted(shift, factor=1, truth=plain):
    return lambda x: truth(x) + shift + 0.3 * (factor**2 - 1) ** 0.5 * torch.randn_like(truth(x))


@pytest.fixture(scope="module")
def gapa():
    torch.manual_seed(0)
    return fitted(plain, 400)


@pytest.mark.parametrize("method", ["free", "nngp", "laplace"])
def test_updates_follow_a_shift_and_a_growth_and_say_so(method):
    first = gapa = fit_with(method, rows(plain, 300), rows(plain, 300))
    with pytest.warns(gl.GAPAWarning, match=CHANGED):
        for count in (1, 4, 60, 60, 60):
            gapa = gapa.update([rows(drifted(2, 2), count)])
    x, y = rows(drifted(2, 2), 3000)
    assert torch.equal(gapa(x).mean, first(x).mean) and gapa(x).bias.mean() == pytest.approx(2, abs=0.25)
    assert covered(gapa(x), y).mean() > 0.86 and covered(gapa(x), y, conformal=True).mean() > 0.86
    assert width(gapa(x)) < 3.5


def test_unchanged_data_leaves_the_error_bars_as_they_were_and_a_file_goes_on(gapa, tmp_path):
    later, x, last = gapa, torch.randn(500, 3), [rows(plain, 30)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", gl.GAPAWarning)
        for _ in range(10):
            later = later.update([rows(plain, 30)])
    assert width(later(x)) == pytest.approx(width(gapa(x)), rel=0.15) and later(x).bias.abs().mean() < 0.06
    later.save(tmp_path / "gapa.pt")
    loaded = gl.load(tmp_path / "gapa.pt", gapa.model)
    for part in ("drift", "alarm"):
        torch.testing.assert_close(*(getattr(g._request().earlier, part).state() for g in (loaded, later)))
    assert width(loaded.update(last)(x), conformal=True) == pytest.approx(
        width(later.update(last)(x), conformal=True), rel=0.1
    )


def test_long_run_coverage_holds_for_a_sequence_that_no_running_estimate_can_follow(gapa):
    hits = []
    for month in range(60):
        x, y = rows(drifted(1.5 * (month % 3 == 0)), 80 if month % 3 == 0 else 10)
        prediction, gapa = gapa(x), gapa.update([(x, y)])
        hits.append(torch.cat([covered(prediction, y), covered(prediction, y, 0.8, conformal=True)], 1))
    assert torch.cat(hits).mean(0).tolist() == pytest.approx([0.9, 0.8], abs=0.04)


def test_outputs_along_steps_and_bounds_follow_too():
    def sales(x):
        return (x[:, :1, None] + 0.3 * torch.randn(len(x), 4, 2)).clamp_min(0)

    gapa, truth = fitted(sales, 200, 4, 2), drifted(torch.tensor([0, -1.0]), 1, sales)
    for _ in range(4):
        gapa = gapa.update([rows(truth, 100)])
    x, y = rows(truth, 1000)
    lower = gapa(x).interval(0.9)[0]
    assert lower[..., 0].min() == 0 > lower[..., 1].min() and covered(gapa(x), y).mean((0, 1)).min() > 0.85


def test_prediction_sets_follow_and_old_rows_stop_vouching_for_accept():
    model = Classifier(3)
    gapa, x, y = classifier(model, model)
    assert gapa(x).accept(0.1).float().mean() > 0.1
    y, hits = y.where(torch.rand(len(y)) < 0.6, torch.randint(3, y.shape)), []
    with pytest.warns(gl.GAPAWarning, match=CHANGED):
        for inputs, labels in zip(x[:4000].split(200), y[:4000].split(200), strict=True):
            hits.append(gapa(inputs).prediction_set(0.9).gather(1, labels[:, None]).float())
            gapa = gapa.update([(inputs, labels)])
    assert hits[0].mean() < 0.8 and torch.cat(hits).mean() == pytest.approx(0.9, abs=0.015)
    assert gapa(x).prediction_set(0.9, by_class=True).gather(1, y[:, None]).float().mean() > 0.87
    with pytest.warns(gl.GAPAWarning, match="No row is accepted"):
        assert not gapa(x).accept(0.1).any()


@pytest.mark.parametrize("level", [0.5, 0.9, 0.93])
def test_conformal_coverage_holds_for_scores_that_never_stop_growing(level):
    conformal, hits = Conformal.from_scores(torch.rand(200).double()), []
    for step in range(100):
        scores = 1.05**step * torch.rand(50).double()
        hits.append(scores <= conformal.threshold(level))
        conformal = conformal.after(scores, scores, 50)
    assert torch.cat(hits).double().mean() == pytest.approx(level, abs=0.03) and conformal.fewest == 1000


@pytest.mark.parametrize("draw", [torch.randn, lambda *shape: torch.randn(*shape).round()])
def test_the_alarm_is_seldom_false_and_finds_a_late_shift_within_100_labels(draw):
    false, found = 0, 0
    for _ in range(40):
        alarm, quiet = Alarm.start(draw(200, 1).double()), True
        for _ in range(10):
            alarm, changed = alarm.after(draw(300, 1).double())
            quiet &= not changed
        false, found = false + (not quiet), found + alarm.after(draw(100, 1).double() + 1)[1]
    assert false <= 4 and found == 40
