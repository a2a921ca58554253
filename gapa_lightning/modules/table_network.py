"""The network for tables: a fixed embedding of each column, and a few small MLPs side by side."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

MEMBERS = 5
# A column has at most so many ramps, and fewer where all columns together would have over `ALL_RAMPS`.
COLUMN_RAMPS, ALL_RAMPS = 48, 1024
# In interquartile ranges. A narrower ramp would turn rounding errors into differences.
NARROWEST_RAMP = 1e-3
# Higher ramps learn steps sooner, and lower ones give smoother curves.
RAMP_HEIGHT = 0.7


class ColumnEmbedding(nn.Module):
    """`(batch, inputs)` to `(batch, inputs + ramps)`: each column robustly scaled, and then the ramps.

    A ramp rises between two neighbouring quantiles of its column. With ramps a linear layer can draw any
    curve, steps included. This is known as a piecewise-linear embedding.
    """

    centre: Tensor
    scale: Tensor
    column: Tensor
    start: Tensor
    slope: Tensor
    offset: Tensor

    def __init__(self, inputs: int, ramps: int) -> None:
        super().__init__()
        self.out_features = inputs + ramps
        for name, size in dict(centre=inputs, scale=inputs, start=ramps, slope=ramps, offset=ramps).items():
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("column", torch.zeros(ramps, dtype=torch.long))

    @classmethod
    def from_sample(cls, x: Tensor) -> Self:
        """`x` is `(rows, inputs)`. A column of two values, such as a category's, gets no ramps."""
        ordered = x.sort(0).values
        low, first, median, third, high = _quantiles(ordered, 4)
        numeric = ((x != low) & (x != high)).any(0)
        scale = torch.where(numeric, torch.where(third > first, third - first, (high - low) / 2), high - low)
        centre, scale = torch.where(numeric, median, x.mean(0)), torch.where(scale > 0, scale, 1)
        columns = numeric.nonzero().flatten().tolist()
        count = min(COLUMN_RAMPS, ALL_RAMPS // max(1, len(columns)))
        scaled = _softened((ordered - centre) / scale)
        ramps = [(column, *ends) for column in columns for ends in _ramp_ends(scaled[:, column], count)]
        column, start, end = torch.tensor(ramps).view(-1, 3).T.contiguous()
        made = cls(x.shape[1], len(ramps))
        made.centre, made.scale, made.column = centre, scale, column.long()
        made.start, made.slope = start.clone(), RAMP_HEIGHT / (end - start)
        made.offset = made._ramps(scaled).mean(0)
        return made

    def forward(self, x: Tensor) -> Tensor:
        scaled = _softened((x - self.centre) / self.scale)
        return torch.cat([scaled, self._ramps(scaled) - self.offset], 1)

    def _ramps(self, scaled: Tensor) -> Tensor:
        values = scaled.gather(1, self.column.expand(scaled.shape[0], -1))
        return ((values - self.start) * self.slope).clamp(0, RAMP_HEIGHT)


def _softened(scaled: Tensor) -> Tensor:
    """Tames outliers. Unlike a clip it goes on growing, so that GAPA can still tell how far out a row is."""
    return scaled.asinh()


def _quantiles(ordered: Tensor, steps: int) -> Tensor:
    return ordered[torch.linspace(0, len(ordered) - 1, steps + 1).round().long()]


def _ramp_ends(ordered: Tensor, count: int) -> list[tuple[float, float]]:
    """Between the column's values where it has few, and otherwise between its quantiles."""
    values = ordered.unique_consecutive()
    first, *others = (values if len(values) <= count + 1 else _quantiles(ordered, count)).tolist()
    ends = []
    for value in others:
        if value - first >= NARROWEST_RAMP:
            ends.append((first, value))
            first = value
    return ends


class MemberLinear(nn.ModuleList):
    """A linear layer for each member, on its own part of `(batch, members * width)`."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(part) for layer, part in zip(self, x.chunk(len(self), 1), strict=True)], 1)


class MemberShare(nn.Module):
    """Makes the output layer's sum over the members their mean."""

    def forward(self, x: Tensor) -> Tensor:
        return x / MEMBERS


class TableNetwork(nn.Sequential):
    """The mean of `MEMBERS` MLPs. To GAPA it is one MLP, whose hidden layers hold all members' neurons."""

    embedding: ColumnEmbedding
    linear1: nn.Linear
    output: nn.Linear

    @classmethod
    def of(
        cls,
        embedding: ColumnEmbedding,
        *,
        depth: int,
        width: int,
        outputs: int,
        activation: Callable[[], nn.Module],
        linear: Callable[[int, int], nn.Linear],
    ) -> Self:
        layers: OrderedDict[str, nn.Module] = OrderedDict(embedding=embedding)
        for number in range(1, depth + 1):
            layers[f"linear{number}"] = (
                linear(embedding.out_features, MEMBERS * width)
                if number == 1
                else MemberLinear(linear(width, width) for _ in range(MEMBERS))
            )
            layers[f"activation{number}"] = activation()
        layers["share"], layers["output"] = MemberShare(), linear(MEMBERS * width, outputs)
        return cls(layers)

    def members(self, x: Tensor) -> Tensor:
        """Each member's own output, `(batch, members, outputs)`."""
        for layer in list(self)[:-2]:
            x = layer(x)
        weight = self.output.weight.unflatten(1, (MEMBERS, -1))
        return torch.einsum("bmw,omw->bmo", x.unflatten(1, (MEMBERS, -1)), weight) + self.output.bias

    @torch.no_grad()
    def shrink(self, amount: float) -> None:
        """An L1 penalty's step on the first layer, which drops the ramps and categories that do not help.

        Scaled numbers are spared: only through them does GAPA see that a row is outside the training range.
        """
        weight = self.linear1.weight
        if weight.requires_grad:
            limit = weight.new_full(weight.shape[1:], amount).index_fill_(0, self.embedding.column, 0)
            weight -= weight.clamp(-limit, limit)
