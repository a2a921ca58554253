"""The benchmarks' data sets, and their backbones, which are trained once and kept in `runs/backbones`."""

import logging
import warnings
from pathlib import Path

import pandas as pd
import torch
from lightning.pytorch import Trainer, seed_everything

import gapa_lightning as gl
from gapa_lightning import datamodules
from gapa_lightning.datamodules.base import SplitDataModule, split_rows
from gapa_lightning.datamodules.download import data_folder, sample_file

logging.getLogger("lightning").setLevel(logging.ERROR)
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")

PAPER = {"layers": "first", "noise": "gaussian", "joint": False}
PAPER_RECIPE = {"learning_rate": 0.01, "weight_decay": 0.01, "schedule": "constant"}
CLASSIFIER = {"depth": 2, "activation": "relu", "learning_rate": 1e-3, "steps": 3000}


class Concrete(SplitDataModule):
    def __init__(self, seed):
        super().__init__(batch_size=64)
        self.seed = seed

    def read_splits(self):
        table = pd.read_csv(data_folder(None) / "concrete" / "concrete.csv")
        values = torch.tensor(table.to_numpy(), dtype=torch.float32)
        return split_rows(values[:, :-1], values[:, -1:], val=206, test=206, seed=self.seed)


class Taxi(datamodules.TaxiDataModule):
    """The sample of 2018 to 2020, with trips of January 2025 as its shifted rows."""

    def read_splits(self):
        path = sample_file("taxi/yellow_tripdata_2025-01_sample.parquet", None)
        later = datamodules.TaxiDataModule(sample=True, path=path).read_splits()
        return super().read_splits() | {"shifted": later["train"]}


class ShortTrips(datamodules.TaxiDataModule):
    """Trips of up to 15 minutes. The longer ones among the test rows are its shifted rows."""

    def read_splits(self):
        splits = super().read_splits()
        short = {name: (x[x[:, -1] <= 900], y[x[:, -1] <= 900]) for name, (x, y) in splits.items()}
        x, y = splits["test"]
        return short | {"shifted": (x[x[:, -1] > 900], y[x[:, -1] > 900])}


# A name gives the data and the backbone's arguments for a seed. Only Concrete's split follows the seed.
SETS = {
    "airline": lambda seed: (datamodules.AirlineDataModule(), {}),
    "airline-paper": lambda seed: (datamodules.AirlineDataModule(batch_size=100), PAPER_RECIPE),
    "flights": lambda seed: (datamodules.FlightsDataModule(), {}),
    "taxi-sample": lambda seed: (Taxi(sample=True), {}),
    "taxi-short": lambda seed: (ShortTrips(sample=True), {"steps": 5000}),
    "taxi": lambda seed: (datamodules.TaxiDataModule(), {}),
    "year": lambda seed: (datamodules.YearDataModule(), {}),
    "concrete": lambda seed: (Concrete(seed), {}),
    "mnist": lambda seed: (datamodules.MNISTDataModule(), CLASSIFIER),
    "toy": lambda seed: (datamodules.ToyDataModule(), {}),
}


def quiet_trainer(**options):
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(devices=1, **dict.fromkeys(off, False), **options)


def trained(name, seed=0):
    """The backbone, on the CPU and in eval mode, and its DataModule."""
    data, recipe = SETS[name](seed)
    data.prepare_data()
    data.setup()
    path = Path("runs/backbones") / f"{name}-{seed}.ckpt"
    if not path.is_file():
        seed_everything(seed, verbose=False)
        trainer = quiet_trainer(limit_val_batches=0)
        trainer.fit(gl.BackboneModule(recipe="plain", **recipe), data)
        trainer.save_checkpoint(path, weights_only=True)
    seed_everything(seed, verbose=False)
    return gl.BackboneModule.load_from_checkpoint(path, map_location="cpu").eval(), data
