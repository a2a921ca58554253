"""Writing files so that a failure loses nothing, and reading them without running code."""

import os
import pickle
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from gapa_lightning.errors import GAPAError

StrPath = str | os.PathLike[str]


class UnsafeFile(GAPAError):
    """A file that holds more than tensors and plain values."""


@contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block finishes."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_torch_file(path: StrPath, content: dict[str, Any]) -> None:
    with atomic_write(path) as scratch, scratch.open("wb") as stream:
        torch.save(content, stream)


def read_torch_file(path: StrPath) -> dict[str, Any]:
    """Load a dictionary written by `torch.save` onto the CPU, with `weights_only=True`."""
    if not Path(path).is_file():
        raise GAPAError(f"There is no file at {path}. Check the path.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UnsafeFile(
            f"{path} is not a file of tensors and plain values, and loading it could run code. If you "
            "trust it, load it yourself with torch.load(..., weights_only=False) and save its state dict."
        ) from error
    except (RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
        raise GAPAError(
            f"{path} cannot be read: it is truncated, damaged or not a torch file. Copy or create it again."
        ) from error
    if not isinstance(content, dict):
        raise GAPAError(f"{path} holds a {type(content).__name__}, not a saved model. Check the path.")
    return content
