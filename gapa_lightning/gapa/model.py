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
from gapa_lightning.gapa.export import export_program
from gapa_lightning.gapa.plan import trace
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
        self._writes = write_counts(module_names(model))

    def forward(self, *args: Any, **kwargs: Any) -> Prediction:
        with borrowed(self.model) as names:
            self._check_weights(names)
            seen = trace(self.model, names, self._calibration.posterior.plan, Inputs(args, kwargs))
            if seen.output.device != self._calibration.head.constant.device:
                self._calibration = self._calibration.to(seen.output.device)
            posterior, head = self._calibration.posterior, self._calibration.head
            propagated, distance = posterior.measure(seen)
            mean = seen.output.detach().reshape(seen.shape)
            return head.predict(posterior.plan.layout, mean, propagated.reshape(seen.shape), distance)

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
        self._check_weights(module_names(self.model))
        super()._apply(fn, recurse)
        self._fingerprint = fingerprint(self.model)
        return self

    def _check_weights(self, names: dict[nn.Module, str]) -> None:
        writes = write_counts(names)
        if writes != self._writes and fingerprint(self.model) != self._fingerprint:
            raise GAPAError(
                "The model's weights have changed since GAPA was fitted, so the calibration is for other "
                "weights. Fit it again, or load the weights that it was fitted for."
            )
        self._writes = writes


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
