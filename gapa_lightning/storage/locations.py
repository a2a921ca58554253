"""A file's place: a `Path` on this machine, or the text of an fsspec URL such as `s3://bucket/run`.

`Path` would turn a URL into a local folder named `s3:`, so a user's path goes through `location` first.
"""

import fnmatch
import os
import posixpath
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec

from gapa_lightning.errors import GAPAError

StrPath = str | os.PathLike[str]
Location = Path | str


def location(path: StrPath) -> Location:
    text = os.fspath(path).removeprefix("file://")
    return text if "://" in text else Path(text).expanduser()


def file_system(path: StrPath) -> tuple[Any, str]:
    """fsspec's file system for the path, and the path's name there."""
    if isinstance(place := location(path), Path):
        return fsspec.filesystem("file"), str(place)
    try:
        return fsspec.url_to_fs(place)
    except (ImportError, ValueError) as error:
        raise GAPAError(f"fsspec cannot reach {path}: {error}. Or name a local path.") from error


def inside(folder: StrPath, name: str) -> Location:
    place = location(folder)
    return place / name if isinstance(place, Path) else posixpath.join(place, name)


def parent(path: StrPath) -> Location:
    """A bucket is its own parent."""
    if isinstance(place := location(path), Path):
        return place.parent
    protocol, _, name = place.partition("://")
    return f"{protocol}://{posixpath.dirname(name.rstrip('/')) or name}"


def is_file(path: StrPath) -> bool:
    system, name = file_system(path)
    return system.isfile(name)


def matching(folder: StrPath, pattern: str) -> list[str]:
    """The sorted names in a folder that match. The folder's own name is never read as a pattern."""
    system, name = file_system(folder)
    with suppress(OSError):
        return sorted(fnmatch.filter(map(posixpath.basename, system.ls(name, detail=False)), pattern))
    return []


def remove(path: StrPath) -> None:
    system, name = file_system(path)
    with suppress(FileNotFoundError):
        system.rm_file(name)
