"""Finding the inputs and the targets in each batch, in the way that a `Call` names."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from gapa_lightning.compat.torch import pytree
from gapa_lightning.core.containers import tensors_in
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.loading.reader import RawBatch
from gapa_lightning.observe.loading.unpacking import Unpacker, checked_target, has_blanks, with_blank_targets
from gapa_lightning.observe.steps.comparisons import Doubt
from gapa_lightning.observe.steps.following import follow
from gapa_lightning.observe.steps.sandbox import ModuleCall, Recording, Sandbox, has_step
from gapa_lightning.observe.steps.tokens import shifted
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.call import BoundCall


class Splitter:
    """`training`, `validation` and `test` split a labelled batch, and `inputs` any batch.

    Args:
        task: None until it is known.
        trainer: The Trainer, if one is running.
        live: The module that the Trainer runs. Its steps are followed in place of the model's.
    """

    def __init__(
        self, network: BoundCall, task: str | None, trainer: Any = None, live: nn.Module | None = None
    ) -> None:
        self.network, self.call, self.task, self.trainer = network, network.call, task, trainer
        self.live = network.model if live is None else live
        self.follows_predict_step = live is not None
        # For each kind of data, the step that has been found to serve it. None stands for the batch's form.
        self.settled: dict[str, str | None] = {}

    @cached_property
    def unpacker(self) -> Unpacker:
        return Unpacker(self.network.module, self.network.needed("unpack"))

    @cached_property
    def sandbox(self) -> Sandbox:
        datamodule = getattr(self.trainer, "datamodule", None) or self.network.code.get("datamodule")
        return Sandbox(self.live, self.trainer, datamodule)

    def training(self, raw: RawBatch) -> list[Rows]:
        return self._examples(raw, "training_step")

    def validation(self, raw: RawBatch) -> list[Rows]:
        return self._examples(raw, self.call.targets_from)

    def test(self, raw: RawBatch) -> list[Rows]:
        return self._examples(raw, "test_step")

    def _examples(self, raw: RawBatch, own_step: str) -> list[Rows]:
        if self.call.targets_from == "form":
            found = self._by_form(raw)
            return [replace(found, target=shifted(found.inputs, found.target)) if self.call.shift else found]
        failure: Exception | None = None
        steps = [self.settled[own_step]] if own_step in self.settled else [own_step, self.call.targets_from]
        with borrowed(self.network.model):
            for step in (step for step in dict.fromkeys(steps) if step and has_step(self.live, step)):
                try:
                    if followed := self._followed(self.sandbox.run(step, raw)):
                        self.settled[own_step] = step
                        return followed
                except Exception as error:
                    failure = error
        if isinstance(failure, Doubt):
            raise GAPAError(
                f"{step} cannot be followed on batch {raw.number}: {failure}. Say what the model predicts "
                "with predict=lambda module, batch: ... and target=lambda batch: ...."
            )
        if failure is not None:
            raise failure
        return []

    def _followed(self, recording: Recording) -> list[Rows]:
        calls, doubts = follow(recording, self.network, self.calls(recording), self.task)
        found = [labelled[1] for call in calls if (labelled := call.examples(self.network)) is not None]
        if not found and (failure := next(iter(doubts), recording.error)) is not None:
            raise failure
        return found

    def _by_form(self, raw: RawBatch) -> Rows:
        target = self.network.needed("target")
        if target is None and self.call.inputs_from == "form":
            return Rows(*self.unpacker(raw.content))
        inputs = self.inputs(raw)
        if len(inputs) > 1:
            raise GAPAError("The step calls the model several times for one target. Pass predict= as well.")
        if target is None:
            return Rows(inputs[0], self.unpacker.target(raw.content))
        return Rows(inputs[0], checked_target(target(raw.content)), masked=True)

    def calls(self, recording: Recording) -> list[ModuleCall]:
        """The model's distinct calls for the recorded batch. The step need not have made them itself."""
        made = [call for call in recording.calls if not call.from_weights and not has_blanks(call.inputs)]
        if self.call.inputs_from == "first":
            return [ModuleCall("", call.inputs, False, False) for call in made[:1]]
        if self.call.inputs_from != "call":
            return [ModuleCall("", self._direct_inputs(recording.batch), False, True)]
        return distinct([call for call in made if call.module == self.call.module])

    def _direct_inputs(self, batch: Any) -> Inputs:
        if self.call.inputs_from == "whole":
            return Inputs((batch,))
        if self.call.inputs_from == "form":
            return self.unpacker.inputs(batch)
        if not (inputs := self.unpacker.by_name(batch)).kwargs:
            raise GAPAError(f"The batch has none of the arguments of forward{self.unpacker.signature}.")
        return inputs

    def inputs(self, raw: RawBatch, *, predicting: bool = False) -> list[Inputs]:
        """The inputs of a batch that may have no target. While `predicting`, `predict_step` knows best."""
        direct = self.call.inputs_from not in ("call", "first")
        if direct and (
            not predicting
            or not self.follows_predict_step
            or {"predict", "unpack"} & {*self.call.needs, *self.network.code}
        ):
            return [self._direct_inputs(raw.content)]
        labelled = [None if direct else "validation_step", *([] if direct else ["training_step"])]
        steps = ["predict_step", *labelled] if predicting else [*labelled, "predict_step"]
        for step in [self.settled["inputs"]] if "inputs" in self.settled else steps:
            found = [self._direct_inputs(raw.content)] if step is None else self._inputs_in(step, raw)
            if found:
                # Where the step adds nothing to the batch's form, later batches are spared it.
                self.settled["inputs"] = None if step and direct and self._is_direct(found, raw) else step
                return found
        raise GAPAError(
            "None of the module's steps calls the model on this batch. Give it a batch like the validation "
            "loader's, or call gapa with the model's own arguments."
        )

    def _is_direct(self, found: list[Inputs], raw: RawBatch) -> bool:
        try:
            return len(found) == 1 and same_values(found[0], self._direct_inputs(raw.content))
        except GAPAError:
            return False

    def _inputs_in(self, step: str, raw: RawBatch) -> list[Inputs]:
        if not has_step(self.live, step):
            return []
        with borrowed(self.network.model):
            for batch in [raw.content] if step == "predict_step" else with_blank_targets(raw.content):
                recording = self.sandbox.run(step, RawBatch(batch, raw.loader, raw.number))
                made = [c for c in recording.calls if not c.from_weights and not has_blanks(c.inputs)]
                own = [call for call in made if call.module == self.call.module]
                calls = own or (made[:1] if self.call.inputs_from == "first" else [])
                if len(distinct(calls)) == 1:
                    return [calls[0].inputs]
                if calls:
                    return self._shares(recording, calls)
        return []

    def _shares(self, recording: Recording, calls: list[ModuleCall]) -> list[Inputs]:
        """Several calls may each take a share of the rows, or the same rows in several ways."""
        if labelled := follow(recording, self.network, distinct(calls), self.task)[0]:
            return [call.inputs for call in labelled]
        rows = sum(len(torch.atleast_1d(next(iter(call.returned)).value)) for call in calls if call.returned)
        returned = [tensor.shape[:1] for tensor in tensors_in(recording.result)[:1]]
        return [call.inputs for call in calls] if returned == [(rows,)] else []


def distinct(calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    """Calls with the same inputs count as one, which has the results of them all."""
    found: list[ModuleCall] = []
    for call in calls:
        if (twin := next((other for other in found if same_values(other.inputs, call.inputs)), None)) is None:
            found.append(call)
        else:
            twin.returned |= call.returned
    return found


def same_values(first: Any, second: Any) -> bool:
    """Whether two batches, or sets of inputs, hold the same tensors and the same plain values."""
    pairs = [tensors_in(part) for part in (first, second)]
    if len(pairs[0]) != len(pairs[1]) or _plain_values(first) != _plain_values(second):
        return False
    return all(
        a.shape == b.shape and a.dtype == b.dtype and torch.allclose(a.to_dense(), b.to_dense(), 0, 0, True)
        for a, b in zip(*pairs, strict=True)
    )


def _plain_values(value: Any) -> list[Any]:
    leaves = pytree.tree_leaves((value.args, value.kwargs) if isinstance(value, Inputs) else value)
    return [leaf for leaf in leaves if isinstance(leaf, int | float | str)]
