import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.datamodules import ToyDataModule
from gapa_lightning.metrics import NLL
from tests.support import QUICK, Regressor, assert_same_prediction, mlp, needs_recent_lightning
from tests.tables import houses, saved

ROOT = Path(__file__).parents[2]
SMALL = ["--model.width", "8", "--model.steps", "40", "--trainer.accelerator", "cpu"]


class OneInput(Regressor):
    def __init__(self, width: int = 4):
        super().__init__(mlp(inputs=1, width=width))


def checkpoint(version):
    return next(Path(f"lightning_logs/version_{version}/checkpoints").glob("*.ckpt"))


def toy():
    data = ToyDataModule()
    data.setup()
    return data


@needs_recent_lightning
def test_a_model_option_that_the_checkpoint_overrules_gets_a_warning(gapa, recwarn):
    gapa("fit", "--model", "BackboneModule", *SMALL, "--data", "ToyDataModule")
    gapa("fit", "--ckpt_path", checkpoint(0), "--model.steps=80", "--model.width", 8)
    (message,) = [str(warning.message) for warning in recwarn if "is ignored" in str(warning.message)]
    assert message.startswith("--model.steps is ignored: the checkpoint was made with 40.")
    assert not any("LeafSpec" in str(warning.message) for warning in recwarn)


def test_lightnings_warnings_about_our_own_modules_are_left_out(gapa, recwarn):
    gapa("fit", "--model", "BackboneModule", *SMALL, "--data", "ToyDataModule")
    options = ["--model.backbone_checkpoint", checkpoint(0), "--model.steps", 2]
    gapa("fit", "--model", "GAPAModule", *options, "--data", "ToyDataModule", "--lightning_output")
    messages = [str(warning.message) for warning in recwarn]
    assert any("logging interval" in message for message in messages)
    assert [message for message in messages if "overridden" in message or "max_epochs" in message] == []


def test_the_presets_fit_validate_test_draw_and_predict_with_both_methods(gapa):
    data = ["--data", ROOT / "datamodules/toy.yaml"]
    callbacks = [f"--trainer.callbacks+={ROOT}/callbacks/{name}.yaml" for name in ("gapa_free", "bands")]
    gapa("fit", "--model", ROOT / "models/backbone.yaml", *SMALL, *data, *callbacks)
    gapa(
        "fit",
        "--model",
        ROOT / "models/gapa.yaml",
        "--model.backbone_checkpoint",
        checkpoint(0),
        "--model.steps",
        10,
        *data,
        callbacks[1],
    )
    backbone = gl.BackboneModule.load_from_checkpoint(checkpoint(0), map_location="cpu")
    free = gl.load(next(checkpoint(0).parent.glob("*.pt")), backbone)
    variational = gl.GAPAModule.load_from_checkpoint(checkpoint(1), map_location="cpu")
    x, y = toy().splits["test"]
    for version, predictor, name in ((0, free, "test_gapa_nll"), (1, variational, "test_nll")):
        run = ["--ckpt_path", checkpoint(version), "--trainer.default_root_dir", f"later{version}"]
        gapa("test", "--config", f"lightning_logs/version_{version}/config.yaml", *run)
        logs = Path(f"later{version}/lightning_logs/version_0")
        assert pd.read_csv(logs / "metrics.csv")[name].item() == pytest.approx(
            float(NLL()(predictor(x), y)), abs=1e-4
        )
        assert {path.name for path in logs.glob("*.png")} == {"band.png", "neurons.png"}
        assert "checked on 500 test rows" in (logs / "report.html").read_text(encoding="utf-8")
        gapa("validate", *run, "--trainer.logger", "false")
        gapa("predict", *run, "--output", "out.parquet", "--level", "0.5")
        upper = torch.tensor(pd.read_parquet("out.parquet")["upper"].to_numpy())
        torch.testing.assert_close(upper, predictor(x).interval(0.5)[1][:, 0])
        checkpoint(version).unlink()


def test_the_users_class_is_named_once_and_the_checkpoint_then_stands_alone(gapa):
    theirs = OneInput(width=6)
    torch.save(theirs.state_dict(), "theirs.pt")
    backbone = ["--model.backbone", f"{__name__}.OneInput", "--model.backbone.width", 6]
    gapa(
        "fit",
        "--model",
        "GAPAModule",
        *backbone,
        "--model.backbone_checkpoint",
        "theirs.pt",
        "--model.steps",
        5,
        "--data",
        "ToyDataModule",
    )
    Path("theirs.pt").unlink()
    gapa("predict", "--ckpt_path", checkpoint(0), "--output", "out.csv")
    x = toy().splits["test"][0]
    assert pd.read_csv("out.csv")["mean"].tolist() == pytest.approx(theirs(x)[:, 0].tolist(), abs=1e-6)
    assert torch.equal(
        gl.GAPAModule.load_from_checkpoint(checkpoint(0), map_location="cpu")(x).mean, theirs(x)
    )


def test_a_table_goes_from_fit_to_a_report_and_to_predictions_without_its_training_file(gapa):
    table = houses(300)
    saved(table, sep=";", decimal=",", encoding="cp1252")
    data = ["--data", ROOT / "datamodules/table.yaml", "--data.path", "houses.csv", "--data.target", "price"]
    data += [
        "--data.encoding",
        "cp1252",
        "--data.decimal",
        ",",
        "--data.ignore",
        "[rooms, sold]",
        "--data.missing",
        "[-999, ask]",
    ]
    gapa("fit", "--model", "BackboneModule", *SMALL, "--model.learning_rate", 0.05, *data)
    gapa(
        "fit",
        "--model",
        "GAPAModule",
        "--model.backbone_checkpoint",
        checkpoint(0),
        "--model.steps",
        2,
        *data,
    )
    with pytest.raises(SystemExit, match="was trained on a table"):
        gapa(
            "fit",
            "--model",
            "GAPAModule",
            "--model.backbone_checkpoint",
            checkpoint(0),
            "--data",
            "ToyDataModule",
        )
    gapa("test", "--ckpt_path", checkpoint(0))
    assert not list(Path().rglob("*.html"))
    gapa("test", "--ckpt_path", checkpoint(1), "--report", "page.html")
    assert "for price in houses.csv, checked on 60 test rows" in Path("page.html").read_text(encoding="utf-8")
    Path("houses.csv").unlink()
    new = houses(200, seed=1)
    gapa("predict", "--ckpt_path", checkpoint(1), "--input", saved(new, "new.xlsx"), "--output", "out.csv")
    out = pd.read_csv("out.csv")
    assert (
        out["price"].equals(new["price"]) and out["price"].between(out["lower"], out["upper"]).mean() > 0.75
    )
    assert (out["upper"] - out["lower"]).mean() < new["price"].std()
    saved(new.drop(columns="area"), "new.xlsx")
    with pytest.raises(SystemExit, match=r"^gapa: error: new.xlsx has no column named 'area'"):
        gapa("predict", "--ckpt_path", checkpoint(1), "--input", "new.xlsx")


def test_the_nngp_classifies_a_table(gapa):
    data = ["--data", "TableDataModule", "--data.path", saved(houses(250)), "--data.target", "town"]
    gapa("fit", "--model", "NNGPModule", "--model.depth", 1, *data, "--data.ignore", "[rooms, sold]")
    gapa(
        "predict",
        "--ckpt_path",
        checkpoint(0),
        "--input",
        saved(houses(seed=1), "new.csv"),
        "--output",
        "o.csv",
    )
    out = pd.read_csv("o.csv")
    assert (out["class"] == out["town"]).mean() > 0.8


def test_faults_end_in_one_paragraph(gapa):
    Path("short.ckpt").write_bytes((ROOT / "tests/formats/backbone_v1.ckpt").read_bytes()[:900])
    job = ["--model", "BackboneModule", "--data", "ToyDataModule"]
    Path("empty.csv").touch()
    table = ["fit", "--model", "BackboneModule", "--data", "TableDataModule", "--data.target", "price"]
    faults = {
        "is empty": [*table, "--data.path", "empty.csv"],
        "too few rows": [*table, "--data.path", saved(houses(9))],
        "nearest names are 'price'": [*table, "--data.path", "houses.csv", "--data.target", "prise"],
        "truncated": ["test", *job, "--ckpt_path", "short.ckpt"],
        "does not know the best": ["test", *job, "--ckpt_path", "best"],
        "width is 0": ["fit", *job, "--model.width", 0],
        "no validation data": [
            "fit",
            *job,
            "--trainer.callbacks+=GAPACallback",
            "--trainer.limit_val_batches",
            0,
        ],
    }
    for message, args in faults.items():
        with pytest.raises(SystemExit, match=f"^gapa: error: .*{message}"):
            gapa(*args)


@pytest.mark.full_law
def test_ddp_in_subprocesses_calibrates_as_one_process_does(gapa):
    job = [
        "--model",
        "BackboneModule",
        *SMALL,
        "--data",
        "ToyDataModule",
        "--trainer.callbacks+=GAPACallback",
    ]
    train = [sys.executable, ROOT / "train.py", "fit", "--trainer.devices", "2", "--trainer.strategy", "ddp"]
    subprocess.run([*train, *job], check=True, timeout=300)
    backbone, data = gl.BackboneModule.load_from_checkpoint(checkpoint(0)), toy()
    x, y = data.splits["test"]
    alone = gl.fit(backbone, data.train_dataloader(), data.val_dataloader())(x)
    assert_same_prediction(gl.load(next(checkpoint(0).parent.glob("*.pt")), backbone)(x), alone, rtol=1e-4)
    job = ["--model", "GAPAModule", "--model.backbone_checkpoint", checkpoint(0), "--model.steps", "20"]
    job += ["--trainer.devices", 2, "--trainer.strategy", QUICK]
    gapa("fit", *job, "--data", "ToyDataModule", *SMALL[-2:])
    prediction = gl.GAPAModule.load_from_checkpoint(checkpoint(1))(x)
    assert torch.equal(prediction.mean, alone.mean)
    assert NLL()(prediction, y) < NLL()(alone, y)
