"""Regression targets that stand for no label: markers such as -999, and fill values such as 1e30."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gapa_lightning.core.bounds import extent_of
from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.records import Record

_SIZES = [
    # 99, 999, 999.9, 999.99 and so on, as surveys and instruments write them, and a well log's 999.25.
    *(10**digits - part for digits in range(2, 10) for part in (1, 0.1, 0.01)),
    999.25,
    # The ends of integer types.
    *(2**bits - part for bits in (15, 16, 31, 32, 63) for part in (0, 1)),
    # Fill values, netCDF's among them. Values are compared in float32, where a larger one is infinite.
    *(10.0**digits for digits in range(20, 39)),
    9.96921e36,
    torch.finfo(torch.float32).max,
    math.inf,
]
CONVENTIONAL = [sign * size for size in _SIZES for sign in (-1, 1)]
# A value is far if it lies this many times the others' range outside it. A negative marker needs less,
# since real amounts such as prices often end in nines, and seldom do below zero.
FAR, NEGATIVE_FAR = 2, 0.25
# A far value repeats if this many rows hold it. Up to so many distinct far values are sought at each end.
LEAST_REPEATS, MOST_FAR_VALUES = 3, 4


class Missing(Record, schema="missing"):
    """The values that the user has `given` or, with None, any conventional marker far outside two ends.

    The ends are those of the other targets, and have the shape of the channels.
    """

    given: list[float] | None
    low: Tensor
    high: Tensor

    def mask(self, target: Tensor) -> Tensor:
        if self.given is not None:
            return may_be_missing(target, self.given)
        low, high = self.low.to(target.device), self.high.to(target.device)
        below, above, width = low - target, target - high, high - low
        negative = (target < 0) & (below > (NEGATIVE_FAR * width).minimum(-low).clamp_min(0))
        return may_be_missing(target, None) & (negative | (below.maximum(above) > FAR * width))

    def blanked(self, target: Tensor) -> Tensor:
        """With NaN for them."""
        return target.where(~mask, math.nan) if (mask := self.mask(target)).any() else target

    def reshaped(self, channels: list[int]) -> "Missing":
        return self._map(lambda end: end.reshape(channels))


def may_be_missing(target: Tensor, given: list[float] | None) -> Tensor:
    values = torch.tensor(CONVENTIONAL if given is None else given, dtype=torch.float64, device=target.device)
    return torch.isin(target.float(), values.float())


class FarValues(NamedTuple):
    """`markers` are no labels. Whether the `doubtful` values are, only the user can say."""

    markers: list[float]
    doubtful: list[float]


def far_values(target: Tensor, known: Tensor | None = None) -> FarValues:
    """Of finite targets `(rows, channels)`, NaN aside. `known` is the extent of other real targets."""
    target = target.cpu().double()
    mask = _rule(target, None, known).mask(target)
    ordered = target.masked_fill(mask, math.nan).sort(0).values
    repeats = (ordered[LEAST_REPEATS - 1 :] == ordered[: max(0, len(ordered) + 1 - LEAST_REPEATS)]).any(0)
    doubtful = {
        value
        for channel in repeats.nonzero()[:, 0].tolist()
        for value in _far_repeats(ordered[:, channel], None if known is None else known[:, channel])
    }
    return FarValues(target[mask].unique().tolist(), sorted(doubtful))


def find_missing(
    target: Tensor, given: list[float] | None, data: str, known: Tensor | None = None
) -> tuple[Missing, list[str]]:
    """The rule for targets `(rows, channels)`, and what to tell the user. A doubtful value is an error."""
    rule = _rule(target, given, known)
    markers, doubtful = ([], []) if given is not None else far_values(target, known)
    if doubtful:
        raise GAPAError(
            f"The {data} targets hold {_listed(doubtful[:1])} in {int((target == doubtful[0]).sum())} "
            "places, far from all their other values. If that stands for no label, pass "
            f"missing=[{_listed(markers + doubtful)}]. If it is real, pass missing=[{_listed(markers)}]."
        )
    note = (
        f"{_listed(markers)} in the {data} targets is taken for no label, in "
        f"{int(rule.mask(target).sum())} places, unless missing=[]."
    )
    return rule, [note] if markers else []


def plain_missing(option: Any) -> list[float] | None:
    """The option as plain numbers, which a checkpoint can store."""
    if option is None:
        return None
    try:
        return torch.as_tensor(option, dtype=torch.float64, device="cpu").flatten().tolist()
    except (TypeError, ValueError, RuntimeError) as error:
        raise GAPAError(f"missing is {option!r}. Pass a list of numbers, such as [-999].") from error


def _rule(target: Tensor, given: list[float] | None, known: Tensor | None) -> Missing:
    others = target.double().masked_fill(may_be_missing(target, given), math.nan)
    return Missing(given, *extent_of(others, *([] if known is None else [known])))


def _far_repeats(column: Tensor, known: Tensor | None) -> list[float]:
    distinct, counts = column[~column.isnan()].unique(return_counts=True)
    repeated = set(distinct[counts >= LEAST_REPEATS].tolist())
    ends = [] if known is None or known.isnan().any() else known.tolist()
    values, found = sorted({*distinct.tolist(), *ends}), set()
    for below, above in itertools.product(range(MOST_FAR_VALUES + 1), repeat=2):
        last = len(values) - 1 - above
        # The others must be enough to have a range, and must outnumber the far ones.
        if last - below < 2 * max(1, below + above):
            continue
        low, high = values[below], values[last]
        gaps = [low - values[below - 1]] if below else []
        gaps += [values[last + 1] - high] if above else []
        if all(gap > FAR * (high - low) for gap in gaps) and all(low <= end <= high for end in ends):
            found |= {*values[:below], *values[last + 1 :]}
    return [*found & repeated]


def _listed(values: list[float]) -> str:
    """With the digits that `missing` needs to match them."""
    shown = (str(torch.tensor(value, dtype=torch.float32, device="cpu").numpy()) for value in values)
    return ", ".join(text.removesuffix(".0") for text in shown)
