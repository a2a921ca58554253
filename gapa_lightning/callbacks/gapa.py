"""GAPA-Free after `fit`, on a LightningModule that knows nothing of it."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from gapa_lightning.calibration.inspection import MIN_VALIDATION_ROWS, no_validation_error
from gapa_lightning.calibration.prediction import Prediction
from gapa_lightning.callbacks.files import calibration_name, checkpoint_folder, find_calibration
from gapa_lightning.callbacks.spawn import SpawnResult
from gapa_lightning.compat.lightning import attached, has_validation, is_dev_run, read_own_checkpoint
from gapa_lightning.errors import GAPAError, check_choice
from gapa_lightning.gapa.fitting import check_data, fit_free
from gapa_lightning.gapa.model import GAPA, restore
from gapa_lightning.gapa.site_choice import make_plan
from gapa_lightning.loading.reader import Reader, check_rereadable, is_in_memory
from gapa_lightning.loading.unpacking import Unpacker, check_forward
from gapa_lightning.modules.predictor import PredictorModule
from gapa_lightning.options import GAPAOptions, takes
from gapa_lightning.storage.files import read_torch_file
from gapa_lightning.tracing.borrowing import borrowed, fingerprint
from gapa_lightning.tracing.copying import check_copy, frozen_copy
from gapa_lightning.trainer import data
from gapa_lightning.trainer.data import check_strategy, ranks_of
from gapa_lightning.trainer.scores import Scoreboard


@takes(GAPAOptions)
class GAPACallback(Callback):
    """Calibrates error bars when `fit` ends, saves them beside the checkpoints, and scores them in `test`.

    It fits GAPA-Free, which needs validation data. The result is `.gapa`, and its file is `.path`.

    Args:
        weights: Which weights to calibrate: the "best" checkpoint or the "last" weights. By default the best
            where a checkpoint callback monitors a score, and otherwise the last.
        **options: Those of `GAPAOptions`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> from lightning.pytorch import Trainer
        >>> quiet = dict(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
        >>> callback = gl.GAPACallback()
        >>> Trainer(max_epochs=2, callbacks=[callback], **quiet).fit(gl.BackboneModule(), ToyDataModule())
        >>> lower, upper = callback.gapa(torch.zeros(5, 1)).interval(0.9)
        >>> lower.shape, callback.path.is_file()
        (torch.Size([5, 1]), True)
    """

    def __init__(self, *, weights: Literal["best", "last"] | None = None, **options: Any) -> None:
        check_choice("weights", weights, ("best", "last", None))
        self._weights, self._options = weights, GAPAOptions(**options)
        self._gapa: GAPA | None = None
        self._path: Path | None = None
        self._spawn_result = SpawnResult()
        self._scoreboard = Scoreboard()
        # The current test batch's prediction and target, for the report.
        self._tested: tuple[Prediction, Tensor] | None = None

    @property
    def gapa(self) -> GAPA:
        """The error bars, with their own copy of the weights that they were fitted for."""
        self._collect()
        if self._gapa is None:
            raise GAPAError(
                "GAPACallback has no result yet. Finish trainer.fit, or run test or predict with its "
                "checkpoint. After an interrupted fit, call gl.fit(module, train_loader, val_loader)."
            )
        return self._gapa

    @property
    def path(self) -> Path | None:
        """The calibration's file, for `gl.load`. None until there is one."""
        self._collect()
        return self._path

    def _collect(self) -> None:
        if (result := self._spawn_result.receive()) is not None:
            self._gapa, self._path = result

    def _keep(self, trainer: Trainer, gapa: GAPA, path: Path | None) -> None:
        self._collect()
        self._gapa, self._path = gapa, path
        if trainer.local_rank == 0:
            self._spawn_result.send((gapa, path))

    # Before training: everything that can already be known to fail.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._collect()
        check_strategy(trainer)
        if isinstance(pl_module, PredictorModule):
            raise GAPAError(f"{type(pl_module).__name__} gives error bars by itself. Remove GAPACallback.")
        check_forward(pl_module)
        if stage != "fit":
            return
        if not has_validation(trainer):
            raise no_validation_error()
        if self._weights == "best" and _monitor(trainer) is None and not is_dev_run(trainer):
            raise GAPAError(
                'weights="best" needs a checkpoint callback that monitors a score. Add '
                'ModelCheckpoint(monitor="val_loss"), or pass weights="last".'
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with _aside(trainer, pl_module):
            model, unpacker = frozen_copy(pl_module), Unpacker(pl_module, self._options.unpack)
            val = data.validation_reader(trainer, unpacker)
            plan = make_plan(model, val, self._options)
            ranks_of(trainer).from_first(lambda: self._check_copy(pl_module, model, val))
            loaders = data.training_loaders(trainer)
            for loader in loaders:
                check_rereadable("training", loader)
            check_data(model, plan, val, MIN_VALIDATION_ROWS)
            # Reading any other training data might advance its own random state, and so change the run.
            if all(map(is_in_memory, loaders)):
                check_data(model, plan, data.training_reader(trainer, unpacker, 1))

    # After training.

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_dev_run(trainer):
            self._keep(trainer, self._calibrate(trainer, pl_module), None)
            return
        folder, ranks = checkpoint_folder(trainer, self._chosen_saver(trainer)), ranks_of(trainer)
        # Written first, because a process that runs out of memory gets no chance afterwards.
        rescue = folder / f"before-gapa-{ranks.from_first(lambda: fingerprint(pl_module))[:12]}.ckpt"
        trainer.save_checkpoint(rescue)
        try:
            gapa = self._calibrate(trainer, pl_module)
            path = folder / calibration_name(gapa._fingerprint)
            self._keep(trainer, gapa, path)
            # Nodes need not share a file system.
            ranks.gather(lambda: gapa.save(path) if trainer.local_rank == 0 else None)
        except Exception as error:
            error.add_note(f"Training finished, and its weights are in {rescue}. gl.fit can calibrate them.")
            raise
        if trainer.is_global_zero:
            rescue.unlink(missing_ok=True)
        rank_zero_info(f"GAPA saved its calibration to {path}")

    def _calibrate(self, trainer: Trainer, pl_module: LightningModule) -> GAPA:
        with _aside(trainer, pl_module):
            model, unpacker = frozen_copy(pl_module), Unpacker(pl_module, self._options.unpack)
            val, ranks = data.validation_reader(trainer, unpacker), ranks_of(trainer)
            ranks.from_first(lambda: self._check_copy(pl_module, model, val))
            # Rank 0's weights are the ones in the checkpoints: each rank has BatchNorm statistics of its own.
            weights = ranks.from_first(lambda: self._chosen_weights(trainer, model))
            model.load_state_dict(weights, strict=pl_module.strict_loading)
            train = data.training_reader(trainer, unpacker, trainer.fit_loop.total_batch_idx + 1)
            calibration = fit_free(model, train, val, self._options)
        # Like the user's module, the copy ends the fit on the CPU.
        return GAPA(model.to(pl_module.device), calibration)

    def _check_copy(self, pl_module: LightningModule, model: LightningModule, val: Reader) -> None:
        for batch in itertools.islice(val, 1):
            check_copy(pl_module, model, batch.inputs, self._options.output)

    def _chosen_saver(self, trainer: Trainer) -> ModelCheckpoint | None:
        """The callback whose best checkpoint is calibrated. None for the last weights."""
        return None if self._weights == "last" or is_dev_run(trainer) else _monitor(trainer)

    def _chosen_weights(self, trainer: Trainer, model: LightningModule) -> dict[str, Any]:
        saver = self._chosen_saver(trainer)
        if saver is None or (not saver.best_model_path and self._weights is None):
            return move_data_to_device(model.state_dict(), "cpu")
        if not saver.best_model_path:
            raise GAPAError(f'No checkpoint was saved for {saver.monitor}. Pass weights="last".')
        checkpoint = read_own_checkpoint(trainer, saver.best_model_path)
        with attached(model, trainer):
            model.on_load_checkpoint(checkpoint)
        return checkpoint["state_dict"]

    # A later test or predict.

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scoreboard = Scoreboard()
        self._recover(trainer, pl_module)

    @torch.inference_mode(False)
    def _recover(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make `gapa` the calibration of the weights now loaded, from memory or from disk."""
        self._collect()
        loaded = fingerprint(pl_module)
        current = self._gapa is not None and self._gapa._fingerprint == loaded
        if all(ranks_of(trainer).gather(lambda: current)):
            self.gapa.to(pl_module.device)
            return
        folders = [Path(trainer.ckpt_path).parent] if trainer.ckpt_path else []
        folders.append(checkpoint_folder(trainer, self._chosen_saver(trainer)))

        def read() -> tuple[dict[str, Any], Path]:
            path = find_calibration(folders, loaded, self._gapa is not None)
            return read_torch_file(path), path

        content, path = ranks_of(trainer).from_first(read)
        self._keep(trainer, restore(content, frozen_copy(pl_module), str(path)), path)

    on_predict_start = _recover

    def on_test_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        # Before the step, which may change the batch, as by popping its labels.
        inputs, target = Unpacker(pl_module, self._options.unpack)(batch)
        inputs = inputs.map(torch.clone)
        self._tested = self.gapa(*inputs.args, **inputs.kwargs), target.clone()
        self._scoreboard.update(trainer.test_dataloaders, dataloader_idx, batch_idx, *self._tested)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scoreboard.log(pl_module, "test_gapa")
        self._tested = None

    @torch.inference_mode(False)
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.gapa.cpu()

    on_predict_end = on_test_end


def _monitor(trainer: Trainer) -> ModelCheckpoint | None:
    monitors = [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint) and c.monitor]
    return next((monitor for monitor in monitors if monitor.save_top_k != 0), None)


@contextmanager
def _aside(trainer: Trainer, pl_module: LightningModule) -> Iterator[None]:
    """Work on the device without a trace on the run: its random state, and the module's place and mode.

    The module itself moves and leaves train mode because its batch hooks may use its buffers and mode.
    """
    device = pl_module.device
    with isolate_rng(include_cuda=trainer.strategy.root_device.type == "cuda"), borrowed(pl_module):
        try:
            pl_module.to(trainer.strategy.root_device)
            yield
        finally:
            pl_module.to(device)
