"""The error for a step that cannot be followed: what was seen, and the two functions to pass instead."""

from typing import Any

import torch
from torch import Tensor

from gapa_lightning.core.containers import expression, tensors_in, walk
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.steps.comparisons import find_comparisons
from gapa_lightning.observe.steps.sandbox import ModuleCall, Recording
from gapa_lightning.observe.steps.splitter import same_values
from gapa_lightning.observe.steps.tape import ancestors

SHOWN = 6


def doubt_error(recording: Recording, reason: str, otherwise: str) -> GAPAError:
    """`otherwise` says why the batch's form is no way out."""
    comparisons = find_comparisons(recording)
    behind = set(ancestors([comparison.compared for comparison in comparisons[:1]]))
    calls = [call for call in recording.calls if not behind.isdisjoint(call.returned)]
    seen = [f"the call {_call(call, recording)}" for call in calls] + [str(c) for c in comparisons]
    predict, target = "...", "..."
    if calls:
        node = next(node for node in calls[-1].returned if node in behind)
        place = calls[-1].returned[node]
        predict = _call(calls[-1], recording) + "".join(f"[{key!r}]" for key in place)
    if comparisons:
        target = _in_batch(comparisons[0].target, recording.batch, loosely=True) or target
    return GAPAError(
        f"{recording.step} cannot be followed: {reason}. {otherwise}\n"
        f"GAPA saw {'; '.join(list(dict.fromkeys(seen))[:SHOWN]) or 'no loss'}.\n"
        "Say what the model predicts, and its target in the same units. Complete or correct this guess:\n"
        f"    predict=lambda module, batch: {predict},\n"
        f"    target=lambda batch: {target}"
    )


def _call(call: ModuleCall, recording: Recording) -> str:
    plain = all(part.isidentifier() for part in call.module.split("."))
    callee = f"module.{call.module}" if plain else f"module.get_submodule({call.module!r})"
    arguments = [_argument(value, call, recording) for value in call.inputs.args]
    arguments += [f"{name}={_argument(value, call, recording)}" for name, value in call.inputs.kwargs.items()]
    return f"{callee if call.module else 'module'}({', '.join(arguments)})"


def _argument(value: Any, call: ModuleCall, recording: Recording) -> str:
    if isinstance(value, int | float | str | None):
        return repr(value)
    before = recording.calls[: next(n for n, other in enumerate(recording.calls) if other is call)]
    for earlier in reversed(before):
        if any(place == () and same_values(node.value, value) for node, place in earlier.returned.items()):
            return _call(earlier, recording)
    return _in_batch(value, recording.batch) or "..."


def _in_batch(value: Any, batch: Any, loosely: bool = False) -> str | None:
    """`loosely` allows another shape and type."""
    for place, item in walk(batch):
        if loosely and isinstance(item, Tensor) and item.numel() == value.numel():
            found = torch.equal(item.flatten().double().nan_to_num(0), value.flatten().double().nan_to_num(0))
        else:
            found = type(item) is type(value) and bool(tensors_in(item)) and same_values(item, value)
        if found:
            return expression("batch", batch, place)
    return None
