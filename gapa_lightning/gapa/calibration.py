"""Everything that GAPA has fitted, how it predicts, and its stored form."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.gapa.head import Head
from gapa_lightning.gapa.joint import StoredVectors, joint_vectors
from gapa_lightning.gapa.neurons import NeuronGPs
from gapa_lightning.gapa.plan import Plan, Trace, without_autocast
from gapa_lightning.gapa.propagation import propagate
from gapa_lightning.gapa.table import VarianceTable
from gapa_lightning.records import Record
from gapa_lightning.storage import check_version

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Posterior(Record):
    """The GPs: the part of a calibration that comes from the training data."""

    plan: Plan
    gps: list[NeuronGPs]
    stored: StoredVectors | None

    @cached_property
    def tables(self) -> list[VarianceTable]:
        return [VarianceTable(gps) for gps in self.gps]

    def measure(self, trace: Trace) -> tuple[Tensor, Tensor | None]:
        """The propagated variance `V`, shaped like the output, and the distance `r`, `(batch,)`."""
        plan = self.plan
        with without_autocast(trace.output.device):
            variances = [table(trace.pre(site)) for table, site in zip(self.tables, plan.sites, strict=True)]
            distance = None if self.stored is None else self.stored.distance(joint_vectors(trace, plan))
            return propagate(trace, plan, variances), distance


@dataclass(frozen=True, eq=False)
class Calibration(Record):
    posterior: Posterior
    head: Head

    def stamped(self, fingerprint: str) -> dict[str, Any]:
        stamp = {"kind": "calibration", "version": FORMAT_VERSION}
        return {"gapa_lightning": stamp, "fingerprint": fingerprint, "calibration": self.state()}

    @classmethod
    def from_stamped(cls, content: dict[str, Any], source: str) -> "Calibration":
        stamp = content.get("gapa_lightning", {})
        if stamp.get("kind") != "calibration":
            raise GAPAError(
                f"{source} is not a GAPA calibration. Pass a file that gapa.save or GAPACallback wrote; "
                "open a checkpoint with its module's load_from_checkpoint."
            )
        check_version(stamp["version"], FORMAT_VERSION, source)
        return cls.from_state(content["calibration"])
