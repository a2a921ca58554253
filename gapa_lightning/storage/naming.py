"""Where a run's calibration is kept. Its name holds the weights' fingerprint, so runs can share a folder."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.locations import Location, StrPath, inside, is_file, location, matching, parent


def calibration_name(fingerprint: str, label: str = "") -> str:
    """`label` tells apart the callbacks of one run."""
    return f"gapa-{fingerprint[:12]}{'-' * bool(label)}{label}.pt"


def output_label(output: Any) -> str:
    """The label for a value of the option `output`."""
    return "" if output is None else "_".join(re.findall(r"\w+", str(output).casefold()))


def weights_name(fingerprint: str) -> str:
    """Of a checkpoint with calibrated weights that no other checkpoint holds."""
    return f"calibrated-{fingerprint[:12]}.ckpt"


def near(checkpoint: StrPath) -> list[Location]:
    """A checkpoint's folder, and then those where the same run may have put its calibration."""
    place = location(checkpoint)
    folder = parent(place.absolute() if isinstance(place, Path) else place)
    return [parent(place), parent(folder), *(inside(f, "checkpoints") for f in (folder, parent(folder)))]


def find_calibration(folders: Sequence[Location], fingerprint: str, labels: Sequence[str]) -> Location | None:
    """The file of the first of the `labels` that has one."""
    for folder in folders:
        for path in (inside(folder, calibration_name(fingerprint, label)) for label in labels):
            if is_file(path):
                return path
        if others := matching(folder, calibration_name(fingerprint, "*")):
            raise GAPAError(
                f"These weights were calibrated by several callbacks, in {', '.join(others)}. Pass the same "
                "callbacks in the same order, or choose one in gl.load with output= or by its file."
            )
    return None


def not_found_error(folders: Sequence[Location], calibrated: str | None = None) -> GAPAError:
    """`calibrated` is the checkpoint of a calibration for other weights, where one is known."""
    own = [str(inside(folder, name)) for folder in folders for name in matching(folder, weights_name("*"))]
    if calibrated is not None or any(matching(folder, "gapa-*.pt") for folder in folders):
        known = calibrated or (own[0] if len(set(own)) == 1 else None)
        advice = f"ckpt_path={known!r}" if known else "the one that fit named when it saved the calibration"
        return GAPAError(
            "GAPA's calibration is for other weights than the ones now loaded. Load the checkpoint that it "
            f"was fitted for: {advice}."
        )
    return GAPAError(
        f"There is no GAPA calibration in {folders[0]}. Fit with GAPACallback first and pass that run's "
        "checkpoint as ckpt_path; if you move a checkpoint, take the gapa-*.pt file beside it along."
    )
