"""Reading a saved calibration, or finding the one that belongs to a checkpoint."""

from pathlib import Path
from typing import Any

from torch import nn

from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.gapa.model import GAPA
from gapa_lightning.methods.gapa.variational_search import VariationalSearch
from gapa_lightning.observe.tracing.borrowing import device_of
from gapa_lightning.observe.tracing.call import UserCode
from gapa_lightning.observe.tracing.fingerprints import check_unsaved, fingerprint, same_weights
from gapa_lightning.observe.tracing.outputs import is_within, plain_output
from gapa_lightning.storage.files import StrPath, UnsafeFile, read_torch_file
from gapa_lightning.storage.formats import kind_of, upgraded
from gapa_lightning.storage.naming import find_calibration, near, not_found_error, output_label


def read_calibration(path: StrPath) -> dict[str, Any]:
    try:
        return read_torch_file(path)
    except UnsafeFile:
        # A checkpoint that holds objects is not opened. The model's own weights name its calibration.
        if Path(path).suffix != ".ckpt":
            raise
        return {"state_dict": None}


def gapa_in(content: dict[str, Any], path: StrPath, model: nn.Module, code: UserCode) -> GAPA:
    # Any other value than a function says which of a run's calibrations is meant.
    output = None if callable(code.get("output")) else plain_output(code.pop("output", None))
    if "state_dict" in content:
        gapa = _of_checkpoint(path, content["state_dict"], model, code, output)
    else:
        gapa = restore(content, model, str(path), code)
    if not is_within(own := gapa._network.output, output):
        raise GAPAError(f"The calibration of {path} is for output={own!r}. Fit one for output={output!r}.")
    for name in ("predict", "output"):
        gapa._network.needed(name)
    return gapa


def _of_checkpoint(
    path: StrPath, state: dict[str, Any] | None, model: nn.Module, code: UserCode, output: Any
) -> GAPA:
    extra = (state or {}).get("_extra_state")
    if state is not None and kind_of(extra) == "gapa":
        state = {key.removeprefix("backbone."): value for key, value in state.items()}
    if state is not None and not same_weights(state, model):
        raise GAPAError(
            f"The model holds other weights than {path}. Load that checkpoint into it first, as with "
            "YourModule.load_from_checkpoint(path)."
        )
    if kind_of(extra) == "gapa":
        search = upgraded(extra, "gapa", str(path), "")["fitted"]
        if (
            search is None
            or (fitted := VariationalSearch.from_state(search, device_of(model)).calibration) is None
        ):
            raise GAPAError(f"{path} is from before its GAPAModule was fitted. Pass a later checkpoint.")
        check_unsaved(model, fitted.posterior.plan.unsaved or {}, str(path))
        return GAPA(model, fitted, code)
    if (found := find_calibration(near(path), fingerprint(model), [output_label(output), ""])) is None:
        raise not_found_error(near(path)[:1])
    return restore(read_torch_file(found), model, str(found), code)


def restore(content: dict[str, Any], model: nn.Module, source: str, code: UserCode) -> GAPA:
    otherwise = (
        "is not a GAPA calibration. Pass a file that gapa.save or GAPACallback wrote, or a Lightning "
        "checkpoint of the run."
    )
    return GAPA._from_stored(upgraded(content, "calibration", source, otherwise), source, model, code)
