"""What GAPA reads from a model, and one forward pass read that way."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.rows import Inputs
from gapa_lightning.methods.tally import HASHED_VALUES
from gapa_lightning.observe.tracing.call import BoundCall, Call, UserCode
from gapa_lightning.observe.tracing.padding import declared_mask
from gapa_lightning.observe.tracing.ragged import RowOwners, find_owners
from gapa_lightning.observe.tracing.sites import Site, SiteKey
from gapa_lightning.observe.tracing.tracer import SiteValues, Tracer, pull
from gapa_lightning.storage.records import Record

# In float16, gradients are taken as if no output were larger than this.
FLOAT16_OUTPUT = 256


class Plan(Record, schema="plan"):
    # The sites whose neurons have GPs, and the one whose whole vector is compared with the training data.
    sites: list[Site]
    joint_site: Site | None
    # Whether the joint site runs along a sequence, which may be padded.
    joint_sequence: bool
    output: Any
    layout: OutputLayout
    # None in a file from before steps were followed.
    call: Call | None = None
    # The largest output among the first validation rows.
    output_size: float = 1.0
    # A hash of each weight that the prediction uses and the state dict leaves out. None in older files.
    unsaved: dict[str, str] | None = None
    # Whether each token or pixel has a distance of its own, since the joint site has the output's positions.
    by_position: bool = False
    # For a classifier's mean variance over its classes: cotangents `(probes, inputs)` at its last layer.
    probes: Tensor | None = None

    def bound(self, model: nn.Module, code: UserCode) -> BoundCall:
        return BoundCall(model, self.call or Call(), self.output, code)

    @cached_property
    def sketched(self) -> bool:
        """Whether the exact variance would take too many backward passes."""
        return self.layout.wide or any(site.rows == "shared" for site in self.sites)

    @cached_property
    def marked(self) -> Site:
        """The site by which examples are recognised. One neuron, as of a final softplus, confuses them."""
        last = self.sites[-1]
        alike = [site for site in self.sites if site.ndim == last.ndim == 2 and site.rows == last.rows]
        return next((site for site in reversed(alike) if site.neurons > 2), last)

    @cached_property
    def wanted(self) -> dict[SiteKey, Site]:
        return {site.key: site for site in [*self.sites, self.joint_site] if site is not None}


@dataclass(frozen=True)
class Trace:
    """One forward pass. `output` has its batch axis and, for a classifier, holds logits.

    `mean` is what the model returned.
    """

    output: Tensor
    mean: Tensor
    values: dict[SiteKey, SiteValues]
    owners: dict[SiteKey, RowOwners] = field(default_factory=dict, kw_only=True)
    # In float16, a power of two that keeps the Jacobian of a large output from overflowing.
    shrink: Tensor | None = field(default=None, kw_only=True)
    # The input and the weight of the last linear layer.
    head: tuple[Tensor, Tensor] | None = field(default=None, kw_only=True)
    # As in `Tracer`.
    lookups: list[tuple[str, Tensor, int]] = field(default_factory=list, kw_only=True)
    # Whether all of this, gradients too, can be differentiated in the inputs.
    smooth: bool = field(default=False, kw_only=True)
    _sensitivities: dict[SiteKey, Tensor] = field(default_factory=dict, init=False)

    def pre(self, site: Site) -> Tensor:
        """The pre-activations `(batch, *positions, neurons)`, in float32 or better."""
        return self._arranged(site, self.values[site.key].pre)

    def post(self, site: Site) -> Tensor:
        return self._arranged(site, self.values[site.key].post)

    def rounding(self, site: Site) -> float:
        """A bound on the relative error of the pre-activations in half precision, and otherwise 0."""
        dtype = self.values[site.key].pre.dtype
        return torch.finfo(dtype).eps if dtype in (torch.bfloat16, torch.float16) else 0.0

    def sensitivities(self, sites: list[Site]) -> list[Tensor]:
        """`pull_back` of the one output, or of a fixed mix of several. Each is computed once."""
        if missing := [site for site in sites if site.key not in self._sensitivities]:
            cotangent, shape = torch.ones_like(self.output), self.output.shape[1:]
            if math.prod(shape) > 1:
                # Uneven weights, since a plain sum or difference of the outputs may be constant.
                mix = torch.arange(math.prod(shape), device=cotangent.device).mul(2.4).cos() + 0.1
                cotangent = cotangent * (mix + mix.sign() / 2).view(shape).to(cotangent)
            gradients = self.pull_back(missing, cotangent)
            self._sensitivities.update(zip((site.key for site in missing), gradients, strict=True))
        return [self._sensitivities[site.key] for site in sites]

    def _arranged(self, site: Site, values: Tensor) -> Tensor:
        if site.rows == "ragged":
            return precise(self.owners[site.key].padded(site.flat(values)))
        return precise(site.arrange(values, self.output.shape[0]))

    def unpadded(self, site: Site) -> Tensor | None:
        """`(batch, positions)`, where the site runs along a sequence whose padding the model declared."""
        if site.rows == "ragged":
            return self.owners[site.key].unpadded
        mask = self.values[site.key].unpadded
        return mask if mask is not None and mask.shape == self.pre(site).shape[:-1] else None

    def marks(self, site: Site) -> Tensor:
        """A few neurons identify an example whatever its padding, and whatever form its inputs have."""
        return self.pre(site)[..., :: -(-site.neurons // HASHED_VALUES)]

    def pull_back(self, sites: list[Site], cotangent: Tensor, create_graph: bool = False) -> list[Tensor]:
        """`cotangentᵀ ∂output/∂activation` for each site, arranged like its pre-activations."""
        gradients = self.gradients(sites, cotangent, create_graph)
        return [self._arranged(site, gradient) for site, gradient in zip(sites, gradients, strict=True)]

    def pull_back_from_head(self, sites: list[Site], cotangent: Tensor) -> list[Tensor]:
        """The same from the last layer's input, with one cotangent `(inputs,)` for all its positions."""
        assert self.head is not None
        features, weight = self.head
        cotangent = cotangent.to(features).view(-1, *[1] * (weight.ndim - 2)).expand_as(features)
        gradients = pull(features, [self.values[site.key] for site in sites], cotangent)
        return [self._arranged(site, gradient) for site, gradient in zip(sites, gradients, strict=True)]

    def gradients(self, sites: list[Site], cotangent: Tensor, create_graph: bool = False) -> Sequence[Tensor]:
        values = [self.values[site.key] for site in sites]
        create_graph = create_graph or self.smooth
        if self.shrink is None or create_graph:
            return pull(self.output, values, cotangent, create_graph)
        gradients = pull(self.output, values, (cotangent * self.shrink).to(cotangent))
        return [precise(gradient) / self.shrink for gradient in gradients]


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


class _SmoothTracer(Tracer):
    """Autograd records from the inputs on, and the sites' values stay in its graph."""

    def run(self, model: Callable[..., Any], inputs: Inputs) -> Any:
        self.recording = self.twice = True
        return super().run(model, inputs)

    def _kept(self, key: SiteKey, values: Tensor) -> Tensor:
        return values.clone()


def trace(
    network: BoundCall,
    names: Mapping[nn.Module, str],
    plan: Plan,
    inputs: Inputs,
    *,
    propagate: bool | list[Site] = True,
    smooth: bool = False,
) -> Trace:
    """Run a `borrowed` model. With `propagate`, the output can be differentiated at all sites, or these."""
    ragged = [site for site in plan.wanted.values() if site.rows == "ragged"]
    differentiated = {site.key for site in (plan.sites if propagate is True else propagate or []) + ragged}
    if plan.joint_site is not None and plan.joint_sequence and not plan.by_position:
        differentiated.add(plan.joint_site.key)
    kind = _SmoothTracer if smooth else Tracer
    tracer = kind(names, plan.wanted, differentiated, twice=propagate is True and plan.sketched)
    tracer.unpadded = declared_mask(inputs) if plan.by_position else None
    output = network.select(tracer.run(network.callee, inputs))
    shrink, device = None, output.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is torch.float16
    if output.numel() and (
        autocast or any(seen.post.dtype is torch.float16 for seen in tracer.values.values())
    ):
        size = output.detach().float().abs().nan_to_num(0, 0).amax().clamp_min(plan.output_size)
        shrink = (FLOAT16_OUTPUT / size).clamp_max(1).log2().floor().exp2()
    mean = output if smooth else output.detach()
    seen = Trace(
        plan.layout.batched(output),
        mean,
        tracer.values,
        shrink=shrink,
        head=tracer.head,
        lookups=tracer.lookups,
        smooth=smooth,
    )
    if ragged:

        def flat_gradients(cotangent: Tensor) -> list[Tensor]:
            return [site.flat(g) for site, g in zip(ragged, seen.gradients(ragged, cotangent), strict=True)]

        seen.owners.update(
            zip(
                (site.key for site in ragged),
                find_owners(seen.output, flat_gradients, shrink is not None),
                strict=True,
            )
        )
    return seen
