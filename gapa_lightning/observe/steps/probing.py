"""From a step's first batches to a reading of it: the call, the part of its result, and the task."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from gapa_lightning.compat.lightning import has_forward
from gapa_lightning.core.containers import located_tensors
from gapa_lightning.core.rows import Rows
from gapa_lightning.core.targets import IGNORED, same_but_for_ones
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.loading.reader import RawBatch
from gapa_lightning.observe.steps.comparisons import Doubt, find_comparisons
from gapa_lightning.observe.steps.following import LabelledCall, follow, narrowing
from gapa_lightning.observe.steps.sandbox import Recording
from gapa_lightning.observe.steps.splitter import Splitter, same_values
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.call import BoundCall, Call
from gapa_lightning.observe.tracing.outputs import select_output


@dataclass(frozen=True)
class Reading:
    """One way to get a prediction and its targets from a batch.

    Attributes:
        task: None leaves it to the targets.
        loss: The comparison that was followed, in words.
        remark: Why none was.
        complete: Whether every entry of the probed batches had a label.
    """

    call: Call
    output: Any
    task: str | None
    loss: str = ""
    remark: str = ""
    complete: bool = True

    def bound(self, base: BoundCall) -> BoundCall:
        return BoundCall(base.model, self.call, self.output, base.code)

    def __str__(self) -> str:
        source = "predict" if "predict" in self.call.needs else self.call.module or "forward"
        part = "" if self.output is None else f", at {self.output!r},"
        target = (
            "the next token" if self.call.shift and self.call.targets_from == "form" else "the batch's target"
        )
        target = f"the target of {self.loss}" if self.loss else target
        return f"the output of {source}{part} predicts {target}" + f" ({self.remark})" * bool(self.remark)


def probe(base: BoundCall, form: Reading, recordings: list[Recording]) -> Reading | None:
    """None if the step has no loss. `form` is the reading by the batch's form, with what the user said."""
    recordings = [recording for recording in recordings if find_comparisons(recording)]
    if not recordings:
        return None
    doubts = []
    with borrowed(base.model):
        for call in _calls(base, form.call, recordings[0]):
            try:
                reading, plain = _read(replace(form, call=call), base, recordings)
            except Doubt as doubt:
                doubts.append(doubt)
            except Exception:
                # The arguments were a guess, and the model does not take them.
                continue
            else:
                return replace(form, task=reading.task, loss=reading.loss) if plain else reading
    raise doubts[0] if doubts else Doubt("no call of the model gives what its loss reads")


def _calls(base: BoundCall, form: Call, recording: Recording) -> Iterator[Call]:
    """The calls that a user might make for a prediction, the likeliest first."""
    made = list(dict.fromkeys(call.module for call in recording.calls if not call.from_weights))
    options = [("", "whole")] if "predict" in base.code else [(module, "call") for module in made]
    if "predict" not in base.code and "" not in made and has_forward(base.model):
        options = [("", source) for source in ("form", "named", "first", "whole")] + options
    for module, source in sorted(options, key=lambda option: option[0] != ""):
        yield replace(form, module=module, inputs_from=source, targets_from=recording.step)


def _read(reading: Reading, base: BoundCall, recordings: list[Recording]) -> tuple[Reading, bool]:
    """The reading completed, and whether the batch's form gives the very same."""
    chosen, batches = reading.output is not None or "output" in base.code, []
    for recording in recordings:
        network = reading.bound(base)
        made = Splitter(network, reading.task).calls(recording)
        calls, doubts = follow(recording, network, made, reading.task if not chosen else None, fit_units=True)
        # Where the step names no loss, whatever else it computes is taken for a metric.
        if not calls or (doubts and recording.losses and not chosen):
            raise doubts[0] if doubts else Doubt("it does not call the model on every batch")
        if calls[0].units is not None:
            reading = replace(reading, call=replace(reading.call, units=calls[0].units))
        batches.append((calls, len(made) == 1 and made[0].untouched))
    if not chosen:
        reading = replace(reading, output=_output([calls[0] for calls, _ in batches]))
    network, plain, complete, tasks = reading.bound(base), True, True, []
    for recording, (calls, untouched) in zip(recordings, batches, strict=True):
        found = [labelled for call in calls if (labelled := call.examples(network)) is not None]
        if not found:
            raise Doubt(
                f"no loss that can be followed reads output={reading.output or base.code['output']!r}"
            )
        if len(found) > 1 and same_values(found[0][1].target, found[1][1].target):
            raise Doubt("it compares several calls of the model with the same targets")
        tasks += [task for task, _ in found]
        target = found[0][1].target
        complete &= not (target.isnan() | (target == IGNORED)).any()
        unmasked = all(labels.plain for labels in calls[0].parts.values())
        plain &= untouched and unmasked and _agrees_with_form(found[0][1], network, base, recording)
    # A batch of fractions may by chance hold only zeros and ones.
    task = reading.task or ("regression" if "regression" in tasks else tasks[0])
    if reading.task not in (None, *tasks) and not chosen:
        raise Doubt(f"its loss is for {tasks[0]}, but task is {reading.task!r}")
    if "target" in base.code:
        return replace(reading, call=replace(reading.call, targets_from="form"), task=task), False
    comparison = find_comparisons(recordings[0])[0]
    loss = f"{str(comparison).partition(' of ')[0]} in {recordings[0].step}"
    # The step may transform its targets, and the error bars are then for what it makes of them.
    own = comparison.target_place in comparison.node.untouched
    remark = (
        "" if own else "the step changes or cuts its targets, and the error bars are in the output's units"
    )
    return replace(reading, task=task, loss=loss, remark=remark, complete=complete), plain


def _output(calls: list[LabelledCall]) -> Any:
    """The value of `output` that picks what the loss reads."""
    places = {place for call in calls for place in call.parts}
    if len(places) > 1:
        names = " and ".join(sorted(repr(place[0] if len(place) == 1 else list(place)) for place in places))
        raise Doubt(f"its losses read several outputs, {names}, of which output= can name one")
    (place,), picks = places, [narrowing(labels) for call in calls for labels in call.parts.values()]
    # Entries that differ from batch to batch, as those of a chosen action do, are just unlabelled.
    output = [*place, *(picks[0] if all(pick == picks[0] for pick in picks) else [])]
    try:
        usual = select_output(calls[0].result, None) is dict(located_tensors(calls[0].result))[place]
    except GAPAError:
        usual = False
    return None if usual and len(output) == len(place) else output


def _agrees_with_form(found: Rows, network: BoundCall, base: BoundCall, recording: Recording) -> bool:
    if network.call.module or network.output != base.output or "predict" in base.code:
        return False
    try:
        (form,) = Splitter(replace(base, call=Call(shift=network.call.shift)), None).validation(
            RawBatch(recording.batch)
        )
    except GAPAError:
        return False
    alike = same_values(form.inputs, found.inputs) and same_but_for_ones(
        form.target.shape, found.target.shape
    )
    return alike and torch.allclose(
        form.target.flatten().double(), found.target.flatten().double(), 1e-6, 0, True
    )
