"""The checkpoints around a calibration: whose weights it is for, and that some file holds them."""

import pickle
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from gapa_lightning.compat.lightning import (
    attached,
    callbacks_of,
    checkpoint_io,
    dump_checkpoint,
    is_dev_run,
    rank_zero_warn,
    read_checkpoint,
    trusts_checkpoints,
)
from gapa_lightning.compat.twins import is_a
from gapa_lightning.errors import GAPAError
from gapa_lightning.modules.trainer_data import ranks_of
from gapa_lightning.observe.tracing.fingerprints import fingerprint, same_weights
from gapa_lightning.storage.files import check_archive
from gapa_lightning.storage.locations import Location, inside, location
from gapa_lightning.storage.naming import weights_name

# From these entries, Lightning's weight averaging restores the unaveraged weights when it loads a checkpoint.
UNAVERAGED = ("current_model_state", "averaging_state")
STOPPED_EARLY = "gapa_lightning_stopped_early"


def monitor_of(trainer: Trainer) -> Any:
    savers: list[Any] = trainer.checkpoint_callbacks
    monitors = [c for c in savers if is_a(c, "callbacks.ModelCheckpoint") and c.monitor]
    return next((monitor for monitor in monitors if monitor.save_top_k != 0), None)


def named_checkpoints(trainer: Trainer) -> list[str]:
    """The files that the checkpoint callbacks know of."""
    savers = trainer.checkpoint_callbacks
    paths = [getattr(saver, name, "") for saver in savers for name in ("best_model_path", "last_model_path")]
    paths += [path for saver in savers for path in getattr(saver, "best_k_models", ())]
    return [str(path) for path in dict.fromkeys(paths) if path]


class RunCheckpoints:
    """All ranks create it together.

    Args:
        weights: The callback's option.
        written: The checkpoints that were seen to be saved. A resumed run names others, and those are read
            no more trustingly than the user's own call reads.
    """

    def __init__(self, trainer: Trainer, weights: str | None, written: Collection[str] = ()) -> None:
        self.trainer, self.ranks, self.weights, self.written = trainer, ranks_of(trainer), weights, written
        self.monitor = None if weights == "last" or is_dev_run(trainer) else monitor_of(trainer)
        self.saver: Any = self.monitor or trainer.checkpoint_callback
        folders = [getattr(self.saver, "dirpath", None), trainer.log_dir, trainer.default_root_dir, "."]
        places = [location(folder) for folder in folders if folder]
        self.folder = places[0]
        # Earlier releases put the calibration of a remote run here.
        self.local_folder = next(place for place in places if isinstance(place, Path))
        # On rank 0: the checkpoint whose weights were chosen, with its content.
        self._chosen: tuple[str, dict[str, Any]] | None = None

    def rescue(self, module: LightningModule) -> Location | None:
        """Save the run as it is, since a process that is killed gets no chance later. None if that fails."""
        content = dump_checkpoint(self.trainer)

        def write() -> Location | None:
            path = inside(self.folder, f"before-gapa-{fingerprint(module)[:12]}.ckpt")
            return self._write(content | {STOPPED_EARLY: self.trainer.should_stop}, path)

        return self.ranks.from_first(write)

    def chosen_weights(self, model: LightningModule) -> dict[str, Any]:
        """Rank 0's are the ones in the checkpoints: each rank has BatchNorm statistics of its own."""
        return self.ranks.from_first(
            lambda: self._best(model) or move_data_to_device(model.state_dict(), "cpu")
        )

    def _best(self, model: LightningModule) -> dict[str, Any] | None:
        path = self.monitor and self.monitor.best_model_path
        if not path and self.monitor is not None and self.weights == "best":
            raise GAPAError(f'No checkpoint was saved for {self.monitor.monitor}. Pass weights="last".')
        if not path:
            return None
        try:
            content = self._read(path)
        except (FileNotFoundError, GAPAError) as error:
            reason = error if isinstance(error, GAPAError) else f"{path} is gone."
            rank_zero_warn(f"GAPA calibrates the last weights in place of the best checkpoint's. {reason}")
            return None
        self._chosen = path, dict(content, state_dict=dict(content["state_dict"]))
        with attached(model, self.trainer):
            model.on_load_checkpoint(content)
        return content["state_dict"]

    def holder(self, model: nn.Module, calibrated: str) -> str | None:
        """A checkpoint with the model's weights, whose fingerprint is `calibrated`. One may be written.

        None for a run that keeps no checkpoints, unless it averages weights, which only a file can pass on.
        """
        averages = any("Averaging" in type(callback).__name__ for callback in callbacks_of(self.trainer))
        if self.saver is None and not averages:
            return None
        final = dump_checkpoint(self.trainer)

        def find() -> str | None:
            path, content = self._chosen or self._latest(model) or (None, final)
            if path is not None and not any(key in content for key in UNAVERAGED):
                return path
            weights = content["state_dict"] if path is not None else model.state_dict()
            content = {key: value for key, value in content.items() if key not in UNAVERAGED}
            written = self._write(
                content | {"state_dict": weights}, inside(self.folder, weights_name(calibrated))
            )
            return path if written is None else str(written)

        return self.ranks.from_first(find)

    def _latest(self, model: nn.Module) -> tuple[str, dict[str, Any]] | None:
        savers = self.trainer.checkpoint_callbacks
        paths = [
            getattr(saver, name, "") for saver in savers for name in ("best_model_path", "last_model_path")
        ]
        for path in dict.fromkeys(filter(None, paths)):
            with suppress(OSError, GAPAError):
                content = self._read(path)
                if same_weights(content["state_dict"], model):
                    return path, content
        return None

    def _read(self, path: str) -> dict[str, Any]:
        check_archive(path)
        trusted = str(path) in self.written or trusts_checkpoints(self.trainer)
        try:
            return read_checkpoint(self.trainer, path, trusted=trusted)
        except pickle.UnpicklingError as error:
            raise GAPAError(
                f"{path} is from an earlier run and holds objects, so loading it could run code. If you "
                "trust it, pass weights_only=False to fit."
            ) from error

    def _write(self, content: dict[str, Any], path: Location) -> Location | None:
        try:
            checkpoint_io(self.trainer).save_checkpoint(content, path)
        except Exception as error:
            rank_zero_warn(f"GAPA could not write the checkpoint {path}: {error}")
            return None
        return path
