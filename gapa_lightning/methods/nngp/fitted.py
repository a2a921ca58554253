"""The stored form of a fitted NNGP. It grows with the rows, not with their square: the factor is left out."""

from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from gapa_lightning.core.fitted import Calibration
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.base_kernel import KERNELS, NetworkKernel
from gapa_lightning.methods.nngp.inducing import Inducing
from gapa_lightning.methods.nngp.network import Network
from gapa_lightning.methods.nngp.posterior import Solution
from gapa_lightning.methods.nngp.scaling import Scalers
from gapa_lightning.methods.nngp.table import Function
from gapa_lightning.storage.formats import nngp_with_shared_calibration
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
    # Its name in `KERNELS`, and the arguments that are its own.
    kernel: str
    options: dict[str, Any]

    @classmethod
    def of(cls, kernel: NetworkKernel, network: Network) -> Self:
        """`network` has the values that were chosen."""
        variances = float(network.weight_variance), float(network.bias_variance)
        shared = network.depth, network.activation.name, *variances, network.ntk, kernel.table
        return cls(*shared, _fingerprint(network.activation.function), kernel.name, kernel.options())

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return super().from_state(_with_named_kernel(state))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_with_named_kernel(state))

    @property
    def variances(self) -> dict[str, float]:
        """To the last digit. A kernel keeps their logarithms."""
        return {"weight_variance": self.weight_variance, "bias_variance": self.bias_variance}

    def build(self, function: Function) -> NetworkKernel:
        """`function` is used only where the activation has no name."""
        if self.kernel not in KERNELS:
            raise GAPAError(f"This GP has the unknown kernel {self.kernel!r}. Import its class first.")
        shared: dict[str, Any] = {"depth": self.depth, "ntk": self.ntk, "table": self.table, **self.variances}
        kernel = KERNELS[self.kernel](activation=self.activation or function, **shared, **self.options)
        if not np.allclose(_fingerprint(kernel.activation.function), self.fingerprint):
            raise GAPAError(
                "This GP was fitted with an activation of your own, and code is never stored. Pass the same "
                "function again as activation= when you load it."
            )
        return kernel


def _with_named_kernel(state: dict[str, Any]) -> dict[str, Any]:
    """Up to version 2, a convolutional kernel was known by its `convolutions`: in a pickle, a record."""
    old = state.get("convolutions")
    options = old.state() if isinstance(old, Record) else old
    return {"kernel": "convolutional" if options else "dense", "options": options or {}} | state


def _fingerprint(function: Function) -> list[float]:
    return function(torch.linspace(-2, 2, 12, dtype=torch.float64).sinh() * 2).tolist()


class Fitted(Record, schema="nngp"):
    """`inputs` are the training rows as they were given or, with `inducing`, the inducing points.

    `hashes` and `extent` are as in `Method`.
    """

    settings: Settings
    scalers: Scalers
    inputs: Tensor
    solution: Solution
    calibration: Calibration | None = None
    hashes: Tensor | None = None
    extent: Tensor | None = None
    inducing: Inducing | None = None

    @property
    def rows(self) -> int:
        """The training rows that were used."""
        return len(self.inputs) if self.inducing is None else self.inducing.rows

    @property
    def disclosure(self) -> str:
        """What a file of it gives away."""
        if self.inducing is None:
            return f"The file holds its {self.rows:,} training rows, so share it as you would the data."
        return "The file holds averages of training rows, and no single one."

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(old := state["calibration"], PickledCalibration):
            parts = {"scalers": state["scalers"].state(), "solution": state["solution"].state()}
            new = nngp_with_shared_calibration(parts | {"calibration": vars(old)})["calibration"]
            state = state | {"calibration": Calibration.from_state(new)}
        super().__setstate__(state)


class PickledCalibration(SimpleNamespace):
    """What a release's pickle of an NNGP holds in place of a `Calibration`."""
