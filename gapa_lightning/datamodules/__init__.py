"""Data sets that yield raw `(x, y)` batches, with `y` shaped `(batch, 1)`, or `(batch,)` for classes."""

from gapa_lightning.datamodules.airline import AirlineDataModule
from gapa_lightning.datamodules.flights import FlightsDataModule
from gapa_lightning.datamodules.mnist import FashionMNISTDataModule, MNISTDataModule
from gapa_lightning.datamodules.table import TableDataModule
from gapa_lightning.datamodules.taxi import TaxiDataModule
from gapa_lightning.datamodules.toy import ToyDataModule
from gapa_lightning.datamodules.year import YearDataModule

__all__ = [
    "AirlineDataModule",
    "FashionMNISTDataModule",
    "FlightsDataModule",
    "MNISTDataModule",
    "TableDataModule",
    "TaxiDataModule",
    "ToyDataModule",
    "YearDataModule",
]
