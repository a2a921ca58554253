"""Writing predictions to a file as they come, one row for each example, in order."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from gapa_lightning.callbacks.gapa import GAPACallback
from gapa_lightning.callbacks.source import find_predictor
from gapa_lightning.conformal import check_level
from gapa_lightning.errors import GAPAError
from gapa_lightning.prediction import ClassPrediction, Prediction, RegressionPrediction
from gapa_lightning.storage import StrPath, atomic_write
from gapa_lightning.trainer.data import flattened, ranks_of

WRITERS = {".csv": pyarrow.csv.CSVWriter, ".parquet": pyarrow.parquet.ParquetWriter}


def prediction_table(prediction: Prediction | Tensor, level: float) -> pd.DataFrame:
    fields = {"mean": prediction} if isinstance(prediction, Tensor) else {}
    if isinstance(prediction, RegressionPrediction):
        lower, upper = prediction.interval(level)
        fields = {"mean": prediction.mean, "std": prediction.std, "lower": lower, "upper": upper}
    elif isinstance(prediction, ClassPrediction):
        fields = {"probability": prediction.probs}
    if isinstance(prediction, Prediction) and prediction._novelty is not None:
        fields["novelty"] = prediction.novelty
    columns: dict[str, Any] = {}
    for name, values in fields.items():
        values = torch.atleast_1d(values).to("cpu", torch.promote_types(values.dtype, torch.float32))
        parts = values.reshape(len(values), -1).unbind(1)
        columns |= {name if len(parts) == 1 else f"{name}_{i}": part.numpy() for i, part in enumerate(parts)}
    return pd.DataFrame(columns)


class PredictionWriter(Callback):
    """Writes a `predict` run to CSV or Parquet. An earlier file stays until the new one is complete.

    Args:
        path: By default `predictions.csv` in the log folder.
        level: The probability of the intervals.
    """

    def __init__(self, path: StrPath | None = None, *, level: float = 0.9) -> None:
        check_level(level)
        if path is not None and Path(path).suffix.lower() not in WRITERS:
            raise GAPAError(f"The format of {path} is unknown. End its name with .csv or .parquet.")
        self._path, self._level = path, level
        self._files = ExitStack()
        self._writer: Any = None

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._target = Path(self._path or Path(trainer.log_dir or ".") / "predictions.csv")
        loaders = flattened(trainer.predict_dataloaders)
        if trainer.world_size > 1 and (len(loaders) > 1 or trainer.num_predict_batches[0] == float("inf")):
            raise GAPAError(
                "Several ranks cannot keep a stream, or several loaders, in order. Use one device."
            )

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        has_gapa = any(isinstance(callback, GAPACallback) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        if not isinstance(outputs, Prediction) and (has_gapa or not isinstance(outputs, Tensor)):
            predictor, unpacker = find_predictor(trainer, pl_module)
            inputs = unpacker.inputs(batch)
            outputs = predictor(*inputs.args, **inputs.kwargs)
        self._exchange(trainer, prediction_table(outputs, self._level))

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A rank that had a batch fewer still has to take part in the others' last exchange.
        while self._exchange(trainer, None):
            pass
        self._writer = None
        self._files.close()
        rank_zero_info(f"Wrote the predictions to {self._target}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._writer = None
        self._files.__exit__(type(exception), exception, exception.__traceback__)

    def _exchange(self, trainer: Trainer, table: pd.DataFrame | None) -> bool:
        tables = [part for part in ranks_of(trainer).gather(lambda: table) if part is not None]
        if tables and trainer.is_global_zero:
            # The sampler deals rows out in turn, and a stable sort on each rank's own numbering undoes that.
            rows = pa.Table.from_pandas(pd.concat(tables).sort_index(kind="stable"), preserve_index=False)
            if self._writer is None:
                scratch = self._files.enter_context(atomic_write(self._target))
                self._writer = self._files.enter_context(
                    WRITERS[self._target.suffix.lower()](scratch, rows.schema)
                )
            self._writer.write_table(rows)
        return bool(tables)
