import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.callbacks import PredictionWriter
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.datamodules.tables import files
from tests.storage.release import command
from tests.support import QUICK, trainer
from tests.tables import fitted, houses, network, read, saved

TABLE = houses(300)
NEW = TABLE.drop(columns="price")


def fit_and_forget(folder, table, target):
    torch.manual_seed(0)
    path = saved(table, folder / "houses.csv")
    checkpoint, gapa = fitted(path, folder, target=target, split="order")
    prediction = gapa(read(path, target=target)[0])
    path.unlink()
    return checkpoint, target, prediction


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    return fit_and_forget(tmp_path_factory.mktemp("prices"), TABLE, "price")


@pytest.fixture(scope="module")
def towns(tmp_path_factory):
    return fit_and_forget(tmp_path_factory.mktemp("towns"), TABLE, "town")


def predicted(run, path, output="out.parquet", devices=1, **options):
    data = TableDataModule("gone.csv", target=run[1], predict_path=path)
    callbacks = [gl.GAPACallback(), PredictionWriter(output, **options)]
    job = trainer(callbacks=callbacks, devices=devices, strategy=QUICK if devices > 1 else "auto")
    job.predict(network(), data, ckpt_path=run[0], return_predictions=False)
    return pd.read_parquet(output) if output.endswith(".parquet") else pd.read_csv(output)


def test_the_users_columns_come_first_and_are_matched_by_name(prices):
    new = NEW.iloc[:, ::-1].rename(columns=str.upper).assign(code="007")
    out = predicted(prices, saved(new, "new.csv", sep=";", decimal=","), level=0.8, conformal=True)
    assert list(out) == [*new, "mean", "expected", "std", "lower", "upper", "novelty", "flags"]
    assert out["code"].eq("007").all() and out["AREA"][0] == str(NEW["area"][0]).replace(".", ",")
    expected = prices[2]
    columns = [
        expected.mean,
        expected.mean + expected.bias,
        expected.std,
        *expected.interval(0.8, True),
        expected.novelty[:, None],
    ]
    np.testing.assert_allclose(out.iloc[:, -7:-1], torch.cat(columns, 1), rtol=1e-4)
    assert out["flags"].eq("").all()


def test_what_training_never_showed_is_predicted_and_flagged(prices):
    new = NEW[:4].assign(town=["Bergen", "oslo", None, "Oslo"], area=[None, 50, 50, 1e6])
    with pytest.warns(UserWarning, match="'unseen category in town' 1"):
        out = predicted(prices, saved(new, "new.xlsx"))
    assert out["flags"].tolist() == [
        "missing area; unseen category in town",
        "",
        "missing town",
        "extreme area",
    ]
    assert (out["lower"] < out["upper"]).all()


def test_a_doubtful_date_in_a_new_file_is_read_as_in_training():
    saved(TABLE.assign(sold=TABLE["sold"].dt.strftime("%m/%d/%Y")))
    rows = [NEW[:1].assign(sold=sold) for sold in ("01/02/2022", "2022-01-02")]
    data = TableDataModule("houses.csv", target="price", predict_path=saved(pd.concat(rows), "new.csv"))
    x, _ = next(iter(data.predict_dataloader()))
    assert torch.equal(x[0], x[1])


def test_classes_are_written_by_their_labels(towns):
    out, labels = (
        predicted(towns, saved(TABLE, "new.parquet"), "out.csv"),
        np.array(["New York", "Oslo", "Zürich"]),
    )
    assert out["class"].tolist() == labels[towns[2].mean.argmax(1)].tolist()
    assert (out["class"] == out["town"]).mean() > 0.9
    np.testing.assert_allclose(out[[f"probability_{label}" for label in labels]], towns[2].probs, atol=1e-5)
    sets = [" | ".join(labels[mask]) for mask in towns[2].prediction_set(0.9).numpy()]
    assert out["prediction_set"].fillna("").tolist() == sets


def test_a_level_beyond_the_reserved_rows_gives_no_set_and_no_conformal_interval(towns, prices):
    with pytest.warns(UserWarning, match="No prediction set is written.*needs 99 reserved rows"):
        out = predicted(towns, saved(TABLE, "new.csv"), level=0.99)
    assert "probability_Oslo" in out and "prediction_set" not in out
    with pytest.raises(gl.GAPAError, match="needs 99 reserved rows"):
        predicted(prices, "new.csv", level=0.99, conformal=True)


def test_risk_adds_the_rows_that_need_no_review(towns, prices):
    command("predict", "--ckpt_path", towns[0], "--input", saved(TABLE), "--output", "out.csv", "--risk", 0.3)
    out = pd.read_csv("out.csv")
    assert out["accepted"].tolist() == towns[2].accept(0.3).tolist() and out["accepted"].any()
    with pytest.warns(gl.GAPAWarning):
        assert not predicted(towns, "houses.csv", risk=0.001)["accepted"].any()
    with pytest.raises(gl.GAPAError, match="risk is for a run that predicts classes"):
        predicted(prices, "houses.csv", risk=0.3)


def test_several_targets_are_written_by_their_names(tmp_path):
    run = fit_and_forget(tmp_path, TABLE, ["price", "area"])
    out = predicted(run, saved(NEW.drop(columns="area"), "new.csv"))
    np.testing.assert_allclose(out[["std_price", "std_area"]], run[2].std, rtol=1e-4)


def test_no_cell_or_name_becomes_a_formula_and_no_column_is_overwritten(prices):
    cells = ["=1+1", "@SUM(A1)", "-2+3", " +A1", "-2.5", "a=b"]
    new = NEW[:6].assign(**{"=HYPERLINK(1)": cells, "Mean": 7})
    out = predicted(prices, saved(new, "new.parquet"), "out.csv")
    with open("out.csv", encoding="utf-8") as file:
        column = [row[5] for row in csv.reader(file)]
    assert column == ["'=HYPERLINK(1)", "'=1+1", "'@SUM(A1)", "'-2+3", "' +A1", "-2.5", "a=b"]
    assert out["Mean"].eq(7).all()
    np.testing.assert_allclose(out["predicted_mean"], prices[2].mean[:6, 0], rtol=1e-4)
    assert predicted(prices, "new.parquet")["=HYPERLINK(1)"].tolist() == cells


@pytest.mark.parametrize("separator", [";", "\t"])
def test_no_formula_appears_where_a_spreadsheet_splits_at_another_separator(prices, separator):
    cells = ["a;=1+1;", 'a; "@A1', "a\t+A1", "a\n=A1", "a; b=c"]
    out = predicted(prices, saved(NEW[:5].assign(note=cells), "new.parquet"), "out.csv")
    parts = [part for line in Path("out.csv").read_text().splitlines() for part in line.split(separator)]
    assert [part for part in parts if part.lstrip(' "').startswith(tuple("=+-@"))] == []
    assert out["note"].str.replace("'", "").tolist() == cells


def test_two_ranks_write_every_row_once_and_in_order(prices, monkeypatch):
    # The last chunk has one row, so one rank has none.
    monkeypatch.setattr(files, "CHUNK_CELLS", 1)
    places = np.arange(2049) % len(NEW)
    out = predicted(prices, saved(NEW.iloc[places].assign(id=range(2049)), "new.parquet"), devices=2)
    assert out["id"].tolist() == list(range(2049))
    np.testing.assert_allclose(out["mean"], prices[2].mean[places, 0], rtol=1e-4)


def test_a_failed_run_leaves_the_earlier_file_and_nothing_else(prices, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_CELLS", 1)
    Path("out.csv").write_text("earlier")
    late = pd.concat([*[NEW] * 11, NEW[:1].assign(area="ask")])
    with pytest.raises(gl.GAPAError, match="row 3302 of the column 'area' holds 'ask'"):
        predicted(prices, saved(late, "new.csv"), "out.csv")
    with pytest.raises(gl.GAPAError, match=r"no column named 'area'. The nearest names are 'areas'"):
        predicted(prices, saved(NEW.rename(columns={"area": "areas"}), "new.csv"), "out.csv")
    with pytest.raises(gl.GAPAError, match="would replace the table"):
        predicted(prices, "out.csv", "out.csv")
    with pytest.raises(gl.GAPAError, match="cannot be written"):
        predicted(prices, saved(NEW, "new.csv"), "out.csv/inside.csv")
    assert Path("out.csv").read_text() == "earlier"
    assert {path.name for path in Path().iterdir()} == {"new.csv", "out.csv"}
