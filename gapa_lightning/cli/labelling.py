"""`gapa select`, `update` and `recalibrate`, and the use of their calibrations by later commands."""

import argparse
import inspect
import itertools
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from gapa_lightning.callbacks.columns import TableWriter, check_format
from gapa_lightning.callbacks.gapa import GAPACallback
from gapa_lightning.cli.commands import CLI
from gapa_lightning.cli.console import command
from gapa_lightning.compat.lightning import callbacks_of, subcommand_parser
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.datamodules.tables.trained import TrainedTable
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.pipeline import Calibrated
from gapa_lightning.modules.loading import load
from gapa_lightning.modules.predictor import PredictorModule
from gapa_lightning.storage.files import read_torch_file
from gapa_lightning.storage.locations import Location, inside, is_file, location, parent

COMMANDS = ("select", "update", "recalibrate")


def calibration_owner(trainer: Trainer, model: LightningModule) -> PredictorModule | GAPACallback:
    """What gives a run its error bars. Of several callbacks it is the first, as in the report."""
    for owner in (model, *callbacks_of(trainer)):
        if isinstance(owner, PredictorModule | GAPACallback):
            return owner
    raise GAPAError(
        f"Only a run with error bars has a calibration, and this one has {type(model).__name__} alone. "
        "Fit it with GAPACallback, and keep the callback."
    )


class LabellingTrainer(Trainer):
    # Lightning's CLI makes each command from a method of its Trainer.

    def select(
        self,
        model: LightningModule,
        datamodule: LightningDataModule | None,
        *,
        input: str,
        count: int,
        ckpt_path: str,
        labelled: str | None = None,
        output: str = "chosen.csv",
    ) -> None:
        """Writes the rows of a table that are most worth labelling, the best first.

        Args:
            model: The run's module.
            datamodule: The run's table.
            input: The table of rows to choose from. It needs no target, and may be larger than memory.
            count: Number of rows to choose.
            ckpt_path: The run's checkpoint.
            labelled: A table of the rows that have labels already, such as the run's own. It makes for a
                better choice where targets have little noise.
            output: The .csv or .parquet file, which must not exist.
        """
        check_format(path := _unused(output, "select"))
        calibrated, table = self._calibrated(model, datamodule, ckpt_path, "select")
        with TableWriter(path) as file:
            file.write(table.cells_at(input, calibrated.select(input, count, labelled=labelled).numpy()))
        rank_zero_info(f"Wrote {count:,} rows to label to {path}")

    def update(
        self,
        model: LightningModule,
        datamodule: LightningDataModule | None,
        *,
        input: str,
        ckpt_path: str,
        output: str | None = None,
    ) -> None:
        """Adds a file of newly labelled rows to what a run's error bars know.

        Args:
            model: The run's module.
            datamodule: The run's table.
            input: A table of labelled rows that neither the network nor its calibration has seen.
            ckpt_path: The run's checkpoint.
            output: The new calibration's file, which must not exist. By default updated-1.pt beside the
                checkpoint, or the next free number.
        """
        path = _unused(output, "update") if output else _numbered(ckpt_path, "updated")
        self._save(self._calibrated(model, datamodule, ckpt_path, "update")[0].update(input), path)

    def recalibrate(
        self,
        model: LightningModule,
        datamodule: LightningDataModule | None,
        *,
        input: str,
        ckpt_path: str,
        output: str | None = None,
        class_offsets: bool | None = None,
    ) -> None:
        """Fits a run's error bars again, on a file of newly labelled rows.

        Args:
            model: The run's module.
            datamodule: The run's table.
            input: A table of labelled rows that the network was not trained on. About 200 rows serve.
            ckpt_path: The run's checkpoint.
            output: The new calibration's file, which must not exist. By default recalibrated-1.pt beside the
                checkpoint, or the next free number.
            class_offsets: Whether to fit an offset for each class, as when their rates have changed. By
                default as in the first fit.
        """
        path = _unused(output, "recalibrate") if output else _numbered(ckpt_path, "recalibrated")
        calibrated, _ = self._calibrated(model, datamodule, ckpt_path, "recalibrate")
        self._save(calibrated.recalibrate(input, class_offsets=class_offsets), path)

    def _calibrated(
        self, model: LightningModule, datamodule: LightningDataModule | None, ckpt_path: str, name: str
    ) -> tuple[Calibrated, TrainedTable]:
        """The run's error bars, which read files as this command's options say."""
        owner = calibration_owner(self, model)
        if not isinstance(datamodule, TableDataModule):
            raise GAPAError(f"{name} needs a run on a table. For other data, call {name} in Python.")
        checkpoint = read_torch_file(ckpt_path)
        if (key := type(datamodule).__qualname__) in checkpoint:
            datamodule.load_state_dict(checkpoint[key])
        if (table := datamodule._trained_table) is None:
            raise GAPAError(f"{ckpt_path} holds no table encoding. Pass the checkpoint of a fit on a table.")
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"])
        if isinstance(owner, PredictorModule):
            calibrated = owner._calibrated
        else:
            calibrated = load(owner._calibration_file or ckpt_path, model, **owner._options.code)
        return calibrated._reading(table), table

    def _save(self, calibrated: Calibrated, path: Location) -> None:
        try:
            calibrated.save(path)
        except (OSError, RuntimeError) as error:
            raise GAPAError(f"{path} cannot be written ({error}). Name another file as --output.") from error
        rank_zero_info(f"Wrote the new calibration to {path}. The one that it started from is unchanged.")
        self.new_calibration = path


def _unused(output: str, name: str) -> Location:
    if is_file(output):
        raise GAPAError(f"{output} exists, and {name} replaces nothing. Name a new file as --output.")
    return location(output)


def _numbered(ckpt_path: str, stem: str) -> Location:
    paths = (inside(parent(ckpt_path), f"{stem}-{number}.pt") for number in itertools.count(1))
    return next(path for path in paths if not is_file(path))


class LabellingCLI(CLI):
    """It needs `LabellingTrainer` as its `trainer_class`."""

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return CLI.subcommands() | {name: {"model", "datamodule"} for name in COMMANDS}

    def parse_arguments(self, parser: Any, args: Any) -> None:
        text = "A file from gapa update or recalibrate, to use in place of the run's own calibration."
        for name in ("test", "predict", *COMMANDS):
            subcommand_parser(self, name).add_argument("--calibration", type=str | None, help=text)
        # A run's config holds it.
        for name in COMMANDS if "weights_only" in inspect.signature(Trainer.fit).parameters else ():
            subcommand_parser(self, name).add_argument(
                "--weights_only", type=bool | None, help=argparse.SUPPRESS
            )
        super().parse_arguments(parser, args)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        trainer = super().instantiate_trainer(**kwargs)
        if (path := self.config[self.subcommand].get("calibration")) is not None:
            calibration_owner(trainer, self.model)._calibration_file = location(path)
            stored = read_torch_file(path).get("trained_table")
            if stored and isinstance(self.datamodule, TableDataModule):
                self.datamodule._calibrated_on = TrainedTable.from_state(stored).calibrated_on
        return trainer

    def after_select(self) -> None:
        labelled = command("update", *self._run_options(), "--input", self.config["select"]["output"])
        rank_zero_info(f"Once they have their labels: {labelled}")

    def after_update(self) -> None:
        if self.config["update"]["calibration"] is None:
            rank_zero_info("It started from the run's own calibration, and not from an earlier update.")
        rank_zero_info(
            f"To add later labels to it: {command('update', *self._new_run(), '--input', 'NEW.csv')}"
        )
        self._suggest_predict(self._new_run())

    def after_recalibrate(self) -> None:
        test = command("test", *self._new_run(), "--data.test_path", "NEW.csv")
        rank_zero_info(f"To score it on other new rows: {test}")
        self._suggest_predict(self._new_run())

    def _new_run(self) -> list[Any]:
        assert isinstance(self.trainer, LabellingTrainer)
        return [*self._run_options(without="--calibration"), "--calibration", self.trainer.new_calibration]
