"""A Trainer's processes and loaders, in the form that the maths takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from gapa_lightning.batches import Reader, as_loaders
from gapa_lightning.errors import GAPAError
from gapa_lightning.ranks import Ranks
from gapa_lightning.unpacking import Inputs, Unpacker

# fast_dev_run's single batch may be too small to calibrate on.
DEV_RUN_BATCHES = 16


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size)


def check_device(device: torch.device) -> None:
    if device.type == "mps":
        raise GAPAError(
            'Apple GPUs have no float64, which the GPs need. Use the CPU, as with accelerator="cpu".'
        )


def check_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    check_device(strategy.root_device)
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(
        strategy, DeepSpeedStrategy
    ):
        raise GAPAError(
            f"{type(strategy).__name__} is not supported, because every rank needs the whole model. Use "
            'strategy="ddp", or train without GAPA and call gl.fit on the consolidated checkpoint.'
        )


def has_validation(trainer: Trainer) -> bool:
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.is_defined() and trainer.limit_val_batches != 0


def training_loaders(trainer: Trainer) -> list[Any]:
    # The Trainer holds no loaders before its loops start, or when a finished run is resumed.
    loaders = trainer.train_dataloader
    return flattened(trainer.fit_loop._data_source.dataloader() if loaders is None else loaders)


def validation_loaders(trainer: Trainer) -> list[Any]:
    loaders, source = trainer.val_dataloaders, trainer.fit_loop.epoch_loop.val_loop._data_source
    return flattened(source.dataloader() if loaders is None and source.is_defined() else loaders)


def flattened(loaders: Any) -> list[Any]:
    return loaders.flattened if isinstance(loaders, CombinedLoader) else as_loaders(loaders)


def training_reader(trainer: Trainer, unpacker: Unpacker, stream_batches: int) -> Reader:
    """`stream_batches` bounds a loader that has no length, and so may never end."""
    loaders, limit = training_loaders(trainer), trainer.limit_train_batches
    return _reader("training", trainer, loaders, unpacker, limit, max(1, stream_batches))


def validation_reader(trainer: Trainer, unpacker: Unpacker) -> Reader:
    return _reader("validation", trainer, validation_loaders(trainer), unpacker, trainer.limit_val_batches)


@contextmanager
def validating(trainer: Trainer) -> Iterator[None]:
    """Batch hooks commonly ask the Trainer whether to augment."""
    stage, trainer.state.stage = trainer.state.stage, RunningStage.VALIDATING
    try:
        yield
    finally:
        trainer.state.stage = stage


@contextmanager
def attached(module: LightningModule, trainer: Any) -> Iterator[None]:
    """Let a module that no Trainer runs see one for a moment."""
    own, module._trainer = module._trainer, trainer
    try:
        yield
    finally:
        module._trainer = own


def _reader(
    name: str,
    trainer: Trainer,
    loaders: list[Any],
    unpacker: Unpacker,
    limit: int | float,
    endless: int | None = None,
) -> Reader:
    def prepare(batch: Any, loader: int) -> tuple[Inputs, Tensor]:
        with validating(trainer):
            batch = trainer.precision_plugin.convert_input(batch)
            batch = trainer.lightning_module._on_before_batch_transfer(batch, loader)
            return unpacker(trainer.strategy.batch_to_device(batch, dataloader_idx=loader))

    limit = DEV_RUN_BATCHES if getattr(trainer, "fast_dev_run", False) else limit
    progress = trainer.progress_bar_callback is not None
    return Reader(name, loaders, prepare, ranks_of(trainer), limit=limit, endless=endless, progress=progress)
