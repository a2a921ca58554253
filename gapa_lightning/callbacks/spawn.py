"""Carrying a callback's result back from the workers of `ddp_spawn` and `ddp_fork`.

Each `fit`, `test` or `predict` starts new workers, and each worker has a copy of the callback. Lightning
returns the weights to the parent process, but nothing of the copies. So a worker leaves its result in a file.
"""

import os
import shutil
import tempfile
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import torch

from gapa_lightning.storage.files import atomic_write


class SpawnResult:
    """That file, in a private folder which lasts as long as this object does in the parent."""

    def __init__(self) -> None:
        self.parent = os.getpid()
        self.file = Path(tempfile.mkdtemp(prefix="gapa-")) / "result.pt"
        # Whether the worker that holds this copy has looked at the file. The parent never sets it.
        self.worker_has_looked = False
        weakref.finalize(self, _remove, self.file.parent, self.parent)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"for_worker": get_spawning_popen() is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only a worker shares the file. Any other copy, such as one from a stored pickle, gets its own."""
        if state.pop("for_worker", False):
            vars(self).update(state)
        else:
            SpawnResult.__init__(self)

    def send(self, result: Any) -> None:
        """It does nothing in the parent, which has the result, or once the parent has removed the folder."""
        if os.getpid() != self.parent and self.file.parent.is_dir():
            with atomic_write(self.file) as scratch:
                torch.save(result, scratch)

    def receive(self) -> Any:
        """A result that this process does not have yet, or None."""
        if os.getpid() == self.parent:
            result = self._read()
            self.file.unlink(missing_ok=True)
            return result
        # No hook runs in the parent between `fit` and `test`, so a new worker may find the result of the fit
        # still here. Whatever is here later is its own run's.
        if self.worker_has_looked:
            return None
        self.worker_has_looked = True
        return self._read()

    def _read(self) -> Any:
        # Only this user's own workers can write to the folder.
        return torch.load(self.file, map_location="cpu", weights_only=False) if self.file.is_file() else None


def _remove(folder: Path, parent: int) -> None:
    # A forked worker inherits the finaliser.
    if os.getpid() == parent:
        shutil.rmtree(folder, ignore_errors=True)
