"""A Trainer's processes and loaders, in the form that the maths takes."""

from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from gapa_lightning.compat.lightning import is_dev_run, training_data, transferred, validation_data
from gapa_lightning.compat.twins import is_a
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.errors import GAPAError, check_device
from gapa_lightning.observe.loading.reader import Reader, chosen_loaders

# fast_dev_run's single batch may be too small to calibrate on.
DEV_RUN_BATCHES = 16


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size)


def check_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    check_device(strategy.root_device.type)
    whole = is_a(strategy, "strategies.SingleDeviceStrategy", "strategies.DDPStrategy")
    if not whole or is_a(strategy, "strategies.DeepSpeedStrategy"):
        raise GAPAError(
            f"{type(strategy).__name__} is not supported, because every rank needs the whole model. Use "
            'strategy="ddp", or train without GAPA and call gl.fit on the consolidated checkpoint.'
        )


def flattened(loaders: Any) -> list[Any]:
    """The loaders that a Trainer finds in what it was given."""
    return [] if loaders is None else CombinedLoader(_collection(loaders)).flattened


def _collection(loaders: Any) -> Any:
    return loaders.iterables if is_a(loaders, "utilities.CombinedLoader") else loaders


def training_loaders(trainer: Trainer) -> list[Any]:
    return flattened(training_data(trainer))


def training_reader(trainer: Trainer, stream_batches: int) -> Reader:
    """`stream_batches` bounds a loader that has no length, and so may never end."""
    limit = trainer.limit_train_batches
    return _reader("training", trainer, training_loaders(trainer), limit, max(1, stream_batches))


def validation_reader(trainer: Trainer, calibrate_on: Any = None) -> Reader:
    given = _collection(validation_data(trainer))
    loaders = chosen_loaders(given, flattened(given), calibrate_on)
    return _reader("validation", trainer, loaders, trainer.limit_val_batches, None)


def _reader(
    name: str, trainer: Trainer, loaders: list[Any], limit: int | float, endless: int | None
) -> Reader:
    limit, transfer = DEV_RUN_BATCHES if is_dev_run(trainer) else limit, partial(transferred, trainer)
    bar = trainer.progress_bar_callback
    progress = bar is not None and getattr(bar, "is_enabled", True)
    return Reader(name, loaders, transfer, ranks_of(trainer), limit=limit, endless=endless, progress=progress)
