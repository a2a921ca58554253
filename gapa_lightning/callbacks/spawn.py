"""Carrying a callback's result back from the workers of `ddp_spawn`, which return no callback state."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch

from gapa_lightning.storage.files import atomic_write


class SpawnResult:
    """A private folder that copies in other processes write to. Its maker removes it."""

    def __init__(self) -> None:
        self.owner = self.reader = os.getpid()
        self.file = Path(tempfile.mkdtemp(prefix="gapa-")) / "result.pt"
        weakref.finalize(self, _remove, self.file.parent, self.owner)

    def __deepcopy__(self, memo: Any) -> "SpawnResult":
        return SpawnResult()

    def send(self, result: Any) -> None:
        if os.getpid() != self.owner and self.file.parent.is_dir():
            with atomic_write(self.file) as scratch:
                torch.save(result, scratch)

    def receive(self) -> Any:
        """What a worker sent since the last call, or None. A worker only takes what an earlier run sent."""
        again, self.reader = self.reader == os.getpid() != self.owner, os.getpid()
        if again or not self.file.is_file():
            return None
        # Only this user's own workers can write to the folder.
        result = torch.load(self.file, map_location="cpu", weights_only=False)
        if os.getpid() == self.owner:
            self.file.unlink()
        return result


def _remove(folder: Path, owner: int) -> None:
    # A forked worker inherits the finaliser.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
