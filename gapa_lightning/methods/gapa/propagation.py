"""From neuron variances to the output: `V = Σ_d (∂output/∂a_d)² v_d`."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.core.sampling import scramble
from gapa_lightning.methods.gapa.plan import Plan, Trace, precise
from gapa_lightning.methods.gapa.pooling import pooled_variance
from gapa_lightning.observe.tracing.sites import Site

PROBES = 16
SIGN_PERIOD = 2**16


def propagate(trace: Trace, plan: Plan, variances: list[Tensor]) -> Tensor:
    """`V`, shaped like the output or, for a plan with probes, its mean over the classes.

    `variances` holds `(batch, *positions, neurons)` for each site.
    """
    if plan.probes is not None:
        return pooled_variance(trace, plan, variances, plan.probes)
    if not trace.output.numel():
        # A convolution's gradient on an empty batch cannot be differentiated again, as the sketch needs.
        return precise(trace.output.detach())
    method = sketched_variance if plan.sketched else exact_variance
    return method(trace, plan.sites, variances)


def exact_variance(trace: Trace, sites: list[Site], variances: list[Tensor]) -> Tensor:
    """One backward pass for each output. Examples are independent, so one pass serves the whole batch."""
    output = trace.output
    columns = []
    for gradients in _gradients_by_output(trace, sites):
        pairs = zip(gradients, variances, strict=True)
        terms = [(g * v).mul_(g).sum(tuple(range(1, g.ndim))) for g, v in pairs]
        columns.append(functools.reduce(torch.add, terms))
    return (columns[0] if len(columns) == 1 else torch.stack(columns, 1)).view(output.shape)


def _gradients_by_output(trace: Trace, sites: list[Site]) -> Iterable[list[Tensor]]:
    output = trace.output
    if (outputs := math.prod(output.shape[1:])) == 1:
        return [trace.sensitivities(sites)]
    units = torch.eye(outputs, dtype=output.dtype, device=output.device)
    return (trace.pull_back(sites, u.view(output.shape[1:]).expand_as(output).contiguous()) for u in units)


def sketched_variance(trace: Trace, sites: list[Site], variances: list[Tensor]) -> Tensor:
    """The mean of `(J (√v ε))²` over fixed sign vectors `ε`, whose expectation is `V`.

    Its cost is `PROBES` products with the Jacobian of the layers after the sites, for any number of outputs.
    """
    with torch.enable_grad():
        cotangent = torch.zeros_like(trace.output, requires_grad=True)
        pulled = trace.pull_back(sites, cotangent, create_graph=True)
    deviations = [v.clamp_min(1e-30).sqrt() for v in variances]
    keys = [_position_keys(trace, site, number) for number, site in enumerate(sites)]
    total = torch.zeros_like(precise(trace.output.detach()))
    for probe in range(PROBES):
        tangents = [d * _signs(k + probe, d.shape[-1]) for d, k in zip(deviations, keys, strict=True)]
        total = total + precise(_PushForward.apply(trace, sites, [pulled, cotangent], *tangents)).square()
    return total / PROBES


class _PushForward(torch.autograd.Function):
    """`J t`, as the derivative of the linear map `u → Jᵀu`. Its own derivative is that map again."""

    @staticmethod
    def forward(ctx: Any, trace: Trace, sites: list[Site], linear_map: Any, *tangents: Tensor) -> Tensor:
        ctx.trace, ctx.sites = trace, sites
        pulled, cotangent = linear_map
        return torch.autograd.grad(pulled, cotangent, tangents, retain_graph=True)[0]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.trace.pull_back(ctx.sites, cotangents[0])


def _position_keys(trace: Trace, site: Site, number: int) -> Tensor:
    """A number for each position of a site that padding and the other examples do not change."""
    pre, unpadded = trace.pre(site), trace.unpadded(site)
    keys = scramble(torch.full((), number, device=pre.device))
    if unpadded is not None:
        return scramble(keys + unpadded.cumsum(1) - 1)
    # Examples that share activations need signs of their own for each row.
    for size in pre.shape[site.rows != "shared" : -1]:
        keys = scramble(keys[..., None] + torch.arange(size, device=pre.device))
    return keys


def _signs(keys: Tensor, neurons: int) -> Tensor:
    """`(*keys, neurons)` signs: for each key, a stretch of one long fixed sequence."""
    return _sign_sequence(neurons, keys.device).unfold(0, neurons, 1)[scramble(keys)[None] % SIGN_PERIOD][0]


@functools.lru_cache(maxsize=64)
def _sign_sequence(neurons: int, device: torch.device) -> Tensor:
    return (scramble(torch.arange(SIGN_PERIOD + neurons, device=device)) % 2 * 2 - 1).float()
