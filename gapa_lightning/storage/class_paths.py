"""Pickles and configs name a class by the module that held it when they were written."""

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = "gapa_lightning"
# Releases had these modules, or modules inside them.
GONE = {
    "calibration",
    "gapa",
    "nngp",
    "laplace",
    "loading",
    "tracing",
    "steps",
    "tables",
    "report",
    "trainer",
}
GONE |= {"options", "conformal", "noise", "prediction", "callbacks.handoff", "datamodules.table.module"}
# No two of our classes share a name, so only one that was renamed needs an entry.
RENAMED = {
    "callbacks.handoff.Handoff": "SpawnResult",
    "noise.NoiseLaw": "GaussianMixture",
    "gapa.calibration.Calibration": "FittedGAPA",
    "gapa.chain.Chain": "Dropped",
    "gapa.head.Head": "Calibration",
    "gapa.options.Options": "GAPAOptions",
    "gapa.search.Search": "VariationalSearch",
    "nngp.calibration.Calibration": "PickledCalibration",
}


class Dropped:
    """What a pickle holds and this release no longer uses."""


class _ReleasedModules:
    """Python asks it last, for a module that does not exist. It answers only for those that once did."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        gone = any(f"{name}.".startswith(f"{PACKAGE}.{old}.") for old in GONE)
        return ModuleSpec(name, self, is_package=True) if gone else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: _current(module.__name__, name)


def _current(module: str, name: str) -> Any:
    wanted = RENAMED.get(f"{module}.{name}".removeprefix(f"{PACKAGE}."), name)
    if not wanted.startswith("__"):
        loaded = [home for home in sys.modules if home.startswith(f"{PACKAGE}.")]
        tables = importlib.import_module(PACKAGE).__path__[0] + "/datamodules"
        lazy = (found.name for found in pkgutil.walk_packages([tables], f"{PACKAGE}.datamodules."))
        for homes in (loaded, lazy):
            for home in homes:
                found = vars(importlib.import_module(home)).get(wanted)
                if getattr(found, "__module__", None) == home:
                    return found
    raise AttributeError(f"{module} was private to an earlier release, and has no {name}.")


sys.meta_path.append(_ReleasedModules())
