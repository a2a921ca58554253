"""What a fit around a trained network starts from: its call, its output and its validation data."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from gapa_lightning.compat.lightning import BATCH_HOOKS, overrides, rank_zero_info
from gapa_lightning.core.targets import UNLABELLED_PIXEL
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.options import CalibrationOptions
from gapa_lightning.observe.inspection import Inspection, inspect_model
from gapa_lightning.observe.loading.reader import RawBatch, Reader
from gapa_lightning.observe.steps.choice import choose_reading
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.call import BoundCall, Call, UserCode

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
    base = BoundCall(model, Call(weighted=options.row_weights in (None, True)), options.stored_output, code)
    reading = choose_reading(base, options.task, val, trainer)
    network = reading.bound(base)

    def for_task(task: str | None) -> Study:
        splitter = Splitter(network, task, trainer)
        rows = val.using(splitter.validation)
        seen = val.ranks.from_first(lambda: inspect_model(network, rows, task))
        return Study(network, seen, splitter, rows, options, str(reading))

    found = for_task(reading.task)
    if train is not None and (left_out := train.keep_usable(partial(_is_labelled, found, trainer))):
        names = ", ".join(map(str, left_out))
        rank_zero_info(
            f"GAPA leaves out training loader {names}, which has no targets like the validation's."
        )
    if reading.task is None and found.seen.layout.task_name == "binary":
        readers = [found.val, *([] if train is None else [train.using(found.splitter.training)])]
        if any(val.ranks.gather(lambda: any(map(_has_counts, readers)))):
            found = for_task("regression")
    if found.seen.layout.task.has_classes and "row_weights" in code:
        raise GAPAError("row_weights is for a regression, and this is a classifier. Leave it out.")
    found.seen.layout.task.check_request(options.request, found.seen.layout.channels)
    return found


def _is_labelled(found: Study, trainer: Any, raw: RawBatch) -> bool:
    """Whether this could be a validation batch. One for a second loss, such as two views of a row, cannot."""
    network, layout = found.network, found.seen.layout
    splitter = Splitter(network, found.splitter.task, trainer)
    try:
        with closing(splitter), borrowed(network.model):
            for rows in splitter.validation(raw):
                output = network.select(network.callee(*rows.inputs.args, **rows.inputs.kwargs))
                # Training labels may be soft, as with mixup.
                if rows.target.shape != output.shape:
                    layout.targets(rows.target, output)
    except Exception:
        return False
    return True


def _has_counts(reader: Reader) -> bool:
    """The first batches of rare counts hold only 0 and 1, as labels do."""
    targets = (batch.target for batch in reader.batches(COUNTED_ROWS) if not batch.target.is_floating_point())
    return any(((target > 1) & (target != UNLABELLED_PIXEL)).any() for target in targets)


def user_code(options: CalibrationOptions, trainer: Any) -> UserCode:
    """The DataModule counts where its batch hooks shape the model's inputs."""
    datamodule = getattr(trainer, "datamodule", None)
    hooked = datamodule is not None and any(overrides(datamodule, hook) for hook in BATCH_HOOKS)
    return UserCode(options.code | ({"datamodule": datamodule} if hooked else {}))
