"""The inputs and the target of a batch without any step: by its form, or by the user's own functions."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.compat.torch import pytree
from gapa_lightning.core.containers import tensors_in
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.loading.unpacking import Unpacker, checked_target
from gapa_lightning.observe.steps.tokens import shifted
from gapa_lightning.observe.tracing.call import BoundCall


class Form:
    def __init__(self, network: BoundCall) -> None:
        self.network, self.call = network, network.call

    @cached_property
    def unpacker(self) -> Unpacker:
        return Unpacker(self.network.module, self.network.needed("unpack"))

    def inputs(self, batch: Any) -> Inputs:
        if self.call.inputs_from == "whole":
            return Inputs((batch,))
        if self.call.inputs_from != "named":
            return self.unpacker.inputs(batch)
        if not (inputs := self.unpacker.by_name(batch)).kwargs:
            raise GAPAError(f"The batch has none of the arguments of forward{self.unpacker.signature}.")
        return inputs

    def rows(self, batch: Any, inputs: Inputs | None = None) -> Rows:
        """`inputs` are those that a step has prepared."""
        target = self.network.needed("target")
        if target is not None:
            rows = Rows(inputs or self.inputs(batch), checked_target(target(batch)), masked=True)
        elif inputs is None and self.call.inputs_from == "form":
            rows = Rows(*self.unpacker(batch))
        else:
            rows = Rows(inputs or self.inputs(batch), self.unpacker.target(batch))
        return replace(rows, target=shifted(rows.inputs, rows.target)) if self.call.shift else rows

    def gives(self, batch: Any, inputs: Inputs) -> bool:
        """Whether these are the batch's own inputs."""
        with suppress(GAPAError):
            return same_values(self.inputs(batch), inputs)
        return False

    def target(self, batch: Any, inputs: Inputs) -> Tensor | None:
        """None where the form leaves it open."""
        with suppress(GAPAError):
            return self.rows(batch, inputs).target
        return None


def unrepeated(inputs: Inputs, rows: int | None) -> tuple[Inputs, Tensor | None]:
    """A step that samples may give the network each of the batch's rows several times.

    Returns:
        The inputs with each row once and, if that changes them, the row that each of the given ones is.
    """
    count = next((len(tensor) for tensor in inputs.tensors() if tensor.ndim), 0)
    if rows and count > rows and count % rows == 0:
        numbers, times = torch.arange(count), count // rows
        repeated = [tensor for tensor in inputs.tensors() if tensor.shape[:1] == (count,)]
        for origin, kept in ((numbers % rows, slice(rows)), (numbers // times, slice(0, count, times))):
            if all(same_values(tensor[kept][origin], tensor) for tensor in repeated):
                break
        else:
            return inputs, None
        return inputs.map(lambda tensor: tensor[kept] if tensor.shape[:1] == (count,) else tensor), origin
    return inputs, None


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
