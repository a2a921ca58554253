"""Everything that GAPA has fitted, and the raw variance that it gives a traced batch."""

import math
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from gapa_lightning.core.fitted import Calibration, Measurement
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.gapa.distance import StoredVectors, joint_vectors
from gapa_lightning.methods.gapa.features import NeuronFeatures
from gapa_lightning.methods.gapa.lookups import FAR, KnownRows
from gapa_lightning.methods.gapa.neurons import NeuronGPs
from gapa_lightning.methods.gapa.plan import Plan, Trace, without_autocast
from gapa_lightning.methods.gapa.propagation import propagate
from gapa_lightning.methods.gapa.variance_table import VarianceTable
from gapa_lightning.observe.tracing.ragged import uneven_weights
from gapa_lightning.storage.records import Record


class Posterior(Record, schema="posterior"):
    """The GPs: the part of a calibration that comes from the training data."""

    plan: Plan
    gps: list[NeuronGPs]
    stored: StoredVectors | None
    # The lowest and highest training targets of a regression, `(2, channels)`.
    extent: Tensor | None = None
    # The smallest hashes of the training rows, by which a repair recognises those rows.
    hashes: Tensor | None = None
    # Of the covariance between rows.
    features: NeuronFeatures | None = None
    known: KnownRows | None = None

    @cached_property
    def tables(self) -> list[VarianceTable]:
        return [VarianceTable(gps) for gps in self.gps]

    def neuron_variances(self, trace: Trace) -> list[Tensor]:
        return [table(trace.pre(site)) for table, site in zip(self.tables, self.plan.sites, strict=True)]

    def measure(self, trace: Trace, pooled: bool = True, factored: bool = False) -> Measurement:
        """Without `pooled`, each class gets its own variance even where the plan could spare that."""
        plan, stored = self.plan, self.stored
        with without_autocast(trace.output.device):
            raw = propagate(
                trace, plan if pooled else replace(plan, probes=None), self.neuron_variances(trace)
            )
            factors = self.features.factors(trace, plan) if factored and self.features is not None else None
            if stored is None or plan.joint_site is None:
                return Measurement(raw, factors=factors)
            vectors = joint_vectors(trace, plan)
            distance, features = stored.measure(vectors.flatten(0, -2), trace.rounding(plan.joint_site))
            if not plan.by_position:
                if self.known is None:
                    return Measurement(raw, distance, features, factors=factors)
                is_new, output = self.known.is_new(trace), trace.output.detach().to(raw.dtype)
                distance, rows = distance + FAR * stored.spread * is_new, [-1, *[1] * (output.ndim - 1)]
                blind = (
                    None if plan.layout.task.has_classes else self.known.variance(output) * is_new.view(rows)
                )
                return Measurement(raw, distance, features, factors=factors, blind=blind)
            shape = vectors.shape[:2]
            distance, features, unpadded = (
                distance.view(shape),
                features.unflatten(0, shape),
                trace.unpadded(plan.joint_site),
            )
            counted = distance if unpadded is None else distance.where(unpadded.view(shape), math.nan)
            first = _first_returned(trace, plan, shape[1])
            return Measurement(raw, distance[:, first:], features[:, first:], counted[:, first:], first=first)


def _first_returned(trace: Trace, plan: Plan, positions: int) -> int:
    """Outside training, a model may return only its last positions."""
    returned = plan.layout.positions(trace.output).numel()
    if returned == positions:
        return 0
    if (
        returned < positions
        and plan.joint_site is not None
        and plan.joint_site.key in {s.key for s in plan.sites}
    ):
        gradient = trace.pull_back([plan.joint_site], uneven_weights(trace.output))[0]
        if gradient.ndim == 3 and gradient[:, -1].any():
            return positions - returned
    raise GAPAError(
        f"The model returns {returned} positions out of {positions}, and they are not the last. Call it as "
        "the validation step does."
    )


class FittedGAPA(Record, schema="gapa"):
    """What users know as a saved calibration: the GPs, and what the validation data made of them."""

    posterior: Posterior
    calibration: Calibration
