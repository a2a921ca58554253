"""The ends of a regression's targets. All of a law that lies beyond an end sits on that end."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError, GAPAWarning
from gapa_lightning.storage.records import Record

End = float | list[float | None] | None
BoundsOption = tuple[End, End] | None

# A bound is inferred from at least this many targets, some of them within a share of their spread from it.
LEAST_ROWS, LEAST_CLOSE, CLOSE = 50, 5, 0.5
# With `LEAST_CLOSE` targets and this share of them exactly on it, as with zero sales, it holds for every row.
POINT_MASS = 0.01
# Any other gives way to a prediction this share of the RMSE beyond it, and beyond all validation predictions.
CLEARLY = 0.25


class Bounds(Record, schema="bounds"):
    """Both ends have the shape of the channels, and may be infinite."""

    low: Tensor
    high: Tensor
    inferred: bool
    # The ends hold for the predictions between these two. None stands for all predictions.
    floor: Tensor | None = None
    ceiling: Tensor | None = None
    # Whether the targets are counts.
    whole: bool = False

    def at(self, mean: Tensor) -> "Bounds":
        """For these predictions: without an end that a prediction lies clearly beyond."""
        if self.floor is None or self.ceiling is None:
            return self
        low = self.low.where(mean >= self.floor, -math.inf)
        return Bounds(low, self.high.where(mean <= self.ceiling, math.inf), self.inferred, whole=self.whole)

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        return self.low, self.high

    def cut(self, values: Tensor) -> Tensor:
        return values.clamp(*(end.to(values.dtype) for end in self.ends))

    def side(self, y: Tensor) -> Tensor:
        """-1 on the lower bound, 1 on the upper, and 0 elsewhere."""
        return (y == self.ends[1]).long() - (y == self.ends[0]).long()

    def beyond(self, y: Tensor) -> Tensor:
        return (y < self.ends[0]) | (y > self.ends[1])

    def warn_beyond(self, y: Tensor, mean: Tensor) -> None:
        if self.at(mean).beyond(y).any():
            origin = "were inferred from the data" if self.inferred else "were given"
            warnings.warn(
                f"Some targets lie outside the bounds that {origin}, {self}. They are scored as if there "
                "were none, and the intervals miss them. Recalibrate, or fit with other bounds=.",
                GAPAWarning,
                stacklevel=3,
            )

    def __str__(self) -> str:
        pairs = dict.fromkeys(zip(self.low.flatten().tolist(), self.high.flatten().tolist(), strict=True))
        words = [_in_words(low, high) for low, high in pairs if math.isfinite(low) or math.isfinite(high)]
        return " or ".join(words[:3]) + ", depending on the output" * (len(pairs) > 1)


def _in_words(low: float, high: float) -> str:
    if math.isfinite(low) and math.isfinite(high):
        return f"{low:g} to {high:g}"
    return f"at least {low:g}" if math.isfinite(low) else f"at most {high:g}"


def plain_bounds(option: Any) -> BoundsOption:
    """The option as plain numbers, which a checkpoint can store."""
    if option is None:
        return None
    remedy = "Pass (low, high), where an end is a number, None, or a list with a value for each output."
    try:
        low, high = (_plain_end(end) for end in option)
        ordered = bool((_tensor(low, -math.inf) < _tensor(high, math.inf)).all())
    except (TypeError, ValueError, RuntimeError) as error:
        raise GAPAError(f"bounds is {option!r}. {remedy}") from error
    if not ordered:
        raise GAPAError(f"bounds is {option!r}, so a lower end is not below its upper end. {remedy}")
    return low, high


def _plain_end(end: Any) -> End:
    end = end.reshape(-1).squeeze().tolist() if hasattr(end, "reshape") else end
    if isinstance(end, list | tuple):
        return [None if value is None else float(value) for value in end]
    return None if end is None else float(end)


def _tensor(end: End, missing: float) -> Tensor:
    values = end if isinstance(end, list) else [end]
    return torch.tensor([missing if v is None else v for v in values], dtype=torch.float64, device="cpu")


def given_bounds(option: tuple[End, End], channels: int, dtype: torch.dtype) -> Bounds:
    ends = _tensor(option[0], -math.inf), _tensor(option[1], math.inf)
    if (count := max(map(len, ends))) not in (1, channels):
        raise GAPAError(
            f"bounds has {count} values at one end, and the model has {channels} outputs. Pass one for each."
        )
    # In the targets' precision, so that a float32 target of 0.1 is on the bound 0.1.
    low, high = (
        end.to(dtype if dtype.is_floating_point else end.dtype).double().expand(channels) for end in ends
    )
    return Bounds(low.clone(), high.clone(), False)


def settled_bounds(start: Bounds | None, target: Tensor, extent: Tensor) -> Bounds | None:
    """`start` as far as the data allows or, without it, what the data shows. None if no end is left.

    Args:
        target: The rows to fit on, `(rows, channels)`.
        extent: The lowest and highest of all known targets, `(2, channels)`.
    """
    if start is not None and not start.inferred:
        if (outside := start.beyond(extent) & extent.isfinite()).any():
            raise GAPAError(
                f"The targets hold {extent[outside][0]:g}, outside the bounds, {start}. Correct them, mark "
                "them as missing with NaN, or widen bounds=. Bounds are in the units of the model's output."
            )
        return start if start.low.isfinite().any() or start.high.isfinite().any() else None
    positive, shares = extent[0] >= 0, (extent[0] >= 0) & (extent[1] <= 1)
    if start is None:
        near = CLOSE * (target - target.nanmean(0)).square().nanmean(0).sqrt()
        enough = (~target.isnan()).sum(0) >= LEAST_ROWS
        has_low, has_high = (enough & (((target - end).abs() < near).sum(0) >= LEAST_CLOSE) for end in (0, 1))
        has_low = has_low | (has_high & shares)
    else:
        has_low, has_high = start.low.isfinite(), start.high.isfinite()
    low, high = torch.where(has_low & positive, 0, -math.inf), torch.where(has_high & shares, 1, math.inf)
    return Bounds(low.double(), high.double(), True) if low.isfinite().any() else None


def yielding(bounds: Bounds, target: Tensor, output: Tensor) -> Bounds:
    """Inferred `bounds`, with the predictions that they hold for. Tensors are `(rows, channels)`."""
    margin = CLEARLY * (target - output).square().nanmean(0).sqrt()
    least = (POINT_MASS * (~target.isnan()).sum(0)).clamp_min(LEAST_CLOSE)
    floor = (output.amin(0).minimum(bounds.low) - margin).masked_fill(
        (target == bounds.low).sum(0) >= least, -math.inf
    )
    ceiling = (output.amax(0).maximum(bounds.high) + margin).masked_fill(
        (target == bounds.high).sum(0) >= least, math.inf
    )
    if floor.isinf().all() and ceiling.isinf().all():
        return bounds
    return replace(bounds, floor=floor, ceiling=ceiling)


def extent_of(*targets: Tensor) -> Tensor:
    """`(2, channels)` for tensors `(rows, channels)`, which may be extents too. NaN is left out."""
    values = torch.cat([target.cpu().double() for target in targets])
    values = torch.nn.functional.pad(values, (0, 0, 0, 1), value=math.nan)
    ends = values.nan_to_num(math.inf).amin(0), values.nan_to_num(-math.inf).amax(0)
    return torch.stack(ends).where(~values.isnan().all(0), math.nan)
