"""Watching one step of a module: the calls that it makes of the network, and the losses that it computes."""

import functools
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from gapa_lightning.compat.torch import module_names, pytree
from gapa_lightning.compat.twins import is_a
from gapa_lightning.core.containers import Place, located_tensors, tensors_in
from gapa_lightning.core.rows import Inputs
from gapa_lightning.observe.loading.reader import RawBatch
from gapa_lightning.observe.steps.tape import DataTape, Node, Scored, Tape


@dataclass
class ModuleCall:
    """A call that a step made of a module.

    Attributes:
        from_weights: Whether an input had already passed a layer.
        from_batch: Whether an input was seen to come from the batch.
        returned: The nodes of the result's tensors, with their places in it.
        constants: The same for those of its tensors that passed no layer, as nodes of the data.
        result: Kept only in the user's own run.
    """

    module: str
    inputs: Inputs
    from_weights: bool
    from_batch: bool = True
    returned: dict[Node, Place] = field(default_factory=dict)
    constants: dict[Node, Place] = field(default_factory=dict)
    result: Any = None


@dataclass
class Recording:
    """One step on one batch.

    Attributes:
        raw: The batch as it was before the step, which may change its own.
        losses: What the step returned, or logged under a name with "loss" in it.
        numbers: All single numbers that it computed from the weights.
        rows: The length of the first tensor that it returned.
        returned: In `predict_step`, the floats that it returned, each with its node if it has one.
        error: What ended it, in a pass of ours.
    """

    step: str
    raw: RawBatch
    calls: list[ModuleCall] = field(default_factory=list)
    losses: list[Node] = field(default_factory=list)
    numbers: list[Node] = field(default_factory=list)
    rows: int | None = None
    returned: list[tuple[Tensor, Node | None]] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    data: DataTape = field(default_factory=DataTape)
    is_random: bool = False
    error: Exception | None = None


@contextmanager
def replaced(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """A hook would miss `self.forward(x)`, so the instance has another method for a moment."""
    own = vars(module).get(name)
    vars(module)[name] = method
    try:
        yield
    finally:
        vars(module).pop(name, None)
        if own is not None:
            vars(module)[name] = own


class Watcher:
    """Fills a recording.

    Args:
        batch: The very batch that the step gets.
        only: For a step of the user's own run, the names of the modules whose calls count. These run
            unwatched, just as they would without us. By default all calls count, and are watched inside too.
        on_call: Is told of each call before it is made.
    """

    def __init__(
        self,
        model: nn.Module,
        recording: Recording,
        batch: Any,
        only: Collection[str] | None = None,
        on_call: Callable[[ModuleCall], None] | None = None,
    ) -> None:
        self.model, self.recording, self.only, self.on_call = model, recording, only, on_call
        self.tape, self.thread, self.inside = Tape(batch), threading.get_ident(), False
        recording.numbers, recording.data = self.tape.numbers, self.tape.data

    def run(self, step: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            for module, name in module_names(self.model).items():
                if self.only is None or name in self.only:
                    stack.enter_context(replaced(module, "forward", self._forward(name, module.forward)))
                if is_a(module, "LightningModule"):
                    stack.enter_context(replaced(module, "log", self._log(module.log)))  # type: ignore[arg-type]
            try:
                with self.tape:
                    result = step()
            finally:
                self.recording.is_random, self.recording.scored = self.tape.is_random, self.tape.scored()
        if self.recording.step == "predict_step":
            arrays = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, np.ndarray)]
            tensors = [*tensors_in(result), *(torch.tensor(a.copy()) for a in arrays if a.dtype.kind == "f")]
            self.recording.returned = [(t, self.tape.node_of(t)) for t in tensors if t.is_floating_point()]
        loss = result.get("loss") if isinstance(result, dict) else result
        if not isinstance(loss, Tensor) or loss.ndim == 0:
            self._add_loss(loss)
        self.recording.rows = next((len(tensor) for tensor in tensors_in(result) if tensor.ndim), None)
        return result

    def _add_loss(self, value: Any) -> None:
        values = value.metric_state.values() if isinstance(value, Metric) else [value]
        self.recording.losses += [node for node in map(self.tape.node_of, values) if node is not None]

    def _log(self, log: Callable[..., None]) -> Callable[..., None]:
        def watched(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            with self.tape.paused():
                if "loss" in name.lower():
                    self._add_loss(value)
                log(name, value, *args, **kwargs)

        return watched

    def _forward(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.inside or threading.get_ident() != self.thread:
                return forward(*args, **kwargs)
            call = self._note_call(name, Inputs(args, kwargs))
            self.inside = True
            try:
                with nullcontext() if self.only is None else self.tape.paused():
                    result = forward(*args, **kwargs)
            finally:
                self.inside = False
            self._note_result(call, result)
            return result

        return watched

    def _note_call(self, name: str, inputs: Inputs) -> ModuleCall:
        with self.tape.paused():
            from_weights = any(map(self.tape.node_of, inputs.tensors()))
            from_batch = any(map(self.tape.data.node_of, inputs.tensors()))
            kept = inputs.map(lambda tensor: torch.clone(tensor.detach()))
            call = ModuleCall(name, kept, from_weights, from_batch)
        self.recording.calls.append(call)
        if self.on_call is not None:
            self.on_call(call)
        return call

    def _note_result(self, call: ModuleCall, result: Any) -> None:
        with self.tape.paused():
            for place, tensor in located_tensors(result):
                if self.only is not None and self.tape.node_of(tensor) is None:
                    self.tape.add(tensor)
                if (node := self.tape.node_of(tensor)) is not None:
                    call.returned.setdefault(node, place)
                else:
                    call.constants[self.tape.data.node_of(tensor) or self.tape.data.add(tensor)] = place
        call.result = None if self.only is None else result


class NextStep:
    """Watches the user's own run take its next step. The module is as it was once that step has ended.

    Args:
        called: The name of the module that makes the prediction.
    """

    def __init__(self, module: nn.Module, step: str, raw: RawBatch, called: str) -> None:
        self.recording, self._waiting = Recording(step, raw.copied()), ExitStack()
        own, only = getattr(module, step), {called} if called else {*module_names(module).values()}

        @functools.wraps(own)
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.cancel()
            return Watcher(module, self.recording, args[:1] and args[0], only).run(
                lambda: own(*args, **kwargs)
            )

        self._waiting.enter_context(replaced(module, step, watched))

    def cancel(self) -> None:
        self._waiting.close()
