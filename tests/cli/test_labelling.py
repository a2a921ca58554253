"""`gapa select`, `update` and `recalibrate`: on a new run, and on the stored one of the first release."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.datamodules import TableDataModule
from tests.tables import fitted, houses, saved, tensors

CHECKPOINT = "checkpoints/epoch=29-step=30.ckpt"
RUN = ["--ckpt_path", CHECKPOINT]


@pytest.fixture(autouse=True)
def _run_and_dearer_houses(_isolated):
    shutil.copytree(Path(__file__).parents[1] / "formats/2e4d4a9/run", ".", dirs_exist_ok=True)
    for seed, name in enumerate(("labelled.csv", "NEW.csv"), 1):
        table = houses(400, seed)
        saved(table.assign(price=table["price"] + 30_000), name)


def assert_written_by(gapa, checkpoint=CHECKPOINT):
    """predictions.csv holds what recalibrating in Python gives, and that covers the new prices."""
    data = TableDataModule.load_from_checkpoint(checkpoint, val_path="labelled.csv", test_path="NEW.csv")
    upper = gapa.recalibrate(data.val_dataloader())(tensors(data.test_dataloader())[0]).interval(0.9)[1]
    out = pd.read_csv("predictions.csv")
    torch.testing.assert_close(torch.tensor(out["upper"], dtype=upper.dtype), upper[:, 0])
    assert out["price"].between(out["lower"], out["upper"]).mean() > 0.82


def test_the_new_calibration_serves_test_and_predict_and_replaces_nothing(shown):
    Path("checkpoints/recalibrated-1.pt").write_text("earlier")
    before = {path: path.read_bytes() for path in Path("checkpoints").iterdir()}
    *_, test, predict = shown("recalibrate", *RUN, "--input", "labelled.csv")
    assert {*Path("checkpoints").iterdir()} - {*before} == {Path("checkpoints/recalibrated-2.pt")}
    assert all(path.read_bytes() == content for path, content in before.items())
    shown(pasted=test)
    assert pd.read_csv("lightning_logs/version_0/metrics.csv")["test_gapa_coverage90"].item() > 0.82
    shown(pasted=predict)
    assert_written_by(gl.load(CHECKPOINT, gl.BackboneModule.load_from_checkpoint(CHECKPOINT, "cpu")))


BACKBONE = ["--model.backbone_checkpoint", CHECKPOINT]


@pytest.mark.parametrize(
    "model",
    [
        ["GAPAModule", *BACKBONE, "--model.steps", 1],
        ["LaplaceModule", *BACKBONE],
        ["NNGPModule", "--model.depth", 1, "--model.weight_variance", 1, "--model.bias_variance", 1],
    ],
    ids=lambda m: m[0],
)
def test_each_module_is_recalibrated_too(shown, model):
    data = ["--data", "TableDataModule", "--data.path", "houses.csv", "--data.target", "price"]
    shown("fit", "--model", *model, *data)
    (path,) = Path("lightning_logs/version_0/checkpoints").iterdir()
    shown(pasted=shown("recalibrate", "--ckpt_path", path, "--input", "labelled.csv", "--output", "a.pt")[-1])
    assert_written_by(getattr(gl, model[0]).load_from_checkpoint(path, "cpu"), path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--input", "labelled.csv", "--output", CHECKPOINT], "recalibrate replaces nothing"),
        (["--input", "houses.csv"], "holds the rows that the network was trained on"),
        (["--input", "labelled.csv", "--trainer.callbacks", "[]"], "Only a run with error bars"),
    ],
)
def test_recalibrate_refuses_with_a_reason_and_writes_nothing(gapa, options, message):
    with pytest.raises(SystemExit, match=message):
        gapa("recalibrate", *RUN, *options)
    assert len(list(Path("checkpoints").iterdir())) == 2


@pytest.fixture(scope="module")
def new_run(tmp_path_factory):
    torch.manual_seed(0)
    return fitted(houses(300), tmp_path_factory.mktemp("run"))[0]


def test_select_writes_the_pools_own_rows_in_the_order_chosen(gapa, new_run, monkeypatch):
    monkeypatch.setattr("gapa_lightning.datamodules.tables.files.CHUNK_CELLS", 1)
    pool = houses(1500, seed=3).drop(columns="price").assign(note="=A1")
    select = ["select", "--ckpt_path", new_run, "--input", saved(pool, "pool.csv"), "--count", 20]
    gapa(*select)
    chosen = pd.read_csv("chosen.csv")
    assert chosen["id"].tolist() == (gl.load(new_run).select(pool, 20) + 1).tolist()
    assert list(chosen) == list(pool) and chosen["note"].eq("'=A1").all()
    with pytest.raises(SystemExit, match="select replaces nothing"):
        gapa(*select)
    gapa(*select, "--labelled", "chosen.csv", "--output", "next.csv")
    assert not pd.read_csv("next.csv")["id"].isin(chosen["id"]).any()


def test_updates_build_on_one_another_and_replace_nothing(shown, new_run):
    run = ["--ckpt_path", new_run]
    *_, again, _ = shown("update", *run, "--input", "labelled.csv", "--output", "march.pt")
    before = Path("march.pt").read_bytes()
    shown(pasted=shown(pasted=again)[-1])
    april = pd.read_csv("NEW.csv")
    expected = gl.load(new_run, calibration="march.pt").update(april).predict(april).to_frame()
    out = pd.read_csv("predictions.csv")
    pd.testing.assert_series_equal(out["upper"], expected["upper"], check_dtype=False, rtol=1e-5)
    assert (out["price"] - out["expected"]).abs().mean() < (out["price"] - out["mean"]).abs().mean() / 5
    refused = {
        "update replaces nothing": ["update", "--input", "NEW.csv", "--output", "march.pt"],
        "the calibration has learnt from": ["test", "--data.test_path", "labelled.csv"],
    }
    for message, words in refused.items():
        with pytest.raises(SystemExit, match=message):
            shown(*words, *run, "--calibration", "march.pt")
    assert Path("march.pt").read_bytes() == before
