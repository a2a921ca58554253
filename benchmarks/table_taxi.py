"""The Taxi sample as a plain table, recording errors and all, with its extreme rows set aside and kept.

python -m benchmarks.table_taxi [--steps 3000]
"""

import argparse
import tempfile

from lightning.pytorch import Trainer, seed_everything

import gapa_lightning as gl
from benchmarks.table_scaling import QUIET
from gapa_lightning.callbacks import ReportWriter
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.datamodules.download import sample_file

SCORES = ("rmse", "gapa_coverage90", "gapa_width90", "gapa_width90_constant", "gapa_nll", "gapa_nll_constant")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    steps = parser.parse_args().steps
    path = sample_file("taxi/yellow_tripdata_2018-2020_sample.parquet", None)
    for keep in (False, True):
        seed_everything(0)
        model = gl.BackboneModule(recipe="plain", steps=steps)
        data = TableDataModule(path, target="total_amount", keep_extremes=keep)
        with tempfile.TemporaryDirectory() as folder:
            callbacks = [gl.GAPACallback(), ReportWriter(f"runs/taxi_keep_extremes_{keep}.html")]
            trainer = Trainer(default_root_dir=folder, callbacks=callbacks, **QUIET)
            trainer.fit(model, data)
            scores = trainer.test(model, data, verbose=False)[0]
        print(f"keep_extremes={keep}:", ", ".join(f"{name} {scores[f'test_{name}']:.4g}" for name in SCORES))


if __name__ == "__main__":
    main()
