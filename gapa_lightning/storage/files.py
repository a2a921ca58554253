"""Writing files so that a failure loses nothing, and reading them without running code."""

import os
import pickle
import shutil
import tempfile
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.locations import StrPath, file_system, is_file, location, parent

CHECKED_BYTES = 2**20


class UnsafeFile(GAPAError):
    """A file that holds more than tensors and plain values."""


def atomic_write(path: StrPath) -> AbstractContextManager[Path]:
    """Yield a local scratch path whose content replaces `path` only if the block finishes."""
    place = location(path)
    return _renamed(place) if isinstance(place, Path) else _uploaded(place)


@contextmanager
def _renamed(path: Path) -> Iterator[Path]:
    """As if the file were written in place: a link stays a link, and no one gains access."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    earlier = path.stat() if path.is_file() else None
    try:
        if earlier is not None:
            scratch.touch(0o600)
        yield scratch
        if earlier is not None:
            _keep_access(earlier, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _keep_access(earlier: os.stat_result, scratch: Path) -> None:
    # Only root may name another owner, and some file systems have neither owners nor modes.
    for owner in (-1, earlier.st_uid) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(scratch, owner, earlier.st_gid)
    with suppress(OSError):
        scratch.chmod(earlier.st_mode)


@contextmanager
def _uploaded(url: str) -> Iterator[Path]:
    system, name = file_system(url)
    with tempfile.TemporaryDirectory(prefix="gapa-") as folder:
        yield (scratch := Path(folder) / "part")
        system.makedirs(file_system(parent(url))[1], exist_ok=True)
        with scratch.open("rb") as source, system.transaction, system.open(name, "wb") as target:
            shutil.copyfileobj(source, target)


def write_torch_file(path: StrPath, content: dict[str, Any]) -> None:
    with atomic_write(path) as scratch, scratch.open("wb") as stream:
        torch.save(content, stream)


def check_archive(path: StrPath) -> None:
    """Refuse a torch file that differs from its checksums. A missing file is left to whoever loads it."""
    if is_file(path):
        with _opened(path) as stream:
            _check_sums(stream, path)


def _damaged(path: StrPath) -> GAPAError:
    return GAPAError(
        f"{path} cannot be read: it is truncated, damaged or not a torch file. Copy or create it again."
    )


def _opened(path: StrPath) -> IO[bytes]:
    system, name = file_system(path)
    return system.open(name, "rb")


def _check_sums(stream: IO[bytes], path: StrPath) -> None:
    """`torch.save` writes a zip archive with a checksum for each part, which `torch.load` ignores."""
    try:
        # The format from before torch 1.6 is no archive.
        if zipfile.is_zipfile(stream):
            with zipfile.ZipFile(stream) as archive:
                # A checksum of zero means that torch was told to compute none.
                for entry in (entry for entry in archive.infolist() if entry.CRC):
                    with archive.open(entry) as part:
                        while part.read(CHECKED_BYTES):
                            pass
    except (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError) as error:
        raise _damaged(path) from error
    stream.seek(0)


def read_torch_file(path: StrPath) -> dict[str, Any]:
    """Load a dictionary written by `torch.save` onto the CPU, with `weights_only=True`."""
    if not is_file(path):
        raise GAPAError(f"There is no file at {path}. Check the path.")
    try:
        with _opened(path) as stream:
            _check_sums(stream, path)
            content = torch.load(stream, map_location="cpu", weights_only=True, mmap=False)
    except PermissionError as error:
        raise GAPAError(f"You have no permission to read {path}. Ask its owner for that.") from error
    except pickle.UnpicklingError as error:
        raise UnsafeFile(
            f"{path} is not a file of tensors and plain values, and loading it could run code. If you "
            "trust it, load it yourself with torch.load(..., weights_only=False) and save its state dict."
        ) from error
    except (RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
        raise _damaged(path) from error
    if not isinstance(content, dict):
        raise GAPAError(f"{path} holds a {type(content).__name__}, not a saved model. Check the path.")
    return content
