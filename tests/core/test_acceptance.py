"""`accept`: the rows that need no review."""

import pytest
import torch
from scipy.stats import binom

import gapa_lightning as gl
from gapa_lightning.core.acceptance import Acceptance, Decisions, _binomial_cdf
from tests.core.known import fit_with
from tests.core.test_class_rates import Classifier, fitted


def test_the_binomial_tail_is_scipys():
    rows, wrong = torch.tensor([0, 45, 300, 30_000, 30_000]), torch.tensor([0, 0, 9, 1450, 1600])
    expected = [1, *binom.cdf(wrong[1:4], rows[1:4], 0.05), 1]
    assert _binomial_cdf(wrong, rows, 0.05).tolist() == pytest.approx(expected, rel=1e-8)


def test_the_risk_is_exceeded_for_a_tenth_of_validation_sets_at_most_even_if_probabilities_mislead():
    def decisions(count):
        # A row is wrong with chance 0.2 u, so those up to u = 0.5 have a risk of 5%.
        u = torch.rand(count, 1, dtype=torch.float64)
        return Decisions(u / 100, torch.rand(count, 1) < 0.2 * u)

    plans = [Acceptance.plan(decisions(1500), []).counting(decisions(2000)) for _ in range(200)]
    shares = torch.stack([100 * plan.cut(0.05) for plan in plans]).clamp_min(0)
    assert (shares > 0.5).float().mean() < 0.14 and shares.mean() > 0.35


@pytest.mark.parametrize(("classes", "task"), [(3, "classification"), (1, "binary")])
def test_accepted_rows_keep_the_risk_also_from_a_file(classes, task, tmp_path):
    model = Classifier(classes)
    gapa, x, y = fitted(model, model, 4000, task=task)
    gapa.save(tmp_path / "gapa.pt")
    prediction = gl.load(tmp_path / "gapa.pt", model)(x)
    sure = prediction.accept(0.1)
    assert sure.shape == prediction.entropy.shape and torch.equal(prediction[:9].accept(0.1), sure[:9])
    assert 0.04 < (prediction._chosen != y)[sure].float().mean() < 0.11
    assert prediction.accept(0.5).all()
    with pytest.raises(gl.GAPAError, match="For 5%, pass"):
        prediction.accept(5)


@pytest.mark.parametrize("method", ["free", "nngp", "laplace"])
def test_too_few_rows_accept_none_and_say_how_many_are_needed(method):
    x = torch.randn(1000, 4)
    x[:, 0] += 3 * x[:, 0].sign()
    y = (x[:, 0] < 0).long()
    gapa = fit_with(method, (x[:100], y[:100]), (x[100:200], y[100:200]), Classifier(2))
    with pytest.warns(gl.GAPAWarning, match=r"the 2\d reserved rows cannot.*needs about \d+ of them"):
        assert not gapa(x).accept(0.05).any()
    assert gapa.recalibrate([(x[200:], y[200:])])(x).accept(0.05).float().mean() > 0.9


def test_very_many_classes_are_judged_from_their_bins():
    class Wide(Classifier):
        def forward(self, x):
            first = torch.nn.functional.pad(4 * x[:, :3] + 12, (0, 1097))
            return first + 1e-3 * self.head(self.hidden(x).tanh())

    gapa, x, y = fitted(model := Wide(1100), model, 2000)
    prediction = gapa(x[:2000])
    assert 0.04 < (prediction._chosen != y[:2000])[prediction.accept(0.1)].float().mean() < 0.115
