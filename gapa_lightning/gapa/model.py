"""A trained model together with its calibration."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from gapa_lightning.errors import GAPAError
from gapa_lightning.gapa.backbone import (
    borrowed,
    device_of,
    fingerprint,
    frozen_copy,
    module_names,
    write_counts,
)
from gapa_lightning.gapa.calibration import Calibration
from gapa_lightning.gapa.chain import Chain
from gapa_lightning.gapa.export import export_program
from gapa_lightning.gapa.plan import Trace, trace
from gapa_lightning.prediction import Prediction
from gapa_lightning.storage import StrPath, atomic_write, read_torch_file
from gapa_lightning.unpacking import Inputs


class GAPA(nn.Module):
    """Call it as you would call the model, and get a prediction with error bars.

    It comes from `gl.fit`, `gl.load`, `GAPACallback.gapa` or `GAPAModule.gapa`.

    Attributes:
        model: The network. `.to()` moves or casts it; the GPs follow it and keep their own precision.
    """

    def __init__(self, model: nn.Module, calibration: Calibration) -> None:
        super().__init__()
        self.model = model
        self._calibration = calibration
        self._fingerprint = fingerprint(model)
        self._study_model()

    def forward(self, *args: Any, **kwargs: Any) -> Prediction:
        self._check_weights()
        inputs, chain = Inputs(args, kwargs), self._chain
        if chain is not None and chain.takes(inputs):
            with torch.inference_mode(False), torch.set_grad_enabled(False):
                return self._predict(chain.trace(args[0]))
        with borrowed(self.model, self._names) as names:
            return self._predict(trace(self.model, names, self._calibration.posterior.plan, inputs))

    def _predict(self, seen: Trace) -> Prediction:
        if seen.output.device != self._calibration.head.constant.device:
            self._calibration = self._calibration.to(seen.output.device)
        posterior, head = self._calibration.posterior, self._calibration.head
        mean, (propagated, distance) = seen.output.detach(), posterior.measure(seen)
        if mean.shape != seen.shape:
            mean, propagated = mean.reshape(seen.shape), propagated.reshape(seen.shape)
        return head.predict(posterior.plan.layout, mean, propagated, distance)

    def save(self, path: StrPath) -> None:
        """Write the calibration, without the model's weights. Read it with `gl.load(path, model)`."""
        with atomic_write(path) as scratch:
            torch.save(self._calibration.stamped(self._fingerprint), scratch)

    def export(self, example: Tensor, *, level: float = 0.9) -> torch.export.ExportedProgram:
        """A program that runs without this package, on batches of any size, and converts to ONNX.

        It returns a dict of `mean`, `variance`, and either the interval's `lower` and `upper` or `probs`.

        Args:
            example: A batch of the model's one input.
            level: The probability of the interval.
        """
        # A frozen copy keeps the weights' own gradients out of the graph.
        return export_program(GAPA(frozen_copy(self.model), self._calibration), example, level)

    def train(self, mode: bool = True) -> Self:
        """The model's mode is the user's. Predictions are always made in eval mode."""
        self.training = mode
        return self

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        # A cast to lower precision changes the fingerprint, but not which network this is.
        self._check_weights()
        super()._apply(fn, recurse)
        self._fingerprint = fingerprint(self.model)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy studies its own model at its first prediction.
        super().__setstate__(state | {"_names": {}})

    def _check_weights(self) -> None:
        if next(iter(self._names), None) is self.model and write_counts(self._names) == self._writes:
            return
        if fingerprint(self.model) != self._fingerprint:
            raise GAPAError(
                "The model's weights have changed since GAPA was fitted, so the calibration is for other "
                "weights. Fit it again, or load the weights that it was fitted for."
            )
        self._study_model()

    def _study_model(self) -> None:
        self._names = module_names(self.model)
        self._writes = write_counts(self._names)
        self._chain = Chain.find(self.model, self._names, self._calibration.posterior.plan)


def load(path: StrPath, model: nn.Module) -> GAPA:
    """Read a calibration that `gapa.save` or `GAPACallback` wrote, for the model that it was fitted to."""
    return restore(read_torch_file(path), model, str(path))


def restore(content: dict[str, Any], model: nn.Module, source: str) -> GAPA:
    gapa = GAPA(model, Calibration.from_stamped(content, source).to(device_of(model)))
    if gapa._fingerprint != content["fingerprint"]:
        raise GAPAError(
            f"{source} is a calibration for other weights than this model's. Load the checkpoint that it "
            "was fitted for into the model, or fit GAPA again."
        )
    return gapa
