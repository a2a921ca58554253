"""What the data sets share: three splits held in memory, and loaders over them."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from gapa_lightning.compat.twins import EitherDataModule
from gapa_lightning.datamodules.download import Source, fetch, local_file, sample_file
from gapa_lightning.errors import GAPAError, check_positive
from gapa_lightning.observe.loading.reader import EVALUATION_BATCH_SIZE, Pair

Splits = dict[str, Pair]


class TensorRows(Dataset[Pair]):
    """Inputs and targets, fetched a batch at a time: collating row by row costs more than an MLP's pass."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> Pair:
        return self.x[index], self.y[index]

    def __getitems__(self, indices: list[int]) -> Pair:
        # numpy converts a list of integers several times as fast as torch does.
        index = torch.from_numpy(np.array(indices, dtype=np.int64))
        return self.x.index_select(0, index), self.y.index_select(0, index)


# Its name in pickles of the first release.
Rows = TensorRows


def already_collated(batch: Any) -> Any:
    return batch


def split_rows(x: Tensor, y: Tensor, *, val: int, test: int, seed: int | None = None) -> Splits:
    """Training rows first, then `val` and `test` rows: in order, or shuffled where there is a seed."""
    train = len(x) - val - test
    if min(train, val, test) < 1:
        raise GAPAError(
            f"There are {len(x)} usable rows, too few for training, validation and test splits. "
            "Use a larger file."
        )
    if seed is not None:
        # numpy promises that this generator's stream never changes, so neither do the splits.
        order = torch.from_numpy(np.random.RandomState(seed).permutation(len(x)))
        x, y = x[order], y[order]
    sizes = [train, val, test]
    return dict(zip(("train", "val", "test"), zip(x.split(sizes), y.split(sizes), strict=True), strict=True))


class SplitDataModule(EitherDataModule, ABC):
    """After `setup`, `splits["train"]`, `splits["val"]` and `splits["test"]` are each a pair `(x, y)`.

    `feature_names` has a name for each entry of a flattened row of `x`.
    """

    def __init__(self, *, batch_size: int) -> None:
        super().__init__()
        check_positive(batch_size=batch_size)
        self.batch_size = batch_size
        self.splits: Splits = {}

    @abstractmethod
    def read_splits(self) -> Splits:
        """Read the data. Every rank must get the same rows in the same order."""

    def setup(self, stage: str | None = None) -> None:
        if not self.splits:
            self.splits = self.read_splits()

    def train_dataloader(self) -> DataLoader[Pair]:
        return self._loader("train", self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[Pair]:
        return self._loader("val", EVALUATION_BATCH_SIZE)

    def test_dataloader(self) -> DataLoader[Pair]:
        return self._loader("test", EVALUATION_BATCH_SIZE)

    def predict_dataloader(self) -> DataLoader[Pair]:
        return self.test_dataloader()

    def _loader(self, split: str, batch_size: int, shuffle: bool = False) -> DataLoader[Pair]:
        # Outside a Trainer, as with gl.fit, nobody else calls setup.
        self.setup()
        rows = TensorRows(*self.splits[split])
        return DataLoader(rows, batch_size=batch_size, shuffle=shuffle, collate_fn=already_collated)


class FileDataModule(SplitDataModule):
    """A data set in one file: the user's `path`, its sample, or the download of `source`."""

    source: Source
    # Places under the data folder: of a sample, and of another form of the source that spares its download.
    _sample_name = _alternative = ""

    def __init__(
        self,
        *,
        sample: bool = False,
        path: str | Path | None = None,
        data_dir: str | Path | None = None,
        batch_size: int = 256,
    ) -> None:
        super().__init__(batch_size=batch_size)
        self.sample, self.path, self.data_dir = sample, path, data_dir

    def prepare_data(self) -> None:
        self._file()

    def _file(self) -> Path:
        if self.path is not None:
            return local_file(self.path)
        if self.sample:
            return sample_file(self._sample_name, self.data_dir)
        return fetch(self.source, self.data_dir, alternative=self._alternative)
