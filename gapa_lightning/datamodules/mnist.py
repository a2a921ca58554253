"""Grey images of 28 × 28 pixels in ten classes: MNIST's digits and Fashion-MNIST's clothes."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gapa_lightning.datamodules.base import Pair, SplitDataModule, Splits
from gapa_lightning.datamodules.download import Source, fetch
from gapa_lightning.errors import GAPAError, check_positive

CLASSES = 10
FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


def _sources(folder: str, address: str, *md5: str) -> list[Source]:
    pairs = zip(FILES, md5, strict=True)
    return [Source(f"{folder}/raw/{name}", address + name, checksum, "md5") for name, checksum in pairs]


class MNISTDataModule(SplitDataModule):
    """Images `(batch, 1, 28, 28)` with values from 0 to 1, and int64 labels `(batch,)`.

    The last 5,000 of the 60,000 training images are the validation split.

    Args:
        train_size: Train on this many images instead of all 55,000.
        balanced: Whether `train_size` takes the first tenth from each class, or simply the first images.
        path: A folder that holds the four files, to read instead of the one in `data_dir`.
        data_dir: Where data is found or downloaded. By default GAPA_DATA_DIR, then the user's cache folder.
        batch_size: Images in a training batch.

    Example:
        >>> from gapa_lightning.datamodules import MNISTDataModule
        >>> x, y = next(iter(MNISTDataModule(train_size=1000).train_dataloader()))
        >>> x.shape, y.shape
        (torch.Size([256, 1, 28, 28]), torch.Size([256]))
    """

    sources = _sources(
        "MNIST",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    )
    val_size = 5000
    feature_names: ClassVar[list[str]] = [
        f"pixel {row},{column}" for row in range(28) for column in range(28)
    ]

    def __init__(
        self,
        *,
        train_size: int | None = None,
        balanced: bool = True,
        path: str | Path | None = None,
        data_dir: str | Path | None = None,
        batch_size: int = 256,
    ) -> None:
        super().__init__(batch_size=batch_size)
        check_positive(train_size=train_size)
        if train_size is not None and balanced and train_size % CLASSES:
            raise GAPAError(
                f"{train_size} images cannot be shared equally between {CLASSES} classes. Pass a multiple "
                f"of {CLASSES} as train_size, or balanced=False."
            )
        self.train_size, self.balanced, self.path, self.data_dir = train_size, balanced, path, data_dir

    def prepare_data(self) -> None:
        self._files()

    def read_splits(self) -> Splits:
        files = self._files()
        x, y = _read_pair(*files[:2])
        if len(x) <= self.val_size:
            raise GAPAError(
                f"{files[0]} has {len(x):,} images, and validation alone takes {self.val_size:,}. "
                "Supply the whole file."
            )
        train = self._training_rows(y[: -self.val_size])
        splits = {
            "train": (x[train], y[train]),
            "val": (x[-self.val_size :], y[-self.val_size :]),
            "test": _read_pair(*files[2:]),
        }
        return {name: (images.float().div_(255), labels) for name, (images, labels) in splits.items()}

    def _training_rows(self, labels: Tensor) -> Tensor:
        size = self.train_size or len(labels)
        if size > len(labels):
            raise GAPAError(f"train_size is {size:,}, but there are {len(labels):,} images. Ask for fewer.")
        if self.train_size is None or not self.balanced:
            return torch.arange(size)
        members = [(labels == label).nonzero()[:, 0] for label in range(CLASSES)]
        if (fewest := min(map(len, members))) < size // CLASSES:
            raise GAPAError(
                f"The rarest class has {fewest:,} images, so a balanced subset has at most "
                f"{fewest * CLASSES:,}. Ask for fewer, or pass balanced=False to take the first {size:,}."
            )
        return torch.cat([rows[: size // CLASSES] for rows in members]).sort().values

    def _files(self) -> list[Path]:
        if self.path is None:
            return [fetch(s, self.data_dir, alternative=s.name.removesuffix(".gz")) for s in self.sources]
        return [_in_folder(Path(self.path).expanduser(), name) for name in FILES]


class FashionMNISTDataModule(MNISTDataModule):
    """Zalando's images of clothes, with MNIST's shapes, splits and options.

    Args:
        train_size: Train on this many images instead of all 55,000.
        balanced: Whether `train_size` takes the first tenth from each class, or simply the first images.
        path: A folder that holds the four files, to read instead of the one in `data_dir`.
        data_dir: Where data is found or downloaded. By default GAPA_DATA_DIR, then the user's cache folder.
        batch_size: Images in a training batch.

    Example:
        >>> from gapa_lightning.datamodules import FashionMNISTDataModule
        >>> data = FashionMNISTDataModule(train_size=1000)  # downloaded when it is first read
        >>> data.train_size, data.val_size
        (1000, 5000)
    """

    sources = _sources(
        "FashionMNIST",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    )


def _in_folder(folder: Path, name: str) -> Path:
    for file in (folder / name, folder / name.removesuffix(".gz")):
        if file.is_file():
            return file
    raise GAPAError(f"There is no {name} in {folder}. Pass as `path` the folder that holds the four files.")


def _read_pair(images: Path, labels: Path) -> Pair:
    x, y = _read_idx(images, axes=3), _read_idx(labels, axes=1)
    if len(x) != len(y) or (y >= CLASSES).any():
        raise GAPAError(
            f"{labels} does not hold one label from 0 to {CLASSES - 1} for each of the {len(x):,} images in "
            f"{images.name}. Supply files of the same data set."
        )
    return x[:, None], y.long()


def _read_idx(file: Path, axes: int) -> Tensor:
    """An IDX file of bytes: a four-byte type, the size of each axis, then the values."""
    damaged = GAPAError(f"{file} is cut short, damaged or not in MNIST's format. Delete or replace it.")
    content = file.read_bytes()
    try:
        # Browsers unpack a download and keep its name, so the name does not tell.
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        kind, *shape = struct.unpack_from(f">{1 + axes}I", content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise damaged from error
    values = np.frombuffer(content, np.uint8, offset=4 * (1 + axes))
    if kind != 0x800 + axes or len(values) != math.prod(shape):
        raise damaged
    return torch.tensor(values).reshape(shape)
