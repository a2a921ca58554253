"""A table's error bars for later rows, for new entities, and from out-of-fold errors."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.callbacks import ReportWriter
from gapa_lightning.core.growth import Errors
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.methods import trials
from gapa_lightning.metrics import Coverage
from gapa_lightning.modules import stand_ins
from gapa_lightning.plots.outcomes import independent_count
from tests.support import QUICK, trainer
from tests.tables import saved, tensors


def drifting(first, last, seed=0):
    """Ten rows a week. The level swings, so that a model's errors grow once its training has ended."""
    random, week = np.random.default_rng(seed), np.repeat(np.arange(first, last), 10)
    x = random.normal(size=len(week)).round(3)
    y = x + 6 * np.sin(week / 7) + random.normal(size=len(week))
    return pd.DataFrame({"week": week, "x": x, "y": y.round(3)})


def stores(first, last, each, seed=0):
    """A store's own level has three times the noise's spread."""
    random, store = np.random.default_rng(seed), np.repeat(np.arange(first, last), each)
    x = random.normal(size=len(store)).round(3)
    y = x + 3 * np.random.default_rng(9).normal(size=1000)[store] + random.normal(size=len(store))
    return pd.DataFrame({"store_id": store, "x": x, "y": y.round(3)})


def fit(kind, table, **options):
    """The error bars, a function from a table to its tensors, and one that gives the report's text."""
    data, callbacks = (
        TableDataModule(saved(table), target="y", **options),
        [gl.GAPACallback(noise="gaussian")],
    )
    if kind == "network":
        module = gl.BackboneModule(steps=60, depth=1, width=16)
    else:
        module, callbacks = gl.NNGPModule(depth=2, weight_variance=2.0, bias_variance=0.5), []
    run = trainer(
        callbacks=[*callbacks, ReportWriter("page.html")], max_epochs=None, check_val_every_n_epoch=99
    )
    run.fit(module, data)

    def encoded(rows):
        later = TableDataModule("gone.csv", target="y", test_path=saved(rows, "new.csv"))
        later.load_state_dict(data.state_dict())
        return tensors(later.test_dataloader())

    def report():
        run.test(module, data, verbose=False)
        return Path("page.html").read_text(encoding="utf-8")

    return callbacks[0].gapa if callbacks else module.nngp, encoded, report


def unwidened(calibrated):
    return calibrated._with(replace(calibrated._request().earlier, widening=None))


@pytest.mark.parametrize("kind", ["network", "nngp"])
def test_error_bars_widen_after_the_last_time_until_labels_arrive(kind):
    calibrated, encoded, report = fit(kind, drifting(0, 50), time="week")
    (now, _), (x, y) = encoded(drifting(0, 50, seed=1)), encoded(drifting(50, 70, seed=1))
    torch.testing.assert_close(calibrated(now).std, unwidened(calibrated)(now).std)
    assert Coverage()(calibrated(x).baseline, y) < 0.7 and Coverage()(calibrated(x), y) > 0.85
    assert (calibrated(x).variance.view(4, -1).mean(1).diff() > 0).all()
    far = x.index_fill(1, torch.tensor(1), 40)
    assert (calibrated(far).std >= 0.999 * unwidened(calibrated)(far).std).all()
    calibrated.save("bars.pt")
    torch.testing.assert_close(calibrated._opened("bars.pt")(x).std, calibrated(x).std)
    repaired = calibrated.recalibrate([(x[150:], y[150:])])
    torch.testing.assert_close(repaired(x[:100]).std, unwidened(repaired)(x[:100]).std)
    assert repaired._request().earlier.widening.last == pytest.approx(49 + 18 * 50 / 60)
    if kind == "nngp":
        page = report()
        assert "on rows drawn at random from houses.csv, where week is" in page and "<h2>Backtest" in page


def test_a_trend_that_the_model_carries_on_may_stop():
    """The backtest sees only the trend, which it predicts well."""

    def levelling(first, last):
        table = drifting(first, last)
        return table.assign(y=table["y"] - 6 * np.sin(table["week"] / 7) + 0.5 * table["week"].clip(upper=49))

    calibrated, encoded, _ = fit("nngp", levelling(0, 50), time="week")
    x, y = encoded(levelling(50, 90))
    assert (calibrated(x).mean - y)[-50:].mean() > 10
    assert Coverage()(unwidened(calibrated)(x), y) < 0.4 and Coverage()(calibrated(x), y) > 0.9


@pytest.mark.parametrize("kind", ["variational", "laplace", "bf16-true"])
def test_every_method_and_precision_widens_for_later_rows_and_new_entities(kind, monkeypatch):
    monkeypatch.setattr(stand_ins, "MOST_STEPS", 40)
    table = drifting(0, 50).assign(store=[f"s{row % 12}" for row in range(500)])
    data, backbone = (
        TableDataModule(table, target="y", time="week", group="store"),
        gl.BackboneModule(steps=30),
    )
    callback = gl.GAPACallback(noise="gaussian")
    options = {"precision": kind, "callbacks": [callback]} if kind.endswith("true") else {}
    trainer(max_epochs=None, check_val_every_n_epoch=99, **options).fit(backbone, data)
    if options:
        calibrated = callback.gapa
    else:
        module = gl.GAPAModule(backbone, steps=3) if kind == "variational" else gl.LaplaceModule(backbone)
        trainer(max_epochs=1).fit(module, data)
        calibrated = module._calibrated
    widening = calibrated._request().earlier.widening
    assert widening.growth.sum() > 0 and widening.new_entity is not None
    later = drifting(60, 61).assign(store="s1")
    assert calibrated.predict(later).std.mean() > 1.2 * calibrated.predict(later.assign(week=45)).std.mean()


def test_two_ranks_of_an_nngp_widen_as_one_does():
    later, found = drifting(50, 70), []
    for options in ({}, {"devices": 2, "strategy": QUICK}):
        module = gl.NNGPModule(depth=2, weight_variance=2.0, bias_variance=0.5, noise="gaussian")
        trainer(max_epochs=1, **options).fit(
            module, TableDataModule(drifting(0, 50), target="y", time="week")
        )
        found.append(module(torch.tensor(later[["week", "x"]].to_numpy("float32"))).std)
    torch.testing.assert_close(*found, rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", ["network", "nngp"])
def test_known_and_new_entities_each_get_error_bars_that_hold(kind):
    calibrated, encoded, report = fit(kind, stores(0, 30, 20))
    known, new = (encoded(table) for table in (stores(0, 30, 30, seed=1), stores(100, 500, 2)))
    is_known = known[0][:, 1:].sum(1) > 0
    assert 0.83 < Coverage()(calibrated(known[0][is_known]), known[1][is_known]) < 0.96
    assert 0.8 < Coverage()(calibrated(new[0]), new[1]) < 0.99
    assert calibrated(new[0]).std.mean() > 1.8 * calibrated(known[0][is_known]).std.mean()
    if kind == "nngp":
        page = report()
        assert "with known and new values of store_id." in page and "Coverage by category" in page
        assert "For known values of store_id: The" in page and "For 3 new values of store_id: The" in page
        assert page.split("Coverage by category")[1].split("least certain")[0].count("<tr>") > 20


def test_new_entities_get_the_width_that_was_measured_however_unfamiliar_they_look():
    def alike(first, last, each):
        table = stores(first, last, each)
        return table.assign(
            x=table["x"].round(), y=table["x"].round() + np.random.default_rng(1).normal(size=len(table))
        )

    calibrated, encoded, _ = fit("network", alike(0, 20, 50))
    x, y = encoded(alike(100, 500, 2))
    assert calibrated(x).novelty.median() > 0.99 and 0.85 < Coverage()(calibrated(x), y) < 0.96
    assert calibrated(x.index_fill(1, torch.tensor(0), 30)).std.min() > 3


def test_members_leave_out_whole_entities_and_their_errors_join_the_calibration(monkeypatch):
    seen, measured = [], trials.OutOfFold.measured

    def watched(rows, *given):
        seen.extend([rows, measured(rows, *given)])
        return seen[-1]

    monkeypatch.setattr(trials.OutOfFold, "measured", watched)
    table = stores(0, 100, 4)
    calibrated, _, _ = fit("network", table)
    (rows, joining), model = seen, calibrated.model
    trained, scored = model._folds.masks(rows.x, rows.y)
    assert len(rows.x) == len(joining.place) == 240 and torch.equal(trained, ~scored)
    assert all(len(scored[rows.groups == group].unique(dim=0)) == 1 for group in rows.groups.unique())
    torch.testing.assert_close(rows.output, model._member_outputs(model.network, rows.x)[scored])
    # Whole stores are reserved: 5 of the 20 that validate.
    assert calibrated._request().earlier.conformal.fewest == 20


def test_a_total_knows_that_the_rows_of_one_entity_share_an_error():
    gapa, new = fit("network", stores(0, 200, 3))[0], stores(500, 900, 8)
    sums = torch.tensor(new.groupby("store_id")["y"].sum().to_numpy())[:, None]
    named, unnamed = (gapa.predict(rows) for rows in (new, new.drop(columns="store_id")))
    assert 0.84 < Coverage()(named.total(by=new["store_id"]), sums) < 0.96
    assert named.total(by=new["store_id"]).std.mean() > 1.5 * unnamed.total(by=new["store_id"]).std.mean()


def test_reserved_rows_are_whole_entities():
    group = torch.arange(200) // 5
    rows = ValidationRows(*torch.zeros(3, 200, 1), place=torch.arange(200), group=group)
    assert set(rows.reserved.view(40, 5).sum(1).tolist()) == {0, 5} and 45 <= rows.reserved.sum() <= 55


def test_a_stand_in_knows_nothing_of_the_rows_that_it_lacks():
    x, trained = torch.linspace(0, 1, 200)[:, None], (torch.arange(200) < 120)[:, None].expand(-1, 5)
    scored = (torch.arange(200) % 4 == 0)[:, None] & trained
    y = torch.where(x > 0.6, 50.0, 0) + x
    outputs = stand_ins.networks(x, y, trained & ~scored, scored, steps=20)
    assert outputs[120:].max() < 25


@pytest.mark.parametrize("classes", [False, True])
def test_the_growth_of_errors_is_found(classes):
    horizon = torch.rand(20_000, 1)
    size, logits = (1 + 8 * horizon).sqrt(), 3 * torch.randn(20_000, 3)

    def errors(size):
        if classes:
            return Errors.of(logits, torch.multinomial((logits / size).softmax(1), 1))[0]
        return Errors.of(torch.zeros(20_000, 1), size * torch.randn(20_000, 1))[0]

    usual = errors(1).size()
    assert usual == pytest.approx(1 if classes else 1.645, rel=0.05)
    assert float(errors(size).growth(usual, horizon)) == pytest.approx(8, rel=0.2)
    assert float(errors(0.5).growth(usual, horizon)) < 0.01


def test_sampling_bands_count_entities_as_far_as_their_rows_err_together():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"example": np.arange(2000), "entity": np.arange(2000) // 10})
    together, apart = pd.Series(np.repeat(random.random(200) < 0.9, 10)), pd.Series(random.random(2000) < 0.9)
    assert independent_count(table, together) == pytest.approx(200, rel=0.03)
    assert independent_count(table, apart) > 1600
