"""Arrival delays of US flights in 2008: the benchmark of Hensman, Fusi and Lawrence (2013)."""

from pathlib import Path
from typing import ClassVar

from gapa_lightning.datamodules import columns
from gapa_lightning.datamodules.base import FileDataModule, Splits, split_rows
from gapa_lightning.datamodules.download import Source
from gapa_lightning.errors import GAPAError

INPUTS = ("Month", "DayofMonth", "DayOfWeek", "plane_age", "AirTime", "Distance", "ArrTime", "DepTime")
TARGET = "ArrDelay"


class AirlineDataModule(FileDataModule):
    """Arrival delay in minutes from 8 inputs, for 800,000 flights split in file order.

    Args:
        path: A CSV or Parquet file to read instead of the one in `data_dir`.
        data_dir: Where data is found or downloaded. By default GAPA_DATA_DIR, then the user's cache folder.
        batch_size: Rows in a training batch.

    Example:
        >>> from gapa_lightning.datamodules import AirlineDataModule
        >>> x, y = next(iter(AirlineDataModule().train_dataloader()))
        >>> x.shape, y.shape
        (torch.Size([256, 8]), torch.Size([256, 1]))
    """

    source = Source(
        "airline/airline.csv",
        "https://github.com/Ludvins/Variational-LLA/raw/898ec63da3c1aa9c79f3c7d9d802453f83f80466/data/airline.csv",
        "9bb7e735c14bad898f06af5bef6baa4f2253b6e43f426d981f95d7f4318aacae",
    )
    feature_names: ClassVar[list[str]] = list(INPUTS)
    sizes = (600_000, 100_000, 100_000)
    _alternative = "airline/airline_2008.parquet"

    def __init__(
        self, *, path: str | Path | None = None, data_dir: str | Path | None = None, batch_size: int = 256
    ) -> None:
        super().__init__(path=path, data_dir=data_dir, batch_size=batch_size)

    def read_splits(self) -> Splits:
        file, rows = self._file(), sum(self.sizes)
        table = columns.select(columns.read_table(file, rows=rows), (*INPUTS, TARGET), file)
        table = columns.finite_numbers(table, file)
        if len(table) < rows:
            raise GAPAError(
                f"{file} has {len(table):,} rows, but the Airline benchmark takes the first {rows:,}. "
                "Supply the whole file."
            )
        for clock in ("ArrTime", "DepTime"):
            table[clock] = columns.minutes_since_midnight(table[clock])
        return split_rows(*columns.to_tensors(table, TARGET), val=self.sizes[1], test=self.sizes[2])
