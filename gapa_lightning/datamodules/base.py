"""What the data sets share: three splits held in memory, and loaders over them."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from gapa_lightning.errors import GAPAError

Pair = tuple[Tensor, Tensor]
Splits = dict[str, Pair]

EVALUATION_BATCH_SIZE = 4096


class Rows(Dataset[Pair]):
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


class SplitDataModule(LightningDataModule, ABC):
    """After `setup`, `splits["train"]`, `splits["val"]` and `splits["test"]` are each a pair `(x, y)`."""

    def __init__(self, *, batch_size: int) -> None:
        super().__init__()
        if batch_size < 1:
            raise GAPAError(f"batch_size is {batch_size}. Pass a positive number of rows.")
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
        rows = Rows(*self.splits[split])
        return DataLoader(rows, batch_size=batch_size, shuffle=shuffle, collate_fn=already_collated)
