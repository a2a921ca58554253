"""How far a sketched variance is from the exact one, on one validation batch."""

import warnings

import torch
from torch import Tensor

from gapa_lightning.core.sampling import scramble
from gapa_lightning.errors import GAPAWarning
from gapa_lightning.methods.gapa.plan import Trace
from gapa_lightning.methods.gapa.pooling import head_probes, pooled_variance
from gapa_lightning.methods.gapa.posterior import Posterior
from gapa_lightning.methods.gapa.propagation import propagate

CHECKED_OUTPUTS = 8
# A mean over classes is compared with that of this many strongest directions, and as many random ones.
REFERENCE_PROBES = 24
# Sixteen sign vectors leave a median error of 12% in the standard deviation.
LARGE_ERROR = 0.3


def sketch_error(posterior: Posterior, seen: Trace, outputs: int = CHECKED_OUTPUTS) -> float:
    """The median relative error of the standard deviation."""
    plan, variances = posterior.plan, posterior.neuron_variances(seen)
    sketched = propagate(seen, plan, variances)
    if plan.probes is not None and seen.head is not None:
        probes = head_probes(seen.head[1], REFERENCE_PROBES, REFERENCE_PROBES)
        return _median_error(sketched, pooled_variance(seen, plan, variances, probes))
    # Examples that share activations need a backward pass each.
    shared = any(site.rows == "shared" for site in plan.sites)
    sketched, pairs = sketched.reshape(1 if shared else len(sketched), -1), []
    for index in (scramble(torch.arange(outputs)) % sketched.shape[1]).tolist():
        unit = torch.zeros_like(sketched, dtype=seen.output.dtype)
        unit[:, index] = 1
        parts = zip(seen.pull_back(plan.sites, unit.view(seen.output.shape)), variances, strict=True)
        pairs.append(
            (sketched[:, index], sum((g.square() * v).reshape(len(sketched), -1).sum(1) for g, v in parts))
        )
    return _median_error(*(torch.cat(column) for column in zip(*pairs, strict=True)))


def _median_error(sketched: Tensor, exact: Tensor) -> float:
    return float(((sketched / exact).cpu().sqrt() - 1).abs().nanmedian())


def check_sketch(posterior: Posterior, seen: Trace) -> None:
    if (error := sketch_error(posterior, seen)) > LARGE_ERROR:
        warnings.warn(
            "The model has too many outputs for exact variances, and their sketch is off by a median of "
            f"{error:.0%} in standard deviation. The error bars hold on average, but are noisy from row to "
            "row. Choose other layers with layers=, or fewer outputs with output=.",
            GAPAWarning,
            stacklevel=2,
        )
