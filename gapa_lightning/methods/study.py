"""What a fit around a trained network starts from: its call, its output and its validation data."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from gapa_lightning.compat.lightning import BATCH_HOOKS, overrides
from gapa_lightning.core.targets import UNLABELLED_PIXEL
from gapa_lightning.methods.options import CalibrationOptions
from gapa_lightning.observe.inspection import Inspection, inspect_model
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.steps.choice import choose_reading
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.call import BoundCall, UserCode

COUNTED_ROWS = 2**16


@dataclass(frozen=True)
class Study:
    """All ranks use it together, and all have rank 0's `seen`.

    Attributes:
        found: What the model was taken to predict, in words.
    """

    network: BoundCall
    seen: Inspection
    splitter: Splitter
    val: Reader
    options: CalibrationOptions
    found: str


def study(
    model: nn.Module,
    val: Reader,
    options: CalibrationOptions,
    trainer: Any,
    code: UserCode,
    train: Reader | None,
) -> Study:
    """Without `train` the training data is left alone."""
    base = BoundCall(model, output=options.stored_output, code=code)
    reading = choose_reading(base, options.task, val, trainer)
    network = reading.bound(base)

    def for_task(task: str | None) -> Study:
        splitter = Splitter(network, task, trainer)
        rows = val.using(splitter.validation)
        seen = val.ranks.from_first(lambda: inspect_model(network, rows, task))
        return Study(network, seen, splitter, rows, options, str(reading))

    found = for_task(reading.task)
    if reading.task is None and found.seen.layout.task_name == "binary":
        readers = [found.val, *([] if train is None else [train.using(found.splitter.training)])]
        if any(val.ranks.gather(lambda: any(map(_has_counts, readers)))):
            found = for_task("regression")
    found.seen.layout.task.check_request(options.request, found.seen.layout.channels)
    return found


def _has_counts(reader: Reader) -> bool:
    """The first batches of rare counts hold only 0 and 1, as labels do."""
    targets = (batch.target for batch in reader.batches(COUNTED_ROWS) if not batch.target.is_floating_point())
    return any(((target > 1) & (target != UNLABELLED_PIXEL)).any() for target in targets)


def user_code(options: CalibrationOptions, trainer: Any) -> UserCode:
    """The DataModule counts where its batch hooks shape the model's inputs."""
    datamodule = getattr(trainer, "datamodule", None)
    hooked = datamodule is not None and any(overrides(datamodule, hook) for hook in BATCH_HOOKS)
    return UserCode(options.code | ({"datamodule": datamodule} if hooked else {}))
