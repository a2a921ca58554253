"""A trained network together with its calibrated Laplace approximation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from gapa_lightning.compat.torch import pytree
from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.core.rows import Inputs
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.laplace.approximation import Approximation, Units
from gapa_lightning.methods.laplace.measuring import LaplaceMethod
from gapa_lightning.methods.pipeline import (
    Calibrated,
    check_fingerprint,
    read_alone,
    read_calls,
    repair_request,
)
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.tracing.borrowing import borrowed, device_of
from gapa_lightning.observe.tracing.call import BoundCall, Call
from gapa_lightning.observe.tracing.fingerprints import fingerprint
from gapa_lightning.storage.records import Record


class FittedLaplace(Record, schema="laplace"):
    layout: OutputLayout
    units: Units
    calibration: Calibration
    method: str
    points: int
    # The parameters with a posterior. None leaves the choice to laplace-torch.
    weights: list[str] | None
    estimator: dict[str, Any]
    # How the network is called, and the part of its result. With no call, the module's options say both.
    call: Call | None
    output: Any
    # The smallest hashes of the training rows, by which a repair recognises those rows.
    hashes: Tensor | None
    # For the covariance between rows.
    landmarks: Tensor | None = None


class Laplace(Calibrated):
    """It is for the device and the precision that the network has when it is made."""

    _format = "laplace"

    def __init__(self, network: BoundCall, fitted: FittedLaplace) -> None:
        self._network = (
            network if fitted.call is None else replace(network, call=fitted.call, output=fitted.output)
        )
        self._fitted = fitted.to(device_of(network.model))

    def __call__(self, x: Tensor) -> AnyPrediction:
        method, covariance = self._method(), self._fitted.calibration.covariance
        if covariance is not None and not method.layout.task.has_classes:
            method.deferring, method.all_factors = True, covariance.updates is not None
        return method.predict(self._fitted.calibration, Inputs((x,)))

    @cached_property
    def _approximation(self) -> Approximation:
        fitted, network = self._fitted, self._network
        # The prior has the precision that the weights had, which the inputs need not share.
        prior = fitted.estimator["log_prior_precision" if fitted.method == "valla" else "prior_precision"]
        stored, dtype = prior.dtype, next(network.model.parameters()).dtype
        if dtype != stored and fitted.method in ("ella", "valla"):
            raise GAPAError(f"ELLA and VaLLA run only as fitted, in {stored}. Cast the module back.")

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype if tensor.dtype == stored else tensor.dtype, copy=True)

        with borrowed(network.model):
            settings = fitted.method, fitted.layout.task_name, fitted.units._map(cast), selected(network)
            approximation = Approximation(network.module, *settings, fitted.points, fitted.weights)
            approximation.estimator.load_state_dict(pytree.tree_map_only(Tensor, cast, fitted.estimator))
        approximation.landmarks = None if fitted.landmarks is None else fitted.landmarks.to(dtype)
        return approximation

    def _method(self) -> LaplaceMethod:
        return LaplaceMethod(self._network, self._fitted.layout, self._approximation, self._fitted.hashes)

    def _request(self) -> Request:
        return repair_request(self._fitted.calibration)

    def _rows(self, loader: Any) -> Reader:
        return read_alone(self._network, self._fitted.layout.task_name, loader)

    def _calls(self, loader: Any) -> Iterator[Inputs]:
        return read_calls(self._network, self._fitted.layout.task_name, loader)

    def _with(self, calibration: Calibration) -> Self:
        return type(self)(self._network, replace(self._fitted, calibration=calibration))

    def _stored(self) -> dict[str, Any]:
        return {"fingerprint": fingerprint(self._network.model), "fitted": self._fitted.state()}

    def _restored(self, content: dict[str, Any], source: str) -> Self:
        check_fingerprint(fingerprint(self._network.model), content["fingerprint"], source)
        return type(self)(self._network, FittedLaplace.from_state(content["fitted"]))


def selected(network: BoundCall) -> Any:
    """The option `output`, as laplace-torch's copy of the network takes it."""
    return network.needed("output") or network.output
