"""Callbacks for a Trainer. The presets for the CLI are in the repository's top-level `callbacks/`."""

import importlib
from typing import TYPE_CHECKING, Any

from gapa_lightning.callbacks.gapa import GAPACallback

if TYPE_CHECKING:
    from gapa_lightning.callbacks.bands import BandPlotter
    from gapa_lightning.callbacks.report import ReportWriter
    from gapa_lightning.callbacks.writer import PredictionWriter

__all__ = ["BandPlotter", "GAPACallback", "PredictionWriter", "ReportWriter"]
# These need pandas, pyarrow and jinja2, so they are imported when first asked for.
_HOMES = {"BandPlotter": "bands", "PredictionWriter": "writer", "ReportWriter": "report"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
