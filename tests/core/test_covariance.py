"""The error that rows share: in totals and draws, in an update, and in the choice of rows."""

import copy
import functools
import math
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import gapa_lightning as gl
from gapa_lightning.core import selection
from gapa_lightning.core.covariance import Covariance
from gapa_lightning.core.updates import Updates
from gapa_lightning.errors import GAPAError
from tests.core.known import fit_with
from tests.support import assert_same_prediction, loader, mlp


def rows(model, count):
    """The network misses a wave in the first input, and the noise is skewed."""
    x = torch.randn(count, 3)
    y = model(x).detach()
    return x, y + 0.3 * (2 * x[:, :1]).sin() + 0.3 * (torch.empty_like(y).exponential_() - 1)


@functools.cache
def fitted(outputs=1):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = mlp(outputs=outputs)
        return gl.fit(model, [rows(model, 600)], [rows(model, 390)], bounds=(None, None))


def covered(prediction, y):
    lower, upper = prediction.interval(0.9)
    return float(((lower <= y) & (y <= upper)).float().mean())


def test_totals_over_similar_rows_cover_where_independent_rows_would_not():
    gapa = fitted()
    x, y = rows(gapa.model, 6000)
    group, prediction = x[:, 0].argsort().argsort() // 150, gapa(x)
    truth, total = torch.zeros(40, 1).index_add(0, group, y), prediction.total(by=group)
    apart = torch.zeros(40, 1).index_add(0, group, prediction.variance)
    assert covered(gl.RegressionPrediction(total.mean + total.bias, apart, apart), truth) < 0.6
    assert covered(total, truth) >= 0.8
    assert total.std.mean() < 0.8 * 150 * prediction.std.mean()


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_total_agrees_with_summed_draws_and_each_row_keeps_its_law(outputs):
    prediction, weights = fitted(outputs)(0.3 * torch.randn(20, 3)), torch.rand(20) - 0.2
    draws, by = prediction.sample(3000), torch.arange(20) % 2
    for level in (0.05, 0.5, 0.95):
        assert ((draws <= prediction.quantile(level)).float().mean(0) - level).abs().max() < 0.035
    sums = (draws * weights[:, None]).view(-1, 10, 2, outputs).sum(1)
    total = prediction.total(by, weights)
    torch.testing.assert_close(total.std, sums.std(0), rtol=0.08, atol=0)
    assert ((total.mean + total.bias - sums.mean(0)).abs() < 0.07 * total.std).all()
    torch.testing.assert_close(total.total().variance, prediction.total(weights=weights).variance)


def test_a_total_of_one_row_has_that_rows_skew_and_a_negative_weight_mirrors_it():
    prediction = fitted()(torch.randn(3, 3))
    alone, mirrored = (prediction.total([0, 1, 2], [sign] * 3) for sign in (1, -1))
    torch.testing.assert_close(alone.variance, prediction.variance)
    for level in (0.05, 0.5, 0.95):
        assert ((alone.quantile(level) - prediction.quantile(level)).abs() < 0.12 * prediction.std).all()
        torch.testing.assert_close(mirrored.quantile(1 - level), -alone.quantile(level), atol=1e-5, rtol=0)
    torch.testing.assert_close(prediction[1].total().std, prediction.std[1:2])


def test_totals_are_sorted_by_label_and_do_not_depend_on_batches(monkeypatch):
    gapa, x = fitted(2), torch.randn(30, 3)
    by, whole = pd.Series(["west", "east", "north"] * 10), gapa(x)
    expected = whole.total(by)
    torch.testing.assert_close(expected.mean[0], whole.mean[1::3].sum(0))
    monkeypatch.setattr("gapa_lightning.core.prediction.regression.ENTRIES_AT_ONCE", 14)
    joined = pickle.loads(pickle.dumps(gapa.predict(loader(x, batch_size=7))))
    assert_same_prediction(joined.total(by.tolist()), expected, rtol=1e-4)
    torch.testing.assert_close(whole.map(lambda y: 3 * y).total(by).std, 3 * expected.std, rtol=1e-3, atol=0)
    assert whole._factors[0].numel() * whole._factors.element_size() <= 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": [0, 1]}, "one value for each row"),
        ({"by": [0, math.nan, 1]}, "missing values"),
        ({"by": pd.Series(["a", None, "b"])}, "missing values"),
        ({"weights": [1, math.inf, 1]}, "finite numbers"),
    ],
)
def test_bad_labels_and_weights_are_refused(arguments, message):
    with pytest.raises(GAPAError, match=message):
        fitted()(torch.randn(3, 3)).total(**arguments)


def test_without_a_covariance_the_error_says_why():
    model = mlp(outputs=40)
    wide = gl.fit(model, [rows(model, 30)], [rows(model, 30)], noise="gaussian")
    with pytest.raises(GAPAError, match="over 32 regression outputs"):
        wide(torch.randn(3, 3)).total()
    with pytest.raises(GAPAError, match="earlier release, fit it again"):
        wide.select(torch.randn(3, 3), 1)


def test_the_rows_of_one_entity_share_the_error_that_validation_entities_showed():
    group = torch.arange(2000) // 5
    scores = (0.6**0.5 * torch.randn(400)[group] + 0.4**0.5 * torch.randn(2000))[:, None]
    covariance = Covariance.fit(1e-3 * torch.randn(2000, 2), scores, scores, group)
    assert float(covariance.entity_share) == pytest.approx(0.6, abs=0.06)
    ones, alone = torch.ones(10, 1), replace(Covariance.plain(), entity_share=torch.tensor([0.6]))
    prediction = gl.RegressionPrediction(0 * ones, ones, ones, _factors=0 * ones, _covariance=alone, _axes=2)
    assert float(prediction.total().variance) == pytest.approx(10)
    assert float(prediction.total(entities=group[:10]).variance) == pytest.approx(10 + 2 * 20 * 0.6)
    assert float(prediction._with(_entities=group[:10]).sample(20000).sum(1).var()) == pytest.approx(
        34, rel=0.05
    )


def test_evidence_is_the_posterior_of_a_dense_gp_in_any_number_of_steps():
    seen, new, y = torch.randn(7, 2, 12).double(), torch.randn(4, 2, 12).double(), torch.randn(7, 2).double()
    y[3, 1] = math.nan
    first = Updates.none(2, 12).added(seen[:3], y[:3])
    both = first.added(seen[3:], y[3:] - first.shift(seen[3:]))
    for channel, known in enumerate(~y.isnan().T):
        a, b, left = seen[known, channel], new[:, channel], both.remaining(new)[:, channel]
        gain = b @ a.T @ torch.linalg.inv(a @ a.T + torch.eye(len(a)))
        torch.testing.assert_close(both.shift(new)[:, channel], gain @ y[known, channel])
        torch.testing.assert_close(left @ left.T, b @ b.T - gain @ a @ b.T)


def test_an_update_moves_the_bias_near_its_rows_and_lowers_the_shared_variance():
    gapa = fitted()
    near, far = (0.1 * torch.randn(200, 3) + torch.tensor([side, 0, 0]) for side in (1.5, -1.5))
    before = gapa(near)
    y = before.mean + before.bias + 0.5 + 0.2 * torch.randn(200, 1)
    y[0] = 50
    updated = gapa.update([(near[:100], y[:100])])
    after = updated(near)
    assert torch.equal(after.mean, before.mean) and torch.equal(gapa(near).bias, before.bias)
    assert float((after.bias - before.bias)[100:].mean()) == pytest.approx(0.5, abs=0.1)
    assert after.total().epistemic < 0.2 * before.total().epistemic
    assert updated(far).total().epistemic > 0.5 * gapa(far).total().epistemic
    updated.save("updated.pt")
    loaded = gl.load("updated.pt", gapa.model)
    assert_same_prediction(loaded(near).total(), after.total())
    torch.testing.assert_close(loaded(near).bias, after.bias)


def test_a_file_holds_one_direction_for_each_ten_rows_of_an_update():
    gapa = fitted()
    few = gapa.update([rows(gapa.model, 9)])
    few.save("few.pt")
    loaded = gl.load("few.pt", gapa.model)
    assert not loaded._fitted.calibration.covariance.updates.mean.any()
    assert loaded(torch.randn(2, 3)).total().std.isfinite().all()
    few.update([rows(gapa.model, 26)]).save("more.pt")
    updates = torch.load("more.pt")["calibration"]["head"]["covariance"]["updates"]
    assert updates.keys() == {"mean", "directions", "strengths", "rows"}
    assert updates["directions"].shape[2] == 3


def test_the_choice_is_that_of_clustering_afresh_for_each_row():
    points, centres, chosen = torch.randn(60, 6).double(), torch.randn(3, 6).double(), []
    for _ in range(20):
        distance, cluster = torch.cdist(points, torch.cat([centres, points[chosen]])).min(1)
        largest = max(cluster.unique(), key=lambda number: distance[cluster == number].square().sum())
        chosen.append(int(distance.where(cluster == largest, 0).argmax()))
    assert selection.furthest_in_largest_clusters(points, centres, 20).tolist() == chosen


def test_chosen_rows_are_unlike_each_other_and_the_pool_may_be_a_stream():
    gapa = fitted()
    pool = 1.5 * torch.randn(8, 3).repeat_interleave(50, 0) + 0.01 * torch.randn(400, 3)
    chosen = gapa.select(pool, 12)
    assert len(chosen.unique()) == 12 and len((chosen // 50).unique()) >= 6
    assert torch.equal(gapa.select(loader(pool, torch.zeros(400, 1), shuffle=True), 12), chosen)
    assert torch.equal(gapa.select(pool.numpy().astype(np.float64), 12), chosen)
    assert torch.equal(gapa.select(iter(pool.split(30)), 12), chosen)
    first = pool[chosen[0] // 50 * 50 :][:50]
    assert gapa.update([(first, gapa(first).sample(1)[0])]).select(pool, 12)[0] // 50 != chosen[0] // 50
    assert sorted(gapa.select(pool[[0] * 5], 5).tolist()) == [0, 1, 2, 3, 4]


def test_the_choice_keeps_away_from_labelled_rows(monkeypatch):
    monkeypatch.setattr(selection, "CANDIDATES", 200)
    centres = 1.5 * torch.randn(8, 3)
    pool = centres.repeat_interleave(50, 0) + 0.01 * torch.randn(400, 3)
    done = fitted().select(pool, 8, labelled=centres[:0])[:3] // 50
    for labelled in (centres[done], loader(centres[done], torch.zeros(3, 1))):
        assert not torch.isin(fitted().select(pool, 3, labelled=labelled) // 50, done).any()
    with pytest.raises(GAPAError, match="row 1 of the labelled rows"):
        fitted().select(pool, 3, labelled=centres.index_fill(0, torch.tensor(1), math.nan))


def test_a_bad_count_or_pool_is_refused():
    pool = torch.randn(5, 3)
    with pytest.raises(GAPAError, match="has 5 rows"):
        fitted().select(pool, 6)
    with pytest.raises(GAPAError, match="whole number"):
        fitted().select(pool, 0.5)
    with pytest.raises(GAPAError, match="row 3 of the pool"):
        fitted().select(pool.index_fill(0, torch.tensor(3), math.nan), 2)


def test_a_classifier_chooses_rows_whose_class_is_in_doubt():
    model = mlp(outputs=3)
    model[-1].weight.data *= 30
    x = torch.randn(1500, 3)
    y = torch.distributions.Categorical(logits=model(x)).sample()
    gapa = gl.fit(model, [(x[:300], y[:300])], [(x[300:600], y[300:600])])
    chosen, entropy = gapa.select(x[600:], 20), gapa(x[600:]).entropy
    assert entropy[chosen].mean() > 1.3 * entropy.mean()
    again = gapa.update([(x[600:][chosen], y[600:][chosen])]).select(x[600:], 20)
    assert not torch.equal(again, chosen)


def test_error_bars_widen_with_leverage_only_beyond_most_validation_rows():
    model = mlp(width=40, activation=nn.ReLU)
    gapa = gl.fit(model, [rows(model, 600)], [rows(model, 300)], noise="gaussian")
    calibration, x = gapa._fitted.calibration, torch.randn(1000, 3)
    plain = copy.copy(gapa)._with(replace(calibration, covariance=None))
    inside, beyond = (
        gapa(part).variance / plain(part).variance for part in (x, x + torch.tensor([2.5, 0, 0]))
    )
    assert inside.min() == 1 and (inside > 1).float().mean() < 0.27 and beyond.median() > 1.2


def test_laplace_has_totals_updates_and_a_choice_of_rows():
    model = mlp()
    module = fit_with("laplace", rows(model, 300), rows(model, 200), model)
    x = 0.1 * torch.randn(60, 3) + 1
    before = module(x)
    assert before.total().variance > 1.5 * before.variance.sum()
    after = module.update([(x, before.mean + before.bias + 1)])(x)
    assert (after.bias - before.bias).mean() > 0.5 and after.total().epistemic < before.total().epistemic
    assert len(module.select(x, 5).unique()) == 5
