"""The stored form of a fitted NNGP. It grows with the rows, not with their square: the factor is left out."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gapa_lightning.core.fitted import Calibration
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.activations import find_activation
from gapa_lightning.methods.nngp.convolution import ConvNetwork, Convolutions
from gapa_lightning.methods.nngp.network import Network
from gapa_lightning.methods.nngp.posterior import Solution
from gapa_lightning.methods.nngp.scaling import Scalers
from gapa_lightning.methods.nngp.table import Function
from gapa_lightning.storage.formats import nngp_with_shared_calibration, stamp, upgraded
from gapa_lightning.storage.records import Record


class Settings(Record, schema="settings"):
    """A kernel as plain values. Code is never stored, so the user's own activation leaves a fingerprint."""

    depth: int
    activation: str | None
    weight_variance: float
    bias_variance: float
    ntk: bool
    table: bool
    fingerprint: list[float]
    convolutions: Convolutions | None = None

    @classmethod
    def of(cls, network: Network, table: bool) -> "Settings":
        variances = float(network.weight_variance), float(network.bias_variance)
        activation, fingerprint = network.activation, _fingerprint(network.activation.function)
        shapes = network.convolutions if isinstance(network, ConvNetwork) else None
        return cls(network.depth, activation.name, *variances, network.ntk, table, fingerprint, shapes)

    def network(self, function: Function) -> Network:
        """`function` is used only where the activation has no name."""
        found = find_activation(self.activation or function, self.table)
        if not np.allclose(_fingerprint(found.function), self.fingerprint):
            raise GAPAError(
                "This GP was fitted with an activation of your own, and code is never stored. Pass the same "
                "function again as activation= when you load it."
            )
        values = self.depth, found, self.weight_variance, self.bias_variance, self.ntk
        return Network(*values) if self.convolutions is None else ConvNetwork(*values, self.convolutions)


def _fingerprint(function: Function) -> list[float]:
    return function(torch.linspace(-2, 2, 12, dtype=torch.float64).sinh() * 2).tolist()


class Fitted(Record, schema="nngp"):
    """`inputs` are the training rows as they were given."""

    settings: Settings
    scalers: Scalers
    inputs: Tensor
    solution: Solution
    calibration: Calibration | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(old := state["calibration"], PickledCalibration):
            parts = {"scalers": state["scalers"].state(), "solution": state["solution"].state()}
            new = nngp_with_shared_calibration(parts | {"calibration": vars(old)})["calibration"]
            state = state | {"calibration": Calibration.from_state(new)}
        super().__setstate__(state)


class PickledCalibration(SimpleNamespace):
    """What a release's pickle of an NNGP holds in place of a `Calibration`."""


def stored(fitted: Fitted | None) -> dict[str, Any]:
    return stamp("nngp") | {"fitted": None if fitted is None else fitted.state()}


def restored(content: Any, source: str) -> Fitted | None:
    content = upgraded(content, "nngp", source, "does not hold an NNGP. Use the class that wrote it.")
    return None if content["fitted"] is None else Fitted.from_state(content["fitted"])
