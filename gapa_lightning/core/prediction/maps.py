"""Increasing functions of each entry of a prediction. They take values `(..., *shape)` for its `shape`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError

# A curve has this many points, evenly spaced in asinh of the distance in standard deviations, out to 27.
POINTS, REACH = 97, 4.0
STEP = 2 * REACH / (POINTS - 1)


@dataclass(frozen=True)
class UserFunction:
    """It always gets the rows that it was given for, since it may hold a value for each of them."""

    function: Callable[[Tensor], Any]
    whole: Tensor
    rows: Tensor | None = None

    def __call__(self, values: Tensor) -> Tensor:
        if values.ndim > self.whole.ndim:
            return torch.stack([self(part) for part in values])
        given = values.to(self.whole.device, copy=True)
        if self.rows is not None:
            given = self.whole.to(given.dtype).index_put((self.rows,), given)
        result = torch.as_tensor(self.function(given))
        if result.numel() != given.numel():
            raise GAPAError(
                f"The function turns shape {tuple(given.shape)} into {tuple(result.shape)}. map needs one "
                "that treats each entry by itself."
            )
        result = result.reshape(given.shape).to(values)
        return result if self.rows is None else result[self.rows.to(result.device)]

    def __getitem__(self, rows: slice | Tensor) -> Self:
        own = torch.arange(len(self.whole), device=self.whole.device) if self.rows is None else self.rows
        return replace(self, rows=own[rows.to(own.device) if isinstance(rows, Tensor) else rows])

    def to(self, device: torch.device | str) -> Self:
        return self


@dataclass(frozen=True)
class Curves:
    """A function as plain data, which outlasts the step that computed it.

    Attributes:
        table: `(*shape, POINTS)`. For straight lines `(*shape, 2)`: the value at `centre`, and the slope.
    """

    centre: Tensor
    scale: Tensor
    table: Tensor

    @classmethod
    def through(cls, function: Callable[[Tensor], Tensor], centre: Tensor, scale: Tensor) -> Self:
        """`function` is called with one float64 value for each entry at a time."""
        grid = torch.linspace(-REACH, REACH, POINTS, dtype=torch.float64).sinh().tolist()

        def at(z: float) -> Tensor:
            return function(centre.double() + z * scale.double())

        middle, low, high = at(0), at(grid[0]), at(grid[-1])
        rise = (high - low) / (2 * grid[-1])
        if all(((at(z) - middle - z * rise).abs() <= 1e-6 * rise).all() for z in (-1.3, 2.1)):
            return cls(centre, scale, torch.stack([middle, rise / scale], -1).to(centre.dtype))
        table = torch.stack([at(z) for z in grid], -1)
        # Where a function is no longer defined, it keeps its last value.
        most, (left, right) = torch.finfo(centre.dtype).max / 8, table.tensor_split([POINTS // 2], -1)
        left = left.nan_to_num(most).flip(-1).cummin(-1).values.flip(-1).where(left.isnan(), left)
        right = right.nan_to_num(-most).cummax(-1).values.where(right.isnan(), right)
        return cls(centre, scale, torch.cat([left, right], -1).clamp(-most, most).to(centre.dtype))

    @property
    def slope(self) -> Tensor | None:
        """Of straight lines."""
        return self.table[..., 1] if self.table.shape[-1] == 2 else None

    def __call__(self, values: Tensor) -> Tensor:
        if self.slope is not None:
            return self.table[..., 0] + self.slope * (values - self.centre)
        z = ((values - self.centre) / self.scale).double()
        place = ((z.asinh() + REACH) / STEP).clamp(0, POINTS - 1)
        cell = place.nan_to_num(0).long().clamp_max(POINTS - 2)
        first = (cell - 1).clamp(0, POINTS - 4)
        table, t = self.table.expand(*z.shape, -1), place - first
        a, b, c, d = table.gather(-1, first[..., None] + torch.arange(4).to(first)).double().unbind(-1)
        cubic = a + t * (b - a + (t - 1) / 2 * (c - 2 * b + a + (t - 2) / 3 * (d - 3 * c + 3 * b - a)))
        low, high = table.gather(-1, cell[..., None] + torch.arange(2).to(cell)).double().unbind(-1)
        # Beyond the table it goes on straight.
        start, end = (((cell + n).double() * STEP - REACH).sinh() for n in (0, 1))
        beyond = (z - z.clamp(start, end)) * ((high - low) / (end - start))
        return (cubic.clamp(low, high) + beyond.where(high > low, 0)).to(values.dtype)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(*(part[rows] for part in vars(self).values()))

    def to(self, device: torch.device | str) -> Self:
        return type(self)(*(part.to(device) for part in vars(self).values()))

    @classmethod
    def joined(cls, parts: Sequence[Self], cat: Callable[..., Tensor]) -> Self:
        if len({part.slope is None for part in parts}) > 1:
            grid = torch.linspace(-REACH, REACH, POINTS).sinh()
            parts = [
                part
                if part.slope is None
                else replace(part, table=part.table[..., :1] + (part.slope * part.scale)[..., None] * grid)
                for part in parts
            ]
        return cls(*(cat(*(vars(part)[name] for part in parts)) for name in vars(parts[0])))
