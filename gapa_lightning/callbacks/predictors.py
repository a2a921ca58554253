"""Where a run's predictions come from: the module itself, or a `GAPACallback` beside it."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from gapa_lightning.callbacks.gapa import GAPACallback
from gapa_lightning.callbacks.units import UNRELATED
from gapa_lightning.compat.lightning import callbacks_of
from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.prediction import Prediction
from gapa_lightning.core.rows import Rows
from gapa_lightning.errors import GAPAError, GAPAWarning
from gapa_lightning.modules.predictor import PredictorModule
from gapa_lightning.observe.loading.reader import RawBatch


def has_error_bars(callbacks: Iterable[Callback], pl_module: LightningModule) -> bool:
    return isinstance(pl_module, PredictorModule) or any(isinstance(c, GAPACallback) for c in callbacks)


def check_error_bars(trainer: Trainer, pl_module: LightningModule) -> None:
    if not has_error_bars(callbacks_of(trainer), pl_module):
        raise GAPAError(
            f"{type(pl_module).__name__} has no error bars. Fit it with GAPACallback, and keep the callback."
        )


def tested_rows(
    trainer: Trainer, pl_module: LightningModule, batch: RawBatch
) -> tuple[Callable[..., Prediction], list[Rows]]:
    """What gives the error bars, and the rows of the test step that has just run."""
    check_error_bars(trainer, pl_module)
    if isinstance(pl_module, PredictorModule):
        return getattr(pl_module, "gapa", pl_module), pl_module._splitter.test(batch)
    watched = _gapa_callback(trainer)._watched
    return watched.gapa, watched.rows


def tested_batch(
    trainer: Trainer, pl_module: LightningModule, outputs: Any
) -> tuple[Prediction, Tensor] | None:
    """The prediction and the target of the test step that has just returned `outputs`, if it had any."""
    if isinstance(pl_module, PredictorModule):
        return outputs and (outputs["prediction"], outputs["target"])
    return _gapa_callback(trainer)._watched.tested


def predicted_batch(trainer: Trainer, pl_module: LightningModule, batch: RawBatch) -> Prediction:
    """The prediction for the batch of the predict step that has just run."""
    check_error_bars(trainer, pl_module)
    if isinstance(pl_module, PredictorModule):
        return pl_module._predict(pl_module._splitter.inputs(batch, predicting=True))
    returned = _gapa_callback(trainer)._watched.predicted
    if returned.described is None or len(returned.described.mean) != len(returned.base.mean):
        warnings.warn(UNRELATED, GAPAWarning, stacklevel=2)
        return returned.base
    return returned.described


def calibration_of(trainer: Trainer, pl_module: LightningModule) -> Calibration | None:
    if isinstance(pl_module, PredictorModule):
        return pl_module._calibrated._request().earlier
    return _gapa_callback(trainer).gapa._request().earlier


def _gapa_callback(trainer: Trainer) -> GAPACallback:
    """Of several it is the first."""
    return next(c for c in callbacks_of(trainer) if isinstance(c, GAPACallback))
