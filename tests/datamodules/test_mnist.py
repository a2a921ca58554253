import gzip
import hashlib
import os
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch

from gapa_lightning.datamodules import FashionMNISTDataModule, MNISTDataModule
from gapa_lightning.datamodules.download import Source
from gapa_lightning.datamodules.mnist import FILES
from gapa_lightning.errors import GAPAError

LABELS = [3, 3, 3, *range(10), *range(10), 7, 7, 7, 7, 7]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Every pixel of image `i` is `i`. The last five training images are the validation split."""
    monkeypatch.setattr(MNISTDataModule, "val_size", 5)
    folder = tmp_path / "FashionMNIST" / "raw"
    folder.mkdir(parents=True)
    for names, labels in [(FILES[:2], LABELS), (FILES[2:], [1, 2])]:
        images = struct.pack(">4I", 2051, len(labels), 28, 28) + bytes(sorted([*range(len(labels))] * 784))
        (folder / names[0]).write_bytes(gzip.compress(images))
        (folder / names[1]).write_bytes(gzip.compress(struct.pack(">2I", 2049, len(labels)) + bytes(labels)))
    return folder


def numbers(pair):
    return (pair[0][:, 0, 0, 0] * 255).round().tolist()


def test_images_are_floats_and_the_last_are_for_validation(folder, tmp_path):
    data = FashionMNISTDataModule(data_dir=tmp_path)
    x, y = next(iter(data.test_dataloader()))
    assert (x.shape, x.dtype, y.tolist(), y.dtype) == ((2, 1, 28, 28), torch.float32, [1, 2], torch.int64)
    assert (len(data.feature_names), data.feature_names[30]) == (784, "pixel 1,2")
    assert numbers(data.splits["train"]) == [*range(23)] and numbers(data.splits["val"]) == [*range(23, 28)]


def test_a_subset_takes_the_first_of_each_class_or_simply_the_first(folder):
    balanced = MNISTDataModule(path=folder, train_size=10).read_splits()["train"]
    assert numbers(balanced) == [0, 3, 4, 5, *range(7, 13)] and sorted(balanced[1].tolist()) == [*range(10)]
    assert numbers(MNISTDataModule(path=folder, train_size=3, balanced=False).read_splits()["train"]) == [
        0,
        1,
        2,
    ]


def test_unpacked_files_are_read(folder):
    for file in list(folder.iterdir()):
        file.with_suffix("").write_bytes(gzip.decompress(file.read_bytes()))
        file.unlink()
    assert MNISTDataModule(path=folder).read_splits()["train"][1].tolist() == LABELS[:23]


@pytest.mark.parametrize(("size", "message"), [(0, "positive"), (15, "multiple of 10"), (30, "there are 23")])
def test_an_impossible_size_is_refused(folder, size, message):
    with pytest.raises(GAPAError, match=message):
        MNISTDataModule(path=folder, train_size=size).setup()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda read: read(1)[:-9], "cut short"),
        (lambda read: b"<html>Not found</html>", "not in MNIST's format"),
        (lambda read: read(0), "not in MNIST's format"),
        (lambda read: read(3), "one label from 0 to 9 for each of the 28"),
    ],
)
def test_a_wrong_file_is_named(folder, content, message):
    (folder / FILES[1]).write_bytes(content(lambda number: (folder / FILES[number]).read_bytes()))
    with pytest.raises(GAPAError, match=f"{FILES[1]}.*{message}"):
        MNISTDataModule(path=folder).setup()


def test_downloads_are_checked_by_md5(folder, tmp_path):
    os.environ["no_proxy"] = "127.0.0.1"
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        data, address = MNISTDataModule(data_dir=tmp_path / "new"), f"http://127.0.0.1:{server.server_port}/"
        sums = {name: hashlib.md5((folder / name).read_bytes()).hexdigest() for name in FILES}
        data.sources = [Source(name, address + name, "0", "md5") for name in FILES]
        with pytest.raises(GAPAError, match="md5 checksum"):
            data.prepare_data()
        data.sources = [Source(name, address + name, sums[name], "md5") for name in FILES]
        data.prepare_data()
        server.shutdown()
    assert data.read_splits()["test"][1].tolist() == [1, 2]


def test_mnist_has_too_few_fives_for_a_balanced_50000(data_dir):
    with pytest.raises(GAPAError, match=r"at most 49,630.*balanced=False"):
        MNISTDataModule(data_dir=data_dir, train_size=50_000).setup()
