"""Laplace approximations behind the same interface as `GAPAModule`, for comparison."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from gapa_lightning.compat.lightning import save_hyperparameters
from gapa_lightning.compat.switches import never_compiled
from gapa_lightning.core.prediction import AnyPrediction, Prediction
from gapa_lightning.core.rows import Inputs
from gapa_lightning.errors import GAPAError, check_choice, check_positive
from gapa_lightning.methods.laplace.approximation import METHODS, import_laplace
from gapa_lightning.methods.laplace.fitting import LaplaceOptions, fit_laplace
from gapa_lightning.methods.laplace.measuring import only_input
from gapa_lightning.methods.laplace.model import FittedLaplace, Laplace
from gapa_lightning.methods.options import CalibrationOptions, takes
from gapa_lightning.methods.study import study
from gapa_lightning.modules.frozen import FrozenBackboneModule
from gapa_lightning.modules.trainer_data import training_reader, validation_reader
from gapa_lightning.modules.trials import network_trials
from gapa_lightning.observe.tracing.call import BoundCall, Call, UserCode
from gapa_lightning.storage.files import StrPath

# A training loader with no length may never end.
STREAM_BATCHES = 1000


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
        super().__init__(backbone, backbone_checkpoint)
        import_laplace()
        check_choice("method", method, list(METHODS))
        check_choice("task", self.options.task, ["regression", "classification", None])
        check_positive(train_rows=train_rows, val_rows=val_rows, inducing_points=inducing_points)
        self.method, self.inducing_points, self.seconds = method, inducing_points, seconds
        self.train_rows, self.val_rows = train_rows, val_rows
        # As in GAPAModule, what Lightning stores must be plain values.
        backbone, backbone_checkpoint = None, backbone_checkpoint and str(backbone_checkpoint)
        save_hyperparameters(self, self.options)
        self._fitted: FittedLaplace | None = None

    @never_compiled
    def forward(self, x: Tensor) -> AnyPrediction:
        """The prediction for a batch `(batch, ...)` of the network's input."""
        return self._calibrated(x)

    def _predict(self, calls: list[Inputs]) -> Prediction:
        return super()._predict([Inputs((only_input(inputs),)) for inputs in calls])

    def _bind(self, code: UserCode) -> Laplace:
        if self._fitted is None:
            raise GAPAError("This LaplaceModule is not fitted. Fit it, or pass its checkpoint as ckpt_path.")
        by_form = BoundCall(self.network, Call(needs=sorted(code)), self.options.stored_output, code)
        return Laplace(by_form, self._fitted)

    def _adopt(self, calibrated: Laplace) -> None:
        self._fitted = calibrated._fitted
        self._forget()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.trainer.world_size > 1:
            raise GAPAError("laplace-torch fits in one process. Pass devices=1.")
        self.read_backbone()
        return super().configure_optimizers()

    def on_train_start(self) -> None:
        trainer = self.trainer
        # A run that is resumed from its own checkpoint has nothing left to do.
        if self._fitted is not None and trainer.ckpt_path is not None:
            return
        train = training_reader(trainer, self.train_rows or STREAM_BATCHES)
        val = validation_reader(trainer, self.options.calibrate_on)
        setup = study(self.network, val, self.options, trainer, self._code, train)
        own = LaplaceOptions(self.method, self.inducing_points, self.train_rows, self.val_rows, self.seconds)
        self._fitted = fit_laplace(setup, train, own, network_trials(train, setup.val)).to("cpu")
        self._forget()

    def fitted_state(self) -> dict[str, Any] | None:
        return None if self._fitted is None else self._fitted.state()

    def restore_fitted_state(self, state: dict[str, Any]) -> None:
        self._fitted = FittedLaplace.from_state(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A release pickled the stored form.
        if isinstance(state["_fitted"], dict):
            self.restore_fitted_state(state["_fitted"])
