"""Saying what was read, and deciding which rows cannot be used."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from gapa_lightning.datamodules.tables import cells
from gapa_lightning.datamodules.tables.columns import UNKNOWN, Column, Parsed
from gapa_lightning.datamodules.tables.encoding import Encoding
from gapa_lightning.datamodules.tables.files import Chunk
from gapa_lightning.datamodules.tables.options import listed, quoted, which_rows

SHOWN_COLUMNS = 60
# 2000 to 2035, as a spreadsheet counts days.
SERIAL_DAYS = (36526, 49310)
# A stand-in for "no value" fills this share of a column, and this many cells.
SENTINEL_SHARE, SENTINEL_CELLS = 0.005, 5


@dataclass(frozen=True)
class Screening:
    """Masks over a file's rows, with a sentence for each fault found."""

    odd_target: np.ndarray
    odd_input: np.ndarray
    warnings: list[str]

    def usable(self, split: str) -> np.ndarray:
        # Error bars must answer for strange inputs, so the test keeps those.
        return ~(self.odd_target | (self.odd_input & (split != "test")))


def screen(encoding: Encoding, chunk: Chunk, parsed: Parsed, keep_extremes: bool) -> Screening:
    odd_target, odd_input, warnings = np.zeros(len(chunk), bool), np.zeros(len(chunk), bool), []
    for column in encoding.targets + encoding.inputs:
        values, is_target = column.values(parsed), column in encoding.targets
        if column.kind == "category":
            if is_target and (odd := values == UNKNOWN).any():
                odd_target |= odd
                classes = listed(chunk.column(column.name).filter(odd).unique().to_pylist())
                warnings.append(
                    f"Set aside {which_rows(chunk.rows[odd])}: no training row has the class {classes}."
                )
        elif not keep_extremes and (odd := column.is_extreme(values)).any():
            (odd_target if is_target else odd_input)[odd] = True
            worst = np.flatnonzero(odd)[np.argsort(-np.abs(values[odd] - column.centre), kind="stable")]
            shown = ", ".join(f"row {chunk.rows[i]} ({shown_value(column, values[i])})" for i in worst[:5])
            more = f" and {len(worst) - 5:,} more" if len(worst) > 5 else ""
            effect = "neither fitted nor scored" if is_target else "not fitted"
            warnings.append(
                f"{quoted(column.title)} is extreme in {shown}{more}. Such rows are {effect}; if they are "
                "real, set `keep_extremes`."
            )
    return Screening(odd_target, odd_input, warnings)


def sentinel_hints(encoding: Encoding, parsed: Parsed) -> list[str]:
    """A line for each of the first few values that look like a stand-in for "no value"."""
    found: dict[float, dict[str, int]] = {}
    for column in encoding.targets + encoding.inputs:
        for value, count in _sentinels(parsed[column.name]) if column.kind == "number" else ():
            found.setdefault(value, {})[column.name] = count
    return [
        f"{value:.12g} fills {sum(counts.values()):,} cells of {listed(list(counts))}, far from all other "
        "values. If it stands for no value, add it to `missing`, which applies to every column."
        for value, counts in sorted(found.items(), key=lambda item: -sum(item[1].values()))[:3]
    ]


def _sentinels(values: np.ndarray) -> Iterator[tuple[float, int]]:
    """The lowest or highest value with its count, if it is frequent and a wide gap parts it from the rest."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) < 3:
        return
    for end, rest in ((0, distinct[1:]), (-1, distinct[:-1])):
        usual = max(2 * np.ptp(np.quantile(rest, [0.25, 0.75])), 5 * np.median(np.diff(rest)))
        frequent = counts[end] >= max(SENTINEL_CELLS, SENTINEL_SHARE * len(values))
        if frequent and abs(distinct[end] - rest[end]) > usual:
            yield float(distinct[end]), int(counts[end])


def shown_value(column: Column, value: float) -> str:
    if column.kind == "date":
        return str(np.datetime64(round(value * 86400), "s")).replace("T", " ").removesuffix(" 00:00:00")
    return f"{value:,.0f}" if 1e7 <= abs(value) < 1e16 else f"{value:,.7g}"


def describe_columns(encoding: Encoding, chunk: Chunk, parsed: Parsed) -> list[str]:
    """A line for each column. Of a very wide table, the unremarkable ones are only counted."""
    lines = [(c.title, "target, " + _target(c, chunk, parsed)) for c in encoding.targets]
    inputs = [(column.title, _input(column, parsed)) for column in encoding.inputs]
    plain = {line for line in inputs if line[1].startswith("number") and ";" not in line[1]}
    if len(inputs) > SHOWN_COLUMNS and plain:
        inputs = [line for line in inputs if line not in plain] + [(f"{len(plain):,} others", "numbers")]
    lines += inputs + [(name, f"left out: {reason}") for name, reason in encoding.dropped]
    names = [quoted(name)[1:-1] for name, _ in lines]
    width = max(map(len, names))
    return [f"{name:<{width}}  {text}" for name, (_, text) in zip(names, lines, strict=True)]


def _target(column: Column, chunk: Chunk, parsed: Parsed) -> str:
    if column.kind != "category":
        return _span(column, column.values(parsed))
    text = f"{column.common} classes: {listed(column.spellings, 10)}"
    written = cells.as_text(chunk.column(column.name)).filter(column.values(parsed) != UNKNOWN)
    if others := sorted(set(pc.utf8_trim_whitespace(written).unique().to_pylist()) - set(column.spellings)):
        text += f"; other spellings merged into these: {listed(others)}"
    return text


def _input(column: Column, parsed: Parsed) -> str:
    values, absent = column.values(parsed), column.is_missing(parsed)
    if column.kind == "category":
        text = f"{len(column.levels):,} categories: {listed(column.spellings, 3)}"
        counts = {
            "missing, as a category of their own": absent.sum(),
            "rows in rare categories, pooled": ((values >= column.common) & ~absent).sum(),
            "rows in categories that training lacks": ((values == UNKNOWN) & ~absent).sum(),
        }
        text += "; each spelling is a category of its own" * column.exact
        return text + "".join(f"; {count:,} {what}" for what, count in counts.items() if count)
    text, known = _span(column, values), values[~absent]
    text += f"; on the clock of {column.zone}" if column.zone else ""
    if absent.any():
        text += f"; {absent.sum():,} missing, filled with {shown_value(column, column.centre)}"
        text += "".join(f"; {marker:.12g} is taken for no value" for marker in column.markers)
    if (
        column.kind == "number"
        and not column.unit
        and len(known)
        and SERIAL_DAYS[0] <= known.min() <= known.max() <= SERIAL_DAYS[1]
    ):
        text += "; if these are a spreadsheet's serial dates, save them as dates to use weekday and season"
    return text


def _span(column: Column, values: np.ndarray) -> str:
    kind = "date" if column.kind == "date" else "number"
    if column.unit:
        kind = (
            "duration in seconds"
            if column.unit == cells.DURATION
            else f"number in {quoted(column.written_unit or column.unit)}"
        )
    if np.isnan(values).all():
        return kind
    return f"{kind}, {shown_value(column, np.nanmin(values))} to {shown_value(column, np.nanmax(values))}"
