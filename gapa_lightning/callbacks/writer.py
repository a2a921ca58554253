"""Writing predictions to a file as they come, one row for each example, in order."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from gapa_lightning.callbacks.columns import TableWriter, check_format, prediction_table
from gapa_lightning.callbacks.predictors import has_error_bars, predicted_batch
from gapa_lightning.compat.lightning import callbacks_of
from gapa_lightning.compat.twins import EitherCallback
from gapa_lightning.core.prediction import Prediction
from gapa_lightning.core.prediction.columns import Levels, listed_levels
from gapa_lightning.datamodules.table import TableDataModule
from gapa_lightning.datamodules.tables.datasets import NewRows, OwnRows
from gapa_lightning.errors import GAPAError
from gapa_lightning.modules.trainer_data import flattened, ranks_of
from gapa_lightning.observe.loading.reader import RawBatch
from gapa_lightning.storage.files import StrPath
from gapa_lightning.storage.locations import file_system, inside, location


class PredictionWriter(EitherCallback):
    """Writes a `predict` run to CSV or Parquet. An earlier file stays until the new one is complete.

    Args:
        path: The `.csv` or `.parquet` file to write. By default `predictions.csv` in the log folder.
        level: The probability of the intervals and prediction sets, or a list of several.
        conformal: Size the intervals on the reserved validation rows, as the sets always are.
        risk: For classes, add the column `accepted` from `prediction.accept(risk)`.

    Example:
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> from lightning.pytorch import Trainer
        >>> quiet = dict(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
        >>> from pathlib import Path
        >>> from gapa_lightning.callbacks import PredictionWriter
        >>> callbacks = [gl.GAPACallback(), PredictionWriter("out.csv")]
        >>> trainer = Trainer(max_epochs=2, callbacks=callbacks, **quiet)
        >>> model, data = gl.BackboneModule(), ToyDataModule()
        >>> trainer.fit(model, data)
        >>> _ = trainer.predict(model, data)
        >>> print(Path("out.csv").read_text().splitlines()[0])
        "mean","expected","std","lower","upper","novelty"
    """

    # A release's pickle has neither.
    _risk: float | None = None
    _file: TableWriter | None = None

    def __init__(
        self,
        path: StrPath | None = None,
        *,
        level: Levels = 0.9,
        conformal: bool = False,
        risk: float | None = None,
    ) -> None:
        listed_levels(level)
        check_format(path or "predictions.csv")
        self._path, self._level, self._conformal = path, level, conformal
        self._risk = risk

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "predict":
            return
        self._target = location(self._path or inside(trainer.log_dir or ".", "predictions.csv"))
        # A URL that fsspec cannot serve fails now, and not after the last batch.
        file_system(self._target)
        data = getattr(trainer, "datamodule", None)
        for path in data.paths.values() if isinstance(data, TableDataModule) else ():
            if isinstance(path, str) and Path(path).expanduser().resolve() == Path(self._target).resolve():
                raise GAPAError(f"The predictions would replace the table {path}. Name another file.")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loaders = flattened(trainer.predict_dataloaders)
        self._from_table = isinstance(getattr(loaders[0], "dataset", None), NewRows)
        stream = trainer.num_predict_batches[0] == float("inf") and not self._from_table
        if trainer.world_size > 1 and (len(loaders) > 1 or stream):
            raise GAPAError("Several ranks cannot keep a stream or several loaders in order. Use one device.")
        self._file = TableWriter(self._target)

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        is_plain = isinstance(outputs, Tensor) and not has_error_bars(callbacks_of(trainer), pl_module)
        if not (isinstance(outputs, Prediction) or is_plain):
            outputs = predicted_batch(trainer, pl_module, RawBatch(batch, dataloader_idx, batch_idx))
        own = batch[-1] if isinstance(batch, tuple | list) and isinstance(batch[-1], OwnRows) else None
        table = prediction_table(outputs, own, level=self._level, conformal=self._conformal, risk=self._risk)
        self._exchange(trainer, table)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A rank that had a batch fewer still has to take part in the others' last exchange.
        while self._on_idle_batch(trainer):
            pass
        assert self._file is not None
        self._file.close()
        rank_zero_info(f"Wrote {self._file.rows:,} rows of predictions to {self._target}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._file is not None:
            self._file.close(exception)

    def _on_idle_batch(self, trainer: Trainer) -> bool:
        """Take part in an exchange with no rows of this rank's. False if no rank had any."""
        return self._exchange(trainer, None)

    def _exchange(self, trainer: Trainer, table: pa.Table | None) -> bool:
        if table is not None and trainer.world_size > 1:
            # A pickled slice would carry the whole chunk along.
            table = table.take(np.arange(len(table)))
        tables = [part for part in ranks_of(trainer).gather(lambda: table) if part is not None]
        if tables and trainer.is_global_zero and self._file is not None:
            rows = pa.concat_tables(tables)
            if not self._from_table:
                # The sampler deals rows out in turn, and a stable sort on each rank's numbering undoes that.
                rows = rows.take(np.concatenate([np.arange(len(t)) for t in tables]).argsort(kind="stable"))
            self._file.write(rows)
        return bool(tables)
