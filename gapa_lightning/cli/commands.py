"""Lightning's four commands, with this package's classes known by name."""

import itertools
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.utilities import rank_zero_info

from gapa_lightning.callbacks import bands  # noqa: F401  (the parser knows a class by name once it is imported)
from gapa_lightning.callbacks.gapa import GAPACallback
from gapa_lightning.callbacks.predictors import has_error_bars
from gapa_lightning.callbacks.report import ReportWriter
from gapa_lightning.callbacks.writer import PredictionWriter
from gapa_lightning.cli.console import LOUD, StageBar, command, score_table
from gapa_lightning.compat.config import AnyCheckpointCLI
from gapa_lightning.compat.lightning import callbacks_of, subcommand_parser
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.errors import GAPAError
from gapa_lightning.modules.predictor import PredictorModule
from gapa_lightning.storage.files import check_archive, read_torch_file
from gapa_lightning.storage.locations import is_file

# Our modules pass the batch hooks on to their backbone and end their own fits, so these would mislead.
NOT_FOR_OUR_MODULES = (
    "You have overridden `.*` in `LightningModule` but have passed in a `LightningDataModule`",
    "`max_epochs` was not set",
)
# Each command has a new log folder, which matters only to one that writes checkpoints.
ONLY_FOR_FITS = "The dirpath has changed"
RUN_OPTIONS = {"--config", "-c", "--ckpt_path", "--calibration"}


def split_options(args: Sequence[str]) -> list[str]:
    """`--name=value` becomes two words."""
    return [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--") else [arg])]


def run_config(checkpoint: str) -> Path | None:
    """`RUN/config.yaml`, for a checkpoint in `RUN/checkpoints/`."""
    config = Path(checkpoint).absolute().parent.parent / "config.yaml"
    return config if config.is_file() else None


class SaveConfigOfFit(SaveConfigCallback):
    """Only `fit` makes a run. A later command would trip over the run's own file."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            super().setup(trainer, pl_module, stage)


class CLI(AnyCheckpointCLI):
    """`typed` is the command line as the user wrote it, from which the next commands are made."""

    def __init__(self, *args: Any, typed: Sequence[str] = (), **kwargs: Any) -> None:
        self._typed = typed
        super().__init__(*args, **kwargs)

    def add_arguments_to_parser(self, parser: Any) -> None:
        text = "Show Lightning's own banners, tips, model summary, progress bars and tables."
        parser.add_argument(LOUD, action="store_true", help=text)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        test, predict = subcommand_parser(self, "test"), subcommand_parser(self, "predict")
        for subparser, name, text in (
            (test, "--report", "The .html page to write. By default report.html in the log folder."),
            (predict, "--input", "The table to predict, for TableDataModule."),
            (predict, "--output", "The .csv or .parquet file. By default predictions.csv in the log folder."),
        ):
            subparser.add_argument(name, type=str | None, help=text)
        text = "The probability of intervals and sets, or a list such as [0.5,0.9]."
        predict.add_argument("--level", type=float | list[float], default=0.9, help=text)
        predict.add_argument("--conformal", action="store_true", help="Write conformal intervals.")
        text = "For classes, mark the rows that need no review, of which at most this share is wrong."
        predict.add_argument("--risk", type=float | None, help=text)
        predict.set_defaults({"return_predictions": False})
        super().parse_arguments(parser, args)
        # It is for this command alone, and so stays out of the run's config.
        self._loud = self.config[self.config.subcommand].pop(LOUD.removeprefix("--"))
        path = self.config[self.config.subcommand].get("ckpt_path")
        if path == "best":
            raise GAPAError("A new process does not know the best checkpoint. Pass its file as --ckpt_path.")
        if "://" in str(path):
            check_archive(path)
        elif path and path not in ("last", "hpc"):
            self.checkpoint_arguments = read_torch_file(path).get("hyper_parameters", ())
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
            chosen = {name: options[name] for name in ("level", "conformal", "risk")}
            callbacks.append(PredictionWriter(options["output"], **chosen))
        if self.subcommand == "test":
            by_default = has_error_bars(callbacks, self.model) and ReportWriter not in kinds
            callbacks += [ReportWriter(options["report"])] if options["report"] or by_default else []
        if not self._loud:
            if self.subcommand != "fit":
                warnings.filterwarnings("ignore", ONLY_FOR_FITS)
            # Lightning's defaults are None, so the user's own choice shows.
            own = options["trainer"]
            kwargs.setdefault("enable_model_summary", bool(own.get("enable_model_summary")))
            has_bar = any(issubclass(kind, ProgressBar) for kind in kinds)
            if own.get("enable_progress_bar") is None and not (has_bar or own.get("barebones")):
                callbacks.append(StageBar())
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)

    def before_fit(self) -> None:
        for callback in callbacks_of(self.trainer):
            if isinstance(callback, GAPACallback):
                callback._must_save = True
        resumed, path = self.config["fit"]["ckpt_path"], getattr(self.model, "_unread_checkpoint", None)
        if isinstance(self.datamodule, TableDataModule):
            # Modules size themselves from the data before Lightning would restore its encoding.
            if resumed and is_file(resumed):
                self.datamodule._adopt(resumed)
        elif path and not resumed and TableDataModule.__name__ in read_torch_file(path):
            raise GAPAError(f"{path} was trained on a table. Pass that table, with --data TableDataModule.")

    def before_predict(self) -> None:
        if (path := self.config["predict"]["input"]) is None:
            return
        if not isinstance(self.datamodule, TableDataModule):
            raise GAPAError("--input needs a run on a TableDataModule. Leave it out to predict the test set.")
        self.datamodule.paths["predict"] = path

    def before_test(self) -> None:
        options = self.config_init[self.subcommand]
        self._shows_scores = options["verbose"] and not self._loud
        options["verbose"] = options["verbose"] and self._loud

    before_validate = before_test

    def after_validate(self) -> None:
        if self._shows_scores and self.trainer.is_global_zero:
            print(score_table(self.trainer.callback_metrics), flush=True)

    def after_fit(self) -> None:
        if path := getattr(self.trainer.checkpoint_callback, "best_model_path", None):
            # With several ranks they all take part in this.
            config = Path(self.trainer.log_dir or "") / "config.yaml"
            named = ["--config", config] if config.is_file() and not run_config(path) else []
            rank_zero_info(f"To score this run: {command('test', *named, '--ckpt_path', path)}")

    def after_test(self) -> None:
        self.after_validate()
        self._suggest_predict(self._run_options())

    def _run_options(self, without: str = "") -> list[Any]:
        """Those of this command that name its run."""
        pairs = itertools.pairwise(split_options(self._typed))
        return [word for pair in pairs if pair[0] in RUN_OPTIONS - {without} for word in pair]

    def _suggest_predict(self, run: list[Any]) -> None:
        if isinstance(self.datamodule, TableDataModule) and "--ckpt_path" in run:
            files = "--input", self.datamodule.paths["predict"] or "NEW.csv", "--output", "predictions.csv"
            rank_zero_info(f"To predict new rows: {command('predict', *run, *files)}")
