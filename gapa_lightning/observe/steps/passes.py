"""The passes that we add to a run. They run on a copy of the module, whose own state is not touched."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from gapa_lightning.compat.lightning import attach, isolate_rng, overrides
from gapa_lightning.compat.stand_ins import StandInTrainer
from gapa_lightning.compat.twins import is_a
from gapa_lightning.core.containers import attributes_of
from gapa_lightning.observe.loading.reader import RawBatch
from gapa_lightning.observe.steps.watching import ModuleCall, Recording, Watcher
from gapa_lightning.observe.tracing.borrowing import borrowed, device_of
from gapa_lightning.observe.tracing.copying import frozen_copy


def has_step(model: nn.Module, step: str) -> bool:
    return is_a(model, "LightningModule") and overrides(model, step)


class _CallFound(BaseException):
    """Ends a step early. A step's own `except Exception` lets it through."""


class _Alone(TorchFunctionMode):
    """The ranks may have different numbers of batches, so one that waited for the others would hang."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(getattr(func, "__module__", "")).startswith("torch.distributed"):
            raise RuntimeError("The step waits for other processes.")
        return func(*args, **(kwargs or {}))


class StepRunner:
    """Runs the steps of a copy of a LightningModule, which has a stand-in for its Trainer and logs nothing.

    Validation and test steps get Lightning's usual hooks. `training_step` runs in the mode of validation. It
    gets no training hooks, since nothing is trained and those commonly change or save the weights.

    Args:
        trial: Whether the module is told that this is a sanity check.
    """

    def __init__(self, model: nn.Module, trainer: Any, datamodule: Any, *, trial: bool = False) -> None:
        with borrowed(model):
            self.model: Any = frozen_copy(model)
        self.trainer, self.datamodule, self.trial = trainer, datamodule, trial
        # The stage whose starting hooks have run, and whose closing hooks are due.
        self.open: str | None = None
        # The stage whose mode the copy is in.
        self.mode: str | None = None
        for item in [*self.model.modules(), *attributes_of(self.model)]:
            if is_a(item, "LightningModule"):
                vars(item).update(log=_nothing, print=_nothing)
            elif isinstance(item, Metric):
                item.distributed_available_fn = lambda: False

    def run(self, step: str, raw: RawBatch) -> Recording:
        """One batch of a pass. `close` ends the pass."""
        stage = step.removesuffix("_step")
        if stage == "training":
            return self._recorded(step, raw, raw.copied())
        if self.open != stage or raw.number == raw.loader == 0:
            self.close()
            self.start(stage)
        own = raw.copied()
        self._hook(f"on_{stage}_batch_start", own.content, raw.number, raw.loader)
        return self._recorded(step, raw, own, closing_hook=f"on_{stage}_batch_end")

    def run_until_call(self, step: str, raw: RawBatch, module: str) -> Recording:
        """With no hooks, and only until the step hands `module` as many rows as the batch has."""
        rows = raw.rows

        def stop(call: ModuleCall) -> None:
            whole = any(tensor.ndim and len(tensor) == rows for tensor in call.inputs.tensors()[:1])
            if whole and call.module == module and not call.from_weights:
                raise _CallFound

        return self._recorded(step, raw, raw.copied(), on_call=stop)

    def start(self, stage: str) -> None:
        self._enter(stage)
        self._hook(f"on_{stage}_start")
        self._hook(f"on_{stage}_epoch_start")
        self.open = stage

    def close(self) -> None:
        stage, self.open, self.mode = self.open, None, None
        if stage is not None:
            self._hook(f"on_{stage}_epoch_end")
            self._hook(f"on_{stage}_end")

    def _enter(self, stage: str) -> None:
        if stage == self.mode:
            return
        self.mode = stage
        trainer = StandInTrainer(self.trainer, stage, self.model, self.datamodule, self.trial)
        for module in self.model.modules():
            if is_a(module, "LightningModule"):
                attach(module, trainer)
        self.model.eval()
        self._hook(f"on_{stage}_model_eval")

    def _recorded(
        self,
        step: str,
        raw: RawBatch,
        own: RawBatch,
        closing_hook: str | None = None,
        on_call: Callable[[ModuleCall], None] | None = None,
    ) -> Recording:
        if self.open is None:
            # A hook for validation may set the units in which training, too, compares.
            self._enter(step.removesuffix("_step").replace("training", "validation"))
        recording, arguments = Recording(step, raw), (own.content, raw.number, raw.loader)
        try:
            # The copy's weights take no gradients, but a step may differentiate by its inputs.
            with self._aside(raw.seed), torch.enable_grad():
                watcher = Watcher(self.model, recording, own.content, on_call=on_call)
                result = watcher.run(lambda: _call(getattr(self.model, step), arguments))
        except _CallFound:
            pass
        except Exception as error:
            # What comes after the loss, such as a figure for a logger, may need the real Trainer.
            recording.error = error
        else:
            if closing_hook is not None:
                self._hook(closing_hook, result, *arguments)
        return recording

    def _hook(self, name: str, *arguments: Any) -> None:
        # A hook may need what only the real Trainer has. What it leaves undone shows in the step.
        with suppress(Exception), self._aside(0):
            _call(getattr(self.model, name), arguments)

    @contextmanager
    def _aside(self, seed: int) -> Iterator[None]:
        """A step may draw its rows at random. It draws alike each time, and leaves the generators alone."""
        on_gpu = device_of(self.model).type == "cuda"
        # The copy keeps the mode that its own hooks have set, so an empty module is borrowed in its place.
        with isolate_rng(include_cuda=on_gpu), borrowed(nn.Module()):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed_all(seed)
            with _Alone():
                yield


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _call(method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """With as many of the arguments as the method names. The last is a loader's index, and rarely wanted."""
    parameters = inspect.signature(method).parameters.values()
    named = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return method(*arguments[: max(named, len(arguments) - 1 if takes_any else 0)])
