"""Prices of New York yellow-taxi trips, from the Taxi and Limousine Commission's records."""

from pathlib import Path
from typing import ClassVar

import pandas as pd

from gapa_lightning.datamodules.base import FileDataModule, Splits, split_rows
from gapa_lightning.datamodules.columns import finite_numbers, read_table, select, to_tensors
from gapa_lightning.datamodules.download import Source
from gapa_lightning.errors import GAPAError

TIMES = ("tpep_pickup_datetime", "tpep_dropoff_datetime")
TRIP = ("PULocationID", "DOLocationID", "trip_distance")
INPUTS = ("time_of_day", "day_of_week", "day_of_month", "month", *TRIP, "duration")
TARGET = "total_amount"


class TaxiDataModule(FileDataModule):
    """A trip's price in dollars from 8 inputs, for January 2023, split 80 / 10 / 10 in file order.

    Args:
        sample: Read a sample of 2018 to 2020, drop its recording errors and shuffle it. Its figures are
            not the benchmark's.
        path: A Parquet file of yellow-taxi trips to read instead of the one in `data_dir`.
        data_dir: Where data is found or downloaded. By default GAPA_DATA_DIR, then the user's cache folder.
        batch_size: Rows in a training batch.

    Example:
        >>> from gapa_lightning.datamodules import TaxiDataModule
        >>> x, y = next(iter(TaxiDataModule(sample=True).train_dataloader()))
        >>> x.shape, y.shape
        (torch.Size([256, 8]), torch.Size([256, 1]))
    """

    source = Source(
        "taxi/yellow_tripdata_2023-01.parquet",
        "https://d37ci6vzurychx.cloudfront.net/trip-data/yellow_tripdata_2023-01.parquet",
        "32df6f67578fa86c484a6b5ef23a5281992ff085521082340b0f9e5889e9a572",
    )
    feature_names: ClassVar[list[str]] = list(INPUTS)
    _sample_name = "taxi/yellow_tripdata_2018-2020_sample.parquet"

    def read_splits(self) -> Splits:
        trips = _read_trips(self._file())
        trips = trips[trips["duration"].between(10, 5 * 3600)]
        if self.sample:
            trips = trips[(trips[TARGET] < 1000) & (trips["trip_distance"] < 200)]
        # In file order, the sample's test rows would all be from late 2020.
        seed = 0 if self.sample else None
        return split_rows(*to_tensors(trips, TARGET), val=len(trips) // 10, test=len(trips) // 10, seed=seed)


def _read_trips(file: Path) -> pd.DataFrame:
    """The benchmark's inputs, in its order, and the target."""
    table = select(read_table(file), (*TIMES, *TRIP, TARGET), file)
    for name in TIMES:
        if not pd.api.types.is_datetime64_any_dtype(table[name]):
            raise GAPAError(
                f"In {file}, column {name} does not hold timestamps. Supply a Parquet file in the "
                "Commission's format."
            )
        if (missing := table[name].isna()).any():
            raise GAPAError(
                f"In {file}, column {name} of data row {missing.argmax() + 1} is empty. Correct or remove "
                f"such rows: the file has {missing.sum():,}."
            )
    pickup, dropoff = (table[name] for name in TIMES)
    numbers = finite_numbers(table[[*TRIP, TARGET]], file)
    return pd.DataFrame(
        {
            "time_of_day": (pickup - pickup.dt.normalize()).dt.total_seconds(),
            "day_of_week": pickup.dt.dayofweek,
            "day_of_month": pickup.dt.day,
            "month": pickup.dt.month,
            **{name: numbers[name] for name in TRIP},
            "duration": (dropoff - pickup).dt.total_seconds(),
            TARGET: numbers[TARGET],
        },
        columns=[*INPUTS, TARGET],
    )
