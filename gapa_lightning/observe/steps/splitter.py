"""Finding the inputs and the targets in each batch, in the way that a `Call` names."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gapa_lightning.compat.lightning import parts_of_batch
from gapa_lightning.core.containers import tensors_in
from gapa_lightning.core.ranks import Ranks, digest
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.loading.reader import RawBatch, RowFinder
from gapa_lightning.observe.loading.unpacking import NoTargetInBatch, has_blanks, with_blank_targets
from gapa_lightning.observe.steps.following import FollowedCall, same_targets
from gapa_lightning.observe.steps.form import Form, same_values, unrepeated
from gapa_lightning.observe.steps.loss import Doubt
from gapa_lightning.observe.steps.passes import StepRunner, has_step
from gapa_lightning.observe.steps.tokens import is_shifted
from gapa_lightning.observe.steps.watching import ModuleCall, Recording
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.call import BoundCall, Call


class Splitter:
    """`training`, `validation` and `test` split a labelled batch, and `inputs` any batch.

    Args:
        task: None where it is not known yet, and no loss is followed.
        trainer: The Trainer, if one is running.
        live: The module that the Trainer runs. Its steps are followed in place of the model's.
    """

    def __init__(
        self, network: BoundCall, task: str | None, trainer: Any = None, live: nn.Module | None = None
    ) -> None:
        self.network, self.call, self.task, self.trainer = network, network.call, task, trainer
        self.live, self.form = network.model if live is None else live, Form(network)
        self.follows_predict_step = live is not None
        # The call as far as all batches so far bear it out.
        self.borne_out = network.call
        # Batches whose form has been proved right, which a variational fit reads again and again.
        self._plain_batches: set[tuple[int, int, str]] = set()
        self._test_has_loss = False

    @cached_property
    def runner(self) -> StepRunner:
        datamodule = getattr(self.trainer, "datamodule", None) or self.network.code.get("datamodule")
        return StepRunner(self.live, self.trainer, datamodule)

    @property
    def training(self) -> RowFinder:
        return RowFinder(self._training, self.close)

    @property
    def validation(self) -> RowFinder:
        return RowFinder(lambda raw: self._weighted(raw, self._validation(raw)), self.close)

    def close(self) -> None:
        if "runner" in vars(self):
            self.runner.close()

    def checked_call(self, ranks: Ranks) -> Call:
        """What to store after the validation pass, in which any batch may have ruled out a shortcut."""
        calls = ranks.gather(lambda: self.borne_out)
        inputs_from = "call" if any(call.inputs_from == "call" for call in calls) else self.call.inputs_from
        return replace(self.call, inputs_from=inputs_from, plain=all(call.plain for call in calls))

    # Labelled batches.

    def _validation(self, raw: RawBatch) -> list[Rows]:
        if self.call.targets_from == "form":
            return self._by_form(raw)
        key = (raw.loader, raw.seed, digest(tensors_in(raw.content))) if self.borne_out.plain else None
        if key in self._plain_batches:
            return self._by_form(raw)
        recording = self.runner.run(self.call.targets_from, raw)
        try:
            found = self.followed(recording)
        except Doubt as doubt:
            raise GAPAError(
                f"{recording.step} cannot be followed on batch {raw.number}: {doubt}. Say what the model "
                "predicts, and its target in the same units, with predict= and target=."
            ) from None
        if not found and recording.error is not None:
            raise recording.error
        self.note(raw, found)
        if key is not None and self.borne_out.plain:
            self._plain_batches.add(key)
        return found

    def _training(self, raw: RawBatch) -> list[Rows]:
        """Training rows place the GPs, so here a loss that cannot be followed costs only its targets."""
        if self.call.targets_from == "form" or self.borne_out.plain:
            # Training may need no targets, as where its loss is an equation.
            with suppress(NoTargetInBatch):
                return self._by_form(raw)
        elif has_step(self.live, "training_step"):
            recording = self.runner.run("training_step", raw)
            try:
                if found := self.followed(recording):
                    return found
            except Doubt:
                pass
            with borrowed(self.network.model):
                if found := [self._unlabelled(call.inputs) for call in self.calls(recording)]:
                    return found
        return [self._unlabelled(inputs) for inputs in self.inputs(raw)]

    def _unlabelled(self, inputs: Inputs) -> Rows:
        with borrowed(self.network.model):
            own = inputs.map(torch.clone)
            output = self.network.select(self.network.callee(*own.args, **own.kwargs))
        return Rows(inputs, torch.full_like(torch.atleast_1d(output), math.nan))

    def test(self, raw: RawBatch, watched: Recording | None = None) -> list[Rows]:
        """`watched` is the user's own `test_step` on this batch."""
        return self._weighted(raw, self._test(raw, watched))

    def _weighted(self, raw: RawBatch, found: list[Rows]) -> list[Rows]:
        """With the weights of the user's function, if there is one."""
        if (function := self.network.needed("row_weights")) is None or not found:
            return found
        weights, sizes = (
            torch.as_tensor(function(raw.content)).float().flatten(),
            [len(r.target) for r in found],
        )
        if len(weights) != sum(sizes) or not ((weights >= 0) & weights.isfinite()).all():
            raise GAPAError(
                f"row_weights gave {len(weights)} values for {sum(sizes)} rows. Give each row one finite "
                "weight of at least 0."
            )
        return [replace(rows, weight=own) for rows, own in zip(found, weights.split(sizes), strict=True)]

    def _test(self, raw: RawBatch, watched: Recording | None) -> list[Rows]:
        follows = self.call.targets_from != "form"
        batches = [raw.content] if watched is None else parts_of_batch(self.trainer, raw.content)
        if watched is None and follows and has_step(self.live, "test_step"):
            watched = self.runner.run("test_step", raw)
        seen = [call.inputs for call in self._made(watched)] if watched is not None else []
        # The form of a combined batch names no call that a step could have passed by.
        if watched is not None and follows and (seen or batches[0] is raw.content):
            try:
                found = self.followed(watched)
            except Doubt:
                # A test step may compute anything. Only the validation step has been proved.
                pass
            else:
                self._test_has_loss |= bool(found)
                if self._test_has_loss:
                    return found
        parts = [replace(raw, content=batch) for batch in batches]
        if not follows or self.call.plain:
            inputs = seen if len(seen) == len(parts) == 1 else None
            return [rows for part in parts for rows in self._by_form(part, inputs)]
        return [rows for part in parts for rows in self._validation(part)]

    def _by_form(self, raw: RawBatch, inputs: list[Inputs] | None = None) -> list[Rows]:
        if inputs is None and self.call.inputs_from in ("call", "first"):
            inputs = self.inputs(raw)
        if inputs is not None and len(inputs) > 1:
            raise GAPAError("The step calls the model several times for one target. Pass predict= as well.")
        return [self.form.rows(raw.content, inputs[0] if inputs else None)]

    # Following a step.

    def followed(self, recording: Recording) -> list[Rows]:
        """The rows of each call whose prediction a loss reads."""
        assert self.task is not None
        found, batch = [], recording.raw.content
        with borrowed(self.network.model):
            for inputs in (call.inputs for call in self.calls(recording)):
                own = self.form.target(batch, inputs)
                proved = FollowedCall(self.network, inputs, recording).targets(self.network, self.task, own)
                if proved is None:
                    continue
                target, weight = proved
                # A Hugging Face model shifts its labels, even those that were shifted already.
                labels = inputs.kwargs.get("labels")
                if isinstance(labels, Tensor) and labels.shape == target.shape and is_shifted(inputs, labels):
                    target = labels
                if own is not None and same_targets(target, own):
                    found.append(Rows(inputs, own, masked=bool(own.isnan().any()), weight=weight))
                else:
                    found.append(Rows(inputs, target, masked=True, weight=weight))
                if self.form.gives(batch, inputs):
                    # Any other call is on another view of the same rows.
                    return found[-1:]
        return found

    def note(self, raw: RawBatch, found: list[Rows]) -> None:
        """Rule out the shortcuts that would have read this batch otherwise."""
        call, direct = self.borne_out, len(found) == 1 and self.form.gives(raw.content, found[0].inputs)
        if call.inputs_from == "form" and found and not direct:
            call = replace(call, inputs_from="call")
        plain = call.plain and direct and not found[0].masked and found[0].weight is None
        self.borne_out = replace(call, plain=plain)

    def calls(self, recording: Recording) -> list[ModuleCall]:
        """The model's calls for the recorded batch. The step need not have made them itself."""
        made = self._made(recording)
        if made or self.call.inputs_from in ("call", "first"):
            return made
        return [ModuleCall("", self.form.inputs(recording.raw.content), False)]

    def _made(self, recording: Recording) -> list[ModuleCall]:
        """The step's distinct calls of the model, unless the user has said how to call it."""
        if {"predict", "unpack"} & {*self.call.needs, *self.network.code}:
            return []
        calls = [call for call in recording.calls if not call.from_weights and not has_blanks(call.inputs)]
        own = [call for call in calls if call.module == self.call.module]
        # Other calls are for points of the step's own, as where a loss enforces an equation.
        own = [call for call in own if call.from_batch] or own
        found: list[ModuleCall] = []
        operands = self.call.link.operands_in(recording.raw.content) if self.call.link else []
        for call in own or (calls[:1] if self.call.inputs_from == "first" else []):
            inputs = call.inputs
            if recording.step == "predict_step":
                inputs = unrepeated(inputs, recording.raw.rows)[0]
            call = replace(call, inputs=Inputs((*inputs.args, *operands), inputs.kwargs))
            if not any(same_values(call.inputs, other.inputs) for other in found):
                found.append(call)
        return found

    # Batches that may have no target.

    def inputs(
        self, raw: RawBatch, watched: Recording | None = None, *, predicting: bool = False
    ) -> list[Inputs]:
        """`watched` is the user's own `predict_step`. While `predicting`, that step is asked first."""
        if watched is None and predicting and self.follows_predict_step:
            watched = self._until_call("predict_step", raw)
        if watched is not None and (found := self._shares(watched)):
            return found
        if self.call.inputs_from not in ("call", "first"):
            return [self.form.inputs(raw.content)]
        # A user's own run gets no second step from us.
        steps = (
            ()
            if watched is not None and not predicting
            else ("validation_step", "training_step", "predict_step")
        )
        for step in steps:
            for batch in with_blank_targets(raw.content):
                recording = self._until_call(step, replace(raw, content=batch))
                if recording is not None and (found := self._shares(recording)):
                    return found
        raise GAPAError(
            "No step calls the model once for each row of this batch. Give gapa.predict batches like the "
            "validation loader's, or call gapa with the model's own arguments."
        )

    def _until_call(self, step: str, raw: RawBatch) -> Recording | None:
        return self.runner.run_until_call(step, raw, self.call.module) if has_step(self.live, step) else None

    def _shares(self, recording: Recording) -> list[Inputs]:
        """Several calls may each take a share of the rows. Then their rows add up to those of the result."""
        calls = self._made(recording)
        rows = sum(len(torch.atleast_1d(node.value)) for call in calls for node in [*call.returned][:1])
        whole = {recording.rows, recording.raw.rows}
        return [call.inputs for call in calls] if len(calls) == 1 or rows in whole else []
