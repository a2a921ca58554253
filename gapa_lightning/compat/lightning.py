"""Lightning's private names, and behaviour that differs between its versions."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer, utilities
from lightning.pytorch.trainer.states import RunningStage
from torch import nn

rank_zero_info, rank_zero_warn = utilities.rank_zero_info, utilities.rank_zero_warn


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def is_dev_run(trainer: Trainer) -> bool:
    return bool(getattr(trainer, "fast_dev_run", False))


def has_validation(trainer: Trainer) -> bool:
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.is_defined() and trainer.limit_val_batches != 0


def training_data(trainer: Trainer, *, fresh: bool = False) -> Any:
    """The Trainer holds no loaders before its loops start, or when a finished run is resumed."""
    loaders = None if fresh else trainer.train_dataloader
    return trainer.fit_loop._data_source.dataloader() if loaders is None else loaders


def validation_data(trainer: Trainer) -> Any:
    loaders, source = trainer.val_dataloaders, trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.dataloader() if loaders is None and source.is_defined() else loaders


def transferred(trainer: Trainer, batch: Any, loader: int) -> Any:
    """The batch as the Trainer would hand it to a validation step."""
    with validating(trainer):
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, loader)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=loader)


@contextmanager
def validating(trainer: Trainer) -> Iterator[None]:
    """Batch hooks commonly ask the Trainer whether to augment."""
    stage, trainer.state.stage = trainer.state.stage, RunningStage.VALIDATING
    try:
        yield
    finally:
        trainer.state.stage = stage


def as_if_validating(module: LightningModule) -> Any:
    """`validating` for a module that may have no Trainer."""
    stages = dict.fromkeys(("training", "testing", "predicting", "sanity_checking"), False)
    stand_in = SimpleNamespace(validating=True, **stages)
    return validating(module._trainer) if module._trainer else attached(module, stand_in)


def attach(module: LightningModule, trainer: Any) -> Any:
    """Give the module a Trainer without telling it or its children. Returns the one that it had."""
    own, module._trainer = module._trainer, trainer
    return own


@contextmanager
def attached(module: LightningModule, trainer: Any) -> Iterator[None]:
    own = attach(module, trainer)
    try:
        yield
    finally:
        attach(module, own)


def has_forward(model: nn.Module) -> bool:
    placeholders = ("LightningModule.forward", "_forward_unimplemented")
    return getattr(model.forward, "__qualname__", "") not in placeholders


def drop_compiled_methods(duplicate: nn.Module) -> None:
    """Lightning compiles a module by overriding its methods with closures over the original."""
    if getattr(duplicate, "_compiler_ctx", None):
        for name in ("forward", "training_step", "validation_step", "test_step", "predict_step"):
            vars(duplicate).pop(name, None)


def read_own_checkpoint(trainer: Trainer, path: str) -> dict[str, Any]:
    """This run wrote the file, so whatever it pickled is trusted."""
    return trainer.strategy.checkpoint_io.load_checkpoint(path, weights_only=False)


def save_hyperparameters(module: LightningModule, options: Any) -> None:
    """For an `__init__` that takes `**options`. Lightning looks for each among the caller's variables."""
    frame = sys._getframe(1)
    # Code is never stored.
    frame.f_locals.update({name: None if callable(v) else v for name, v in vars(options).items()})
    module.save_hyperparameters(frame=frame)


def subcommand_parser(cli: Any, name: str) -> Any:
    return cli._parser(name)
