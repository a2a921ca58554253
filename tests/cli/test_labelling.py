"""`gapa recalibrate`, on the stored run of the first release."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.datamodules import TableDataModule
from tests.tables import houses, saved, tensors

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
