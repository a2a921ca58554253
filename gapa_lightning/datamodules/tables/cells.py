"""Reading a column of cells as labels or numbers. A cell that is not one gives null or NaN.

Numbers and dates have two readings, since 1,234 and 01/02/2024 mean different things in different places.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

Readings = tuple[np.ndarray, np.ndarray]
# What stands for no value: text matches a cell as it is written, and a number matches by value.
Markers = Sequence[str | float]

# The unit of a column such as "2h 50m", which is read in seconds. A written unit is never in upper case.
DURATION = "DURATION"

_SPACE = " \t\r\n\0"
_SECONDS_IN = {
    "y(?:ears?|rs?)": 31_556_952,
    "mo(?:nths?|s)?": 2_629_746,
    "w(?:eeks?|ks?)?": 604_800,
    "d(?:ays?)?": 86_400,
    "h(?:ours?|rs?)?": 3600,
    "m(?:inutes?|ins?)?": 60,
    "s(?:econds?|ecs?)?": 1,
}


def _in_seconds(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Durations as seconds, since two files may count them in different units. Other cells stay."""
    if not pa.types.is_duration(cells.type):
        return cells
    ticks = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}[cells.type.unit]
    return pc.divide(cells.cast(pa.int64()).cast(pa.float64(), safe=False), ticks)


def as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        if pa.types.is_timestamp(cells.type) or pa.types.is_time(cells.type):
            return pc.replace_substring_regex(cells.cast(pa.string()), r"\.0+($|[-+Z])", r"\1")
        return _in_seconds(cells).cast(pa.string())
    except pa.ArrowException:
        # Lists, structs, raw bytes and, in older versions of Arrow, a zone such as +05:30.
        return pa.chunked_array([[None if c is None else str(c) for c in cells.to_pylist()]], pa.string())


def normalised(cells: pa.ChunkedArray, form: str = "NFKD") -> pa.ChunkedArray:
    """Text without padding and, by default, without typographic forms."""
    text = as_text(cells)
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring(pc.utf8_normalize(text, form), "−", "-")
    return pc.utf8_trim(text, _SPACE)


def cleaned(cells: pa.ChunkedArray, missing: Markers) -> pa.ChunkedArray:
    """Normalised lower-case text, and null where the cell is missing."""
    text = pc.utf8_lower(normalised(cells))
    words = [marker for marker in missing if isinstance(marker, str)]
    words = cleaned(pa.chunked_array([words]), ()).to_pylist() if words else []
    text = pc.if_else(pc.is_in(text, pa.array(["", *words])), None, text)
    if not (values := marker_values(missing)):
        return text
    # A cell such as 9,999 waits until the file's decimal mark is known.
    first, second = numbers(text)
    return pc.if_else(
        np.isin(np.fmin(first, second), values) & np.isin(np.fmax(first, second), values), None, text
    )


def by_value(missing: Sequence[str]) -> Markers:
    """The same markers, and the value of each that is a number."""
    point, comma = numbers(cleaned(pa.chunked_array([list(missing)], pa.string()), ()))
    values = np.where(np.isnan(point), comma, point)
    return [*missing, *values[~np.isnan(values)].tolist()]


def marker_values(missing: Markers) -> list[float]:
    return [marker for marker in missing if not isinstance(marker, str)]


def labels(cells: pa.ChunkedArray, missing: Markers, *, exact: bool = False) -> pa.ChunkedArray:
    """What tells categories apart. `exact` labels differ if they look different, and only "" is missing."""
    if exact:
        text = pc.replace_substring_regex(normalised(cells, "NFD"), r"\s+", " ")
        return pc.if_else(pc.equal(text, ""), None, text)
    # Spreadsheets turn the code 007 into 7, and data frames into 7.0.
    text = pc.replace_substring_regex(cleaned(cells, missing), r"\s+", " ")
    return pc.replace_substring_regex(text, r"^0*(\d+)(?:[.,]0+)?$|^(.+)\.$", r"\1\2")


def is_number_type(kind: pa.DataType) -> bool:
    types = pa.types
    return (
        types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind) or types.is_duration(kind)
    )


def stored_numbers(cells: pa.ChunkedArray, missing: Markers) -> np.ndarray:
    """The values of a column that the file itself types as numbers."""
    values = _in_seconds(cells).cast(pa.float64(), safe=False).to_numpy()
    markers = [float(marker) for marker in missing if re.fullmatch(r"-?(\d+\.?\d*|inf)", str(marker))]
    precision = np.float32 if pa.types.is_float32(cells.type) else np.float64
    markers += np.array(marker_values(missing), precision).tolist()
    return np.where(np.isin(values, markers), np.nan, values)


def is_missing(cells: pa.ChunkedArray, missing: Markers) -> np.ndarray:
    if is_number_type(cells.type):
        return np.isnan(stored_numbers(cells, missing))
    return pc.is_null(cleaned(cells, missing)).to_numpy()


def unit_counts(text: pa.ChunkedArray) -> pd.Series:
    """How many cells have each currency sign or unit beside a number, the most frequent first."""
    number = r"[-+]?\d[\d.,' ]*"
    found = pc.extract_regex(
        text, rf"^(?:-?(?P<sign>[$€£¥₹]) ?{number}|{number}(?P<unit>[^-+\d.,:][^\d]*[23]?))$"
    )
    units = pc.binary_join_element_wise(pc.struct_field(found, "sign"), pc.struct_field(found, "unit"), "")
    counts = pc.utf8_trim_whitespace(units).to_pandas().value_counts()
    # The 2 of "m2" is no unit by itself.
    return counts.drop(["", "2", "3"], errors="ignore")


def numbers(text: pa.ChunkedArray, unit: str = "") -> Readings:
    """With a decimal point, and with a decimal comma."""
    if unit == DURATION:
        return _durations(text)
    if unit == "%":
        # A bare 0.45 may be 45% or 0.45%.
        text = pc.if_else(pc.ends_with(text, "%"), text, None)
    if unit:
        text = pc.replace_substring_regex(text, rf"^(-?)\Q{unit}\E ?| ?\Q{unit}\E$", r"\1")
    point = _numbers(text, ".", ",")
    marked = any(pc.any(pc.match_substring(text, mark)).as_py() for mark in ".,")
    return point, _numbers(text, ",", ".") if marked else point


def _numbers(text: pa.ChunkedArray, mark: str, group: str) -> np.ndarray:
    # The second grouping is India's: 12,34,567.
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"
    pattern = rf"^[-+]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?$"
    text = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
    text = pc.replace_substring_regex(text, f"[{group} '+]", "")
    return pc.replace_substring(text, mark, ".").cast(pa.float64()).to_numpy()


def _durations(text: pa.ChunkedArray) -> Readings:
    """Amounts of time from the largest unit to the smallest, and then perhaps hours:minutes:seconds."""
    parts = [rf"(?:(?P<p{i}>\d[\d.,]*) ?{unit}\.?,? ?(?:and )?)?" for i, unit in enumerate(_SECONDS_IN)]
    clock = r"(?:(?P<h>\d+):(?P<m>\d\d):(?P<s>\d\d(?:[.,]\d+)?))?"
    distinct = pa.chunked_array([text.drop_null().unique()])
    found = pc.extract_regex(distinct, rf"^(?:0|{''.join(parts)}{clock})$")
    seconds = np.zeros((2, len(distinct)))
    for place, size in enumerate([*_SECONDS_IN.values(), 3600, 60, 1]):
        amounts = pc.replace_substring_regex(pc.struct_field(found, place), "^$", "0")
        seconds += size * np.array(numbers(amounts))
    places = pc.index_in(text, distinct).fill_null(-1).to_numpy()
    first, second = (np.append(reading, np.nan)[places] for reading in seconds)
    return first, second


def fits(readings: Readings) -> np.ndarray:
    return ~(np.isnan(readings[0]) & np.isnan(readings[1]))
