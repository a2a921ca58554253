"""Where a run's predictions come from: the module itself, or a `GAPACallback` beside it."""

from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from gapa_lightning.calibration.prediction import Prediction
from gapa_lightning.callbacks.gapa import GAPACallback
from gapa_lightning.compat.lightning import callbacks_of
from gapa_lightning.errors import GAPAError
from gapa_lightning.loading.unpacking import Unpacker
from gapa_lightning.modules.predictor import PredictorModule


def has_error_bars(callbacks: Iterable[Callback], pl_module: LightningModule) -> bool:
    return isinstance(pl_module, PredictorModule) or any(isinstance(c, GAPACallback) for c in callbacks)


def check_error_bars(trainer: Trainer, pl_module: LightningModule) -> None:
    if not has_error_bars(callbacks_of(trainer), pl_module):
        raise GAPAError(
            f"{type(pl_module).__name__} has no error bars. Fit it with GAPACallback, and keep the callback."
        )


def find_predictor(
    trainer: Trainer, pl_module: LightningModule
) -> tuple[Callable[..., Prediction], Unpacker]:
    check_error_bars(trainer, pl_module)
    if isinstance(pl_module, PredictorModule):
        return getattr(pl_module, "gapa", pl_module), pl_module.unpacker
    callback = _gapa_callback(trainer)
    return callback.gapa, Unpacker(pl_module, callback._options.unpack)


def tested_batch(trainer: Trainer, pl_module: LightningModule, outputs: Any) -> tuple[Prediction, Tensor]:
    """The prediction and the target of the test step that has just returned `outputs`."""
    if isinstance(pl_module, PredictorModule):
        return outputs["prediction"], outputs["target"]
    tested = _gapa_callback(trainer)._tested
    assert tested is not None
    return tested


def _gapa_callback(trainer: Trainer) -> GAPACallback:
    return next(c for c in callbacks_of(trainer) if isinstance(c, GAPACallback))
