"""Which example each row of a site belongs to, where the rows are nodes or edges and the examples graphs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gapa_lightning.core.sampling import scramble


@dataclass(frozen=True)
class RowOwners:
    """The `rows` that reach the output, with the example of each and its position among that example's."""

    rows: Tensor
    examples: Tensor
    positions: Tensor
    shape: tuple[int, int]

    def padded(self, values: Tensor) -> Tensor:
        """`(rows, neurons)` as `(batch, positions, neurons)`, with zeros where an example has fewer."""
        zeros = values.new_zeros(*self.shape, values.shape[1])
        return zeros.index_put((self.examples, self.positions), values[self.rows])

    @property
    def unpadded(self) -> Tensor:
        counts = self.examples.bincount(minlength=self.shape[0])
        return torch.arange(self.shape[1], device=counts.device) < counts[:, None]


def uneven_weights(output: Tensor) -> Tensor:
    """A cotangent under which an example's outputs do not cancel. It is the same for every example."""
    weights = 1 + (scramble(torch.arange(output.shape[1:].numel(), device=output.device)) % 64) / 64
    return weights.view(output.shape[1:]).expand_as(output).to(output.dtype)


def find_owners(output: Tensor, pull_back: Callable[[Tensor], list[Tensor]], narrow: bool) -> list[RowOwners]:
    """`pull_back` gives each site's gradient `(rows, neurons)` for a cotangent of the output.

    A row's gradient comes from one example. Weighting the examples by powers of two, which rounding keeps
    exact, therefore shows a few bits of that example's index in each backward pass, fewer in a `narrow`
    type such as float16.
    """
    count, weights = len(output), uneven_weights(output)
    bits = 2 if narrow else 5
    plain = [gradient.double().abs().sum(1) for gradient in pull_back(weights)]
    owners = [torch.zeros_like(size, dtype=torch.long) for size in plain]
    for shift in range(0, (count - 1).bit_length(), bits):
        digits = (torch.arange(count, device=output.device) >> shift) % 2**bits
        factors = (2**digits).to(output.dtype).view(-1, *[1] * (output.ndim - 1))
        for owner, size, gradient in zip(owners, plain, pull_back(weights * factors), strict=True):
            owner += (gradient.double().abs().sum(1) / size).log2().nan_to_num(
                0, 0, 0
            ).round().long() << shift
    return [
        _grouped(owner.clamp(0, count - 1), size > 0, count)
        for owner, size in zip(owners, plain, strict=True)
    ]


def _grouped(owner: Tensor, live: Tensor, count: int) -> RowOwners:
    rows = live.nonzero()[:, 0]
    examples, order = owner[rows].sort(stable=True)
    positions = torch.arange(len(rows), device=rows.device) - torch.searchsorted(examples, examples)
    return RowOwners(rows[order], examples, positions, (count, int(positions.max()) + 1 if len(rows) else 1))
