"""One column's encoding."""

import math
from dataclasses import field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gapa_lightning.datamodules.tables.dates import USUAL_FIRST_YEAR
from gapa_lightning.storage.records import Record

# By column name: float64 numbers or days with NaN where missing, or an Arrow array of labels.
Parsed = dict[str, Any]

UNKNOWN = -1
# The cycles of a date, by their length in days.
PERIODS = {365.2425: "year", 7.0: "week", 1.0: "day"}
# A value is extreme this many times the width of the central 98% beyond it.
FENCE = 10


class Column(Record, schema="column"):
    """A "number", a "date", a "category", or the "gap" in hours from the date column `since` to this one.

    Attributes:
        unit: What is written beside each number, or `cells.DURATION`.
        centre: The training median, which stands in for a missing value.
        low, high: A value outside them is extreme.
        had_missing: Whether training rows lacked a value, so that the model has learnt what that means.
        periods: The cycles of a date that vary in training, in days.
        levels: The known categories, with "" for a missing one. The first `common` get an input each.
        spellings: The common categories as the file writes them.
        exact: Whether categories that differ only in case, leading zeros and the like are different ones.
        written_unit: `unit` as the file spells it, where case changes its size.
        markers: Numbers that stand for no value in this column alone.
        least, most: The training range, without extreme values.
        margins: How far below and above that range a value is clearly beyond it.
        centred: Whether a number is counted from `centre`, because float32 would lose its last digits.
        first_year: Two-digit years are the hundred from this one on. None where that is unclear.
        zone: The clock on which times with a zone are read. Empty if training had none, and None in
            version 2, which reads every time as it is shown.
    """

    name: str
    kind: str
    unit: str = ""
    since: str = ""
    centre: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    had_missing: bool = False
    periods: list[float] = field(default_factory=list)
    levels: list[str] = field(default_factory=list)
    spellings: list[str] = field(default_factory=list)
    exact: bool = False
    written_unit: str = ""
    markers: list[float] = field(default_factory=list)
    least: float = -math.inf
    most: float = math.inf
    margins: list[float] = field(default_factory=lambda: [0.0, 0.0])
    centred: bool = False
    first_year: int | None = None
    zone: str | None = ""

    @property
    def title(self) -> str:
        return f"hours from {self.since} to {self.name}" if self.kind == "gap" else self.name

    @property
    def common(self) -> int:
        return len(self.spellings)

    @property
    def origin(self) -> float:
        """What its input is counted from. From 1970, float32 would round a date to minutes."""
        return self.centre if self.kind == "date" or self.centred else 0.0

    @property
    def has_times(self) -> bool:
        """Whether a date column's training values had times of day."""
        return 1.0 in self.periods or self.least % 1 > 0 or self.most % 1 > 0

    @property
    def century(self) -> int | None:
        """`first_year`, which version 2 had fixed. Its fences tell whether training went further back."""
        if self.zone is not None or math.isinf(self.low):
            return self.first_year
        middle = 1970 + (self.low + self.high) / 2 / 365.2425
        reach = (self.high - self.low) / (4 * FENCE + 2) / 365.2425
        return int(middle) - 49 if middle - reach < USUAL_FIRST_YEAR else USUAL_FIRST_YEAR

    @property
    def feature_names(self) -> list[str]:
        """One for each input that the column gives."""
        if self.kind == "category":
            return [f"{self.name}={word}" if word else f"{self.name} missing" for word in self.spellings]
        cycles = [f"{self.name} ({wave} of {PERIODS[p]})" for p in self.periods for wave in ("sin", "cos")]
        return [self.title, *cycles] + [f"{self.title} missing"] * self.had_missing

    def values(self, parsed: Parsed) -> np.ndarray:
        """`(rows,)`. A category is its place in `levels`, or `UNKNOWN`."""
        cells = parsed[self.name]
        if self.kind == "category":
            places = pc.index_in(cells.fill_null(""), pa.array(self.levels, pa.string()))
            return places.fill_null(UNKNOWN).to_numpy()
        return 24 * (cells - parsed[self.since]) if self.kind == "gap" else cells

    def is_missing(self, parsed: Parsed) -> np.ndarray:
        if self.kind == "category":
            return pc.is_null(parsed[self.name]).to_numpy()
        return np.isnan(self.values(parsed))

    def is_extreme(self, values: np.ndarray) -> np.ndarray:
        return (values < self.low) | (values > self.high)

    def flags(self, parsed: Parsed) -> dict[str, np.ndarray]:
        """For each way in which a value can lie outside what training showed, the rows where it does."""
        values, absent, title = self.values(parsed), self.is_missing(parsed), self.title
        if self.kind == "category":
            flags = {f"unseen category in {title}": (values == UNKNOWN) & ~absent}
        else:
            extreme, (below, above) = self.is_extreme(values), self.margins
            flags = {
                f"extreme {title}": extreme,
                f"{title} below training range": (values < self.least - below) & ~extreme,
                f"{title} above training range": (values > self.most + above) & ~extreme,
            }
        return flags if self.had_missing or self.kind == "gap" else flags | {f"missing {title}": absent}

    def features(self, values: np.ndarray) -> list[np.ndarray]:
        """The inputs made from a column that is not a category."""
        absent = np.isnan(values)
        values = np.where(absent, self.centre, values)
        features = [values - self.origin]
        for period in self.periods:
            angle = 2 * np.pi * (values % period) / period
            features += [np.sin(angle), np.cos(angle)]
        return [feature.astype(np.float32) for feature in features + [absent] * self.had_missing]
