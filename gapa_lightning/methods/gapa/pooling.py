"""The mean of `V` over a classifier's classes, at a cost that does not depend on their number.

With logits `W h + b` that mean is `Σ_d v_d jᵀ G j`, where `j = ∂h/∂a_d` and `G = WᵀW / classes`. Vectors
whose outer products sum to `G` give it by one short backward pass each. The strongest directions of `G` get
one of their own, and the rest share a few with random signs.
"""

import functools

import torch
from torch import Tensor

from gapa_lightning.core.sampling import scramble
from gapa_lightning.methods.gapa.plan import Plan, Trace
from gapa_lightning.observe.tracing.ragged import uneven_weights

EXACT_PROBES, RANDOM_PROBES = 1, 3
POWER_STEPS = 4


def head_probes(weight: Tensor, exact: int = EXACT_PROBES, random: int = RANDOM_PROBES) -> Tensor:
    """`(probes, inputs)` for a weight `(classes, inputs, ...)`. Few classes get one each."""
    weight = weight.detach().flatten(1).float() / len(weight) ** 0.5
    if len(weight) <= exact + random:
        return weight
    signs = (
        (scramble(torch.arange((exact + random) * len(weight))) % 2 * 2 - 1).to(weight).view(len(weight), -1)
    )
    strong, rest = signs.split([exact, random], 1)
    for _ in range(POWER_STEPS):
        strong = torch.linalg.qr(weight @ (weight.T @ strong)).Q
    rest = (rest - strong @ (strong.T @ rest)) / random**0.5
    return torch.cat([strong, rest], 1).T @ weight


def pooled_variance(trace: Trace, plan: Plan, variances: list[Tensor], probes: Tensor) -> Tensor:
    """Shaped like the output, with one entry along its classes."""
    shape, terms = [*trace.output.shape], []
    shape[plan.layout.class_axis or -1] = 1
    for probe in probes:
        for gradient, variance in zip(trace.pull_back_from_head(plan.sites, probe), variances, strict=True):
            term = (gradient * variance).mul_(gradient).sum(-1)
            terms.append(term if plan.layout.positional or term.ndim == 1 else term.flatten(1).sum(1))
    return functools.reduce(torch.add, (term.reshape(shape) for term in terms))


def can_pool(trace: Trace, plan: Plan) -> bool:
    """Whether the logits are the last layer's result, and each position reads only its own activations."""
    layout, output = plan.layout, trace.output
    if (
        trace.head is None
        or not trace.head[0].requires_grad
        or any(site.rows != "example" for site in plan.sites)
    ):
        return False
    weight = trace.head[1].detach()
    if len(weight) != layout.channels or weight.shape[2:].numel() != 1:
        return False
    by_class = uneven_weights(output.new_empty(layout.channels)).view(layout.channel_shape) - 1
    try:
        short = trace.pull_back_from_head(plan.sites, by_class.flatten().float() @ weight.flatten(1).float())
    except RuntimeError:
        # Some site reaches the output without passing this layer.
        return False
    # Only every third position gets a cotangent. The gradients must be `short` there, and zero elsewhere.
    chosen = layout.positions(output) % 3 == 1 if layout.positional else torch.ones((), device=output.device)
    whole = trace.pull_back(plan.sites, (by_class * chosen).expand_as(output).to(output))
    tolerance = max(1e-3, 8 * torch.finfo(output.dtype).eps)
    for part, full in zip(short, whole, strict=True):
        if layout.positional:
            if part.shape[1:-1].numel() != chosen.numel() or chosen.numel() < 2:
                return False
            part = part * chosen.view(*part.shape[1:-1], 1)
        if not (part - full).norm() <= tolerance * full.norm():
            return False
    return True
