"""One column's encoding."""

import math
from dataclasses import field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gapa_lightning.storage.records import Record

# By column name: float64 numbers or days with NaN where missing, or an Arrow array of labels.
Parsed = dict[str, Any]

UNKNOWN = -1
# The cycles of a date, by their length in days.
PERIODS = {365.2425: "year", 7.0: "week", 1.0: "day"}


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

    @property
    def title(self) -> str:
        return f"hours from {self.since} to {self.name}" if self.kind == "gap" else self.name

    @property
    def common(self) -> int:
        return len(self.spellings)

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

    def features(self, values: np.ndarray) -> list[np.ndarray]:
        """The inputs made from a column that is not a category."""
        absent = np.isnan(values)
        values = np.where(absent, self.centre, values)
        # Counted from 1970, float32 would round a date to minutes.
        features = [values - self.centre if self.kind == "date" else values]
        for period in self.periods:
            angle = 2 * np.pi * (values % period) / period
            features += [np.sin(angle), np.cos(angle)]
        return [feature.astype(np.float32) for feature in features + [absent] * self.had_missing]
