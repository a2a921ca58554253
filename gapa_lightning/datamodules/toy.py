"""A noisy curve with a gap in its inputs, to see what error bars do where there is no data."""

from typing import ClassVar

import torch

from gapa_lightning.datamodules.base import SplitDataModule, Splits, split_rows


class ToyDataModule(SplitDataModule):
    """`y = sin(2x) + 0.3x` plus Gaussian noise of 0.1, with `x` uniform over `bounds` but for the `gap`.

    There are 1,000 training, 500 validation and 500 test rows.

    Args:
        seed: The random seed that chooses the rows.
        batch_size: Rows in a training batch.

    Example:
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> x, y = next(iter(ToyDataModule().train_dataloader()))
        >>> x.shape, y.shape
        (torch.Size([256, 1]), torch.Size([256, 1]))
    """

    bounds = (-3.0, 3.0)
    gap = (-1.0, 1.0)
    feature_names: ClassVar[list[str]] = ["x"]

    def __init__(self, *, seed: int = 0, batch_size: int = 256) -> None:
        super().__init__(batch_size=batch_size)
        self.seed = seed

    def read_splits(self) -> Splits:
        generator = torch.Generator().manual_seed(self.seed)
        width = self.gap[1] - self.gap[0]
        x = torch.empty(2000, 1, dtype=torch.float32)
        x.uniform_(self.bounds[0], self.bounds[1] - width, generator=generator)
        x = torch.where(x > self.gap[0], x + width, x)
        noise = torch.empty_like(x).normal_(std=0.1, generator=generator)
        return split_rows(x, torch.sin(2 * x) + 0.3 * x + noise, val=500, test=500)
