"""GAPA's covariance between rows, from the neurons that they share.

To first order, neuron `d` with the activation `a_d` adds `J_d a_d` to the output, where `J_d = ∂output/∂a_d`.
If each neuron's gain is a little off, two rows err together by `Σ_d J_d(x) a_d(x) · J_d(x′) a_d(x′)`.
"""

import math

import torch
from torch import Tensor

from gapa_lightning.compat.torch import exact_matmul
from gapa_lightning.methods.gapa.plan import Plan, Trace
from gapa_lightning.methods.gram import factors_of
from gapa_lightning.observe.tracing.sites import Site
from gapa_lightning.storage.records import Record

# A prediction holds this many float32 numbers for each row, which is under 1 KB.
RANK = 240
# A classifier's covariance serves only `select`, so its fit is spared a backward pass through all layers.
MOST_SITES, CLASSIFIER_SITES = 4, 2
# A network of fewer neurons than this misses shapes that its own features cannot show. Waves stand for them.
FEW_NEURONS, WAVES = 64, 64
# Their frequencies run between these powers of ten.
FREQUENCIES = 0.0, 1.0


class NeuronFeatures(Record, schema="features"):
    """Which neurons give features, and what the training rows make of them.

    Attributes:
        sites: Indices into the plan's sites, each of which gives at most `neurons` features.
        waves: The frequencies `(neurons + 1, waves)` of cosines of the first site, and last their phases.
        whitener: From a `FeatureSums`. None during the pass over the training rows.
    """

    sites: list[int]
    neurons: int
    waves: Tensor | None
    whitener: Tensor | None = None

    @classmethod
    def of(cls, plan: Plan) -> "NeuronFeatures | None":
        """None where a row's outputs are too many, or do not come from activations of its own."""
        layout, own = plan.layout, [n for n, site in enumerate(plan.sites) if site.rows != "shared"]
        if not own or layout.positional or (layout.wide and not layout.task.has_classes):
            return None
        if layout.task.has_classes:
            own = own[-CLASSIFIER_SITES:]
        elif len(own) > MOST_SITES:
            own = [own[round(n * (len(own) - 1) / (MOST_SITES - 1))] for n in range(MOST_SITES)]
        widths = [plan.sites[n].neurons for n in own]
        # What a narrow site leaves of its share goes to the others.
        neurons = max(n for n in range(1, RANK + 1) if sum(min(n, width) for width in widths) <= RANK)
        narrow = sum(widths) < FEW_NEURONS and plan.sites[own[0]].ndim <= 2
        return cls(own, neurons, _waves(widths[0]) if narrow else None)

    def chosen(self, plan: Plan) -> list[Site]:
        return [plan.sites[number] for number in self.sites]

    def blocks(self, trace: Trace, plan: Plan) -> list[Tensor]:
        """`(batch, features)` for each site. A neuron has one gain at all positions."""
        sites, blocks = self.chosen(plan), []
        for site, gradient in zip(sites, trace.sensitivities(sites), strict=True):
            post, step = trace.post(site), site.neurons // self.neurons
            if site.neurons > self.neurons:
                gradient, post = (part[..., : step * self.neurons : step] for part in (gradient, post))
            block = gradient * post
            blocks.append(block if block.ndim == 2 else block.flatten(1, -2).sum(1))
        if self.waves is not None:
            pre = trace.pre(sites[0])
            pre = pre if pre.ndim == 2 else pre.flatten(1, -2).sum(1)
            # The logarithm suits pre-activations of any size.
            squashed = pre.sign() * pre.abs().log1p()
            blocks.append((exact_matmul(squashed, self.waves[:-1]) + self.waves[-1]).cos())
        return blocks

    def factors(self, trace: Trace, plan: Plan) -> Tensor:
        assert self.whitener is not None
        return factors_of(self.blocks(trace, plan), self.whitener)


def _waves(neurons: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(neurons, WAVES, generator=generator, device="cpu") / math.sqrt(neurons)
    phases = 2 * math.pi * torch.rand(1, WAVES, generator=generator, device="cpu")
    return torch.cat([directions * torch.logspace(*FREQUENCIES, WAVES, device="cpu"), phases])
