"""The validation, test and predict loops of every module whose `forward` returns a prediction."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from gapa_lightning.calibration.prediction import AnyPrediction, Prediction
from gapa_lightning.loading.unpacking import Inputs, Unpacker
from gapa_lightning.trainer.scores import Scoreboard


class PredictorModule(LightningModule):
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

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        # Nothing is fitted yet when Lightning runs its sanity check.
        if not self.trainer.sanity_checking:
            self._score(self.trainer.val_dataloaders, batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        prediction, target = self._score(self.trainer.test_dataloaders, batch, batch_idx, dataloader_idx)
        return {"prediction": prediction, "target": target}

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Prediction:
        return self._predict(self.unpacker.inputs(batch))

    def on_validation_epoch_end(self) -> None:
        self._scoreboard.log(self, "val")

    def on_test_epoch_end(self) -> None:
        self._scoreboard.log(self, "test")

    def _predict(self, inputs: Inputs) -> Prediction:
        # Calibration runs outside autocast, so the predictions that are scored do too.
        with torch.autocast(self.device.type, enabled=False):
            return self(*inputs.args, **inputs.kwargs)

    def _score(
        self, loaders: Any, batch: Any, batch_idx: int, dataloader_idx: int
    ) -> tuple[Prediction, Tensor]:
        inputs, target = self.unpacker(batch)
        prediction = self._predict(inputs)
        if batch_idx == dataloader_idx == 0:
            # An interrupted run may have left sums behind.
            self._scoreboard = Scoreboard()
        self._scoreboard.update(loaders, dataloader_idx, batch_idx, prediction, target)
        return prediction, target
