"""The `gapa` command, and `train.py`: Lightning's CLI with this package's classes known by name."""

import os
import shlex
import sys
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI, SaveConfigCallback
from lightning.pytorch.utilities import rank_zero_info

from gapa_lightning.callbacks import bands  # noqa: F401  (the parser knows a class by name once it is imported)
from gapa_lightning.callbacks.predictors import has_error_bars
from gapa_lightning.callbacks.report import ReportWriter
from gapa_lightning.callbacks.writer import PredictionWriter
from gapa_lightning.compat.config import CONFIG_HEADER, for_this_version
from gapa_lightning.compat.lightning import subcommand_parser
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.errors import GAPAError
from gapa_lightning.modules.predictor import PredictorModule
from gapa_lightning.storage.files import read_torch_file
from gapa_lightning.storage.formats import VERSIONS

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
    def parse_arguments(self, parser: Any, args: Any) -> None:
        test, predict = subcommand_parser(self, "test"), subcommand_parser(self, "predict")
        for command, name, text in (
            (test, "--report", "The .html page to write. By default report.html in the log folder."),
            (predict, "--input", "The table to predict, for TableDataModule."),
            (predict, "--output", "The .csv or .parquet file. By default predictions.csv in the log folder."),
        ):
            command.add_argument(name, type=str | None, help=text)
        predict.add_argument("--level", type=float, default=0.9, help="Probability of intervals and sets.")
        predict.add_argument("--conformal", action="store_true", help="Write conformal intervals.")
        predict.set_defaults({"return_predictions": False})
        super().parse_arguments(parser, args)
        path = self.config[self.config.subcommand].get("ckpt_path")
        if path == "best":
            raise GAPAError("A new process does not know the best checkpoint. Pass its file as --ckpt_path.")
        if path and path not in ("last", "hpc") and "://" not in str(path):
            read_torch_file(path)
        # Lightning goes on to replace these by the checkpoint's own.
        self._asked = self._model_options()

    def before_instantiate_classes(self) -> None:
        typed = {word.split("=")[0].replace(".init_args", "") for word in sys.argv}
        for name, value in self._model_options().items():
            if f"--model.{name}" in typed and self._asked.get(name, value) != value:
                warnings.warn(
                    f"--model.{name} is ignored: the checkpoint was made with {value!r}. To change it, fit "
                    "without --ckpt_path.",
                    stacklevel=1,
                )

    def _model_options(self) -> dict[str, Any]:
        options = self.config[self.config.subcommand].get("model.init_args")
        return {} if options is None else dict(options.items())

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        for message in NOT_FOR_OUR_MODULES if isinstance(self.model, PredictorModule) else ():
            warnings.filterwarnings("ignore", message)
        options = self.config_init[self.subcommand]
        given = options["trainer"].get("callbacks") or []
        callbacks = list(given) if isinstance(given, list) else [given]
        kinds = set(map(type, callbacks))
        if self.subcommand == "predict" and (options["output"] or PredictionWriter not in kinds):
            level, conformal = options["level"], options["conformal"]
            callbacks.append(PredictionWriter(options["output"], level=level, conformal=conformal))
        if self.subcommand == "test":
            by_default = has_error_bars(callbacks, self.model) and ReportWriter not in kinds
            callbacks += [ReportWriter(options["report"])] if options["report"] or by_default else []
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)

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
            raise GAPAError("--input needs a run on a TableDataModule. Leave it out to predict the test set.")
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
    header = [f"{CONFIG_HEADER} {VERSIONS['config']}"]
    # The file and source line of a warning tell nothing to someone who wrote no code.
    usual_format, warnings.formatwarning = warnings.formatwarning, _one_line
    warnings.filterwarnings("ignore", NOT_FOR_USERS)
    try:
        sys.argv[1:] = for_this_version(_with_run_config(sys.argv[1:]))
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
