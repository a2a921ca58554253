"""The `gapa` command, and `train.py`: Lightning's CLI with this package's classes known by name."""

import os
import shlex
import sys
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI, SaveConfigCallback
from lightning.pytorch.utilities import rank_zero_info

from gapa_lightning.callbacks.report import ReportWriter
from gapa_lightning.callbacks.source import has_error_bars
from gapa_lightning.callbacks.writer import PredictionWriter
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.errors import GAPAError
from gapa_lightning.modules.predictor import PredictorModule
from gapa_lightning.storage import read_torch_file

CONFIG_VERSION = 1
# Our modules pass the batch hooks on to their backbone and end their own fits, so these would mislead.
NOT_FOR_OUR_MODULES = (
    "You have overridden `.*` in `LightningModule` but have passed in a `LightningDataModule`",
    "`max_epochs` was not set",
)
# Lightning's own use of torch, which no user can act on.
NOT_FOR_USERS = r"`isinstance\(treespec, LeafSpec\)` is deprecated"


class SaveConfigOfFit(SaveConfigCallback):
    """Only `fit` makes a run. A later command would trip over the run's own file."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            super().setup(trainer, pl_module, stage)


class CLI(LightningCLI):
    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> Any:
        parser = super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        if subcommand == "test":
            parser.add_argument(
                "--report",
                type=str | None,
                help="The .html page to write. By default report.html in the log folder.",
            )
        if subcommand == "predict":
            parser.add_argument("--input", type=str | None, help="The table to predict, for TableDataModule.")
            parser.add_argument(
                "--output",
                type=str | None,
                help="The .csv or .parquet file to write. By default predictions.csv in the log folder.",
            )
            parser.add_argument("--level", type=float, default=0.9, help="Of the intervals and sets.")
            parser.add_argument("--conformal", action="store_true", help="Write conformal intervals.")
            parser.set_defaults({"return_predictions": False})
        return parser

    def _parse_ckpt_path(self) -> None:
        path = self.config[self.config.subcommand].get("ckpt_path")
        if path == "best":
            raise GAPAError("A new process does not know the best checkpoint. Pass its file as --ckpt_path.")
        if path and path not in ("last", "hpc") and "://" not in str(path):
            read_torch_file(path)
        asked = self._model_options()
        super()._parse_ckpt_path()
        typed = {word.split("=")[0].replace(".init_args", "") for word in sys.argv}
        for name, value in self._model_options().items():
            if f"--model.{name}" in typed and asked.get(name, value) != value:
                warnings.warn(
                    f"--model.{name} is ignored: the checkpoint was made with {value!r}. To change it, fit "
                    "without --ckpt_path.",
                    stacklevel=1,
                )

    def _model_options(self) -> dict[str, Any]:
        options = self.config[self.config.subcommand].get("model.init_args")
        return {} if options is None else dict(options.items())

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Callback]) -> Trainer:
        for message in NOT_FOR_OUR_MODULES if isinstance(self.model, PredictorModule) else ():
            warnings.filterwarnings("ignore", message)
        given = config.get("callbacks") or []
        given = given if isinstance(given, list) else [given]
        kinds, options, added = set(map(type, given)), self.config[self.subcommand], list(callbacks)
        if self.subcommand == "predict" and (options["output"] or PredictionWriter not in kinds):
            added.append(
                PredictionWriter(options["output"], level=options["level"], conformal=options["conformal"])
            )
        if self.subcommand == "test":
            by_default = has_error_bars(given, self.model) and ReportWriter not in kinds
            added += [ReportWriter(options["report"])] if options["report"] or by_default else []
        return super()._instantiate_trainer(config, added)

    def before_fit(self) -> None:
        resumed, path = self.config["fit"]["ckpt_path"], getattr(self.model, "_unread_checkpoint", None)
        if isinstance(self.datamodule, TableDataModule):
            # Modules size themselves from the data before Lightning would restore its encoding.
            if resumed and Path(resumed).is_file():
                self.datamodule._adopt(resumed)
        elif path and not resumed and TableDataModule.__name__ in read_torch_file(path):
            raise GAPAError(f"{path} was trained on a table. Pass that table, with --data TableDataModule.")

    def before_predict(self) -> None:
        if (path := self.config["predict"]["input"]) is None:
            return
        if not isinstance(self.datamodule, TableDataModule):
            raise GAPAError(
                "--input is for a run fitted on a TableDataModule. Leave it out to predict the test set."
            )
        self.datamodule.paths["predict"] = path

    def after_fit(self) -> None:
        if path := getattr(self.trainer.checkpoint_callback, "best_model_path", None):
            rank_zero_info(f"To score this run: gapa test --ckpt_path {shlex.quote(path)}")


def _with_run_config(args: list[str]) -> list[str]:
    """`--ckpt_path RUN/checkpoints/FILE` with no model named stands for `--config RUN/config.yaml` too."""
    words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--") else [arg])]
    if "--ckpt_path" not in words[:-1] or {"--config", "-c", "--model"} & set(words):
        return args
    config = Path(words[words.index("--ckpt_path") + 1]).absolute().parent.parent / "config.yaml"
    return [args[0], "--config", str(config), *args[1:]] if config.is_file() else args


def _one_line(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"gapa: warning: {message}\n"


def main() -> None:
    # As with `python train.py`, a class path may name the user's own modules in the working folder.
    sys.path.append(os.getcwd())
    sys.argv[1:] = _with_run_config(sys.argv[1:])
    header = [f"gapa-lightning config, format version {CONFIG_VERSION}"]
    # The file and source line of a warning tell nothing to someone who wrote no code.
    usual_format, warnings.formatwarning = warnings.formatwarning, _one_line
    warnings.filterwarnings("ignore", NOT_FOR_USERS)
    try:
        CLI(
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
        sys.exit(" ".join(["gapa: error:", str(cause), *getattr(cause, "__notes__", [])]))
    finally:
        warnings.formatwarning = usual_format
