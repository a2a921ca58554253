"""Damaged files are refused, and a write changes nothing but the content, here or at a URL."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import fsspec
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

import gapa_lightning as gl
from gapa_lightning.callbacks import BandPlotter, PredictionWriter, ReportWriter
from gapa_lightning.storage.files import atomic_write, read_torch_file, write_torch_file
from tests.support import Regressor, assert_same_prediction, loader, loaders, mlp, trainer

X = torch.linspace(-2, 2, 30).reshape(10, 3)
needs_modes = pytest.mark.skipif(sys.platform == "win32", reason="needs file modes and links")


def damage(path):
    """Change one bit of the largest tensor, which `torch.load` does not notice."""
    with zipfile.ZipFile(path) as archive:
        values = max((archive.read(name) for name in archive.namelist() if "/data/" in name), key=len)
    Path(path).write_bytes(Path(path).read_bytes().replace(values, bytes([values[0] ^ 1]) + values[1:]))
    torch.load(path, weights_only=True)


@pytest.fixture
def bucket():
    yield (memory := fsspec.filesystem("memory"))
    memory.rm(memory.find("/bucket"))


def test_no_zeroed_block_changes_what_is_read():
    write_torch_file("whole.pt", content := {"a": torch.randn(500), "b": torch.randn(300), "c": "text"})
    whole, refused = Path("whole.pt").read_bytes(), 0
    for start in range(0, len(whole), 32):
        Path("damaged.pt").write_bytes((whole[:start] + bytes(32) + whole[start + 32 :])[: len(whole)])
        try:
            found = read_torch_file("damaged.pt")
        except gl.GAPAError as error:
            refused += "damaged or not a torch file" in str(error)
        else:
            assert found["c"] == "text" and all(torch.equal(found[key], content[key]) for key in "ab")
    assert refused >= 800 * 4 / 32


def test_files_without_checksums_are_read():
    torch.save({"a": X}, "old.pt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"a": X}, "unsummed.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert all(torch.equal(read_torch_file(name)["a"], X) for name in ("old.pt", "unsummed.pt"))


def test_every_way_to_load_a_modules_checkpoint_refuses_a_damaged_one():
    net, run = mlp(), trainer()
    run.fit(gl.GAPAModule(net, steps=1, noise="gaussian"), *loaders(net))
    damage(path := run.checkpoint_callback.best_model_path)
    for load in (
        lambda: gl.load(path, net),
        lambda: gl.NNGP.load(path),
        lambda: gl.GAPAModule.load_from_checkpoint(path, backbone=net),
        lambda: trainer().predict(gl.GAPAModule(net), loader(X), ckpt_path=path),
    ):
        with pytest.raises(gl.GAPAError, match="damaged"):
            load()
    with pytest.raises(TypeError, match="on an instance"):
        gl.GAPAModule(net).load_from_checkpoint(path)


def test_a_damaged_best_checkpoint_is_not_calibrated():
    class Damages(Callback):
        def on_train_end(self, trainer, pl_module):
            damage(saver.best_model_path)

    module, callback, saver = (
        Regressor(),
        gl.GAPACallback(noise="gaussian"),
        ModelCheckpoint(monitor="val_loss"),
    )
    with pytest.warns(UserWarning, match="calibrates the last weights.*damaged"):
        trainer(callbacks=[callback, saver, Damages()]).fit(module, *loaders(mlp()))
    assert_same_prediction(gl.load(callback.path, module)(X), callback.gapa(X))


@needs_modes
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode_and_its_links(mode):
    Path("file").write_text("old")
    Path("file").chmod(mode)
    Path("link").symlink_to("file")
    with atomic_write("link") as scratch:
        scratch.write_text("new")
        assert scratch.stat().st_mode & 0o077 == 0
    assert Path("link").is_symlink() and Path("file").read_text() == "new"
    assert Path("file").stat().st_mode & 0o777 == mode


@needs_modes
def test_predictions_keep_a_private_file_private_and_a_new_file_gets_the_usual_mode():
    for name in ("private.csv", "usual"):
        Path(name).touch()
    Path("private.csv").chmod(0o600)
    trainer(callbacks=[PredictionWriter("private.csv"), PredictionWriter("new.csv")]).predict(
        Regressor(), loader(X)
    )
    assert Path("private.csv").stat().st_mode & 0o777 == 0o600 and len(pd.read_csv("private.csv")) == len(X)
    assert Path("new.csv").stat().st_mode == Path("usual").stat().st_mode


def test_a_remote_run_keeps_all_its_files_there_and_finds_them_again(bucket):
    def make(*callbacks):
        return trainer(default_root_dir="memory://bucket/run", callbacks=list(callbacks))

    callback, data = gl.GAPACallback(noise="gaussian"), loaders(mlp())
    (run := make(callback)).fit(module := Regressor(), *data)
    path = run.checkpoint_callback.best_model_path
    later = make(gl.GAPACallback(), PredictionWriter(), ReportWriter(), BandPlotter(neurons=1))
    later.test(Regressor(), data[1], ckpt_path=path, verbose=False)
    later.predict(Regressor(), loader(X), ckpt_path=path)
    callback.gapa.save("memory://bucket/copy.pt")
    names = {
        "copy.pt",
        "report.html",
        "predictions.csv",
        "neurons.png",
        Path(path).name,
        Path(callback.path).name,
    }
    assert {Path(name).name for name in bucket.find("/bucket")} == names and not os.listdir()
    for source in (path, callback.path, "memory://bucket/copy.pt"):
        assert_same_prediction(gl.load(source, module)(X), callback.gapa(X))
    with bucket.open("/bucket/run/predictions.csv") as stream:
        assert pd.read_csv(stream)["std"].tolist() == pytest.approx(callback.gapa(X).std[:, 0].tolist())

    # An earlier release left the calibration in the working folder.
    with bucket.open(callback.path) as source, open(Path(callback.path).name, "wb") as target:
        shutil.copyfileobj(source, target)
    bucket.rm_file(callback.path)
    make(older := gl.GAPACallback()).predict(Regressor(), loader(X), ckpt_path=path)
    assert_same_prediction(older.predictions, callback.gapa(X))


def test_a_failed_remote_write_leaves_the_earlier_file(bucket):
    bucket.pipe("/bucket/file", b"old")
    with pytest.raises(KeyError), atomic_write("memory://bucket/file") as scratch:
        scratch.write_text("half")
        raise KeyError
    assert bucket.cat("/bucket/file") == b"old"


def test_an_unknown_protocol_is_no_local_folder():
    with pytest.raises(gl.GAPAError, match="fsspec cannot reach"):
        write_torch_file("unheard-of://bucket/file.pt", {})
    assert not os.listdir()
