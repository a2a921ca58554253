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

    @cached_property
    def tables(self) -> list[VarianceTable]:
        return [VarianceTable(gps) for gps in self.gps]

    def measure(self, trace: Trace) -> tuple[Tensor, Tensor | None]:
        """The raw variance `V`, shaped like the output, and the distance `r`, `(batch,)`."""
        plan = self.plan
        with without_autocast(trace.output.device):
            variances = [table(trace.pre(site)) for table, site in zip(self.tables, plan.sites, strict=True)]
            distance = None if self.stored is None else self.stored.distance(joint_vectors(trace, plan))
            return propagate(trace, plan, variances), distance


class FittedGAPA(Record, schema="gapa"):
    """What users know as a saved calibration: the GPs, and what the validation data made of them."""

    posterior: Posterior
    calibration: Calibration
