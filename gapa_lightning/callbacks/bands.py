"""Pictures of a fitted model, saved when `test` ends."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from matplotlib.figure import Figure
from torch import Tensor

from gapa_lightning.callbacks.predictors import tested_rows
from gapa_lightning.compat.twins import EitherCallback
from gapa_lightning.errors import GAPAError, check_positive
from gapa_lightning.methods.gapa.model import GAPA
from gapa_lightning.observe.loading.reader import RawBatch
from gapa_lightning.plots import plot_band, plot_neuron, widened_grid
from gapa_lightning.storage.files import atomic_write
from gapa_lightning.storage.locations import inside


class BandPlotter(EitherCallback):
    """Draws the first test batch: `band.png` for a model of one input, and `neurons.png` for any GAPA.

    Args:
        folder: Where to save the pictures. By default the log folder.
        neurons: How many neurons of the first layer with GPs to draw.

    Example:
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> from lightning.pytorch import Trainer
        >>> quiet = dict(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
        >>> from pathlib import Path
        >>> from gapa_lightning.callbacks import BandPlotter
        >>> callbacks = [gl.GAPACallback(), BandPlotter("plots", neurons=1)]
        >>> trainer = Trainer(max_epochs=2, callbacks=callbacks, **quiet)
        >>> model, data = gl.BackboneModule(), ToyDataModule()
        >>> trainer.fit(model, data)
        >>> _ = trainer.test(model, data, verbose=False)
        >>> sorted(path.name for path in Path("plots").iterdir())
        ['band.png', 'neurons.png']
    """

    def __init__(self, folder: str | None = None, *, neurons: int = 12) -> None:
        check_positive(neurons=neurons)
        self._folder, self._neurons = folder, neurons

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Asking for the log folder takes all ranks.
        self._target = self._folder or trainer.log_dir or "."

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if batch_idx or dataloader_idx or not trainer.is_global_zero:
            return
        predictor, (first, *_) = tested_rows(trainer, pl_module, RawBatch(batch))
        inputs, y = first.inputs, first.target
        if len(inputs.args) != 1 or inputs.kwargs or not isinstance(x := inputs.args[0], Tensor):
            raise GAPAError("BandPlotter needs a model that takes one tensor. Remove this callback.")
        if x[0].numel() == y[0].numel() == 1 and torch.is_floating_point(y):
            figure = Figure(figsize=(7, 4), layout="constrained")
            plot_band(figure.subplots(), predictor, x, y)
            self._save(figure, "band.png")
            x = widened_grid(x)
        if isinstance(predictor, GAPA):
            count = min(self._neurons, predictor._fitted.posterior.plan.sites[0].neurons)
            rows = math.ceil(count / 4)
            figure = Figure(figsize=(10, 2 * rows + 0.4), layout="constrained")
            for neuron in range(count):
                plot_neuron(figure.add_subplot(rows, 4, neuron + 1), predictor, x, neuron)
            figure.supxlabel("pre-activation")
            figure.supylabel("activation ± 2 std")
            self._save(figure, "neurons.png")

    def _save(self, figure: Figure, name: str) -> None:
        with atomic_write(path := inside(self._target, name)) as scratch:
            figure.savefig(scratch, format="png", dpi=120)
        rank_zero_info(f"Saved {path}")
