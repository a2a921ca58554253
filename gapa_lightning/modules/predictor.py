"""The validation, test and predict loops of every module whose `forward` returns a prediction."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from gapa_lightning.compat.lightning import class_only, parts_of_batch, trainer_of
from gapa_lightning.compat.switches import never_compiled
from gapa_lightning.compat.twins import EitherModule
from gapa_lightning.core.prediction import AnyPrediction, Prediction
from gapa_lightning.core.rows import Inputs
from gapa_lightning.methods.pipeline import Calibrated
from gapa_lightning.methods.tables import TableReader
from gapa_lightning.modules.scoreboard import Scoreboard, predict_all, weights_of
from gapa_lightning.modules.stored_table import table_in, table_of
from gapa_lightning.observe.loading.reader import RawBatch
from gapa_lightning.observe.loading.sources import FindRows
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.call import BoundCall
from gapa_lightning.storage.files import StrPath, check_archive
from gapa_lightning.storage.formats import stamp, upgraded


class PredictorModule(EitherModule):
    """Logs `val_*` and `test_*` metrics. `test_step` hands its prediction and target to the callbacks."""

    __call__: Callable[..., AnyPrediction]
    # Its checkpoints' entry in `VERSIONS`.
    kind: ClassVar[str]
    # The command line's --calibration, which takes the place of the checkpoint's own.
    _calibration_file: StrPath | None = None
    _table: TableReader | None = None

    def __init__(self) -> None:
        super().__init__()
        self._scoreboard = Scoreboard()
        # What is fitted takes its shapes from the data, after DDP has wrapped the module and the precision
        # plugin has cast it, so it lives outside the module. But DDP needs a parameter, and Lightning writes
        # no checkpoint until an optimiser has stepped.
        self.anchor = nn.Parameter(torch.zeros(()))

    @property
    def _calibrated(self) -> Calibrated:
        """What the module predicts with. Before a fit it raises."""
        raise NotImplementedError

    def _adopt(self, calibrated: Any) -> None:
        """Predict with this from now on. What a copy of the module shares must stay as it is."""
        raise NotImplementedError

    def _state(self) -> dict[str, Any]:
        """What was fitted, as plain data."""
        raise NotImplementedError

    def _restore(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def recalibrate(
        self, loader: Any, *, class_offsets: bool | None = None, missing: list[float] | None = None
    ) -> Self:
        """Repair the error bars after drift, from newly labelled rows alone, as `GAPA.recalibrate` does.

        Args:
            loader: Batches like the validation loader's, of rows that the model was not trained on.
            class_offsets: Whether to fit an offset for each class. By default as in the first fit.
            missing: The regression targets that stand for no label. By default as in the first fit.

        Returns:
            A new module around the same network. This one is unchanged.
        """
        return self._around(
            self._calibrated.recalibrate(loader, class_offsets=class_offsets, missing=missing)
        )

    def predict(self, loader: Any) -> AnyPrediction:
        """Predict a loader or a DataFrame in this process, as `GAPA.predict` does.

        Args:
            loader: Batches like the validation loader's or, after a fit on a table, a DataFrame.
        """
        return self._calibrated.predict(loader)

    def _around(self, calibrated: Calibrated) -> Self:
        module = copy.copy(self)
        module._table = calibrated._table
        module._adopt(calibrated)
        return module

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self._table = table_of(self.trainer)

    def update(self, loader: Any, *, missing: list[float] | None = None) -> Self:
        """Learn from newly labelled rows without retraining, as `GAPA.update` does.

        Args:
            loader: Batches like the validation loader's, of rows that no fit or update has seen.
            missing: The regression targets that stand for no label. By default as in the first fit.

        Returns:
            A new module around the same network. This one is unchanged.
        """
        return self._around(self._calibrated.update(loader, missing=missing))

    def select(self, pool: Any, count: int, *, labelled: Any = None) -> Tensor:
        """Choose the rows to label next, as `GAPA.select` does.

        Args:
            pool: A tensor of inputs, or a loader with or without targets.
            count: How many rows to choose.
            labelled: The rows that have labels already, from which the choice keeps away.

        Returns:
            `(count,)` distinct positions in the pool, best first.
        """
        return self._calibrated.select(pool, count, labelled=labelled)

    # What was fitted travels in the state dict, whatever its shapes turn out to be. So it reaches
    # checkpoints, and the parent process after ddp_spawn.

    def get_extra_state(self) -> dict[str, Any]:
        return stamp(self.kind) | self._state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._restore(self._upgraded(state))

    def _upgraded(self, state: Any) -> dict[str, Any]:
        otherwise = f"was not written by {type(self).__name__}. Use the class that wrote it."
        return upgraded(state, self.kind, "This checkpoint", otherwise)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        # Another module's checkpoint gets our message rather than torch's list of keys.
        self._upgraded(state_dict.get("_extra_state"))
        keys = super().load_state_dict(state_dict, *args, **kwargs)
        if self._calibration_file is not None:
            self._adopt(self._calibrated._opened(self._calibration_file))
        return keys

    # Lightning reads a checkpoint without looking at its checksums.

    @class_only
    def load_from_checkpoint(cls: Any, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(checkpoint_path, str | os.PathLike):
            check_archive(checkpoint_path)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if path := getattr(trainer_of(self), "ckpt_path", None):
            check_archive(path)
        self._table = table_in(checkpoint)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.anchor], lr=0)

    @never_compiled
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """A module that is fitted when training starts takes one empty step."""
        self.trainer.should_stop = True
        return 0 * self.anchor

    @property
    def _splitter(self) -> Splitter:
        """It goes by the batch's form."""
        return Splitter(BoundCall(self), None)

    @never_compiled
    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        # Nothing is fitted yet when Lightning runs its sanity check.
        if not self.trainer.sanity_checking:
            raw = RawBatch(batch, dataloader_idx, batch_idx)
            self._score(self.trainer.val_dataloaders, raw, self._splitter.validation)

    @never_compiled
    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any] | None:
        raw = RawBatch(batch, dataloader_idx, batch_idx)
        tested = self._score(self.trainer.test_dataloaders, raw, self._splitter.test)
        return tested and {"prediction": tested[0], "target": tested[1]}

    @never_compiled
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

    def _score(self, loaders: Any, raw: RawBatch, find: FindRows) -> tuple[Prediction, Tensor] | None:
        if raw.number == raw.loader == 0:
            # An interrupted run may have left sums behind.
            self._scoreboard = Scoreboard()
        # The fit has read the loaders of a `CombinedLoader` one by one.
        batches = [replace(raw, content=batch) for batch in parts_of_batch(self.trainer, raw.content)]
        if not (parts := [rows for batch in batches for rows in find(batch)]):
            return None
        tested = self._predict([part.inputs for part in parts]), torch.cat([part.target for part in parts])
        self._scoreboard.update(loaders, raw.loader, raw.number, *tested, weights_of(parts))
        return tested
