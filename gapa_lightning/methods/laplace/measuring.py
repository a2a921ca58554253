"""Laplace as the pipeline sees it: the network's output, and the variance of its linearisation."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.core.fitted import Measurement
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.prediction.deferred import Deferred
from gapa_lightning.core.rows import Inputs
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.laplace.approximation import Approximation
from gapa_lightning.methods.method import Measured, Method
from gapa_lightning.observe.tracing.borrowing import borrowed, device_of
from gapa_lightning.observe.tracing.call import BoundCall


class LaplaceMethod(Method):
    """Without an approximation it measures the network alone, and every variance is zero."""

    # Whether the factors, which cost more than the variance, may wait until a prediction is asked for them.
    deferring = False

    def __init__(
        self,
        network: BoundCall,
        layout: OutputLayout,
        approximation: Approximation | None = None,
        hashes: Tensor | None = None,
        extent: Tensor | None = None,
    ) -> None:
        self.network, self.layout, self.approximation = network, layout, approximation
        self.device, self.hashes, self.extent = device_of(network.model), hashes, extent

    def running(self) -> AbstractContextManager[Any]:
        return borrowed(self.network.model)

    def measure(self, inputs: Inputs) -> Measured:
        x = only_input(inputs)
        # The network may write into its input.
        mean = self.network.select(self.network.callee(x.clone()))
        output = self.layout.batched(mean)
        raw = (
            torch.zeros_like(output) if self.approximation is None else self.approximation.variance(x.clone())
        )
        measurement = Measurement(raw.view(output.shape), factors=self._factors(x))
        return Measured(mean, output, measurement, x.reshape(len(x), x.shape[1:].numel()))

    def _factors(self, x: Tensor) -> Any:
        approximation = self.approximation
        if (
            approximation is None
            or approximation.landmarks is None
            or not (self.all_factors or self.deferring)
        ):
            return None
        kept = x.clone()

        def factors() -> Tensor:
            with self.running():
                return approximation.factors(kept)

        return factors() if self.all_factors else Deferred(factors)


def only_input(inputs: Inputs) -> Tensor:
    given = [*inputs.args, *inputs.kwargs.values()]
    if len(given) != 1 or not isinstance(given[0], Tensor) or not given[0].is_floating_point():
        raise GAPAError("LaplaceModule needs a network that is called with one float tensor. Use GAPAModule.")
    return given[0]
