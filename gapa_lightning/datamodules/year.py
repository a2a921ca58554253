"""Release years of songs: YearPredictionMSD, from the Million Song Dataset."""

from typing import ClassVar

from gapa_lightning.datamodules.base import FileDataModule, Splits, split_rows
from gapa_lightning.datamodules.columns import finite_numbers, read_table, to_tensors
from gapa_lightning.datamodules.download import Source
from gapa_lightning.errors import GAPAError

COLUMNS = 91


class YearDataModule(FileDataModule):
    """A song's release year from 90 audio features, for 515,345 songs split in file order.

    Args:
        sample: Read a sample of any length and split it 80 / 10 / 10. Its figures are not the benchmark's.
        path: A text or zip file to read instead of the one in `data_dir`.
        data_dir: Where data is found or downloaded. By default GAPA_DATA_DIR, then the user's cache folder.
        batch_size: Rows in a training batch.

    Example:
        >>> from gapa_lightning.datamodules import YearDataModule
        >>> x, y = next(iter(YearDataModule(sample=True).train_dataloader()))
        >>> x.shape, y.shape
        (torch.Size([256, 90]), torch.Size([256, 1]))
    """

    source = Source(
        "year/yearpredictionmsd.zip",
        "https://archive.ics.uci.edu/static/public/203/yearpredictionmsd.zip",
        "06f801af323bb7798e800583acce4ea1ed2697ac12c23f4424aea0a7a3d09e11",
    )
    feature_names: ClassVar[list[str]] = [
        f"timbre {kind} {n + 1}" for kind, count in (("mean", 12), ("covariance", 78)) for n in range(count)
    ]
    sizes = (400_000, 63_715, 51_630)
    _sample_name, _alternative = "year/YearPredictionMSD_sample.txt", "year/YearPredictionMSD.txt"

    def read_splits(self) -> Splits:
        file = self._file()
        table = read_table(file, header=False)
        if table.shape[1] != COLUMNS:
            raise GAPAError(
                f"{file} has {table.shape[1]} columns, not {COLUMNS}. Supply lines that hold the year and "
                "then 90 features, separated by commas, with no header."
            )
        # Errors count columns from one, as they do rows.
        x, y = to_tensors(finite_numbers(table.set_axis(range(1, COLUMNS + 1), axis=1), file), target=1)
        if self.sample:
            return split_rows(x, y, val=len(x) // 10, test=len(x) // 10)
        if len(x) != sum(self.sizes):
            raise GAPAError(
                f"{file} has {len(x):,} rows, but the Year benchmark has {sum(self.sizes):,}. Supply the "
                "whole file, or pass sample=True to split this one 80 / 10 / 10."
            )
        return split_rows(x, y, val=self.sizes[1], test=self.sizes[2])
