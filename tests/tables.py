"""A small table of houses, and runs on it that the tests of tables, predictions and reports share."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

import gapa_lightning as gl
from gapa_lightning.datamodules import TableDataModule
from tests.support import trainer

TOWNS = {"Oslo": 40, "Zürich": 60, "New York": 50}


def houses(rows=100, seed=0):
    random = np.random.default_rng(seed)
    town, area = random.choice(list(TOWNS), rows), random.uniform(30, 200, rows).round(1)
    return pd.DataFrame(
        {
            "id": np.arange(1, rows + 1),
            "sold": np.datetime64("2021-01-01") + random.integers(0, 1000, rows),
            "town": town,
            "area": area,
            "rooms": random.integers(1, 6, rows),
            "price": (area * [TOWNS[name] for name in town] + random.normal(0, 100, rows)).round(2),
        }
    )


def saved(table, path="houses.csv", **options):
    writers = {".parquet": table.to_parquet, ".xlsx": table.to_excel}
    writers.get(Path(path).suffix, table.to_csv)(path, index=False, **options)
    return path


def written(text, name="other.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def changed(column, row, value, table=None):
    """`row` is as a spreadsheet shows it."""
    table = (houses() if table is None else table).astype({column: object})
    table.loc[row - 2, column] = value
    return table


def tensors(loader):
    return loader.dataset.__getitems__(list(range(len(loader.dataset))))


def all_rows(data):
    """`(x, y)` of the three splits, which are the file's rows in order where `split="order"`."""
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    return tuple(torch.cat(parts) for parts in zip(*map(tensors, loaders), strict=True))


def read(path, **options):
    return all_rows(TableDataModule(path, **{"target": "price", "split": "order", **options}))


def fitted(path, folder=".", **options):
    """The checkpoint of a small network with GAPA-Free beside it, and that GAPA."""
    callback = gl.GAPACallback()
    run = trainer(callbacks=[callback], max_epochs=None, default_root_dir=folder, check_val_every_n_epoch=50)
    model = gl.BackboneModule(recipe="plain", depth=1, width=16, steps=100, learning_rate=0.03)
    run.fit(model, TableDataModule(path, **{"target": "price", **options}))
    return run.checkpoint_callback.best_model_path, callback.gapa


def network():
    return gl.BackboneModule(recipe="plain", depth=1, width=16)
