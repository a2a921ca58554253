"""Callbacks for a Trainer. The presets for the CLI are in the repository's top-level `callbacks/`."""

from gapa_lightning.callbacks.bands import BandPlotter
from gapa_lightning.callbacks.gapa import GAPACallback
from gapa_lightning.callbacks.report import ReportWriter
from gapa_lightning.callbacks.writer import PredictionWriter

__all__ = ["BandPlotter", "GAPACallback", "PredictionWriter", "ReportWriter"]
