"""Where released classes are now. Configs and pickles name a class by the module that once held it."""

import pkgutil
import sys
from types import ModuleType
from typing import Any

MOVED = {
    "callbacks.handoff": {"Handoff": "callbacks.spawn:SpawnResult"},
    "conformal": {"Conformal": "calibration.conformal:Conformal"},
    "noise": {"NoiseLaw": "calibration.noise.mixture:GaussianMixture"},
    "prediction": {name: f":{name}" for name in ("Prediction", "RegressionPrediction", "ClassPrediction")},
    "datamodules.table.module": {"TableDataModule": "datamodules:TableDataModule"},
    "gapa.calibration": {"Calibration": "gapa.posterior:FittedGAPA", "Posterior": "gapa.posterior:Posterior"},
    "gapa.chain": {"Chain": "storage.class_paths:Dropped"},
    "gapa.head": {"Head": "calibration.fitted:Calibration"},
    "gapa.joint": {
        "Familiarity": "calibration.familiarity:Familiarity",
        "StoredVectors": "gapa.distance:StoredVectors",
    },
    "gapa.options": {"Options": "options:GAPAOptions"},
    "gapa.outputs": {"OutputLayout": "calibration.layout:OutputLayout"},
    "gapa.search": {"Search": "gapa.variational_search:VariationalSearch"},
    "gapa.sites": {"Site": "tracing.sites:Site", "SiteKey": "tracing.sites:SiteKey"},
    "gapa.table": {"VarianceTable": "gapa.variance_table:VarianceTable"},
    "nngp.calibration": {"Calibration": "nngp.fitted:PickledCalibration"},
}


class Dropped:
    """What a pickle holds and this release no longer uses."""


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (path := MOVED[self.__name__.removeprefix("gapa_lightning.")].get(name)) is None:
            raise AttributeError(f"{self.__name__} was private to an earlier release, and has no {name}.")
        return pkgutil.resolve_name(f"gapa_lightning.{path}".replace(".:", ":"))


sys.modules.update({f"gapa_lightning.{old}": _MovedModule(f"gapa_lightning.{old}") for old in MOVED})
