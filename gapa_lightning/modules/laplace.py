"""Laplace approximations behind the same interface as `GAPAModule`, for comparison."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from gapa_lightning.compat.lightning import save_hyperparameters
from gapa_lightning.core.fitted import Measurement
from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.errors import GAPAError, check_choice, check_positive
from gapa_lightning.methods.laplace.approximation import METHODS, Approximation, import_laplace
from gapa_lightning.methods.laplace.fitting import FittedLaplace, fit_laplace
from gapa_lightning.methods.options import CalibrationOptions, takes
from gapa_lightning.modules.frozen import FrozenBackboneModule
from gapa_lightning.modules.trainer_data import training_reader, validation_reader
from gapa_lightning.observe.loading.unpacking import check_forward
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.call import BoundCall
from gapa_lightning.observe.tracing.outputs import select_output
from gapa_lightning.storage.files import StrPath


@takes(CalibrationOptions)
class LaplaceModule(FrozenBackboneModule):
    """Fits one of laplace-torch's approximations around a frozen network, on one device, to compare with.

    The variance of the linearised network takes the place of GAPA's, and is calibrated the same way. The
    network takes one float tensor and returns `(batch, outputs)`, for regression or classification. Calling
    the module gives a `Prediction` without `novelty`. The rows that are used are held in memory.

    Args:
        backbone: The trained network, which is copied. Leave it out where `backbone_checkpoint` was written
            by `BackboneModule`.
        backbone_checkpoint: A Lightning checkpoint or a state dict with the network's weights. It is read
            only when a fresh fit starts.
        method: "last_layer" (its full Hessian) and "last_layer_kfac" give only the last layer a posterior.
            "diag" and "kfac" cover all weights. "ella" and "valla" are GP approximations over all weights.
        inducing_points: Number of inducing points of "valla".
        train_rows: Use about this many training rows. By default all.
        val_rows: Use about this many validation rows. By default all.
        seconds: Time limit for training "valla", which also stops early. By default none.
        **options: Those of `CalibrationOptions`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> from lightning.pytorch import Trainer
        >>> quiet = dict(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
        >>> model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        >>> module = gl.LaplaceModule(model)
        >>> Trainer(max_epochs=1, **quiet).fit(module, ToyDataModule())
        >>> module(torch.zeros(5, 1)).std.shape
        torch.Size([5, 1])
    """

    kind = "laplace"

    def __init__(
        self,
        backbone: nn.Module | None = None,
        backbone_checkpoint: StrPath | None = None,
        *,
        method: Literal["diag", "kfac", "last_layer", "last_layer_kfac", "ella", "valla"] = "last_layer_kfac",
        inducing_points: int = 100,
        train_rows: int | None = None,
        val_rows: int | None = None,
        seconds: float | None = None,
        **options: Any,
    ) -> None:
        self.options = CalibrationOptions(**options)
        super().__init__(backbone, backbone_checkpoint, self.options.unpack)
        import_laplace()
        check_choice("method", method, list(METHODS))
        check_choice("task", self.options.task, ["regression", "classification", None])
        check_positive(train_rows=train_rows, val_rows=val_rows, inducing_points=inducing_points)
        self.method, self.inducing_points, self.seconds = method, inducing_points, seconds
        self.train_rows, self.val_rows = train_rows, val_rows
        # As in GAPAModule, what Lightning stores must be plain values.
        backbone, backbone_checkpoint = None, backbone_checkpoint and str(backbone_checkpoint)
        save_hyperparameters(self, self.options)
        self._fitted: dict[str, Any] | None = None
        self._built: tuple[Approximation, FittedLaplace] | None = None

    def forward(self, x: Tensor) -> AnyPrediction:
        """The prediction for a batch `(batch, ...)` of the network's input."""
        if self._fitted is None:
            raise GAPAError("This LaplaceModule is not fitted. Fit it, or pass its checkpoint as ckpt_path.")
        with borrowed(self.network):
            if self._built is None:
                fitted = FittedLaplace.from_state(self._fitted).to(self.device)
                self._built = fitted.approximation(self.network, self.options.output), fitted
            (approximation, fitted), mean = self._built, select_output(self.network(x), self.options.output)
            raw = approximation.variance(x.clone()).view(mean.shape)
            return fitted.calibration.predict(fitted.layout, mean, Measurement(raw))

    @property
    def _splitter(self) -> Splitter:
        return Splitter(BoundCall(self.network, code=self.options.code), None)

    def _before_move(self) -> None:
        self._built = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.trainer.world_size > 1:
            raise GAPAError("laplace-torch fits in one process. Pass devices=1.")
        check_forward(self.read_backbone())
        return super().configure_optimizers()

    def on_train_start(self) -> None:
        # A run that is resumed from its own checkpoint has nothing left to do.
        if self._fitted is None or self.trainer.ckpt_path is None:
            train = training_reader(self.trainer, self.train_rows or 1000).using(self._splitter.training)
            val = validation_reader(self.trainer, self.options.calibrate_on).using(self._splitter.validation)
            data = train, val
            settings = self.options, self.method, self.inducing_points, self.seconds
            fitted = fit_laplace(self.network, data, (self.train_rows, self.val_rows), *settings)
            self.restore_fitted_state(fitted.state())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_built": None}

    def fitted_state(self) -> dict[str, Any] | None:
        return self._fitted

    def restore_fitted_state(self, state: dict[str, Any]) -> None:
        self._fitted, self._built = state, None
