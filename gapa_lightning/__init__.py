"""Error bars for trained networks. Metrics are in `gapa_lightning.metrics`, data in `.datamodules`."""

import importlib

# It must run before anything else imports Lightning.
from gapa_lightning import compat  # noqa: F401
from gapa_lightning.callbacks.gapa import GAPACallback
from gapa_lightning.core.prediction import ClassPrediction, Prediction, RegressionPrediction
from gapa_lightning.errors import GAPAError, GAPAWarning
from gapa_lightning.methods.gapa.model import GAPA
from gapa_lightning.methods.nngp.conv_kernel import ConvNNGPKernel
from gapa_lightning.methods.nngp.kernel import NNGPKernel
from gapa_lightning.methods.nngp.model import NNGP
from gapa_lightning.modules.backbone import BackboneModule
from gapa_lightning.modules.fit import fit
from gapa_lightning.modules.gapa import GAPAModule
from gapa_lightning.modules.laplace import LaplaceModule
from gapa_lightning.modules.loading import load
from gapa_lightning.modules.nngp import NNGPModule
from gapa_lightning.storage import class_paths  # noqa: F401

__all__ = [
    "GAPA",
    "NNGP",
    "BackboneModule",
    "ClassPrediction",
    "ConvNNGPKernel",
    "GAPACallback",
    "GAPAError",
    "GAPAModule",
    "GAPAWarning",
    "LaplaceModule",
    "NNGPKernel",
    "NNGPModule",
    "Prediction",
    "RegressionPrediction",
    "fit",
    "load",
]


def __getattr__(name: str) -> object:
    """These need pandas or matplotlib, so they are imported when first asked for."""
    if name not in ("datamodules", "plots"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
