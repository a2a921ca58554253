"""The error for a step that cannot be followed: what was seen, and options that have been tried."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from gapa_lightning.core.containers import expression, tensors_in, walk
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.steps.following import same_targets
from gapa_lightning.observe.steps.form import Form, same_values
from gapa_lightning.observe.steps.loss import Doubt, summands
from gapa_lightning.observe.steps.outputs import SeveralOutputs
from gapa_lightning.observe.steps.proof import NoTarget
from gapa_lightning.observe.steps.tape import ancestors
from gapa_lightning.observe.steps.watching import ModuleCall, Recording
from gapa_lightning.observe.tracing.call import BoundCall

SHOWN = 6
UNKNOWN = "..."


@dataclass(frozen=True)
class Advice:
    """`code` is keyword arguments as Python, and `when` says for whom they are."""

    when: str
    code: str

    @cached_property
    def options(self) -> dict[str, Any]:
        """What is tried is the very text that is shown. It is made of names and `repr`s alone."""
        return eval(f"dict({self.code})", {})


def guesses(recording: Recording, doubt: Doubt, base: BoundCall) -> Iterator[Advice]:
    if isinstance(doubt, SeveralOutputs):
        when = "Choose one, or use a callback for each"
        yield from (Advice(when, f"output={output!r}") for output in doubt.outputs)
        return
    if isinstance(doubt, NoTarget):
        # Whatever the batch holds, such as a censoring time, is not what the model predicts.
        return
    behind = set(ancestors(summand.node for summand in summands(recording)))
    for call in recording.calls:
        for node, place in call.returned.items():
            prediction = _call(call, recording) + "".join(f"[{key!r}]" for key in place)
            if node in behind and call.from_weights and UNKNOWN not in prediction:
                yield Advice("For what the loss reads, pass", f"predict=lambda module, batch: {prediction}")
                return
    batch = recording.raw.content
    try:
        rows = Form(base).rows(batch)
    except GAPAError:
        return
    names = [_in_batch(part, batch) for part in (*rows.inputs.args, rows.target)]
    # A ranking loss, for one, uses the batch's target only to sort its rows.
    operands = [leaf for node in behind for leaf in node.leaves if isinstance(leaf, Tensor)]
    is_compared = recording.error is not None or any(same_targets(rows.target, leaf) for leaf in operands)
    if is_compared and len(names) == 2 and UNKNOWN not in names:
        when = (
            f"If module({names[0]}) does predict {names[1]}, in the same units and with nothing masked, pass"
        )
        yield Advice(when, f"unpack=lambda batch: ({names[0]}, {names[1]})")


def refusal(recording: Recording, doubt: Doubt, tried: list[Advice]) -> GAPAError:
    calls = [f"the call {_call(call, recording)}" for call in recording.calls if not call.from_weights]
    steps = [node.name for summand in summands(recording) for node in ancestors([summand.node]) if node.func]
    seen = "; ".join(list(dict.fromkeys(calls))[:SHOWN]) or "no call of the model"
    if steps:
        seen += f"; then {', '.join(list(dict.fromkeys(steps))[:SHOWN][::-1])}"
    remedy = "If the batch holds what the model predicts, say where: with predict= and target=, or unpack=."
    if tried:
        remedy = f"{tried[0].when}:" + "".join(f"\n    {advice.code}" for advice in tried)
    return GAPAError(f"{recording.step} cannot be followed: {doubt}.\nGAPA saw {seen}.\n{remedy}")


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
        for node, place in earlier.returned.items():
            if same_values(node.value, value):
                return _call(earlier, recording) + "".join(f"[{key!r}]" for key in place)
    return _in_batch(value, recording.raw.content)


def _in_batch(value: Any, batch: Any) -> str:
    for place, item in walk(batch):
        if type(item) is type(value) and tensors_in(item) and same_values(item, value):
            return expression("batch", batch, place)
    return UNKNOWN
