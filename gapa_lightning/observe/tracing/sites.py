"""An activation site: one call of an activation function in the forward pass, and its tensor's layout."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.records import Record

# In the `function` of a loop's site, and of a site that is a layer's result.
AFTER, RESULT = " after ", " result"


class SiteKey(NamedTuple):
    """The innermost module that makes the call, the function, and how many such calls came before."""

    module: str
    function: str
    call: int

    def __str__(self) -> str:
        return f"{self.function} in {self.module or 'forward'}" + f", call {self.call + 1}" * (self.call > 0)


class Site(Record, schema="site"):
    module: str
    function: str
    call: int
    # How often the module calls the function in one pass. It is 0 for a loop of any length, whose turns are
    # positions, and whose `function` also names the layer before it.
    calls: int
    ndim: int
    batch_axis: int
    # Where the batch axis also holds positions: whether the examples alternate along it.
    interleaved: bool
    neuron_axis: int | None
    neurons: int
    # Whether the model later writes into the pre-activation or the activation.
    overwritten: bool
    # The rows are by "example", "ragged" like the nodes of many graphs, or "shared" between examples.
    rows: str = "example"
    # Which argument of the function is the pre-activation.
    operand: int = 0

    @cached_property
    def key(self) -> SiteKey:
        return SiteKey(self.module, self.function, self.call)

    def flat(self, values: Tensor) -> Tensor:
        """A ragged site's tensor as `(rows, neurons)`."""
        moved = values[..., None] if self.neuron_axis is None else values.movedim(self.neuron_axis, -1)
        return moved.reshape(-1, self.neurons)

    def arrange(self, values: Tensor, examples: int) -> Tensor:
        """The site's tensor as `(batch, *positions, neurons)`."""
        if self.calls == 0:
            return torch.stack([self._arranged(turn, examples) for turn in values], 1)
        return self._arranged(values, examples)

    def _arranged(self, values: Tensor, examples: int) -> Tensor:
        if examples == 1 and values.ndim == self.ndim - 1:
            # The model's own squeeze() took the batch axis.
            values = values.unsqueeze(self.batch_axis)
        if values.ndim == self.ndim:
            if self.neuron_axis is None:
                values = values.movedim(self.batch_axis, 0)[..., None]
            elif (self.batch_axis, self.neuron_axis) != (0, self.ndim - 1):
                values = values.movedim((self.batch_axis, self.neuron_axis), (0, -1))
            if values.shape[-1] == self.neurons and values.shape[0] == examples:
                return values
            if values.shape[-1] == self.neurons and examples and values.shape[0] % examples == 0:
                if self.interleaved:
                    return values.unflatten(0, (-1, examples)).transpose(0, 1)
                return values.unflatten(0, (examples, -1))
        raise GAPAError(
            f"The activation {self.key} has shape {tuple(values.shape)}, which is unlike the batches that "
            "GAPA was fitted on. Pass a batch of examples, with its batch axis even for one example."
        )
