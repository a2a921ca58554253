"""A trained model together with its calibration."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from gapa_lightning.compat.lightning import follow_parameters
from gapa_lightning.compat.switches import never_compiled
from gapa_lightning.compat.torch import MoveHooks, module_names
from gapa_lightning.core.covariance import no_covariance_error
from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.core.prediction.deferred import Deferred
from gapa_lightning.core.rows import Inputs
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.gapa.conversion import Conversion
from gapa_lightning.methods.gapa.export import export_program
from gapa_lightning.methods.gapa.measuring import GAPAMethod, SmoothMethod
from gapa_lightning.methods.gapa.posterior import FittedGAPA
from gapa_lightning.methods.gapa.replay import Replays
from gapa_lightning.methods.pipeline import (
    Calibrated,
    check_fingerprint,
    read_alone,
    read_calls,
    repair_request,
)
from gapa_lightning.methods.tables import is_table
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.tracing.borrowing import device_of
from gapa_lightning.observe.tracing.call import BoundCall, UserCode
from gapa_lightning.observe.tracing.copying import frozen_copy
from gapa_lightning.observe.tracing.fingerprints import all_modules, check_unsaved, fingerprint, hashes_of
from gapa_lightning.observe.tracing.weight_watch import WeightWatch


class GAPA(MoveHooks, Calibrated):
    """A trained model with error bars. Call it as you would call the model, and get a `Prediction`.

    Do not build one yourself: it comes from `gl.fit`, `gl.load`, `GAPACallback.gapa` or `GAPAModule.gapa`.

    Args:
        model: The network, also kept as the attribute `model`. `.to()` moves or casts it. The GPs follow
            it, and keep their own precision.
        calibration: What a fit learnt about that network.
        code: The functions that the fit was given.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> data = ToyDataModule()
        >>> model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        >>> gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader())
        >>> x = torch.zeros(5, 1)
        >>> torch.equal(gapa(x).mean, model(x))
        True
        >>> gapa(x).std.shape
        torch.Size([5, 1])
    """

    __call__: Callable[..., AnyPrediction]
    _format = "calibration"
    _kind: type[GAPAMethod] = GAPAMethod

    def __init__(self, model: nn.Module, calibration: FittedGAPA, code: UserCode | None = None) -> None:
        super().__init__()
        self.model = model
        self._fitted = calibration
        self._code = code or UserCode()
        self._replays: Replays | None = None
        self._note_weights()
        self._study_model()

    @never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> AnyPrediction:
        """Predict a batch, given as the model's own arguments. With `predict=`, it takes the whole batch.

        Numpy arrays, and floats of another precision than the model's, are converted where it needs that.

        Returns:
            A `RegressionPrediction` or a `ClassPrediction`, shaped like the model's output.
        """
        if self._table is not None and len(args) == 1 and is_table(args[0]):
            return self.predict(args[0])
        self._check_weights()
        inputs = self._conversion(Inputs(args, kwargs))
        if self._fitted.posterior.plan.probes is None:
            if self._replays is None or self._replays.fitted is not self._fitted:
                self._replays = Replays(self._fitted, self._bound, self._names)
            return self._replays(inputs, lambda: self._predict(inputs, pooled=True))
        # The model may write into its inputs, and the user may once it has returned.
        kept = inputs.map(torch.clone)
        prediction = self._predict(inputs, pooled=True)
        origin, device = device_of(self.model), prediction.mean.device
        # Probabilities need only the mean over the classes. Each logit's variance costs many passes.
        deferred = Deferred(lambda: self._variance(kept, origin).to(device))
        return prediction._with(variance=deferred, epistemic=deferred)

    def _variance(self, inputs: Inputs, origin: torch.device) -> Tensor:
        """Of each logit, for a call made while the model was on `origin`. It may have been moved or cast."""
        self._check_weights()
        device = device_of(self.model)
        if origin.type == "cpu" and device != origin:
            # Nothing tells which of these inputs must stay on the CPU, as a packed sequence's lengths must.
            return GAPA(frozen_copy(self.model).cpu(), self._fitted, self._code)._variance(inputs, origin)
        moved = inputs.map(lambda t: t.to(device if t.device == origin else t.device, copy=True))
        return self._predict(self._conversion(moved), pooled=False).variance

    def _calls(self, loader: Any) -> Iterator[Inputs]:
        return read_calls(self._network, self._fitted.posterior.plan.layout.task_name, loader)

    @property
    def _network(self) -> BoundCall:
        return self._fitted.posterior.plan.bound(self.model, self._code)

    def _method(self) -> GAPAMethod:
        self._check_weights()
        return self._measuring(pooled=True)

    def _measuring(self, pooled: bool) -> GAPAMethod:
        if (device := device_of(self.model)) != self._fitted.calibration.constant.device:
            with torch.inference_mode(False):
                self._fitted = self._fitted.to(device)
        return self._kind(self._bound, self._fitted.posterior, self._names, pooled=pooled)

    def _converted(self, inputs: Inputs) -> Inputs:
        return self._conversion(inputs)

    def _request(self) -> Request:
        return repair_request(self._fitted.calibration)

    def _rows(self, loader: Any) -> Reader:
        return read_alone(self._network, self._fitted.posterior.plan.layout.task_name, loader)

    def _with(self, calibration: Calibration) -> Self:
        return type(self)(self.model, FittedGAPA(self._fitted.posterior, calibration), self._code)

    def _stored(self) -> dict[str, Any]:
        # A cast since the fit has changed these hashes, as it has the fingerprint.
        posterior = self._fitted.posterior
        posterior = replace(posterior, plan=replace(posterior.plan, unsaved=self._unsaved))
        fitted = replace(self._fitted, posterior=posterior)
        return {"fingerprint": self._fingerprint, "calibration": fitted.state()}

    def _restored(self, content: dict[str, Any], source: str) -> Self:
        return self._from_stored(content, source, self.model, self._code)

    @classmethod
    def _from_stored(cls, content: dict[str, Any], source: str, model: nn.Module, code: UserCode) -> Self:
        gapa = cls(model, FittedGAPA.from_state(content["calibration"]).to(device_of(model)), code)
        check_fingerprint(gapa._fingerprint, content["fingerprint"], source)
        check_unsaved(model, gapa._fitted.posterior.plan.unsaved or {}, source)
        return gapa

    def _predict(self, inputs: Inputs, *, pooled: bool) -> AnyPrediction:
        method = self._measuring(pooled)
        return method.predict(self._fitted.calibration, inputs)

    def differentiable(self) -> "GAPA":
        """A copy whose predictions can be differentiated in float inputs, at about twice the cost.

        Gradients flow from `mean`, `bias`, `variance` and the intervals. None reach the model's weights.

        Example:
            >>> import torch
            >>> import gapa_lightning as gl
            >>> from gapa_lightning.datamodules import ToyDataModule
            >>> data = ToyDataModule()
            >>> model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
            >>> gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader())
            >>> x = torch.zeros(5, 1, requires_grad=True)
            >>> gapa.differentiable()(x).variance.sum().backward()
            >>> x.grad.shape
            torch.Size([5, 1])
        """
        self._check_weights()
        if self._fitted.posterior.plan.sketched:
            raise GAPAError(
                "Gradients need exact variances: at most 32 outputs, not along tokens or pixels, and rows "
                "that share no activations. Pick fewer outputs with output=."
            )
        with torch.inference_mode(False):
            smooth = GAPA(frozen_copy(self.model), self._fitted, self._code)
        smooth._kind = SmoothMethod
        return smooth

    def as_botorch(self) -> Any:
        """This regression as a BoTorch `Model`, for a network that takes one tensor `(batch, inputs)`.

        Its posterior is Gaussian, around the expected target and with the error that rows share. The rest of
        `variance` is its observation noise.

        Example:
            >>> import torch
            >>> import gapa_lightning as gl
            >>> from gapa_lightning.datamodules import ToyDataModule
            >>> data = ToyDataModule()
            >>> model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
            >>> gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader())
            >>> gapa.as_botorch().posterior(torch.zeros(4, 3, 1)).mean.shape
            torch.Size([4, 3, 1])
        """
        calibration, layout = self._fitted.calibration, self._fitted.posterior.plan.layout
        if layout.task.has_classes:
            raise GAPAError("as_botorch is for a regression, and this is a classifier. Use differentiable().")
        if calibration.covariance is None:
            raise no_covariance_error("as_botorch")
        try:
            from gapa_lightning.methods.gapa.surrogate import Surrogate
        except ImportError as error:
            raise GAPAError('BoTorch is missing. In a clone, run pip install ".[botorch]".') from error
        whole = self._with(replace(calibration, covariance=calibration.covariance.whole()))
        return Surrogate(whole.differentiable(), layout.channels)

    def export(
        self, example: Tensor | tuple[Tensor, ...] | Mapping[str, Tensor], *, level: float = 0.9
    ) -> torch.export.ExportedProgram:
        """Turn the model and its error bars into a program that runs without this package.

        Args:
            example: A batch `(batch, ...)` of the model's input. For several, a tuple or a dict of them.
            level: The probability of the interval, for regression.

        Returns:
            A program for batches of any size of the same inputs, which `torch.onnx.export` accepts. It
            returns a dict of `mean`, `variance`, and the interval's `lower` and `upper` or, for a classifier,
            `probs`.

        Example:
            >>> import torch
            >>> import gapa_lightning as gl
            >>> from gapa_lightning.datamodules import ToyDataModule
            >>> data = ToyDataModule()
            >>> model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
            >>> gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader())
            >>> program = gapa.export(torch.zeros(5, 1))
            >>> list(program.module()(torch.zeros(3, 1)))
            ['mean', 'variance', 'lower', 'upper']
        """
        # A frozen copy keeps the weights' own gradients out of the graph.
        self._check_weights()
        frozen = GAPA(frozen_copy(self.model), self._fitted, self._code)
        # Nothing can change the copy, and a trace cannot compare values.
        frozen._watch = WeightWatch({})
        return export_program(frozen, example, level)

    def train(self, mode: bool = True) -> Self:
        """The model's mode is the user's. Predictions are always made in eval mode."""
        self.training = mode
        return self

    def _before_move(self) -> None:
        self._check_weights()

    def _after_move(self) -> None:
        # A cast to lower precision changes the fingerprint, but not which network this is.
        self._note_weights()
        follow_parameters(self.model)

    def _note_weights(self) -> None:
        self._fingerprint = fingerprint(self.model)
        self._unsaved = hashes_of(self.model, self._fitted.posterior.plan.unsaved or {})

    def _is_for(self, model: nn.Module) -> bool:
        return fingerprint(model) == self._fingerprint and hashes_of(model, self._unsaved) == self._unsaved

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_bound": None,
            "_conversion": None,
            "_replays": None,
            "_watch": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy studies its own model at its first prediction. A release pickled `_fitted` as `_calibration`.
        defaults = {"_fitted": state.pop("_calibration", None), "_code": UserCode(), "_unsaved": {}}
        super().__setstate__(defaults | state | {"_names": {}})

    def _check_weights(self) -> None:
        if next(iter(self._names), None) is self.model and self._watch.is_unchanged():
            return
        if not self._is_for(self.model):
            raise GAPAError(
                "The model's weights have changed since GAPA was fitted, so the calibration is for other "
                "weights. Fit it again, or load the weights that it was fitted for."
            )
        self._study_model()

    def _study_model(self) -> None:
        self._names = module_names(self.model)
        self._watch = WeightWatch(all_modules(self.model) if self._unsaved else self._names)
        self._bound = self._network
        self._conversion = Conversion(self._bound)
        self._replays = None
