"""Files written by released versions, which every later version must open. Never regenerate them."""

import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.cli import main
from tests.storage.release import command
from tests.support import mlp

FORMATS = Path(__file__).parents[1] / "formats"
EXPECTED = json.loads((FORMATS / "gapa_v1.json").read_text())
X = torch.tensor([[-2.0], [0.0], [0.7], [9.0]])


def figures(prediction):
    values = {"mean": prediction.mean, "variance": prediction.variance, "novelty": prediction.novelty}
    if isinstance(prediction, gl.ClassPrediction):
        values |= {"probs": prediction.probs, "set": prediction.prediction_set(0.8)}
    else:
        values |= {"upper": prediction.interval(0.9)[1], "conformal": prediction.interval(0.8, True)[1]}
    return {name: value.flatten().float().tolist() for name, value in values.items()}


def assert_as_stored(prediction, name):
    for field, values in figures(prediction).items():
        assert values == pytest.approx(EXPECTED[name][field], rel=1e-3), field


def test_a_gapa_checkpoint_of_version_1():
    module = gl.GAPAModule.load_from_checkpoint(FORMATS / "gapa_v1.ckpt", map_location="cpu")
    assert_as_stored(module(X), "checkpoint")


@pytest.mark.parametrize(("task", "outputs"), [("regression", 1), ("classification", 3)])
def test_a_calibration_of_version_1(task, outputs):
    model = mlp(inputs=1, outputs=outputs, width=4)
    model.load_state_dict(torch.load(FORMATS / "calibration_v1_weights.pt")[task])
    assert_as_stored(gl.load(FORMATS / f"calibration_v1_{task}.pt", model)(X), task)


def test_a_config_of_version_1(monkeypatch):
    shutil.copy(FORMATS / "config_v1.yaml", "config.yaml")
    arguments = ["test", "--config", "config.yaml", "--ckpt_path", str(FORMATS / "gapa_v1.ckpt")]
    monkeypatch.setattr(sys, "argv", ["gapa", *arguments])
    main()
    scores = pd.read_csv("lightning_logs/version_0/metrics.csv")
    assert scores["test_nll"].item() == pytest.approx(EXPECTED["test_nll"], abs=1e-3)


@pytest.mark.parametrize(
    ("stored", "kind"),
    [("2e4d4a9/run/config.yaml", "category"), ("config_v2.yaml", "number"), ("config_v3.yaml", "number")],
)
def test_a_config_fits_a_table_by_the_rules_of_its_version(stored, kind):
    options = ["--data.path", FORMATS / "table_v2.csv", "--trainer.callbacks", "[]", "--model.steps", 1]
    command("fit", "--config", FORMATS / stored, *options)
    (path,) = Path("lightning_logs/version_0/checkpoints").iterdir()
    assert torch.load(path)["TableDataModule"]["encoding"]["inputs"][1]["kind"] == kind


def test_a_newer_config_is_refused():
    Path("config.yaml").write_text((FORMATS / "config_v2.yaml").read_text().replace("version 2", "version 4"))
    with pytest.raises(SystemExit, match=r"config\.yaml has format version 4"):
        command("fit", "--config", "config.yaml")


def test_a_laplace_checkpoint_of_version_1():
    backbone = mlp(inputs=1, width=4)
    module = gl.LaplaceModule.load_from_checkpoint(FORMATS / "laplace_v1.ckpt", "cpu", backbone=backbone)
    assert module(X).variance.flatten().tolist() == pytest.approx(
        [0.13871443271636963, 0.0309691671282053, 0.03947856277227402, 0.2802259624004364], rel=1e-3
    )


def test_a_laplace_checkpoint_of_version_2():
    backbone = torch.nn.Sequential(*mlp(inputs=1, width=4), torch.nn.Softplus())
    module = gl.LaplaceModule.load_from_checkpoint(FORMATS / "laplace_v2.ckpt", "cpu", backbone=backbone)
    assert module(X).variance.flatten().tolist() == pytest.approx(
        [0.034466736018657684, 0.005260417237877846, 0.0057548899203538895, 0.04044978693127632], rel=1e-3
    )
