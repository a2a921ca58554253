"""The one record of data that every method takes: a call of the model, and what its output should be."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.core.containers import map_tensors, tensors_in

# The places of different loaders' rows start this far apart.
LOADER_STRIDE = 2**32


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call of the model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        leaves = [*self.args, *self.kwargs.values()]
        if all(isinstance(leaf, Tensor) for leaf in leaves):
            return leaves
        return tensors_in(leaves)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*map_tensors((self.args, self.kwargs), change))


@dataclass(frozen=True)
class Rows:
    """The rows of one call of the model.

    Attributes:
        target: In the output's units. NaN, or `IGNORED` among class labels, marks an entry with no label.
        masked: Whether a loss chose the labelled rows. The others, such as a graph's held-out nodes, then
            do not count as rows of this data at all.
        weight: `(rows,)`. How much each row counts in a regression's calibration and scores.
        place: Each row's place in the data, the same for any batch size and number of ranks. It is empty
            until a `Reader` has filled it in.
    """

    inputs: Inputs
    target: Tensor
    masked: bool = False
    weight: Tensor | None = field(default=None, kw_only=True)
    place: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
