"""Where a run's predictions come from: the module itself, or a `GAPACallback` beside it."""

from collections.abc import Callable

from lightning.pytorch import LightningModule, Trainer

from gapa_lightning.callbacks.gapa import GAPACallback
from gapa_lightning.errors import GAPAError
from gapa_lightning.modules.predictor import PredictorModule
from gapa_lightning.prediction import Prediction
from gapa_lightning.unpacking import Unpacker


def find_predictor(
    trainer: Trainer, pl_module: LightningModule
) -> tuple[Callable[..., Prediction], Unpacker]:
    if isinstance(pl_module, PredictorModule):
        return getattr(pl_module, "gapa", pl_module), pl_module.unpacker
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, GAPACallback):
            return callback.gapa, Unpacker(pl_module, callback._options.unpack)
    raise GAPAError(
        f"{type(pl_module).__name__} has no error bars. Fit it with GAPACallback, and keep the callback."
    )
