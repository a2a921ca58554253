"""Running a user's step on a copy of their module, so that nothing of it reaches their run."""

import copy
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric

from gapa_lightning.compat.lightning import attach, isolate_rng, overrides
from gapa_lightning.compat.stand_ins import StandInTrainer
from gapa_lightning.compat.torch import module_names
from gapa_lightning.compat.twins import is_a
from gapa_lightning.core.containers import Place, attributes_of, located_tensors, map_tensors
from gapa_lightning.core.rows import Inputs
from gapa_lightning.observe.loading.reader import RawBatch
from gapa_lightning.observe.steps.tape import Node, Tape
from gapa_lightning.observe.tracing.borrowing import device_of
from gapa_lightning.observe.tracing.copying import frozen_copy


@dataclass
class ModuleCall:
    """A call that a step itself made of a module.

    Attributes:
        from_weights: Whether an input had already passed a layer.
        untouched: Whether the inputs are the batch's own tensors.
        returned: The nodes of the result's tensors, with their places in it.
    """

    module: str
    inputs: Inputs
    from_weights: bool
    untouched: bool
    returned: dict[Node, Place] = field(default_factory=dict)


@dataclass
class Recording:
    """One step on one batch. `losses` are what it returned or logged as such, and `error` what ended it."""

    step: str
    batch: Any
    tape: Tape
    calls: list[ModuleCall] = field(default_factory=list)
    losses: list[Node] = field(default_factory=list)
    result: Any = None
    error: Exception | None = None


def has_step(model: nn.Module, step: str) -> bool:
    return is_a(model, "LightningModule") and overrides(model, step)


class Sandbox:
    """A copy of a LightningModule with a stand-in for its Trainer. Use it inside `borrowed`."""

    def __init__(self, model: nn.Module, trainer: Any, datamodule: Any) -> None:
        self.model: Any = frozen_copy(model)
        self.trainer, self.datamodule, self.stage, self.depth = trainer, datamodule, "", 0
        for module, name in module_names(self.model).items():
            vars(module)["forward"] = self._watched(name, module.forward)
            if is_a(module, "LightningModule"):
                vars(module).update(log=self._log, log_dict=self._log_dict, print=lambda *_, **__: None)
                _shadow_class_containers(module)
        for metric in attributes_of(self.model):
            if isinstance(metric, Metric):
                metric.distributed_available_fn = lambda: False

    def run(self, step: str, raw: RawBatch) -> Recording:
        # A training step runs as in validation: without dropout, and in the units that the hooks set.
        stage = step.removesuffix("_step").replace("training", "validation")
        batch = map_tensors(copy.copy(raw.content), torch.clone)
        self.recording, self.depth = Recording(step, raw.content, Tape(self.model, batch)), 0
        with _seeded(raw.number, device_of(self.model)):
            self._enter(stage)
            # Steps keep their figures and their printing for batch 0.
            arguments = batch, raw.number + 1, raw.loader
            with suppress(Exception):
                _call(getattr(self.model, f"on_{stage}_batch_start"), arguments)
            try:
                with self.recording.tape:
                    self.recording.result = result = _call(getattr(self.model, step), arguments)
                self._log("loss", result.get("loss") if isinstance(result, dict) else result, scalar=True)
            except Exception as error:
                self.recording.error = error
        return self.recording

    def _enter(self, stage: str) -> None:
        if stage == self.stage:
            return
        self.stage, trainer = stage, StandInTrainer(self.trainer, stage, self.model, self.datamodule)
        self.model.eval()
        for module in self.model.modules():
            if is_a(module, "LightningModule"):
                attach(module, trainer)
        for hook in ("model_eval", "start", "epoch_start"):
            # What a failed hook leaves undone shows when the step's output is checked against the model's.
            with suppress(Exception):
                getattr(self.model, f"on_{stage}_{hook}")()

    def _watched(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.depth:
                return forward(*args, **kwargs)
            tape, tensors = self.recording.tape, Inputs(args, kwargs).tensors()
            tape.paused = True
            inputs = Inputs(args, kwargs).map(torch.clone)
            tape.paused = False
            call = ModuleCall(
                name, inputs, any(map(tape.node_of, tensors)), all(map(tape.is_untouched, tensors))
            )
            self.recording.calls.append(call)
            self.depth += 1
            try:
                result = forward(*args, **kwargs)
            finally:
                self.depth -= 1
            for place, tensor in located_tensors(result):
                if (node := tape.node_of(tensor)) is not None:
                    call.returned.setdefault(node, place)
            return result

        return watched

    def _log(self, name: str, value: Any, *args: Any, scalar: bool = False, **kwargs: Any) -> None:
        values = list(value.metric_state.values()) if isinstance(value, Metric) else [value]
        nodes = [node for node in map(self.recording.tape.node_of, values) if node is not None]
        if "loss" in name.lower():
            self.recording.losses += [node for node in nodes if not scalar or node.value.ndim == 0]

    def _log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        for name, value in dictionary.items():
            self._log(name, value)


def _call(method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """With the batch, and as many of its index and its loader's as the method names."""
    parameters = inspect.signature(method).parameters.values()
    named = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
    return method(*arguments[: max(named, 2 * any(p.kind is p.VAR_POSITIONAL for p in parameters))])


def _shadow_class_containers(module: nn.Module) -> None:
    """A list that is an attribute of the class is not copied with the instance."""
    for kind in type(module).__mro__:
        for name, value in vars(kind).items():
            if type(value) in (list, dict, set) and not name.startswith("__"):
                vars(module).setdefault(name, value.copy())


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """A step may draw its rows at random. It draws the same each time, and leaves the generators alone."""
    with isolate_rng(include_cuda=device.type == "cuda"):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed_all(seed)
        yield
