"""GAPA-Variational as a LightningModule."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gapa_lightning.compat.lightning import save_hyperparameters
from gapa_lightning.compat.switches import never_compiled
from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.errors import GAPAError, check_positive
from gapa_lightning.methods.gapa.model import GAPA
from gapa_lightning.methods.gapa.setup import FitSetup
from gapa_lightning.methods.gapa.training import (
    LEARNING_RATE,
    PATIENCE,
    STEPS,
    batch_losses,
    check_interval,
    set_learning_rate,
)
from gapa_lightning.methods.gapa.variational_search import VariationalSearch
from gapa_lightning.methods.options import GAPAOptions, takes
from gapa_lightning.modules.frozen import FrozenBackboneModule
from gapa_lightning.modules.trainer_data import training_loaders, training_reader, validation_reader
from gapa_lightning.modules.trials import network_trials
from gapa_lightning.observe.loading.reader import RawBatch, real_rows
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.call import UserCode
from gapa_lightning.observe.tracing.fingerprints import check_unsaved
from gapa_lightning.storage.files import StrPath


@takes(GAPAOptions)
class GAPAModule(FrozenBackboneModule):
    """GAPA-Variational: trains each neuron's GP around a frozen copy of a trained network.

    It stops early on validation data and predicts with the best GPs so far, so every checkpoint is ready to
    use. Call the module, or its `gapa`, as you would call the backbone, and get a `Prediction`.

    Args:
        backbone: The trained network, which is copied. Leave it out where `backbone_checkpoint` was written
            by `BackboneModule`.
        backbone_checkpoint: A Lightning checkpoint or a state dict with the network's weights. It is read
            only when a fresh fit starts.
        steps: Largest number of optimiser steps. The Trainer's own limits also hold.
        learning_rate: Adam's learning rate at the first step. It decays to zero along a cosine.
        patience: Stop after this many checks on validation data that find no better likelihood. There is
            a check every epoch, but after at least 10 steps and at most 100.
        **options: Those of `GAPAOptions`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> from lightning.pytorch import Trainer
        >>> quiet = dict(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
        >>> model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        >>> module = gl.GAPAModule(model, steps=10)
        >>> Trainer(max_epochs=5, **quiet).fit(module, ToyDataModule())
        >>> module(torch.zeros(5, 1)).std.shape
        torch.Size([5, 1])
    """

    kind = "gapa"
    options: GAPAOptions
    _calibrated: GAPA
    # Only during a fit.
    _setup: FitSetup | None = None

    def __init__(
        self,
        backbone: nn.Module | None = None,
        backbone_checkpoint: StrPath | None = None,
        *,
        steps: int = STEPS,
        learning_rate: float = LEARNING_RATE,
        patience: int = PATIENCE,
        **options: Any,
    ) -> None:
        self.options = GAPAOptions(**options)
        super().__init__(backbone, backbone_checkpoint)
        check_positive(steps=steps, learning_rate=learning_rate, patience=patience)
        self.steps, self.learning_rate, self.patience = steps, learning_rate, patience
        # Lightning stores these variables, and code is never stored. Under the CLI it stores the parsed
        # configuration instead, where the backbone and the function are import paths.
        backbone, backbone_checkpoint = None, backbone_checkpoint and str(backbone_checkpoint)
        save_hyperparameters(self, self.options)
        self._search: VariationalSearch | None = None

    @property
    def gapa(self) -> GAPA:
        """The backbone with its best calibration so far. It can be saved, and loaded with `gl.load`."""
        return self._calibrated

    @never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> AnyPrediction:
        """The prediction for what the backbone takes."""
        return self.gapa(*args, **kwargs)

    def _bind(self, code: UserCode) -> GAPA:
        if self._search is None or self._search.calibration is None:
            raise GAPAError("This GAPAModule is not fitted. Fit it, or pass ckpt_path with its checkpoint.")
        return GAPA(self.network, self._search.calibration, code)

    def _adopt(self, calibrated: GAPA) -> None:
        assert self._search is not None
        fitted = calibrated._fitted
        self._search = replace(self._search, best=fitted.posterior, calibration=fitted)
        self._forget()

    @property
    def _splitter(self) -> Splitter:
        return self._following if self._setup is None else self._setup.splitter

    def configure_optimizers(self) -> torch.optim.Optimizer:
        backbone, trainer = self.read_backbone(), self.trainer
        # Without this the Trainer does not know the length of an epoch yet.
        trainer.fit_loop.setup_data()
        limit = trainer.estimated_stepping_batches
        self._total_steps = int(min(self.steps, limit) if limit > 0 else self.steps)
        self._check_every = check_interval(trainer.num_training_batches / trainer.accumulate_grad_batches)
        if len(training_loaders(trainer)) != 1:
            raise GAPAError("GAPAModule trains on one loader. Join the data sets with ConcatDataset.")
        val = validation_reader(trainer, self.options.calibrate_on)
        train = training_reader(trainer, self._total_steps)
        if self._search is None:
            setup = FitSetup.study(backbone, val, self.options, trainer, self._code, train=train)
            self._setup = replace(setup, trials=network_trials(train, setup.val))
            self._search = VariationalSearch.start(self._setup, train)
        else:
            setup = FitSetup.resume(backbone, self._search.plan, val, self.options, trainer)
            self._setup = replace(setup, trials=network_trials(train, setup.val))
            self._search = self._search.resumed(self._setup)
            self._forget()
            if trainer.ckpt_path is None:
                self._search.misses = 0
        return torch.optim.Adam(self._search.parameter_groups(), lr=self.learning_rate)

    @never_compiled
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        assert self._search is not None and self._setup is not None
        parts = batch_losses(self._search, self._setup, RawBatch(batch, 0, batch_idx), self.global_step)
        losses = torch.cat([self.anchor.new_zeros(0), *parts])
        # Dividing by the padded count keeps the mean of the ranks' gradients unbiased.
        rows = max(1, len(losses))
        loss = losses[: real_rows(self.trainer.train_dataloader, batch_idx, rows)].sum() / rows
        self.log("train_nll", loss.detach(), prog_bar=True, batch_size=rows)
        return loss + 0 * self.anchor

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        # The backward pass may run checkpointed blocks of the backbone again.
        with borrowed(self.network):
            loss.backward()

    def on_after_backward(self) -> None:
        assert self._search is not None
        if self.trainer.world_size > 1:
            for parameter in self._search.parameters():
                if parameter.grad is not None:
                    parameter.grad = self.trainer.strategy.reduce(
                        parameter.grad.contiguous(), reduce_op="mean"
                    )

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        set_learning_rate(optimizer, self.learning_rate, self.global_step / self._total_steps)
        optimizer.step(closure=optimizer_closure)
        # Looking here, before any callback runs, lets a checkpoint of this step hold the result.
        done = self.global_step + 1
        if done % self._check_every == 0 or done >= self._total_steps:
            assert self._search is not None and self._setup is not None
            self._search.check(self._setup)
            if self._search.calibration is None:
                self._forget()
            self._stop_if_done(done)

    def on_train_start(self) -> None:
        self._stop_if_done(self.global_step)

    def _stop_if_done(self, steps: int) -> None:
        assert self._search is not None
        if self._search.misses >= self.patience or steps >= self._total_steps:
            self.trainer.should_stop = True

    def _calibrate_best(self) -> None:
        """Calibration is left until something needs it. These hooks run on all ranks together."""
        if self._search is not None and self._search.calibration is None and self._setup is not None:
            self._search.calibrate(self._setup)
            self._forget()

    def on_validation_start(self) -> None:
        if not self.trainer.sanity_checking:
            self._calibrate_best()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._search is not None and self._search.calibration is None:
            self._calibrate_best()
            checkpoint["state_dict"]["_extra_state"] = self.get_extra_state()

    def on_train_end(self) -> None:
        self._calibrate_best()

    def teardown(self, stage: str) -> None:
        self._setup = None
        super().teardown(stage)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_setup": None}

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        keys = super().load_state_dict(state_dict, *args, **kwargs)
        if self._search is not None:
            check_unsaved(self.network, self._search.plan.unsaved or {}, "This checkpoint")
        return keys

    def fitted_state(self) -> dict[str, Any] | None:
        return None if self._search is None else self._search.state()

    def restore_fitted_state(self, state: dict[str, Any]) -> None:
        self._search = VariationalSearch.from_state(state, torch.device("cpu"))
