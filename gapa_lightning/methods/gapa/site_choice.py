"""Choosing the sites that get GPs, and the one whose whole vector is compared with the training data."""

import difflib
from collections.abc import Sequence
from dataclasses import replace

from gapa_lightning.compat.torch import module_names
from gapa_lightning.core.binning import MANY_CLASSES
from gapa_lightning.core.targets import same_but_for_ones
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.gapa.plan import Plan, trace
from gapa_lightning.methods.gapa.pooling import can_pool, head_probes
from gapa_lightning.methods.options import GAPAOptions
from gapa_lightning.observe.inspection import Inspection
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.call import BoundCall
from gapa_lightning.observe.tracing.site_finder import SiteCandidate


def make_plan(network: BoundCall, seen: Inspection, val: Reader, options: GAPAOptions) -> Plan:
    """All ranks call it together, and all get rank 0's plan."""
    layout, hidden = seen.layout, seen.hidden
    if options.layers is None:
        chosen = hidden[-1:] if layout.wide else seen.sites
    else:
        chosen = _named(seen.sites, options.layers, list(module_names(network.model).values()))
    # A classifier's last layer separates unfamiliar inputs best. A regressor's may have discarded what
    # makes them unfamiliar, whereas its first is linear in the input.
    joint = hidden[-1] if layout.task.has_classes or hidden[0].positions else hidden[0]
    joint_site, sequence = (joint.site, joint.positions == 1) if options.joint else (None, False)
    sites = [site.site for site in chosen]
    plan = Plan(
        sites, joint_site, sequence, network.output, layout, network.call, seen.output_size, seen.unsaved
    )
    return (
        val.ranks.from_first(lambda: _with_shortcuts(network, plan, val).to("cpu")) if layout.wide else plan
    )


def _with_shortcuts(network: BoundCall, plan: Plan, val: Reader) -> Plan:
    """What one batch shows of a wide output: distances for each position, and a mean over the classes."""
    layout = plan.layout
    with borrowed(network.model) as names:
        inputs = max(val.first_examples(), key=lambda batch: batch.target.numel()).inputs
        seen = trace(network, names, plan, inputs)
        if plan.joint_site is not None and layout.positional and plan.joint_site.rows != "ragged":
            shapes = seen.pre(plan.joint_site).shape[1:-1], layout.positions(seen.output).shape
            plan = replace(plan, by_position=same_but_for_ones(*shapes))
        # A prediction then keeps its inputs, to give each logit's variance later. They must not outweigh it.
        worthwhile = layout.positional or layout.channels > MANY_CLASSES
        worthwhile &= sum(tensor.numel() for tensor in inputs.tensors()) <= seen.output.numel()
        if layout.task.exclusive and worthwhile and can_pool(seen, plan) and seen.head is not None:
            plan = replace(plan, probes=head_probes(seen.head[1]))
    return plan


def _named(
    found: list[SiteCandidate], layers: str | Sequence[str], modules: list[str]
) -> list[SiteCandidate]:
    if layers in ("first", "all"):
        return found[:1] if layers == "first" else found
    chosen = []
    for name in [layers] if isinstance(layers, str) else layers:
        inside = [site for site in found if f"{site.site.module}.".startswith(f"{name}.")]
        # A layer followed by a functional activation stands for that activation.
        matches = inside or [site for site in found if f"{site.after.module}.".startswith(f"{name}.")]
        if not matches:
            usable = list(dict.fromkeys(site.site.module or site.after.module for site in found))
            nearest = difflib.get_close_matches(name, usable, n=8, cutoff=0)
            cause = "has no activation that reaches the output" if name in modules else "is not in the model"
            raise GAPAError(
                f'The layer {name!r} {cause}. Pass "first", "all", or names such as {", ".join(nearest)}.'
            )
        chosen += matches
    return [site for site in found if site in chosen]
