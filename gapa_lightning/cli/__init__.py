"""The `gapa` command, and `train.py`."""

import os
import sys
import warnings
from contextlib import nullcontext
from typing import Any

from gapa_lightning.cli.commands import CLI, SaveConfigOfFit, run_config, split_options
from gapa_lightning.cli.console import LOUD, command, without_lightnings_advice
from gapa_lightning.cli.labelling import LabellingCLI, LabellingTrainer
from gapa_lightning.cli.runs import config_of_checkpoint
from gapa_lightning.compat.config import CONFIG_HEADER, for_this_version
from gapa_lightning.datamodules.tables.problems import TableError
from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.formats import VERSIONS, upgraded_config

__all__ = ["CLI", "SaveConfigOfFit", "main"]

CONFIG_VERSION = VERSIONS["config"]
# Lightning's own use of torch, which no user can act on.
NOT_FOR_USERS = r"`isinstance\(treespec, LeafSpec\)` is deprecated"


def _with_run_config(args: list[str]) -> list[str]:
    """`--ckpt_path RUN/checkpoints/FILE` with no model named stands for `--config RUN/config.yaml` too."""
    words = split_options(args)
    if "--ckpt_path" not in words[:-1] or {"--config", "-c", "--model"} & set(words):
        return args
    path = words[words.index("--ckpt_path") + 1]
    config = run_config(path) or (args[0] != "fit" and config_of_checkpoint(path))
    return [args[0], "--config", str(config), *args[1:]] if config else args


def _one_line(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"gapa: warning: {message}\n"


def _explained(error: GAPAError, typed: list[str]) -> str:
    """A table's problems end with the command that was typed, and the options that settle them."""
    if not isinstance(error, TableError) or not error.settings:
        return " ".join([str(error), *getattr(error, "__notes__", [])])
    options = [word for name, value in error.settings.items() for word in (f"--data.{name}", value)]
    return f"{error.findings}\n{error.proposal}, run:\n{command(*typed, *options)}"


def main() -> None:
    # As with `python train.py`, a class path may name the user's own modules in the working folder.
    sys.path.append(os.getcwd())
    header = [f"{CONFIG_HEADER} {CONFIG_VERSION}"]
    # The file and source line of a warning tell nothing to someone who wrote no code.
    usual_format, warnings.formatwarning = warnings.formatwarning, _one_line
    typed = sys.argv[1:]
    try:
        sys.argv[1:] = for_this_version(_with_run_config(typed), upgraded_config)
        with warnings.catch_warnings(), nullcontext() if LOUD in typed else without_lightnings_advice():
            warnings.filterwarnings("ignore", NOT_FOR_USERS)
            LabellingCLI(
                typed=typed,
                trainer_class=LabellingTrainer,
                save_config_callback=SaveConfigOfFit,
                parser_kwargs={"fit": {"dump_header": header}},
                seed_everything_default=0,
            )
    except ValueError as error:
        # The parser wraps what a constructor raises.
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, GAPAError):
            cause = cause.__cause__
        if cause is None:
            raise
        sys.exit(f"gapa: error: {_explained(cause, typed)}")
    finally:
        warnings.formatwarning = usual_format
