"""Finding a data set's file: the user's own, one in the data folder, or a checked download."""

import hashlib
import os
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tqdm.auto import tqdm

from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.files import StrPath, atomic_write

TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Source:
    """A published file, and its place under the data folder."""

    name: str
    url: str
    checksum: str
    algorithm: str = "sha256"


def data_folder(data_dir: StrPath | None) -> Path:
    """`data_dir`, else `GAPA_DATA_DIR`, else the user's cache folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gapa-lightning"
    return Path(data_dir or os.environ.get("GAPA_DATA_DIR") or cache).expanduser()


def local_file(path: StrPath) -> Path:
    """The file that the user named with `path=`."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise GAPAError(f"There is no file at {file}. Check `path`.")
    return file


def sample_file(name: str, data_dir: StrPath | None) -> Path:
    """A sample in the data folder. Samples are not published, so there is nothing to download."""
    file = data_folder(data_dir) / name
    if not file.is_file():
        raise GAPAError(
            f"There is no sample at {file}, and samples cannot be downloaded. Put it there, name your own "
            "with `path`, or leave out `sample` to download the full set."
        )
    return file


def fetch(source: Source, data_dir: StrPath | None, *, alternative: str | None = None) -> Path:
    """The source's file in the data folder, downloaded unless it or an `alternative` form is there.

    Only downloads are checksummed: a copy that the user supplies may have been compressed anew.
    """
    folder = data_folder(data_dir)
    if alternative and (folder / alternative).is_file():
        return folder / alternative
    file = folder / source.name
    if not file.is_file():
        _download(source, file)
    return file


def _download(source: Source, file: Path) -> None:
    remedy = f"Fetch it yourself and put it at {file}, or name a copy with `path`."
    digest = hashlib.new(source.algorithm, usedforsecurity=False)
    try:
        with urlopen(source.url, timeout=TIMEOUT_SECONDS) as response, atomic_write(file) as scratch:
            progress = tqdm(desc=file.name, total=response.length, unit="B", unit_scale=True)
            with progress, scratch.open("wb") as stream:
                while chunk := response.read(1 << 16):
                    stream.write(chunk)
                    digest.update(chunk)
                    progress.update(len(chunk))
            if digest.hexdigest() != source.checksum:
                raise GAPAError(
                    f"The download of {source.url} was cut short or has changed: its {source.algorithm} "
                    f"checksum is {digest.hexdigest()}, not {source.checksum}. {remedy}"
                )
    except (OSError, HTTPException) as error:
        raise GAPAError(
            f"Could not download {source.url} into {file.parent} ({error}). {remedy} "
            "`data_dir` or GAPA_DATA_DIR chooses another folder."
        ) from error
