"""GAPA-Free after `fit`, on a LightningModule that knows nothing of it."""

import copy
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from gapa_lightning.calibration.inspection import MIN_VALIDATION_ROWS, no_validation_error
from gapa_lightning.calibration.prediction import Prediction
from gapa_lightning.callbacks.collector import PredictionCollector
from gapa_lightning.callbacks.files import calibration_name, checkpoint_folder, find_calibration
from gapa_lightning.callbacks.spawn import SpawnResult
from gapa_lightning.compat.lightning import (
    attached,
    callbacks_of,
    has_forward,
    has_validation,
    is_dev_run,
    read_own_checkpoint,
)
from gapa_lightning.compat.twins import EitherCallback, is_a
from gapa_lightning.errors import GAPAError, check_choice
from gapa_lightning.gapa.fitting import check_data, fit_free
from gapa_lightning.gapa.model import GAPA, restore
from gapa_lightning.gapa.setup import FitSetup, user_code
from gapa_lightning.loading.reader import RawBatch, check_rereadable, is_in_memory
from gapa_lightning.loading.unpacking import check_forward
from gapa_lightning.modules.predictor import PredictorModule
from gapa_lightning.options import GAPAOptions, takes
from gapa_lightning.steps.splitter import Splitter
from gapa_lightning.storage.files import read_torch_file
from gapa_lightning.tracing.borrowing import borrowed, fingerprint
from gapa_lightning.tracing.copying import check_copy, frozen_copy, has_lazy_layers
from gapa_lightning.trainer import data
from gapa_lightning.trainer.data import check_strategy, ranks_of
from gapa_lightning.trainer.scores import Scoreboard, predict_all


@takes(GAPAOptions)
class GAPACallback(EitherCallback):
    """Calibrates error bars when `fit` ends, saves them beside the checkpoints, and scores them in `test`.

    It fits GAPA-Free, and learns what the model predicts by watching a copy run `validation_step`. The result
    is `.gapa`, and its file is `.path`. After `trainer.predict`, the error bars are in `.predictions`.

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
        # Deep copies, and whether this one has a result of its own. Some libraries train with a copy.
        self._copies: list[weakref.ref[GAPACallback]] = []
        self._has_run = False
        # Only during a test or predict loop.
        self._splitter: Splitter | None = None
        # The current test batch's prediction and target, for the report.
        self._tested: tuple[Prediction, Tensor] | None = None
        self._collector = PredictionCollector()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copies": [], "_splitter": None, "_tested": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(GAPACallback()) | state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        vars(duplicate).update(copy.deepcopy(self.__getstate__(), memo), _has_run=False)
        self._copies = [*(ref for ref in self._copies if ref() is not None), weakref.ref(duplicate)]
        return duplicate

    def _runners(self) -> list["GAPACallback"]:
        """This callback if it has run, and otherwise its copies that have."""
        self._collect()
        copies = [duplicate for ref in self._copies if (duplicate := ref()) is not None]
        return (
            [self] if self._has_run else [runner for duplicate in copies for runner in duplicate._runners()]
        )

    @property
    def _runner(self) -> "GAPACallback":
        if len(runners := self._runners()) > 1:
            raise GAPAError(
                f"This callback was copied, and {len(runners)} copies have each run. Give each model a "
                "GAPACallback of its own."
            )
        return runners[0] if runners else self

    @property
    def gapa(self) -> GAPA:
        """The error bars, with their own copy of the weights that they were fitted for."""
        if (gapa := self._runner._gapa) is None:
            raise GAPAError(
                "GAPACallback has no result yet. Finish trainer.fit, or run test or predict with its "
                "checkpoint. After an interrupted fit, call gl.fit(module, train_loader, val_loader)."
            )
        return gapa

    @property
    def predictions(self) -> Any:
        """One `Prediction` on the CPU for all rows of the latest `trainer.predict`, in the loader's order.

        For several loaders it is a list, with one for each.
        """
        return self._runner._collector.result()

    @property
    def path(self) -> Path | None:
        """The calibration's file, for `gl.load`. None until there is one."""
        return self._runner._path

    def _collect(self) -> None:
        if (result := self._spawn_result.receive()) is not None:
            (self._gapa, self._path, self._collector), self._has_run = result, True
            # A lambda does not survive the way back from a worker.
            self._gapa._code.update(self._options.code)

    def _keep(self, trainer: Trainer, gapa: GAPA, path: Path | None) -> None:
        self._collect()
        self._gapa, self._path, self._has_run = gapa, path, True
        if trainer.local_rank == 0:
            self._spawn_result.send((gapa, path, self._collector))

    def _label(self, trainer: Trainer) -> str:
        """What tells this callback's file and scores from those of the run's other GAPACallbacks."""
        peers = [callback for callback in callbacks_of(trainer) if isinstance(callback, GAPACallback)]
        names = [peer._output_name for peer in peers]
        if len(peers) < 2:
            return ""
        return self._output_name if all(names) and len({*names}) == len(names) else str(peers.index(self))

    @property
    def _output_name(self) -> str:
        output = self._options.stored_output
        return "" if output is None else "_".join(re.findall(r"\w+", str(output).casefold()))

    # Before training: everything that can already be known to fail.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._collect()
        check_strategy(trainer)
        if isinstance(pl_module, PredictorModule):
            raise GAPAError(f"{type(pl_module).__name__} gives error bars by itself. Remove GAPACallback.")
        if self._options.unpack is not None:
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

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A step that calls a missing `forward` would fail in the check, with no word of a remedy.
        if not has_forward(pl_module) and not has_lazy_layers(pl_module):
            with _aside(trainer, pl_module):
                self._study(trainer, frozen_copy(pl_module), trained=False)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with _aside(trainer, pl_module):
            setup = self._study(trainer, frozen_copy(pl_module), trained=False)
            self._check_copy(pl_module, setup)
            loaders = data.training_loaders(trainer)
            for loader in loaders:
                check_rereadable("training", loader)
            check_data(setup, setup.val, MIN_VALIDATION_ROWS)
            # Reading any other training data might advance its own random state, and so change the run.
            if all(map(is_in_memory, loaders)):
                check_data(setup, data.training_reader(trainer, 1).using(setup.splitter.training))

    def _study(self, trainer: Trainer, model: LightningModule, trained: bool) -> FitSetup:
        val, code = (
            data.validation_reader(trainer, self._options.calibrate_on),
            user_code(self._options, trainer),
        )
        return FitSetup.study(model, val, self._options, trainer, code, trained=trained)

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
            path = folder / calibration_name(gapa._fingerprint, self._label(trainer))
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
            model = frozen_copy(pl_module)
            # Rank 0's weights are the ones in the checkpoints: each rank has BatchNorm statistics of its own.
            weights = ranks_of(trainer).from_first(lambda: self._chosen_weights(trainer, model))
            model.load_state_dict(weights, strict=pl_module.strict_loading)
            setup = self._study(trainer, model, trained=True)
            self._check_copy(pl_module, setup, frozen_copy(pl_module))
            fitted = fit_free(setup, data.training_reader(trainer, trainer.fit_loop.total_batch_idx + 1))
        # Like the user's module, the copy ends the fit on the CPU.
        return GAPA(model.to(pl_module.device), fitted, setup.network.code)

    def _check_copy(self, pl_module: LightningModule, setup: FitSetup, model: Any = None) -> None:
        """`model` is a copy with the module's own weights, where the setup's has others."""
        network = setup.network if model is None else replace(setup.network, model=model)

        def check() -> None:
            for batch in setup.val.first_examples()[:1]:
                check_copy(pl_module, network, batch.inputs)

        setup.val.ranks.from_first(check)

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
        self._start_loop(trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_loop(trainer, pl_module)
        self._collector = PredictionCollector(trainer)

    def _start_loop(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recover(trainer, pl_module)
        task = self.gapa._fitted.posterior.plan.layout.task_name
        self._splitter = Splitter(self.gapa._network, task, trainer, pl_module)

    @torch.inference_mode(False)
    def _recover(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make `gapa` the calibration of the weights now loaded, from memory or from disk."""
        self._collect()
        loaded = fingerprint(pl_module)
        current = self._gapa is not None and self._gapa._fingerprint == loaded
        if all(ranks_of(trainer).gather(lambda: current)):
            self._has_run = True
            self.gapa.to(pl_module.device)
            return
        folders = [Path(trainer.ckpt_path).parent] if trainer.ckpt_path else []
        folders.append(checkpoint_folder(trainer, self._chosen_saver(trainer)))

        labels = [self._label(trainer), self._output_name, ""]

        def read() -> tuple[dict[str, Any], Path]:
            path = find_calibration(folders, loaded, labels, self._gapa is not None)
            return read_torch_file(path), path

        content, path = ranks_of(trainer).from_first(read)
        gapa = restore(content, frozen_copy(pl_module), str(path), user_code(self._options, trainer))
        if self._options.stored_output not in (None, gapa._network.output):
            raise GAPAError(
                f"{path} is a calibration for output={gapa._network.output!r}, and this callback has "
                f"output={self._options.output!r}. Use the options of the fit, or fit again."
            )
        self._keep(trainer, gapa, path)

    def on_test_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        # Before the step, which may change the batch, as by popping its labels.
        assert self._splitter is not None
        parts, self._tested = self._splitter.test(RawBatch(batch, dataloader_idx, batch_idx)), None
        if parts:
            prediction = predict_all(self.gapa, [part.inputs.map(torch.clone) for part in parts])
            self._tested = prediction, torch.cat([part.target for part in parts])
            self._scoreboard.update(trainer.test_dataloaders, dataloader_idx, batch_idx, *self._tested)

    def on_predict_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        def predict() -> Prediction:
            assert self._splitter is not None
            calls = self._splitter.inputs(RawBatch(batch, dataloader_idx, batch_idx), predicting=True)
            return predict_all(self.gapa, [inputs.map(torch.clone) for inputs in calls])

        self._collector.add(dataloader_idx, predict)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._collector.finish(trainer)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scoreboard.log(pl_module, f"test_gapa_{self._label(trainer)}".rstrip("_"))
        self._tested = None

    @torch.inference_mode(False)
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._splitter = None
        self.gapa.cpu()

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_test_end(trainer, pl_module)
        self._keep(trainer, self.gapa, self._path)


def _monitor(trainer: Trainer) -> ModelCheckpoint | None:
    savers: list[Any] = trainer.checkpoint_callbacks
    monitors = [c for c in savers if is_a(c, "callbacks.ModelCheckpoint") and c.monitor]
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
