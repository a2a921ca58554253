"""`gl.load`: the error bars of a run or a file, with their network and their table where it holds those."""

from typing import Any

from torch import nn

from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.gapa.loading import gapa_in, read_calibration
from gapa_lightning.methods.nngp.model import NNGP
from gapa_lightning.methods.pipeline import Calibrated
from gapa_lightning.modules.frozen import filled_backbone
from gapa_lightning.modules.gapa import GAPAModule
from gapa_lightning.modules.laplace import LaplaceModule
from gapa_lightning.modules.stored_table import table_in
from gapa_lightning.observe.tracing.call import UserCode
from gapa_lightning.storage.files import StrPath
from gapa_lightning.storage.formats import kind_of

MODULES = {"gapa": GAPAModule, "laplace": LaplaceModule}


def load(
    path: StrPath, model: nn.Module | None = None, *, calibration: StrPath | None = None, **code: Any
) -> Any:
    """Read a saved calibration, or find the one that belongs to a checkpoint.

    Args:
        path: A checkpoint of a run with error bars, or a file that `save` or `GAPACallback` wrote. A run's
            folder may have been moved.
        model: The network, already holding the weights that were calibrated. Other weights are refused. A
            checkpoint of `BackboneModule`, of a module around one, or of `NNGPModule` needs none.
        calibration: A file that was saved after `update` or `recalibrate`, to use in place of the run's own.
        **code: What the fit was given and a file cannot hold: `predict`, a function as `output` and, for
            `gapa.predict`, `unpack` or a `datamodule` that has batch hooks. Where a run had a callback
            for each head, `output` chooses one.

    Returns:
        A `GAPA` on the model's device or, from their own runs, an `NNGP` or a Laplace approximation with the
        same methods. After a fit on a `TableDataModule` those take DataFrames.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> data = ToyDataModule()
        >>> model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        >>> gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader())
        >>> gapa.save("uncertainty.pt")
        >>> x = torch.zeros(5, 1)
        >>> torch.equal(gl.load("uncertainty.pt", model)(x).std, gapa(x).std)
        True
    """
    for name in code:
        if name not in ("predict", "target", "unpack", "output", "row_weights", "datamodule"):
            raise TypeError(f"gl.load got the unknown argument {name!r}.")
    content = read_calibration(path)
    if model is None and kind_of(content) == "backbone":
        model = filled_backbone(None, content, path).eval()
    loaded: Calibrated
    if model is None:
        loaded = _standing_alone(content, path)
    elif calibration is not None and kind_of(content) == "backbone":
        # The run's own calibration need not be there.
        loaded = gapa_in(read_calibration(calibration), calibration, model, UserCode(code))
    else:
        loaded = gapa_in(content, path, model, UserCode(code))
    loaded._reading(table_in(content))
    return loaded if calibration is None else loaded._opened(calibration)


def _standing_alone(content: dict[str, Any], path: StrPath) -> Calibrated:
    state = (content.get("state_dict") or {}).get("_extra_state", content)
    if kind_of(state) == "nngp":
        return NNGP.load(path)
    if "state_dict" not in content:
        raise GAPAError(
            f"{path} holds no network. Pass the model too or, for a run of BackboneModule, call "
            "gl.load(checkpoint, calibration=path)."
        )
    if kind_of(state) not in MODULES or state["backbone"] is None:
        raise GAPAError(f"{path} does not hold its network's code. Pass the model too, with those weights.")
    module = MODULES[state["gapa_lightning"]["kind"]]()
    module.load_state_dict(content["state_dict"])
    return module._calibrated
