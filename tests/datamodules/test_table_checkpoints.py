"""A later run must see the table as the trained network saw it."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.datamodules import TableDataModule
from tests.support import SAFELY, trainer
from tests.tables import all_rows, fitted, houses, network, read, saved, tensors, written

STORED = Path(__file__).parent.parent / "formats" / "table_v1.ckpt"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("run")
    path = saved(houses(), folder / "houses.csv")
    return path, fitted(path, folder, seed=3, ignore=["rooms"])[0]


def around(checkpoint, data):
    trainer(max_epochs=1).fit(gl.GAPAModule(backbone_checkpoint=checkpoint, steps=1), data)


def test_gapa_around_a_backbone_takes_its_columns_and_split_whatever_the_options_say(run):
    path, checkpoint = run
    data = TableDataModule(saved(houses(), "again.parquet"), target="price", seed=4, val_share=0.5)
    around(checkpoint, data)
    torch.testing.assert_close(all_rows(data), read(path, split="random", seed=3, ignore=["rooms"]))


def test_gapa_around_a_backbone_refuses_other_rows_another_target_or_an_unknown_encoding(run):
    path, checkpoint = run
    with pytest.raises(gl.GAPAError, match="not the table that the network was trained on"):
        around(checkpoint, TableDataModule(saved(houses().sort_values("area")), target="price"))
    with pytest.raises(gl.GAPAError, match="predicts 'price', not 'area'"):
        around(checkpoint, TableDataModule(path, target="area"))
    with pytest.raises(gl.GAPAError, match="holds the rows that the network was trained on"):
        around(checkpoint, TableDataModule(path, target="price", val_path=path))
    backbone = gl.BackboneModule.load_from_checkpoint(checkpoint, map_location="cpu")
    with pytest.raises(gl.GAPAError, match="nothing says how its table was encoded"):
        trainer().fit(gl.GAPAModule(backbone), TableDataModule(path, target="price"))
    with pytest.raises(gl.GAPAError, match="nothing says how its table was encoded"):
        trainer().test(backbone, TableDataModule(path, target="price"))


def test_a_resumed_gapa_does_not_need_the_backbones_file(run):
    around(run[1], TableDataModule(run[0], target="price"))
    module, data = (
        gl.GAPAModule(backbone_checkpoint="gone.ckpt", steps=2),
        TableDataModule(run[0], target="price"),
    )
    trainer().fit(module, data, ckpt_path=next(Path("checkpoints").iterdir()))
    torch.testing.assert_close(all_rows(data), read(run[0], split="random", seed=3, ignore=["rooms"]))


def test_a_resumed_fit_keeps_the_split(run):
    path, checkpoint = run
    data = TableDataModule(path, target="price", ignore="rooms", seed=4)
    trainer(max_epochs=-1, max_steps=102).fit(network(), data, ckpt_path=checkpoint)
    torch.testing.assert_close(all_rows(data), read(path, split="random", seed=3, ignore=["rooms"]))


def test_new_test_rows_are_scored_without_the_training_file(run):
    new = houses(30, seed=1)
    data = TableDataModule("gone.csv", target="price", test_path=saved(new))
    model = network()
    scores = trainer().test(model, data, run[1], verbose=False, **SAFELY)[0]
    x, _ = next(iter(data.test_dataloader()))
    error = model(x)[:, 0].detach().numpy() - new["price"]
    assert scores["test_rmse"] == pytest.approx((error**2).mean() ** 0.5, rel=1e-4)
    assert scores["test_rmse"] < 0.3 * new["price"].std()


def test_an_encoding_of_version_1():
    new = {"town": ["oslo", "Bergen"], "area": [50.5, None], "sold": ["2022-05-05", "2022-05-12"]}
    path = saved(pd.DataFrame(new), "new.csv")
    data = TableDataModule.load_from_checkpoint(
        STORED, path=STORED.with_suffix(".csv"), predict_path=path, weights_only=True
    )
    x, own = next(iter(data.predict_dataloader()))
    # Area; days from the median; the year's sine and cosine; the week's; Zürich, New York, Oslo.
    expected = [[50.5, -11, 0.8424, -0.5389, 0, 1, 0, 0, 1], [125.15, -4, 0.7715, -0.6362, 0, 1, 0, 0, 0]]
    torch.testing.assert_close(x, torch.tensor(expected), atol=1e-3, rtol=0)
    assert own.flags.to_pylist() == ["", "missing area; unseen category in town"]
    prices = pd.read_csv(STORED.with_suffix(".csv"))["price"]
    assert all_rows(data)[1][80:, 0].tolist() == pytest.approx(prices[80:].tolist())


def test_an_encoding_of_version_2():
    stored, path = STORED.with_stem("table_v2"), written("area,trip\n-2e2,90 min\n50,2h\n")
    data = TableDataModule.load_from_checkpoint(
        stored, path=stored.with_suffix(".csv"), missing=None, predict_path=path, weights_only=True
    )
    assert data.feature_names == ["area", "area missing", "trip"]
    x, _ = next(iter(data.predict_dataloader()))
    torch.testing.assert_close(x, torch.tensor([[97.7, 1, 5400], [50, 0, 7200]]))
    assert all_rows(data)[0][:2, 2].tolist() == [4 * 3600, 130 * 60]


def test_an_encoding_of_version_3():
    stored = STORED.with_stem("table_v3")
    path = written("born,gene,power,seen,tick\n11/28/55,Aa,-999 MW,2023-01-05T20:00Z,1700001704\n")
    data = TableDataModule.load_from_checkpoint(
        stored, path=stored.with_suffix(".csv"), predict_path=path, weights_only=True
    )
    x = dict(zip(data.feature_names, next(iter(data.predict_dataloader()))[0][0].tolist(), strict=True))
    # The training medians are 22 July 1973, 13:30 at -08:00, and 1,700,001,703.
    born = (pd.Timestamp("1955-11-28") - pd.Timestamp("1973-07-22")).days
    expected = {"born": born, "gene=Aa": 1, "power missing": 1, "seen": -1.5 / 24, "tick": 1}
    assert {name: x[name] for name in expected} == pytest.approx(expected)
    assert len(all_rows(data)[1]) == 60


def test_an_encoding_of_version_1_matches_a_number_in_missing_as_it_is_spelt():
    path = written("town,area,sold\nOslo,-200,2022-05-05\nOslo,-200.0,2022-05-05\n")
    data = TableDataModule.load_from_checkpoint(STORED, missing=[-200], predict_path=path, weights_only=True)
    assert next(iter(data.predict_dataloader()))[0][:, 0].tolist() == pytest.approx([125.15, -200])


def test_a_newer_encoding_is_refused():
    state = torch.load(STORED, weights_only=True)["TableDataModule"]
    with pytest.raises(gl.GAPAError, match="Upgrade"):
        TableDataModule("houses.csv", target="price").load_state_dict(state | {"version": 4})


@pytest.mark.parametrize("nngp", [False, True])
def test_a_far_target_that_the_table_was_told_is_real_is_real_for_the_error_bars(nngp):
    table = houses(200)
    data = TableDataModule(
        table.assign(price=table["price"].mask(table["id"] % 5 == 0, 77777)), target="price", missing=[]
    )
    if nngp:
        trainer().fit(gapa := gl.NNGPModule(depth=1, weight_variance=1.0, bias_variance=1.0), data)
    else:
        trainer(callbacks=[callback := gl.GAPACallback()], max_epochs=1).fit(network(), data)
        gapa = callback.gapa
    assert gapa(tensors(data.test_dataloader())[0]).quantile(0.95).median() > 40_000
