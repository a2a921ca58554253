"""`gapa recalibrate`, and the use of its file by later commands."""

import argparse
import inspect
import itertools
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from gapa_lightning.callbacks.gapa import GAPACallback
from gapa_lightning.cli.commands import CLI
from gapa_lightning.cli.console import command
from gapa_lightning.compat.lightning import callbacks_of, subcommand_parser
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.errors import GAPAError
from gapa_lightning.modules.loading import load
from gapa_lightning.modules.predictor import PredictorModule
from gapa_lightning.storage.files import read_torch_file
from gapa_lightning.storage.locations import inside, is_file, location, parent


def calibration_owner(trainer: Trainer, model: LightningModule) -> PredictorModule | GAPACallback:
    """What gives a run its error bars. Of several callbacks it is the first, as in the report."""
    for owner in (model, *callbacks_of(trainer)):
        if isinstance(owner, PredictorModule | GAPACallback):
            return owner
    raise GAPAError(
        f"Only a run with error bars can change its calibration, and this one has {type(model).__name__} "
        "alone. Fit it with GAPACallback, and keep the callback."
    )


class RecalibratingTrainer(Trainer):
    # Lightning's CLI makes each command from a method of its Trainer.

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
        owner = calibration_owner(self, model)
        if not isinstance(datamodule, TableDataModule):
            raise GAPAError(
                "recalibrate needs a run on a table. For other data, call recalibrate(loader) in Python."
            )
        numbered = (inside(parent(ckpt_path), f"recalibrated-{number}.pt") for number in itertools.count(1))
        path = location(output) if output else next(path for path in numbered if not is_file(path))
        if is_file(path):
            raise GAPAError(f"{path} exists, and recalibrate replaces nothing. Name a new file as --output.")
        checkpoint = read_torch_file(ckpt_path)
        if TableDataModule.__name__ not in checkpoint:
            raise GAPAError(f"{ckpt_path} holds no table encoding. Pass the checkpoint of a fit on a table.")
        datamodule.load_state_dict(checkpoint[TableDataModule.__name__])
        datamodule.paths["val"] = input
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"])
        if isinstance(owner, PredictorModule):
            calibrated = owner._calibrated
        else:
            calibrated = load(owner._calibration_file or ckpt_path, model, **owner._options.code)
        fresh = calibrated.recalibrate(datamodule.val_dataloader(), class_offsets=class_offsets)
        try:
            fresh.save(path)
        except (OSError, RuntimeError) as error:
            raise GAPAError(f"{path} cannot be written ({error}). Name another file as --output.") from error
        rank_zero_info(f"Wrote the new calibration to {path}. The run's own is unchanged.")
        self.new_calibration = path


class RecalibratingCLI(CLI):
    """It needs `RecalibratingTrainer` as its `trainer_class`."""

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return CLI.subcommands() | {"recalibrate": {"model", "datamodule"}}

    def parse_arguments(self, parser: Any, args: Any) -> None:
        text = "A file from gapa recalibrate, to use in place of the run's own calibration."
        for name in ("test", "predict", "recalibrate"):
            subcommand_parser(self, name).add_argument("--calibration", type=str | None, help=text)
        if "weights_only" in inspect.signature(Trainer.fit).parameters:
            # A run's config holds it.
            recalibrate = subcommand_parser(self, "recalibrate")
            recalibrate.add_argument("--weights_only", type=bool | None, help=argparse.SUPPRESS)
        super().parse_arguments(parser, args)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        trainer = super().instantiate_trainer(**kwargs)
        if (path := self.config[self.subcommand].get("calibration")) is not None:
            calibration_owner(trainer, self.model)._calibration_file = location(path)
        return trainer

    def after_recalibrate(self) -> None:
        assert isinstance(self.trainer, RecalibratingTrainer)
        run = [*self._run_options(without="--calibration"), "--calibration", self.trainer.new_calibration]
        test = command("test", *run, "--data.test_path", "NEW.csv")
        rank_zero_info(f"To score it on other new rows: {test}")
        self._suggest_predict(run)
