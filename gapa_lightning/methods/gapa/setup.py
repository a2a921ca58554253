"""What a fit starts from: how the model is called, which of its sites are read, and the validation data."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from gapa_lightning.methods.gapa.plan import Plan
from gapa_lightning.methods.gapa.site_choice import make_plan
from gapa_lightning.methods.options import GAPAOptions
from gapa_lightning.methods.study import study, user_code
from gapa_lightning.methods.trials import NO_TRIALS, Trials
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.steps.choice import Reading
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.call import BoundCall, UserCode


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
    trials: Trials = NO_TRIALS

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
        found = study(model, val, options, trainer, code, train)
        plan = make_plan(found.network, found.seen, found.val, options)
        return cls(found.network, plan, found.splitter, found.val, options, found.found)

    @classmethod
    def resume(
        cls, model: nn.Module, plan: Plan, val: Reader, options: GAPAOptions, trainer: Any
    ) -> "FitSetup":
        network = plan.bound(model, user_code(options, trainer))
        splitter = Splitter(network, plan.layout.task_name, trainer)
        found = str(Reading(network.call, plan.output, None))
        return cls(network, plan, splitter, val.using(splitter.validation), options, found)
