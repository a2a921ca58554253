"""Cells as days since 1970: in which century a two-digit year lies, and on which clock a time is read."""

from collections.abc import Sequence
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gapa_lightning.datamodules.tables.cells import Readings, as_text

# The first of the hundred years that two digits stand for in C, in pandas and in our earlier releases.
USUAL_FIRST_YEAR = 1969
# Years that span more leave too little room, either side, to tell the century of a later date.
LONGEST_SPAN = 80
# With nothing else to go by, a column's middle lies within fifty years of this long ago.
USUAL_AGE = 40

_TIME = r"(?P<time>\d{1,2}:\d\d(?::\d\d)?)(?:[.,]\d+)? ?(?P<half>[ap]m)?"
_STAMP = rf"^(?P<day>[^:]*?)(?:(?:^|t|,? +){_TIME} ?(?:z|utc|[-+][\d:]+)?)?$"
_ZONE = r"(?i):\d\d(?:[.,]\d+)? ?(?:[ap]m)? ?(?:z|utc|(?P<sign>[-+])(?P<h>\d\d?):?(?P<m>\d\d)?)\s*$"
_PLAIN_DAYS = ("%Y %m %d", "%Y %m", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%b %Y", "%B %Y")
_TIMES = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p")
_SHORT_YEAR = r"^((?:\d\d? \w+|[a-z]+ \d\d?) )(\d\d)$"


def is_date_type(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def written_days(text: pa.ChunkedArray, first_year: int | None = USUAL_FIRST_YEAR) -> Readings:
    """As the clock shows them, with the day first and with the month first. A time alone falls on day 0.

    A two-digit year is one of the hundred from `first_year` on. Without that, it is not read.
    """
    parts = pc.extract_regex(text, _STAMP)
    day, time, half = (pc.struct_field(parts, name) for name in ("day", "time", "half"))
    # Dates and times repeat far more than their pairs do, so each is parsed once.
    day_codes, day_names = pd.factorize(day.to_pandas())
    time_codes, time_names = pd.factorize(pc.binary_join_element_wise(time, half, "").to_pandas())
    seconds = (_seconds(time_names, _TIMES) % 86400)[time_codes]
    words = day_names.str.replace(r"[-/., ]+", " ", regex=True)
    if first_year is not None:
        words = words.str.replace(
            _SHORT_YEAR,
            lambda found: f"{found[1]}{first_year + (int(found[2]) - first_year) % 100}",
            regex=True,
        )
    first, second = (
        (_seconds(words, (*_PLAIN_DAYS, f"{order} %Y"))[day_codes] + seconds) / 86400
        for order in ("%d %m", "%m %d")
    )
    return first, second


def _seconds(names: pd.Index, formats: Sequence[str]) -> np.ndarray:
    """By the first format that fits. A last NaN serves the code -1, which stands for a missing cell."""
    seconds = np.where(names == "", 0.0, np.nan)
    # Other text is slow to fail, and pandas reads "now" as the present moment whatever the format.
    readable = np.asarray(names.str.fullmatch(r"\w+[ :][\w :]*\d\w*"))
    for form in formats:
        if (left := np.isnan(seconds) & readable).any():
            seconds[left] = _since_1970(pd.to_datetime(names[left], format=form, errors="coerce"))
    return np.append(seconds, np.nan)


def _since_1970(stamps: pd.DatetimeIndex) -> np.ndarray:
    return (stamps.as_unit("s") - pd.Timestamp(0).as_unit("s")).total_seconds().to_numpy()


def stored_days(cells: pa.ChunkedArray) -> np.ndarray:
    """To the second, as text gives them. Those with a zone are in UTC."""
    seconds = cells.cast(pa.timestamp("s"), safe=False).cast(pa.int64())
    return seconds.cast(pa.float64()).to_numpy() / 86400


def first_year(text: pa.ChunkedArray) -> int | None:
    """The first of the hundred years that lie around a column's dates. None if the column cannot tell."""
    whole, every = (np.fmin(*written_days(text, first)) for first in (None, USUAL_FIRST_YEAR))
    whole, every = (_years(days[~np.isnan(days)]) for days in (whole, every))
    if not len(every):
        return None
    span, middle = np.ptp(every), (every.min() + every.max()) / 2
    if len(whole) < len(every):
        # Two digits go round in a circle, which is cut where the column leaves clearly the widest gap.
        marks = np.unique(every % 100)
        gaps = np.diff(marks, append=marks[0] + 100)
        if 2 * np.sort(gaps)[:-1].max(initial=0) > gaps.max():
            return None
        span = 100 - gaps.max()
        middle = marks[gaps.argmax()] - span / 2
        anchor = np.median(whole) if len(whole) else date.today().year - USUAL_AGE
        middle += 100 * round((anchor - middle) / 100)
    return int(middle) - 49 if span <= LONGEST_SPAN else None


def _years(days: np.ndarray) -> np.ndarray:
    return 1970 + np.floor(days).astype("datetime64[D]").astype("datetime64[Y]").astype(int)


def offsets(cells: pa.ChunkedArray) -> np.ndarray:
    """The seconds by which each written time is ahead of UTC. NaN where it names no zone."""
    text = as_text(cells)
    if not pc.any(pc.match_substring_regex(text, _ZONE)).as_py():
        return np.full(len(text), np.nan)
    parts = pc.extract_regex(text, _ZONE)
    hours, minutes = (
        pc.utf8_lpad(pc.struct_field(parts, name), 1, "0").cast(pa.float64()).to_numpy() for name in "hm"
    )
    behind = pc.equal(pc.struct_field(parts, "sign"), "-").fill_null(False).to_numpy()
    return np.where(behind, -60, 60) * (60 * hours + minutes)


def zone_of(cells: pa.ChunkedArray) -> str:
    """A column's own zone, or its most frequent offset, such as "-08:00". Empty if it names none."""
    if is_date_type(cells.type):
        return getattr(cells.type, "tz", None) or ""
    if (usual := pd.Series(offsets(cells)).mode()).empty:
        return ""
    hours, minutes = divmod(abs(int(usual[0])) // 60, 60)
    return f"{'-' if usual[0] < 0 else '+'}{hours:02}:{minutes:02}"


def on_clock(utc: np.ndarray, zone: str) -> np.ndarray:
    """Days in UTC, as the clock of `zone` shows them."""
    stamps = pd.DatetimeIndex(np.round(86400 * utc).astype("datetime64[s]"), tz="UTC")
    return _since_1970(stamps.tz_convert(zone).tz_localize(None)) / 86400
