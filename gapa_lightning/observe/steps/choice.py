"""Deciding how a model is called and where its targets come from: by its steps, or by its batches' form."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gapa_lightning.compat.lightning import has_forward, rank_zero_info
from gapa_lightning.core.checks import LEAST_SKILL
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.inspection import inspect_model
from gapa_lightning.observe.loading.reader import RawBatch, Reader
from gapa_lightning.observe.loading.unpacking import check_forward
from gapa_lightning.observe.steps.advice import doubt_error
from gapa_lightning.observe.steps.comparisons import Doubt, find_comparisons
from gapa_lightning.observe.steps.probing import Reading, probe
from gapa_lightning.observe.steps.sandbox import Recording, Sandbox, has_step
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.steps.tokens import needs_shift
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.call import BoundCall, Call

PROBED_BATCHES = 2
SCORED_ROWS, SCORED_VALUES = 4096, 2**24
# Another reading displaces the preferred one only if its skill is higher by this much.
MARGIN = 0.02


def choose_reading(base: BoundCall, task: str | None, val: Reader, trainer: Any, *, trained: bool) -> Reading:
    """All ranks call it together. An untrained model is only checked for what it could show later.

    Args:
        base: The model with the user's code and their choice of `output`.
    """
    return val.ranks.from_first(lambda: _Choice(base, task, val, trainer).best(trained))


class _Choice:
    def __init__(self, base: BoundCall, task: str | None, val: Reader, trainer: Any) -> None:
        self.base, self.val, self.trainer, code = base, val, trainer, base.code
        call = Call(inputs_from="whole" if "predict" in code else "form", needs=sorted(code))
        self.form = Reading(call, base.output, task)
        # Where the form cannot be read at all, the error comes when that reading is tried.
        with suppress(Exception), borrowed(base.model):
            network = self.form.bound(base)
            if needs_shift(network, val.using(Splitter(network, task, trainer).validation).first_examples()):
                self.form = replace(self.form, call=replace(call, shift=True))
        # The watched step, and why it was not followed.
        self.recordings: list[Recording] = []
        self.doubt: str | None = None

    def best(self, trained: bool) -> Reading:
        readings = list(self._readings())
        if len(readings) == 1 and self.doubt is None:
            return self._checked(readings[0])
        scored, errors = [], []
        for reading in readings:
            try:
                network = self._checked(reading).bound(self.base)
                val = self.val.using(Splitter(network, reading.task, self.trainer).validation)
                layout = inspect_model(network, val, reading.task).layout
                self._check_classes(reading, layout)
                skill, count = _skill(network, layout, val) if trained else (0.0, 0)
                scored.append((skill, count, reading))
            except Exception as error:
                errors.append(error)
        # What a step masks may be training rows, as in a graph. Reading those too would look more skilful.
        most = min((count for _, count, reading in scored if not reading.complete), default=math.inf)
        usable = [(skill, reading) for skill, count, reading in scored if count <= most]
        if not usable:
            raise (
                errors[0]
                if self.doubt is None
                else self._error(f"Going by the batch's form fails too: {errors[0]}")
            )
        skill, reading = max(usable, key=lambda pair: pair[0] + MARGIN * (pair is usable[0]))
        skill, reading = (skill, reading) if skill > LEAST_SKILL else usable[0]
        if reading is not self.form or self.doubt is None:
            if (
                reading is self.form
                and errors
                and readings[0] is not reading
                and trained
                and skill <= LEAST_SKILL
            ):
                raise errors[0]
            return reading
        if trained and skill <= LEAST_SKILL:
            raise self._error("Going by the batch's form, the prediction does no better than a constant.")
        if not trained:
            rank_zero_info(
                f"GAPA cannot follow validation_step: {self.doubt}. It will go by the batch's form if that "
                "beats a constant after training. To be sure now, pass predict= and target=."
            )
        return replace(reading, remark=f"validation_step cannot be followed, as {self.doubt}")

    def _checked(self, reading: Reading) -> Reading:
        if not reading.call.module and "predict" not in self.base.code:
            check_forward(self.base.model)
        return reading

    def _error(self, otherwise: str) -> GAPAError:
        with borrowed(self.base.model):
            return doubt_error(self.recordings[0], str(self.doubt), otherwise)

    def _check_classes(self, reading: Reading, layout: OutputLayout) -> None:
        """An embedding would pass for the logits of as many classes as it has entries."""
        if reading is self.form and self.doubt is not None and layout.task.exclusive:
            losses = [c for c in find_comparisons(self.recordings[0]) if c.task != "regression"]
            if losses and all(layout.channels not in c.compared.value.shape[1:] for c in losses):
                raise GAPAError(
                    f"forward gives {layout.channels} values a row, which no loss takes for classes."
                )

    def _readings(self) -> Iterator[Reading]:
        """The likeliest first."""
        model, code = self.base.model, self.base.code
        steps = [step for step in ("validation_step", "training_step") if has_step(model, step)]
        sandbox = None
        if steps and "unpack" not in code and not {"predict", "target"} <= {*code}:
            # A model that cannot be copied has nothing to follow.
            with suppress(GAPAError), borrowed(model):
                sandbox = Sandbox(model, self.trainer, code.get("datamodule"))
        batches = self.val.first_batches()[:PROBED_BATCHES] if sandbox else []
        followed = None
        if sandbox is None or not batches:
            yield self.form
            return
        if "validation_step" in steps:
            self.recordings = _recorded(model, sandbox, "validation_step", batches)
            try:
                followed = probe(self.base, self.form, self.recordings)
            except Doubt as doubt:
                self.doubt = None if "target" in code else str(doubt)
        if followed is not None and followed.call.targets_from == followed.call.inputs_from == "form":
            yield followed
        elif followed is not None:
            # Where the step passes `forward` by, a user still expects to call that.
            yield from (
                [self.form, followed]
                if followed.call.module and has_forward(model)
                else [followed, self.form]
            )
        elif self.doubt is not None:
            yield self.form
        else:
            yield from self._without_a_loss(sandbox, batches)

    def _without_a_loss(self, sandbox: Sandbox, batches: list[RawBatch]) -> Iterator[Reading]:
        """A validation step may only count hits, or keep its outputs. Its call still tells something."""
        model, calls = self.base.model, [call for r in self.recordings[:1] for call in r.calls]
        own = [c for c in calls if not c.from_weights and (c.module == "" or not has_forward(model))]
        if own and "predict" not in self.base.code and not (own[0].untouched and own[0].module == ""):
            call = replace(self.form.call, module=own[0].module, inputs_from="call")
            yield replace(self.form, call=call)
        yield self.form
        if has_step(model, "training_step") and "target" not in self.base.code:
            with suppress(Doubt):
                reading = probe(self.base, self.form, _recorded(model, sandbox, "training_step", batches))
                # A training step that picks rows would pick the wrong ones here.
                if reading is not None and reading.complete:
                    yield reading


def _recorded(model: nn.Module, sandbox: Sandbox, step: str, batches: list[RawBatch]) -> list[Recording]:
    with borrowed(model):
        return [sandbox.run(step, batch) for batch in batches]


def _skill(network: BoundCall, layout: OutputLayout, val: Reader) -> tuple[float, int]:
    """With the number of examples that have a label."""
    parts, values, examples = [], 0, 0
    with borrowed(network.model):
        for batch in val.batches(SCORED_ROWS):
            inputs = batch.inputs.map(torch.clone)
            output = layout.batched(network.select(network.callee(*inputs.args, **inputs.kwargs)))
            output, target = (layout.arrange(part) for part in (output, layout.targets(batch.target, output)))
            labelled = layout.task.labelled(target, layout.positional)
            parts.append((output[labelled].cpu(), target[labelled].cpu()))
            examples += int(labelled.any(1).sum())
            if (values := values + parts[-1][0].numel()) > SCORED_VALUES:
                break
    output, target = (torch.cat(column) for column in zip(*parts, strict=True))
    skill = layout.task.skill(ValidationRows(output, target, output, torch.arange(len(output))))[0]
    return skill if skill == skill else -math.inf, examples
