"""DataFrames in and out of a run's error bars."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.datamodules import TableDataModule
from tests.storage.release import command
from tests.support import trainer
from tests.tables import fitted, houses, saved, tensors

NEW = houses(60, seed=1).set_axis([f"house {n % 50}" for n in range(60)])
LATER = houses(200, seed=2).assign(price=lambda table: table["price"] + 3000)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    torch.manual_seed(0)
    return fitted(houses(300), tmp_path_factory.mktemp("network"))


@pytest.fixture(scope="module", params=["callback", "NNGPModule", "GAPAModule", "LaplaceModule"])
def run(request, network, tmp_path_factory):
    """A checkpoint, and the error bars as its fit left them."""
    if request.param == "callback":
        return network
    options = {"backbone_checkpoint": network[0]} | ({"steps": 1} if request.param == "GAPAModule" else {})
    if request.param == "NNGPModule":
        options = {"depth": 1, "weight_variance": 1.0, "bias_variance": 1.0}
    module = getattr(gl, request.param)(**options)
    job = trainer(max_epochs=1, default_root_dir=tmp_path_factory.mktemp("module"))
    job.fit(module, TableDataModule(houses(300), target="price"))
    return job.checkpoint_callback.best_model_path, module


def loader(checkpoint, table):
    return TableDataModule.load_from_checkpoint(checkpoint, test_path=saved(table)).test_dataloader()


def test_a_checkpoint_alone_predicts_a_frame_as_the_fit_does_its_file(run):
    checkpoint, own = run
    expected = own(tensors(loader(checkpoint, NEW))[0])
    for gapa in (own, gl.load(checkpoint)):
        frame = gapa.predict(NEW.iloc[:, ::-1]).to_frame(0.8)
        pd.testing.assert_frame_equal(frame[list(NEW)], NEW)
        columns = [expected.mean, expected.mean + expected.bias, expected.std, *expected.interval(0.8)]
        names = ["mean", "expected", "std", "lower", "upper"]
        np.testing.assert_allclose(frame[names], torch.cat(columns, 1), rtol=1e-5)


@pytest.mark.parametrize("run", ["callback", "NNGPModule"], indirect=True)
def test_a_frame_recalibrates_as_its_file_does_and_the_saved_result_still_takes_frames(run):
    gapa = gl.load(run[0])
    expected = gapa.recalibrate(loader(run[0], LATER)).predict(NEW).to_frame()
    assert (expected["expected"] - expected["mean"]).mean() == pytest.approx(3000, abs=300)
    pd.testing.assert_frame_equal(run[1].recalibrate(LATER).predict(NEW).to_frame(), expected)
    gapa.recalibrate(LATER).save("later.pt")
    pd.testing.assert_frame_equal(gl.load(run[0], calibration="later.pt").predict(NEW).to_frame(), expected)


def test_a_pickle_and_a_saved_file_keep_the_table(network):
    gapa = gl.load(network[0])
    gapa.save("gapa.pt")
    for other in (pickle.loads(pickle.dumps(gapa)), gl.load("gapa.pt", gapa.model)):
        pd.testing.assert_frame_equal(other(NEW).to_frame(), gapa.predict(NEW).to_frame())


def test_the_frame_has_the_columns_that_the_command_writes(network):
    new = NEW.drop(columns="price").assign(area=[500, *NEW["area"][1:]])
    files = ["--input", saved(new, "new.parquet"), "--output", "out.parquet"]
    with pytest.warns(gl.GAPAWarning, match="of the 60 rows"):
        command("predict", "--ckpt_path", network[0], *files, "--level", "[0.5,0.975]")
        frame = gl.load(network[0]).predict(new).to_frame([0.5, 0.975])
    pd.testing.assert_frame_equal(
        frame.reset_index(drop=True), pd.read_parquet("out.parquet"), check_dtype=False
    )
    assert frame["flags"].iloc[0] == "area above training range"
    assert (frame["lower_97.5"] < frame["lower_50"]).all() and (frame["upper_50"] < frame["upper_97.5"]).all()


def test_chosen_rows_keep_their_index_and_a_later_edit_of_the_frame_changes_nothing(network):
    new = NEW.copy()
    prediction = network[1].predict(new)
    whole, new["area"] = prediction.to_frame(), 0
    for rows in (slice(5, 9), torch.tensor([7, 2]), prediction.mean[:, 0] > 5000):
        expected = whole.iloc[rows.numpy() if torch.is_tensor(rows) else rows]
        pd.testing.assert_frame_equal(prediction[rows].to_frame(), expected)
    doubled = prediction.map(lambda price: 2 * price).to_frame()
    pd.testing.assert_series_equal(doubled["upper"], 2 * whole["upper"])


def test_a_prediction_of_tensors_has_numbered_rows_and_outputs():
    frame = gl.RegressionPrediction(torch.eye(2), torch.ones(2, 2), torch.zeros(2, 2)).to_frame(0.95)
    assert frame["upper_1"].tolist() == pytest.approx([1.96, 2.96], abs=1e-3)


def test_a_run_of_an_earlier_release_takes_frames():
    shutil.copytree(Path(__file__).parents[1] / "formats/2e4d4a9/run", ".", dirs_exist_ok=True)
    gapa = gl.load(path := "checkpoints/epoch=29-step=30.ckpt")
    assert torch.equal(gapa.predict(NEW).mean, gapa.model(tensors(loader(path, NEW))[0]))


def test_what_is_absent_is_named(network):
    gapa = gl.load(network[0])
    bare = gl.fit(gapa.model, rows := loader(network[0], LATER[:100]), loader(network[0], LATER[100:]))
    bare.save("bare.pt")
    assert len(bare.predict(rows).mean) == 100
    faults = {
        "know no table": lambda: bare.predict(NEW),
        "holds no network": lambda: gl.load("bare.pt"),
        "no column named 'area'": lambda: gapa.predict(NEW.drop(columns="area")),
        "no column named 'price'": lambda: gapa.recalibrate(LATER.drop(columns="price")),
        "is empty": lambda: gapa.predict(NEW[:0]),
        "does not hold the DataFrame": TableDataModule.load_from_checkpoint(network[0]).test_dataloader,
    }
    for message, attempt in faults.items():
        with pytest.raises(gl.GAPAError, match=message):
            attempt()


@pytest.mark.parametrize("run", ["callback", "NNGPModule", "LaplaceModule"], indirect=True)
def test_frames_choose_and_update_as_their_tensors_do_and_no_row_counts_twice(run):
    gapa, (x, y) = gl.load(run[0]), tensors(loader(run[0], LATER))
    assert torch.equal(gapa.select(LATER.drop(columns="price"), 5), gapa.select(x, 5))
    updated = gapa.update(LATER[:1]).update(LATER[1:50])
    expected = gapa.update([(x[:1], y[:1])]).update([(x[1:50], y[1:50])])
    pd.testing.assert_frame_equal(updated.predict(NEW).to_frame(), expected.predict(NEW).to_frame())
    updated.save("updated.pt")
    with pytest.raises(gl.GAPAError, match="the calibration has learnt from: about 50%"):
        gl.load(run[0], calibration="updated.pt").update(LATER[:100])
