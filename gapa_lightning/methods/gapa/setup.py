"""What a fit starts from: how the model is called, which of its sites are read, and the validation data."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from gapa_lightning.compat.lightning import BATCH_HOOKS, overrides
from gapa_lightning.core.targets import UNLABELLED_PIXEL
from gapa_lightning.methods.gapa.plan import Plan
from gapa_lightning.methods.gapa.site_choice import make_plan
from gapa_lightning.methods.options import CalibrationOptions, GAPAOptions
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.steps.choice import choose_reading
from gapa_lightning.observe.steps.probing import Reading
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.call import BoundCall, UserCode

COUNTED_ROWS = 2**16


@dataclass(frozen=True)
class FitSetup:
    """A model, what is read from it, and its validation data. All ranks use it together.

    Attributes:
        found: What the model was taken to predict, in words.
    """

    network: BoundCall
    plan: Plan
    splitter: Splitter
    val: Reader
    options: GAPAOptions
    found: str

    @classmethod
    def study(
        cls,
        model: nn.Module,
        val: Reader,
        options: GAPAOptions,
        trainer: Any,
        code: UserCode,
        *,
        train: Reader | None = None,
    ) -> "FitSetup":
        """Without `train` the model is taken to be untrained, and the training data is left alone."""
        base = BoundCall(model, output=options.stored_output, code=code)
        reading = choose_reading(base, options.task, val, trainer, trained=train is not None)
        network = reading.bound(base)

        def for_task(task: str | None) -> "FitSetup":
            splitter = Splitter(network, task, trainer)
            rows = val.using(splitter.validation)
            return cls(
                network, make_plan(network, task, rows, options), splitter, rows, options, str(reading)
            )

        setup = for_task(reading.task)
        if reading.task is None and setup.plan.layout.task_name == "binary":
            readers = [setup.val, *([] if train is None else [train.using(setup.splitter.training)])]
            if any(val.ranks.gather(lambda: any(map(_has_counts, readers)))):
                setup = for_task("regression")
        setup.plan.layout.task.check_request(options.request, setup.plan.layout.channels)
        return setup

    @classmethod
    def resume(
        cls, model: nn.Module, plan: Plan, val: Reader, options: GAPAOptions, trainer: Any
    ) -> "FitSetup":
        network = plan.bound(model, user_code(options, trainer))
        splitter = Splitter(network, plan.layout.task_name, trainer)
        found = str(Reading(network.call, plan.output, None))
        return cls(network, plan, splitter, val.using(splitter.validation), options, found)


def _has_counts(reader: Reader) -> bool:
    """The first batches of rare counts hold only 0 and 1, as labels do."""
    targets = (batch.target for batch in reader.batches(COUNTED_ROWS) if not batch.target.is_floating_point())
    return any(((target > 1) & (target != UNLABELLED_PIXEL)).any() for target in targets)


def user_code(options: CalibrationOptions, trainer: Any) -> UserCode:
    """The DataModule counts where its batch hooks shape the model's inputs."""
    datamodule = getattr(trainer, "datamodule", None)
    hooked = datamodule is not None and any(overrides(datamodule, hook) for hook in BATCH_HOOKS)
    return UserCode(options.code | ({"datamodule": datamodule} if hooked else {}))
