"""The validation, test and predict loops of every module whose `forward` returns a prediction."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gapa_lightning.compat.twins import EitherModule
from gapa_lightning.core.prediction import AnyPrediction, Prediction
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.modules.scoreboard import Scoreboard, predict_all
from gapa_lightning.observe.loading.reader import RawBatch
from gapa_lightning.observe.loading.unpacking import Unpacker
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.call import BoundCall


class PredictorModule(EitherModule):
    """Logs `val_*` and `test_*` metrics. `test_step` hands its prediction and target to the callbacks."""

    __call__: Callable[..., AnyPrediction]

    def __init__(self) -> None:
        super().__init__()
        self._scoreboard = Scoreboard()
        # What is fitted takes its shapes from the data, after DDP has wrapped the module and the precision
        # plugin has cast it, so it lives outside the module. But DDP needs a parameter, and Lightning writes
        # no checkpoint until an optimiser has stepped.
        self.anchor = nn.Parameter(torch.zeros(()))

    @property
    def unpacker(self) -> Unpacker:
        return Unpacker(self, None)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.anchor], lr=0)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """A module that is fitted when training starts takes one empty step."""
        self.trainer.should_stop = True
        return 0 * self.anchor

    @property
    def _splitter(self) -> Splitter:
        """It goes by the batch's form, as `unpacker` does."""
        return Splitter(BoundCall(self), None)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        # Nothing is fitted yet when Lightning runs its sanity check.
        if not self.trainer.sanity_checking:
            raw = RawBatch(batch, dataloader_idx, batch_idx)
            self._score(self.trainer.val_dataloaders, raw, self._splitter.validation(raw))

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any] | None:
        raw = RawBatch(batch, dataloader_idx, batch_idx)
        tested = self._score(self.trainer.test_dataloaders, raw, self._splitter.test(raw))
        return tested and {"prediction": tested[0], "target": tested[1]}

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Prediction:
        return self._predict(
            self._splitter.inputs(RawBatch(batch, dataloader_idx, batch_idx), predicting=True)
        )

    def on_validation_epoch_end(self) -> None:
        self._scoreboard.log(self, "val")

    def on_test_epoch_end(self) -> None:
        self._scoreboard.log(self, "test")

    def _predict(self, calls: list[Inputs]) -> Prediction:
        # Calibration runs outside autocast, so the predictions that are scored do too.
        with torch.autocast(self.device.type, enabled=False):
            return predict_all(self, calls)

    def _score(self, loaders: Any, raw: RawBatch, parts: list[Rows]) -> tuple[Prediction, Tensor] | None:
        if raw.number == raw.loader == 0:
            # An interrupted run may have left sums behind.
            self._scoreboard = Scoreboard()
        if not parts:
            return None
        tested = self._predict([part.inputs for part in parts]), torch.cat([part.target for part in parts])
        self._scoreboard.update(loaders, raw.loader, raw.number, *tested)
        return tested
