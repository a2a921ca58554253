"""Pickles and configs name a class or a function by the module that held it when they were written.

One whose module is gone is found here, by its name. A module that still exists keeps such a name itself.
"""

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = "gapa_lightning"
# Modules of earlier releases that stored files name. Each stands for the modules inside it too.
GONE = (
    "calibration",
    "callbacks.handoff",
    "conformal",
    "datamodules.table",
    "gapa",
    "laplace",
    "loading",
    "nngp",
    "noise",
    "options",
    "prediction",
    "ranks",
    "report",
    "tables",
    "tracing",
    "trainer",
)
# No two of our classes share a name, so only one that was renamed needs an entry.
RENAMED = {
    "callbacks.handoff.Handoff": "SpawnResult",
    "datamodules.table.options.Options": "TableOptions",
    "datamodules.table.reading.Learnt": "LearntTable",
    "gapa.calibration.Calibration": "FittedGAPA",
    "gapa.chain.Chain": "Dropped",
    "gapa.head.Head": "Calibration",
    "gapa.options.Options": "GAPAOptions",
    "gapa.search.Search": "VariationalSearch",
    "nngp.calibration.Calibration": "PickledCalibration",
    "noise.NoiseLaw": "GaussianMixture",
}
# These need pandas, so `import gapa_lightning` leaves them out.
LAZY = ("datamodules", "callbacks.report")


class Dropped:
    """What a pickle holds and this release no longer uses."""


class _GoneModules:
    """Python asks this finder last, so only about a module that does not exist."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        gone = any(f"{name}.".startswith(f"{PACKAGE}.{old}.") for old in GONE)
        return ModuleSpec(name, self, is_package=True) if gone else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_successor, module.__name__)


def _successor(module: str, name: str) -> Any:
    wanted = RENAMED.get(f"{module}.{name}".removeprefix(f"{PACKAGE}."), name)
    if name.startswith("__"):
        # `inspect` asks every module for its `__file__`, many times over.
        raise AttributeError(name)
    if not _definitions(wanted):
        for part in LAZY:
            importlib.import_module(f"{PACKAGE}.{part}")
    if len(found := _definitions(wanted)) != 1:
        raise AttributeError(f"{module} was private to an earlier release, and has no {name}.")
    return found[0]


def _definitions(name: str) -> list[Any]:
    """The classes and functions of this name that the package's imported modules define."""
    ours = {home: module for home, module in sys.modules.copy().items() if home.startswith(f"{PACKAGE}.")}
    values = {home: vars(module).get(name) for home, module in ours.items()}
    return [value for home, value in values.items() if getattr(value, "__module__", None) == home]


sys.meta_path.append(_GoneModules())
