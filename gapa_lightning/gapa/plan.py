"""What GAPA reads from a model, and one forward pass read that way."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gapa_lightning.calibration.layout import OutputLayout
from gapa_lightning.loading.unpacking import Inputs
from gapa_lightning.storage.records import Record
from gapa_lightning.tracing.outputs import select_output
from gapa_lightning.tracing.sites import Site, SiteKey
from gapa_lightning.tracing.tracer import SiteValues, Tracer


class Plan(Record, schema="plan"):
    # The sites whose neurons have GPs, and the one whose whole vector is compared with the training data.
    sites: list[Site]
    joint_site: Site | None
    # Whether the joint site runs along a sequence, which may be padded.
    joint_sequence: bool
    output: str | int | None
    layout: OutputLayout

    @cached_property
    def wanted(self) -> dict[SiteKey, Site]:
        return {site.key: site for site in [*self.sites, self.joint_site] if site is not None}


@dataclass(frozen=True)
class Trace:
    """One forward pass. `output` has its batch axis, and `shape` is the one that the model returned."""

    output: Tensor
    shape: torch.Size
    values: dict[SiteKey, SiteValues]

    def pre(self, site: Site) -> Tensor:
        """The pre-activations `(batch, *positions, neurons)`, in float32 or better."""
        return precise(site.arrange(self.values[site.key].pre, self.output.shape[0]))

    def post(self, site: Site) -> Tensor:
        return precise(site.arrange(self.values[site.key].post, self.output.shape[0]))

    def unpadded(self, site: Site) -> Tensor | None:
        """`(batch, positions)`, where the site runs along a sequence whose padding the model declared."""
        mask = self.values[site.key].unpadded
        return mask if mask is not None and mask.shape == self.pre(site).shape[:-1] else None

    def labelled(self, plan: Plan, target: Tensor) -> Tensor | None:
        """`(batch, positions)`: which rows of an arranged target are neither ignored nor padding."""
        layout = plan.layout
        known = layout.task.labelled(target, layout.positional)
        unpadded = self.unpadded(plan.sites[-1]) if layout.positional else None
        if known is None or unpadded is None or unpadded.shape != known.shape:
            return known
        return known & unpadded

    def pull_back(self, sites: list[Site], cotangent: Tensor, create_graph: bool = False) -> list[Tensor]:
        """`cotangentᵀ ∂output/∂activation` for each site, arranged like its pre-activations."""
        edges = [self.values[site.key].edge for site in sites]
        gradients = torch.autograd.grad(
            self.output,
            edges,  # type: ignore[arg-type]
            cotangent,
            retain_graph=True,
            create_graph=create_graph,
        )
        examples = self.output.shape[0]
        return [precise(site.arrange(g, examples)) for site, g in zip(sites, gradients, strict=True)]


def precise(values: Tensor) -> Tensor:
    """Variances computed in half precision come out negative."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    # Entering torch.autocast costs as much as a small layer, even to turn it off.
    return (
        torch.autocast(device.type, enabled=False)
        if torch.is_autocast_enabled(device.type)
        else nullcontext()
    )


def trace(
    model: nn.Module, names: Mapping[nn.Module, str], plan: Plan, inputs: Inputs, *, propagate: bool = True
) -> Trace:
    """Run a `borrowed` model. With `propagate`, the output can be differentiated at the sites."""
    differentiated = {site.key for site in plan.sites} if propagate else set()
    if plan.joint_site is not None and plan.joint_sequence:
        differentiated.add(plan.joint_site.key)
    tracer = Tracer(names, plan.wanted, differentiated, twice=propagate and plan.layout.wide)
    output = select_output(tracer.run(model, inputs), plan.output)
    return Trace(plan.layout.batched(output), output.shape, tracer.values)
