"""What a fit starts from: how the model is called, which of its sites are read, and the validation data."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from gapa_lightning.compat.lightning import BATCH_HOOKS, overrides
from gapa_lightning.gapa.plan import Plan
from gapa_lightning.gapa.site_choice import make_plan
from gapa_lightning.loading.reader import Reader
from gapa_lightning.options import CalibrationOptions, GAPAOptions
from gapa_lightning.steps.choice import choose_reading
from gapa_lightning.steps.probing import Reading
from gapa_lightning.steps.splitter import Splitter
from gapa_lightning.tracing.call import BoundCall, UserCode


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
        trained: bool = True,
    ) -> "FitSetup":
        base = BoundCall(model, output=options.stored_output, code=code)
        reading = choose_reading(base, options.task, val, trainer, trained=trained)
        splitter = Splitter(network := reading.bound(base), reading.task, trainer)
        val = val.using(splitter.validation)
        return cls(
            network, make_plan(network, reading.task, val, options), splitter, val, options, str(reading)
        )

    @classmethod
    def resume(
        cls, model: nn.Module, plan: Plan, val: Reader, options: GAPAOptions, trainer: Any
    ) -> "FitSetup":
        network = plan.bound(model, user_code(options, trainer))
        splitter = Splitter(network, plan.layout.task_name, trainer)
        found = str(Reading(network.call, plan.output, None))
        return cls(network, plan, splitter, val.using(splitter.validation), options, found)


def user_code(options: CalibrationOptions, trainer: Any) -> UserCode:
    """The DataModule counts where its batch hooks shape the model's inputs."""
    datamodule = getattr(trainer, "datamodule", None)
    hooked = datamodule is not None and any(overrides(datamodule, hook) for hook in BATCH_HOOKS)
    return UserCode(options.code | ({"datamodule": datamodule} if hooked else {}))
