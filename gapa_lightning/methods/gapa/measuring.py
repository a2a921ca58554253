"""GAPA as the pipeline sees it: a traced forward pass, and the variance that its GPs give that pass."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from gapa_lightning.compat.torch import module_names
from gapa_lightning.core.rows import Inputs
from gapa_lightning.methods.gapa.plan import trace
from gapa_lightning.methods.gapa.posterior import Posterior
from gapa_lightning.methods.method import Measured, Method
from gapa_lightning.observe.tracing.borrowing import borrowed, device_of
from gapa_lightning.observe.tracing.call import BoundCall


class GAPAMethod(Method):
    """Without `pooled`, each class gets its own variance even where the plan could spare that."""

    # Whether results can be differentiated in the inputs.
    smooth = False

    def __init__(
        self,
        network: BoundCall,
        posterior: Posterior,
        names: dict[nn.Module, str] | None = None,
        *,
        pooled: bool = True,
    ) -> None:
        self.network, self.posterior, self.pooled = network, posterior, pooled
        self.names = names or module_names(network.model)
        self.layout, self.device = posterior.plan.layout, device_of(network.model)
        self.hashes, self.extent = posterior.hashes, posterior.extent
        self.spread = None if posterior.stored is None else posterior.stored.spread

    def running(self) -> AbstractContextManager[Any]:
        return borrowed(self.network.model, self.names)

    def measure(self, inputs: Inputs) -> Measured:
        plan = self.posterior.plan
        seen = trace(self.network, self.names, plan, inputs, smooth=self.smooth)
        factored = self.all_factors or not self.layout.task.has_classes
        measurement, site = self.posterior.measure(seen, self.pooled, factored), plan.marked
        return Measured(seen.mean, seen.output, measurement, seen.marks(site), seen.unpadded(site))


class SmoothMethod(GAPAMethod):
    """Its results can be differentiated in the inputs."""

    smooth = True

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), torch.enable_grad():
            yield
