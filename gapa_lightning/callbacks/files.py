"""Where a run's calibration is kept. Its name holds the weights' fingerprint, so runs can share a folder."""

from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from gapa_lightning.errors import GAPAError


def calibration_name(fingerprint: str, label: str = "") -> str:
    """`label` tells apart the callbacks of one run."""
    return f"gapa-{fingerprint[:12]}{'-' * bool(label)}{label}.pt"


def checkpoint_folder(trainer: Trainer, saver: Checkpoint | None) -> Path:
    """The first local one of the checkpoints' folder, the log folder and the working folder."""
    checkpoints = getattr(saver or trainer.checkpoint_callback, "dirpath", None)
    folders = [checkpoints, trainer.log_dir, trainer.default_root_dir, "."]
    return Path(next(folder for folder in folders if folder and "://" not in str(folder)))


def find_calibration(folders: list[Path], fingerprint: str, labels: list[str], fitted_others: bool) -> Path:
    """The first of the `labels` that has a file."""
    for folder in folders:
        for path in (folder / calibration_name(fingerprint, label) for label in labels):
            if path.is_file():
                return path
        if others := sorted(path.name for path in folder.glob(calibration_name(fingerprint, "*"))):
            raise GAPAError(
                f"These weights were calibrated by several callbacks, in {', '.join(others)}. Pass the same "
                "callbacks in the same order, or name one file in gl.load."
            )
    if fitted_others or any(path for folder in folders for path in folder.glob("gapa-*.pt")):
        raise GAPAError(
            "GAPA's calibration is for other weights than the ones now loaded. Pass the checkpoint that it "
            'was fitted for, such as ckpt_path="best", or fit with GAPACallback(weights="last").'
        )
    raise GAPAError(
        f"There is no GAPA calibration in {folders[0]}. Fit with GAPACallback first and pass that run's "
        "checkpoint as ckpt_path; if you move a checkpoint, take the gapa-*.pt file beside it along."
    )
