"""CPU time of reading a table and of predicting one, for ten times the rows.

python -m benchmarks.table_scaling [--rows 500000 5000000] [--formats csv parquet]
"""

import argparse
import logging
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import Trainer

import gapa_lightning as gl
from gapa_lightning.callbacks import PredictionWriter, ReportWriter
from gapa_lightning.callbacks.columns import WRITERS
from gapa_lightning.datamodules import TableDataModule

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def write_sales(path: Path, rows: int) -> None:
    """A text identifier, a timestamp, two categories, three numbers with gaps, and a price."""
    random, writer = np.random.default_rng(0), None
    for start in range(0, rows, 100_000):
        count = min(100_000, rows - start)
        area, town = random.uniform(30, 200, count).round(1), random.integers(0, 20, count)
        table = pa.table(
            {
                "order": [f"S{number:08d}" for number in range(start, start + count)],
                "sold": np.datetime64("2020-01-01", "s") + random.integers(0, 10**8, count),
                "town": np.array([f"Town {letter}" for letter in "abcdefghijklmnopqrst"])[town],
                "garden": np.array(["yes", "no"])[random.integers(0, 2, count)],
                "area": area,
                "rooms": random.integers(1, 7, count),
                "age": pa.array(random.uniform(0, 90, count).round(2), mask=random.random(count) < 0.05),
                "price": (area * (20 + town) * random.lognormal(0, 0.1, count)).round(2),
            }
        )
        writer = writer or WRITERS[path.suffix](path, table.schema)
        writer.write_table(table)
    writer.close()


def trainer(folder: Path, *callbacks: object) -> Trainer:
    return Trainer(default_root_dir=folder, callbacks=[gl.GAPACallback(), *callbacks], **QUIET)


def fit(folder: Path) -> None:
    """A small network, so that the table's share of the time shows."""
    write_sales(folder / "small.csv", 5000)
    run = trainer(folder)
    run.fit(
        gl.BackboneModule(recipe="plain", width=16, steps=200),
        TableDataModule(folder / "small.csv", target="price"),
    )
    run.save_checkpoint(folder / "checkpoints" / "model.ckpt")


def measure(job: str, path: Path, folder: Path) -> tuple[float, float]:
    """CPU seconds and peak GiB."""
    model, checkpoint = gl.BackboneModule(recipe="plain", width=16), folder / "checkpoints" / "model.ckpt"
    data = TableDataModule(path, target="price", predict_path=path, test_path=path if job == "test" else None)
    start = time.process_time()
    if job == "read":
        data.setup()
    elif job == "test":
        trainer(folder, ReportWriter()).test(model, data, checkpoint, verbose=False)
    else:
        run = trainer(folder, PredictionWriter(folder / f"out{path.suffix}"))
        run.predict(model, data, ckpt_path=checkpoint, return_predictions=False)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def apart(function, *args):
    """In a process of its own, which has its own peak of memory."""
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500_000, 5_000_000])
    parser.add_argument("--formats", nargs="+", default=["csv", "parquet"], choices=["csv", "parquet"])
    parser.add_argument("--jobs", nargs="+", default=["read", "predict"], choices=["read", "test", "predict"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        apart(fit, folder)
        print("| Format | Job | Rows | CPU seconds | Times the line above | Peak GiB |\n" + "|---" * 6 + "|")
        for suffix in options.formats:
            for rows in options.rows:
                apart(write_sales, folder / f"{rows}.{suffix}", rows)
            for job in options.jobs:
                before = None
                for rows in options.rows:
                    seconds, peak = apart(measure, job, folder / f"{rows}.{suffix}", folder)
                    ratio, before = f"{seconds / before:.1f}" if before else "", seconds
                    print(
                        f"| {suffix} | {job} | {rows:,} | {seconds:.1f} | {ratio} | {peak:.1f} |", flush=True
                    )


if __name__ == "__main__":
    main()
