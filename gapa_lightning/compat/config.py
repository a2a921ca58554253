"""Configs that were written by other versions of this package, of Lightning or of jsonargparse."""

import copy
import inspect
import itertools
import os
import pkgutil
import re
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningCLI

from gapa_lightning.compat.twins import PACKAGES
from gapa_lightning.errors import GAPAError

CONFIG_HEADER = "gapa-lightning config, format version"
# Arguments of `fit` and its siblings that stand at the top of a config.
METHOD_ARGUMENTS = ("weights_only",)
# In a run's config it follows the trainer, the model and the data.
LAST_KEY = "ckpt_path"


# It takes a config, its format version and its path, and gives the config in the newest version.
Upgrade = Callable[[Any, int, str], Any]


class AnyCheckpointCLI(LightningCLI):
    """Lightning 2.6 parses a checkpoint's arguments, and fails if a fit in Python named no class."""

    checkpoint_arguments: Collection[str] = ()

    def _parse_ckpt_path(self) -> None:
        if "_class_path" in self.checkpoint_arguments or not self.subclass_mode_model:
            super()._parse_ckpt_path()


def for_this_version(args: list[str], upgrade: Upgrade) -> list[str]:
    """The command line, with a file's text in place of its path where needed. The parser takes either."""
    words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    for place, (before, word) in enumerate(itertools.pairwise(words), 1):
        option, _, name = word.rpartition("+=")
        if option.startswith("--") and name.endswith((".yaml", ".yml")) and os.path.isfile(name):
            # Older parsers cannot append a file to a list.
            words[place] = f"{option}+={_read(name)[0]}"
        elif before in ("--config", "-c") and os.path.isfile(word):
            words[place] = _readable(word, upgrade)
    return words


def _read(path: str) -> tuple[str, Any]:
    try:
        text = Path(path).read_text("utf-8")
        return text, yaml.safe_load(text)
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        detail = " ".join(str(error).replace('in "<unicode string>", ', "in ").split())
        raise GAPAError(
            f"{path} cannot be read as YAML in UTF-8: {detail}. Mend it, or copy it again."
        ) from error


def _readable(path: str, upgrade: Upgrade) -> str:
    """A run's `config.yaml` lists every argument of the Lightning that wrote it."""
    text, found = _read(path)
    header = re.search(rf"{CONFIG_HEADER} (\d+)", text)
    # What is left of a cut file is often valid, and the parser would fill in defaults for the rest.
    is_of_run = header and Path(path).name == "config.yaml"
    if not isinstance(found, dict) or (is_of_run and LAST_KEY not in found):
        raise GAPAError(
            f"{path} is empty or cut short. Copy it again or, if you shortened it yourself, end it with the "
            f"line '{LAST_KEY}: null'."
        )
    if not header:
        return path
    config = upgrade(copy.deepcopy(found), int(header[1]), path)
    dropped = _drop_newer_arguments(config)
    if config == found:
        return path
    if given := [name for name, value in dropped.items() if value is not None]:
        warnings.warn(
            f"{path} sets {', '.join(given)}, which this Lightning lacks and ignores.", stacklevel=1
        )
    return yaml.safe_dump(config)


def _drop_newer_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """Take out what Lightning's own classes lack here, and return it by its dotted name."""
    known = inspect.signature(Trainer.fit).parameters
    dropped = {name: config.pop(name) for name in METHOD_ARGUMENTS if name in config and name not in known}
    return dropped | _drop(Trainer, config.get("trainer") or {}, "trainer")


def _drop(kind: type, arguments: dict[str, Any], prefix: str) -> dict[str, Any]:
    # A class may pass `**kwargs` on to its bases.
    known = {name for base in kind.__mro__ for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]
    dropped = {f"{prefix}.{name}": arguments.pop(name) for name in [*arguments] if name not in known}
    for value in arguments.values():
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, dict) and part.get("class_path", "").startswith(PACKAGES):
                dropped |= _drop_nested(part["class_path"], part.get("init_args") or {})
    return dropped


def _drop_nested(path: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        kind = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        # The parser says which class is missing.
        return {}
    return _drop(kind, arguments, kind.__name__)
