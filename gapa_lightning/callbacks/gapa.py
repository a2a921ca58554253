"""GAPA-Free after `fit`, on a LightningModule that knows nothing of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from gapa_lightning.callbacks.batches import WatchedBatch
from gapa_lightning.callbacks.checkpoints import STOPPED_EARLY, RunCheckpoints, monitor_of, named_checkpoints
from gapa_lightning.callbacks.collector import PredictionCollector
from gapa_lightning.callbacks.results import Results
from gapa_lightning.compat.lightning import (
    callbacks_of,
    has_forward,
    has_validation,
    is_dev_run,
    rank_zero_warn,
)
from gapa_lightning.compat.twins import EitherCallback
from gapa_lightning.errors import GAPAError, check_choice
from gapa_lightning.methods.gapa.fitting import check_data, fit_free
from gapa_lightning.methods.gapa.loading import restore
from gapa_lightning.methods.gapa.model import GAPA
from gapa_lightning.methods.gapa.setup import FitSetup
from gapa_lightning.methods.options import GAPAOptions, takes
from gapa_lightning.methods.splits import check_other_data, check_splits
from gapa_lightning.methods.study import user_code
from gapa_lightning.modules import trainer_data as data
from gapa_lightning.modules.backbone import BackboneModule
from gapa_lightning.modules.predictor import PredictorModule
from gapa_lightning.modules.scoreboard import Scoreboard, weights_of
from gapa_lightning.modules.stored_table import missing_for, table_of
from gapa_lightning.modules.trainer_data import check_strategy, ranks_of
from gapa_lightning.modules.trials import network_trials
from gapa_lightning.observe.inspection import MIN_VALIDATION_ROWS, no_validation_error
from gapa_lightning.observe.loading.reader import RawBatch, Reader, check_rereadable, is_in_memory
from gapa_lightning.observe.loading.unpacking import check_forward
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.copying import check_copy, frozen_copy, has_lazy_layers
from gapa_lightning.observe.tracing.fingerprints import fingerprint
from gapa_lightning.observe.tracing.outputs import is_within
from gapa_lightning.storage.files import read_torch_file
from gapa_lightning.storage.locations import Location, inside, parent, remove
from gapa_lightning.storage.naming import (
    calibration_name,
    find_calibration,
    near,
    not_found_error,
    output_label,
)

# Before training, a step is checked on this many validation batches.
CHECKED_BATCHES = 32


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

    # The command line's --calibration, which takes the place of the file beside the checkpoint.
    _calibration_file: Location | None = None
    # The command line sets it, since its process ends with the fit.
    _must_save = False
    # The checkpoints that were named before the present fit began, and those that any fit here has saved.
    _inherited: frozenset[str] = frozenset()
    _written: frozenset[str] = frozenset()
    _trial_is_due = False
    # Only during a test or predict loop: how its batches are read, and the batch in hand.
    _splitter: Splitter | None = None
    _batch: WatchedBatch | None = None

    def __init__(self, *, weights: Literal["best", "last"] | None = None, **options: Any) -> None:
        check_choice("weights", weights, ("best", "last", None))
        self._weights, self._options = weights, GAPAOptions(**options)
        self._results, self._scoreboard = Results(), Scoreboard()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_splitter": None, "_batch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _splitter=None)
        if "_results" not in state:
            # As a release pickled it.
            self._results = Results()
            self._results.keep(gapa=state["_gapa"], path=state["_path"], send=False)

    @property
    def gapa(self) -> GAPA:
        """The error bars, with their own copy of the weights that they were fitted for."""
        if (gapa := self._results.latest(self._options.code).gapa) is None:
            raise GAPAError(
                "GAPACallback has no result yet. Finish trainer.fit, or run test or predict with its "
                "checkpoint. After an interrupted fit, call gl.fit(module, train_loader, val_loader)."
            )
        return gapa

    @property
    def path(self) -> Location | None:
        """The calibration's file, for `gl.load`: a `Path`, or a URL's text. None until there is one."""
        return self._results.latest(self._options.code).path

    @property
    def predictions(self) -> Any:
        """One `Prediction` on the CPU for all rows of the latest `trainer.predict`, in the loader's order.

        For a regression it has the rows, the shape and the units of the tensor that `predict_step` returned.
        For several loaders it is a list, with one for each.
        """
        return self._results.latest(self._options.code).collector.result()

    def _keep(self, trainer: Trainer, **values: Any) -> None:
        if values.get("gapa") is not None:
            values["gapa"]._reading(table_of(trainer))
        self._results.keep(**values, send=trainer.local_rank == 0)

    def _label(self, trainer: Trainer) -> str:
        """What tells this callback's file and scores from those of the run's other GAPACallbacks."""
        peers = [callback for callback in callbacks_of(trainer) if isinstance(callback, GAPACallback)]
        names = [peer._output_name for peer in peers]
        if len(peers) < 2:
            return ""
        return self._output_name if all(names) and len({*names}) == len(names) else str(peers.index(self))

    @property
    def _output_name(self) -> str:
        return output_label(self._options.stored_output)

    # Before training: everything that can already be known to fail.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._results.receive(self._options.code)
        check_strategy(trainer)
        if isinstance(pl_module, PredictorModule):
            raise GAPAError(f"{type(pl_module).__name__} gives error bars by itself. Remove GAPACallback.")
        if self._options.unpack is not None:
            check_forward(pl_module)
        if stage != "fit":
            return
        self._trial_is_due = True
        if not has_validation(trainer):
            raise no_validation_error()
        if self._weights == "best" and monitor_of(trainer) is None and not is_dev_run(trainer):
            raise GAPAError(
                'weights="best" needs a checkpoint callback that monitors a score. Add '
                'ModelCheckpoint(monitor="val_loss"), or pass weights="last".'
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._inherited = frozenset(named_checkpoints(trainer))

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A step that calls a missing `forward` would fail in the check, with no word of a remedy.
        if not has_forward(pl_module) and not has_lazy_layers(pl_module):
            self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._trial_is_due:
            return
        self._trial_is_due = False
        with _aside(trainer, pl_module):
            loaders = data.training_loaders(trainer)
            for loader in loaders:
                check_rereadable("training", loader)
            # Reading any other training data might advance its own random state, and so change the run.
            train = data.training_reader(trainer, 1) if all(map(is_in_memory, loaders)) else None
            setup = self._study(trainer, frozen_copy(pl_module), train)
            _check_copy(pl_module, setup.network.model, setup)
            call = setup.network.call
            val = setup.val if call.targets_from == "form" else setup.val.first(CHECKED_BATCHES)
            check_data(setup, val, MIN_VALIDATION_ROWS * val.is_whole)
            if not call.plain and call.targets_from != "form":
                return
            # These rows are found without running a step.
            train, val = (
                train and train.using(setup.splitter.training),
                setup.val.using(setup.splitter.training),
            )
            if train is not None:
                check_data(setup, train)
            check_other_data(loaders, [source.loader for source in val.sources])
            check_splits(setup.plan.layout, setup.options.missing, val, train)

    def _study(self, trainer: Trainer, model: LightningModule, train: Reader | None = None) -> FitSetup:
        val = data.validation_reader(trainer, self._options.calibrate_on)
        code = user_code(self._options, trainer)
        options = replace(self._options, missing=missing_for(trainer, self._options.missing))
        return FitSetup.study(model, val, options, trainer, code, train=train)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Training had ended when this was written, and only the calibration is left to do.
        if checkpoint.get(STOPPED_EARLY) and trainer.state.fn == "fit":
            trainer.should_stop = True

    # After training.

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._written |= {*named_checkpoints(trainer)} - self._inherited
        checkpoints = RunCheckpoints(trainer, self._weights, self._written)
        if is_dev_run(trainer):
            self._keep(trainer, gapa=self._calibrate(trainer, pl_module, checkpoints), path=None)
            return
        rescue = checkpoints.rescue(pl_module)
        try:
            gapa = self._calibrate(trainer, pl_module, checkpoints)
        except Exception as error:
            where = "the module" if rescue is None else rescue
            error.add_note(f"Training finished, and its weights are in {where}. gl.fit can calibrate them.")
            raise
        holder = checkpoints.holder(gapa.model, gapa._fingerprint)
        folder = parent(holder) if holder else checkpoints.folder
        path = inside(folder, calibration_name(gapa._fingerprint, self._label(trainer)))
        # Nodes need not share a file system.
        failure = next(filter(None, ranks_of(trainer).gather(lambda: _save(gapa, path, trainer))), None)
        self._keep(trainer, gapa=gapa, path=None if failure else path, checkpoint=holder)
        if failure and self._must_save:
            again = "fit again" if rescue is None else f"repeat the command with --ckpt_path {rescue}"
            raise GAPAError(
                f"The calibration cannot be written to {path}: {failure}. Mend that, and {again}."
            )
        if failure:
            rank_zero_warn(
                f"GAPA could not write its calibration to {path}: {failure}. It is still in memory: save it "
                'with callback.gapa.save("another/folder/gapa.pt").'
            )
            return
        if rescue is not None and trainer.is_global_zero and (holder or str(rescue) != trainer.ckpt_path):
            remove(rescue)
        rank_zero_info(
            f"GAPA saved its calibration to {path}" + f", for the weights in {holder}" * bool(holder)
        )

    def _calibrate(self, trainer: Trainer, pl_module: LightningModule, checkpoints: RunCheckpoints) -> GAPA:
        with _aside(trainer, pl_module):
            model = frozen_copy(pl_module)
            model.load_state_dict(checkpoints.chosen_weights(model), strict=pl_module.strict_loading)
            train = data.training_reader(trainer, trainer.fit_loop.total_batch_idx + 1)
            setup = self._study(trainer, model, train)
            _check_copy(pl_module, frozen_copy(pl_module), setup)
            members = model._members if isinstance(model, BackboneModule) else None
            trials = network_trials(train, setup.val, trainer.global_step, members)
            fitted = fit_free(replace(setup, trials=trials), train)
        # Like the user's module, the copy ends the fit on the CPU.
        return GAPA(model.to(pl_module.device), fitted, setup.network.code)

    # A later test or predict.

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scoreboard = Scoreboard()
        self._start_loop(trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_loop(trainer, pl_module)
        self._results.collector = PredictionCollector(trainer)

    def _start_loop(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recover(trainer, pl_module)
        task = self.gapa._fitted.posterior.plan.layout.task_name
        self._splitter = Splitter(self.gapa._network, task, trainer, pl_module)

    @torch.inference_mode(False)
    def _recover(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make `gapa` the calibration of the weights now loaded, from memory or from disk."""
        results, ranks, code = self._results, ranks_of(trainer), user_code(self._options, trainer)
        results.receive(code)
        if all(ranks.gather(lambda: results.gapa is not None and results.gapa._is_for(pl_module))):
            results.has_run = True
            self.gapa.to(pl_module.device)._code.update(code)
            return
        folders = near(trainer.ckpt_path) if trainer.ckpt_path else []
        run = RunCheckpoints(trainer, self._weights)
        folders += [run.local_folder, inside(trainer.default_root_dir, ""), run.folder]
        labels = [self._label(trainer), self._output_name, ""]

        def read() -> tuple[dict[str, Any], Location]:
            path = self._calibration_file or find_calibration(folders, fingerprint(pl_module), labels)
            if path is None:
                other = None if results.gapa is None else results.checkpoint or ""
                raise not_found_error([folders[0], folders[-1]], other)
            return read_torch_file(path), path

        content, path = ranks.from_first(read)
        gapa = restore(content, frozen_copy(pl_module), str(path), code)
        if not is_within(gapa._network.output, self._options.stored_output):
            raise GAPAError(
                f"{path} is a calibration for output={gapa._network.output!r}, and this callback has "
                f"output={self._options.output!r}. Use the options of the fit, or fit again."
            )
        self._keep(trainer, gapa=gapa, path=path, checkpoint=trainer.ckpt_path and str(trainer.ckpt_path))

    def on_test_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._watch("test_step", RawBatch(batch, dataloader_idx, batch_idx))

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if tested := self._watched.tested:
            self._scoreboard.update(
                trainer.test_dataloaders, dataloader_idx, batch_idx, *tested, weights_of(self._watched.rows)
            )

    def on_predict_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._watch("predict_step", RawBatch(batch, dataloader_idx, batch_idx))

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._results.collector.add(dataloader_idx, lambda: self._watched.predicted)

    def _watch(self, step: str, raw: RawBatch) -> None:
        assert self._splitter is not None
        self._batch = WatchedBatch(self.gapa, self._splitter, step, raw)

    @property
    def _watched(self) -> WatchedBatch:
        assert self._batch is not None
        return self._batch

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._batch is not None:
            self._batch.step.cancel()

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scoreboard.log(pl_module, f"test_gapa_{self._label(trainer)}".rstrip("_"))

    @torch.inference_mode(False)
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._splitter is not None
        self._splitter.close()
        self._splitter = self._batch = None
        self.gapa.cpu()

    @torch.inference_mode(False)
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Until the epoch has ended, a rank with a batch fewer may still be exchanging rows with a writer.
        self._results.collector.finish(trainer)
        self.on_test_end(trainer, pl_module)
        self._keep(trainer)


def _check_copy(pl_module: LightningModule, duplicate: nn.Module, setup: FitSetup) -> None:
    def check() -> None:
        for examples in setup.val.first_examples()[:1]:
            check_copy(pl_module, replace(setup.network, model=duplicate), examples.inputs)

    setup.val.ranks.from_first(check)


def _save(gapa: GAPA, path: Location, trainer: Trainer) -> str | None:
    """Why the file could not be written, if so. torch's writer reports a full disk as a RuntimeError."""
    try:
        if trainer.local_rank == 0:
            gapa.save(path)
    except (OSError, RuntimeError) as error:
        return str(error) or type(error).__name__
    return None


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
