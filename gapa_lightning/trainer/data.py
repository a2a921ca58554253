"""A Trainer's processes and loaders, in the form that the maths takes."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from gapa_lightning.compat.lightning import is_dev_run, training_data, transferred, validation_data
from gapa_lightning.errors import GAPAError, check_device
from gapa_lightning.loading.ranks import Ranks
from gapa_lightning.loading.reader import Reader, as_loaders
from gapa_lightning.loading.unpacking import Inputs, Unpacker

# fast_dev_run's single batch may be too small to calibrate on.
DEV_RUN_BATCHES = 16


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size)


def check_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    check_device(strategy.root_device.type)
    whole = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    if not whole or isinstance(strategy, DeepSpeedStrategy):
        raise GAPAError(
            f"{type(strategy).__name__} is not supported, because every rank needs the whole model. Use "
            'strategy="ddp", or train without GAPA and call gl.fit on the consolidated checkpoint.'
        )


def flattened(loaders: Any) -> list[Any]:
    return loaders.flattened if isinstance(loaders, CombinedLoader) else as_loaders(loaders)


def training_loaders(trainer: Trainer) -> list[Any]:
    return flattened(training_data(trainer))


def training_reader(trainer: Trainer, unpacker: Unpacker, stream_batches: int) -> Reader:
    """`stream_batches` bounds a loader that has no length, and so may never end."""
    return _reader("training", trainer, unpacker, max(1, stream_batches))


def validation_reader(trainer: Trainer, unpacker: Unpacker) -> Reader:
    return _reader("validation", trainer, unpacker, None)


def _reader(name: str, trainer: Trainer, unpacker: Unpacker, endless: int | None) -> Reader:
    def prepare(batch: Any, loader: int) -> tuple[Inputs, Tensor]:
        return unpacker(transferred(trainer, batch, loader))

    loaders = flattened((training_data if name == "training" else validation_data)(trainer))
    limit = trainer.limit_train_batches if name == "training" else trainer.limit_val_batches
    limit = DEV_RUN_BATCHES if is_dev_run(trainer) else limit
    progress = trainer.progress_bar_callback is not None
    return Reader(name, loaders, prepare, ranks_of(trainer), limit=limit, endless=endless, progress=progress)
