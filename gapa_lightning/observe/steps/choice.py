"""How a model is called and where its targets come from: as the user says, or as its step proves."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from gapa_lightning.compat.lightning import has_forward
from gapa_lightning.core.containers import Place, tensors_in
from gapa_lightning.core.rows import Rows
from gapa_lightning.observe.inspection import inspect_model
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.loading.unpacking import check_forward
from gapa_lightning.observe.steps.advice import Advice, guesses, refusal
from gapa_lightning.observe.steps.following import FollowedCall, is_constant, is_labelled, same_targets
from gapa_lightning.observe.steps.form import Form, same_values
from gapa_lightning.observe.steps.linking import link_options
from gapa_lightning.observe.steps.loss import Doubt
from gapa_lightning.observe.steps.outputs import SeveralOutputs, find_output
from gapa_lightning.observe.steps.passes import StepRunner, has_step
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.steps.tokens import needs_shift
from gapa_lightning.observe.steps.watching import Recording
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.call import BoundCall, Call, UserCode


@dataclass(frozen=True)
class Reading:
    """The call of the model, the part of its result, and the task. A task of None is left to the targets.

    Attributes:
        other_units: Whether the targets in the output's units are none of the batch's tensors.
    """

    call: Call
    output: Any
    task: str | None
    other_units: bool = False

    def bound(self, base: BoundCall) -> BoundCall:
        return BoundCall(base.model, self.call, self.output, base.code)

    def __str__(self) -> str:
        call = self.call
        source = "predict" if "predict" in call.needs else call.module or "forward"
        part = "" if self.output is None else f", at {self.output!r},"
        part += "" if call.link is None else f"{',' * (not part)} through {', '.join(call.link.functions)},"
        target = "the next token" if call.shift else "the batch's target"
        if call.targets_from != "form":
            target = f"the target of the loss in {call.targets_from}"
        if self.other_units:
            target += ", but not in the batch's units: gapa(...) answers in those of that output"
        if call.link is not None and call.link.operands:
            target += f". gapa(...) takes {call.link.operand_names} after the model's arguments"
        return f"the output of {source}{part} predicts {target}"


def choose_reading(base: BoundCall, task: str | None, val: Reader, trainer: Any) -> Reading:
    """Try the model's steps on the first validation batches. All ranks call it, and get rank 0's choice.

    Args:
        base: The model with the user's code and their choice of `output`, and whether rows are weighted.
    """
    model, code = base.model, base.code
    is_told = "unpack" in code or {"predict", "target"} <= {*code}
    if is_told or not any(has_step(model, step) for step in ("validation_step", "training_step")):
        return val.ranks.from_first(lambda: _by_form(base, task, val))
    # Every rank runs the step, because its hooks may wait for the others.
    return val.ranks.gather(lambda: _Trial(base, task, val, trainer).choose())[0]


def _by_form(base: BoundCall, task: str | None, val: Reader, *, needs_forward: bool = True) -> Reading:
    if needs_forward and "predict" not in base.code:
        check_forward(base.model)
    call = replace(
        base.call, inputs_from="whole" if "predict" in base.code else "form", needs=sorted(base.code)
    )
    network = replace(base, call=call)
    # Where the form cannot be read, the error comes if it is used.
    with suppress(Exception), borrowed(base.model):
        if needs_shift(network, [Form(network).rows(raw.content) for raw in val.first_batches()]):
            call = replace(call, shift=True)
    return Reading(call, base.output, task)


class _Trial:
    def __init__(self, base: BoundCall, task: str | None, val: Reader, trainer: Any) -> None:
        self.base, self.task, self.val, self.trainer = base, task, val, trainer
        self.recordings: dict[str, list[Recording]] = {}

    def choose(self) -> Reading:
        self.runner = StepRunner(self.base.model, self.trainer, self.base.code.get("datamodule"), trial=True)
        self._recorded("validation_step")
        self.runner.close()
        try:
            choice, rows = self._chosen()
        except Doubt as doubt:
            step = max(self.recordings, key=lambda step: any(r.losses for r in self.recordings[step]))
            recording = next(iter(self.recordings[step] or self._recorded("training_step")))
            raise refusal(
                recording, doubt, [a for a in guesses(recording, doubt, self.base) if self._works(a)]
            ) from None
        self.val.first_rows += rows
        return choice

    def _recorded(self, step: str) -> list[Recording]:
        if step not in self.recordings:
            batches = self.val.first_batches() if has_step(self.base.model, step) else []
            self.recordings[step] = [self.runner.run(step, raw) for raw in batches]
        return self.recordings[step]

    def _chosen(self) -> tuple[Reading, list[Rows]]:
        """With the rows that the step gave, if it gave any."""
        recordings, code = self._recorded("validation_step"), self.base.code
        form = _by_form(self.base, self.task, self.val, needs_forward=False)
        if not self.val.first_batches() or "unpack" in code:
            return _by_form(self.base, self.task, self.val), []
        try:
            choice, rows = self._proved(form, recordings)
        except Doubt as doubt:
            if "target" in code:
                return self._with_own_targets(form)
            # Without a loss, what the step computes are metrics, and those may be anything.
            named = any(recording.losses for recording in recordings)
            if named or isinstance(doubt, SeveralOutputs) or not has_step(self.base.model, "training_step"):
                raise
            return self._from_training_step(form)
        return self._with_own_targets(choice) if "target" in code else (choice, rows)

    def _from_training_step(self, form: Reading) -> tuple[Reading, list[Rows]]:
        """For a validation step that only counts hits, or keeps its outputs for later."""
        recordings = self._recorded("training_step")
        choice, rows = self._proved(form, recordings)
        splitter = Splitter(choice.bound(self.base), choice.task)
        own = splitter.form.target(recordings[0].raw.content, rows[0].inputs)
        own_targets = own is not None and same_targets(rows[0].target, own)
        made = [
            call.inputs for seen in self._recorded("validation_step")[:1] for call in splitter.calls(seen)
        ]
        if not made or any(same_values(inputs, rows[0].inputs) for inputs in made):
            if own_targets or all(is_labelled(part.target).all() for part in rows):
                return choice, rows
            raise Doubt("its loss picks rows, and validation_step has no loss that says which are its own")
        if own_targets:
            # Training changes the inputs, as by augmentation.
            return self._with_own_targets(choice)
        raise Doubt("it calls the model with other inputs than validation_step does, which has no loss")

    def _with_own_targets(self, choice: Reading) -> tuple[Reading, list[Rows]]:
        """The batch's targets or the user's, for the call that `validation_step` makes."""
        call, first = (
            replace(choice.call, targets_from="form", plain=False),
            self._recorded("validation_step")[:1],
        )
        made = [own for recording in first for own in recording.calls if not own.from_weights]
        if made and not has_forward(self.base.model) and "predict" not in self.base.code:
            call = replace(call, module=call.module or made[0].module)
        choice = replace(choice, call=call)
        own = next((own for own in made if own.module == call.module), None)
        if own is not None and "predict" not in self.base.code:
            direct = Form(choice.bound(self.base)).gives(first[0].raw.content, own.inputs)
            choice = replace(choice, call=replace(call, inputs_from="form" if direct else "call"))
        splitter = Splitter(choice.bound(self.base), choice.task)
        return choice, [
            splitter.form.rows(seen.raw.content, calls[0].inputs)
            for seen in self._recorded("validation_step")
            if len(calls := splitter.calls(seen)) == 1
        ]

    def _proved(self, form: Reading, recordings: list[Recording]) -> tuple[Reading, list[Rows]]:
        """The first call, in the order that a user would expect, whose output the loss is proved to read."""
        doubts = []
        for call in self._calls(form.call, recordings):
            try:
                return self._in_target_units(replace(form, call=call), recordings)
            except Doubt as doubt:
                doubts.append(doubt)
        if error := next((r.error for r in recordings if r.error is not None and not r.losses), None):
            raise Doubt(f"on a copy of the module it fails with {type(error).__name__}: {error}")
        raise next((doubt for doubt in doubts if not isinstance(doubt, _Unread)), _Unread())

    def _calls(self, form: Call, recordings: list[Recording]) -> Iterator[Call]:
        """`forward` comes first, also where the step passes it by. The modules that it calls follow."""
        made = dict.fromkeys(
            call.module for seen in recordings for call in seen.calls if not call.from_weights
        )
        options = [(module, "form" if not module else "call") for module in sorted(made, key=bool)]
        if "predict" in self.base.code:
            options = [("", "whole")]
        elif "" not in made and has_forward(self.base.model):
            options = [("", source) for source in ("form", "named", "first", "whole")] + options
        for module, source in options if recordings else []:
            yield replace(
                form, module=module, inputs_from=source, targets_from=recordings[0].step, plain=True
            )

    def _in_target_units(self, choice: Reading, recordings: list[Recording]) -> tuple[Reading, list[Rows]]:
        """The output itself where the loss compares that, or only scales and shifts it. Else it is linked."""
        try:
            plain = self._read(choice, recordings)
        except SeveralOutputs:
            raise
        except Doubt:
            if linked := self._linked(choice, recordings, has_plain=False):
                return linked
            raise
        choice = replace(choice, output=plain[0].output)
        return (plain[0].other_units and self._linked(choice, recordings, has_plain=True)) or plain

    def _linked(
        self, choice: Reading, recordings: list[Recording], *, has_plain: bool
    ) -> tuple[Reading, list[Rows]] | None:
        network, module = choice.bound(self.base), choice.call.module
        if {"predict", "target"} & {*network.code} or choice.task not in (None, "regression"):
            return None
        found: dict[tuple[Place, ...], tuple[Reading, list[Rows]]] = {}
        # A batch of rare counts may hold only zeros, and show nothing.
        options = next(filter(None, (link_options(recording, module) for recording in recordings)), [])
        options = [option for option in options if option.reads(network.output)]
        if has_plain and any(option.is_straight for option in options):
            # The output is a prediction as it is, unless a distribution declares another from the call alone.
            options = [o for o in options if o.declared and not (o.is_straight and o.link.operands)]
        for option in options:
            link = option.link
            if not link.functions or any(set(option.places) & set(places) for places in found):
                continue
            call = replace(choice.call, link=link)
            call = replace(call, module=option.module, inputs_from="call") if link.operands else call
            # The call's arguments may have been a guess.
            with suppress(Exception):
                found[option.places] = self._read(Reading(call, choice.output, "regression"), recordings)
        if len(found) > 1:
            raise SeveralOutputs([list(places[0]) for places in found])
        return next(iter(found.values()), None)

    def _read(self, choice: Reading, recordings: list[Recording]) -> tuple[Reading, list[Rows]]:
        network = choice.bound(self.base)
        if not choice.call.module and "predict" not in network.code:
            check_forward(network.model)
        if choice.call.link is None:
            with borrowed(network.model):
                calls = [call for recording in recordings for call in _followed_calls(network, recording)]
                if (prediction := find_output(calls, network, choice.task)) is None:
                    raise _Unread()
            choice = Reading(choice.call, *prediction)
        splitter, rows, other_units = Splitter(choice.bound(self.base), choice.task), [], False
        for recording in recordings:
            found = splitter.followed(recording)
            if (
                len(found) > 1
                and same_targets(found[0].target, found[1].target)
                and not is_constant(found[0].target)
            ):
                raise Doubt("it compares several calls of the model with the same targets")
            splitter.note(recording.raw, found)
            rows += found
            other_units |= choice.task == "regression" and not all(_is_in(recording, part) for part in found)
        if not rows:
            raise _Unread()
        return replace(choice, call=splitter.borne_out, other_units=other_units), rows

    def _works(self, advice: Advice) -> bool:
        """Whether the trial would pass with these options."""
        trial, val = copy.copy(self), copy.copy(self.val)
        code = {name: value for name, value in advice.options.items() if callable(value)}
        output = advice.options.get("output", self.base.output)
        trial.base = replace(self.base, output=output, code=UserCode(self.base.code | code))
        try:
            choice, val.first_rows = trial._chosen()
            network = choice.bound(trial.base)
            inspect_model(network, val.using(Splitter(network, choice.task).validation), choice.task)
        except Exception:
            return False
        return True


class _Unread(Doubt):
    def __init__(self) -> None:
        super().__init__(
            "no loss reads the output of one call of the model, rather than a trained head's or none"
        )


def _is_in(recording: Recording, rows: Rows) -> bool:
    """Whether one of the batch's tensors holds all these targets, in whatever order."""
    values = rows.target[is_labelled(rows.target)].float()
    tensors = [
        t for t in tensors_in(recording.raw.content) if t.layout is torch.strided and not t.is_complex()
    ]
    return any(torch.isin(values, tensor.to(values)).all() for tensor in sorted(tensors, key=torch.numel))


def _followed_calls(network: BoundCall, recording: Recording) -> list[FollowedCall]:
    try:
        return [
            FollowedCall(network, call.inputs, recording) for call in Splitter(network, None).calls(recording)
        ]
    except Exception:
        if (
            any(call.module == network.call.module for call in recording.calls)
            and "predict" not in network.code
        ):
            raise
        # The step made no such call. Its arguments were a guess, and the model does not take them.
        return []
