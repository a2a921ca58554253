"""Everything that GAPA has fitted, and the raw variance that it gives a traced batch."""

from functools import cached_property

from torch import Tensor

from gapa_lightning.calibration.fitted import Calibration
from gapa_lightning.gapa.distance import StoredVectors, joint_vectors
from gapa_lightning.gapa.neurons import NeuronGPs
from gapa_lightning.gapa.plan import Plan, Trace, without_autocast
from gapa_lightning.gapa.propagation import propagate
from gapa_lightning.gapa.variance_table import VarianceTable
from gapa_lightning.storage.records import Record


class Posterior(Record, schema="posterior"):
    """The GPs: the part of a calibration that comes from the training data."""

    plan: Plan
    gps: list[NeuronGPs]
    stored: StoredVectors | None
    # The lowest and highest training targets of a regression, `(2, channels)`.
    extent: Tensor | None = None

    @cached_property
    def tables(self) -> list[VarianceTable]:
        return [VarianceTable(gps) for gps in self.gps]

    def measure(self, trace: Trace) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The raw variance `V`, shaped like the output, the distance `r`, `(batch,)`, and features."""
        plan = self.plan
        with without_autocast(trace.output.device):
            variances = [table(trace.pre(site)) for table, site in zip(self.tables, plan.sites, strict=True)]
            if self.stored is None:
                return propagate(trace, plan, variances), None, None
            points = self.stored.points(joint_vectors(trace, plan))
            return (
                propagate(trace, plan, variances),
                self.stored.distance(points),
                self.stored.leading(points),
            )


class FittedGAPA(Record, schema="gapa"):
    """What users know as a saved calibration: the GPs, and what the validation data made of them."""

    posterior: Posterior
    calibration: Calibration
