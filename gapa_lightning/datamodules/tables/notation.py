"""How one file writes its numbers and dates. Its own cells decide; where they cannot, the user does."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gapa_lightning.datamodules.tables import cells, dates, kinds, spellings
from gapa_lightning.datamodules.tables.columns import Column, Parsed
from gapa_lightning.datamodules.tables.files import Chunk, TableFile
from gapa_lightning.datamodules.tables.options import has_role, listed, quoted, which_rows
from gapa_lightning.datamodules.tables.problems import TableError, TableProblem

# For each kind of column: the option, and its values in the order of the two readings.
CHOICES: dict[str, tuple[str, tuple[Any, Any]]] = {
    "number": ("decimal", (".", ",")),
    "date": ("day_first", (True, False)),
}
# One slip of the keyboard must not decide how all the doubtful cells are read.
DOUBTFUL_PER_WITNESS = 20
# More different stray cells than this are not ways to write "no value".
MOST_MARKERS = 10
# A negative amount, or else a grade or a footnote. It must not be offered as a marker for no value.
ACCOUNTING = r"\(\D?\d[\d.,' ]*\)|\D?\d[\d.,' ]*-"
LARGEST = float(np.finfo(np.float32).max)


class Notation:
    """Once settled, a choice holds for the rest of the file.

    Args:
        habits: How the training file was written, for a later file whose cells allow both readings.

    Attributes:
        flags: In the last chunk, the rows that are right only if the file shares those habits.
    """

    def __init__(self, file: TableFile, missing: cells.Markers, habits: dict[str, Any] | None = None) -> None:
        self.file, self.missing, self.habits = file, missing, habits or {}
        self.problems: list[TableProblem] = []
        self.flags: dict[str, np.ndarray] = {}
        self._assumed: set[str] = set()
        self.settled = {option: getattr(file.options, option) for option, _ in CHOICES.values()}

    def read(self, chunk: Chunk, columns: Sequence[Column]) -> Parsed:
        parsed: Parsed = {
            column.name: cells.labels(chunk.column(column.name), self.missing, exact=column.exact)
            for column in columns
            if column.kind == "category"
        }
        for kind, (option, choices) in CHOICES.items():
            read = [(column, *self._readings(chunk, column)) for column in columns if column.kind == kind]
            if self.settled[option] is None:
                self.settled[option] = self._settle(kind, chunk, {c.name: pair for c, pair, _ in read})
            chosen = int(self.settled[option] == choices[1])
            for column, pair, absent in read:
                values, other = pair[chosen], pair[1 - chosen]
                markers = [*column.markers, *cells.marker_values(self.missing)] if kind == "number" else []
                marked = np.isin(values, markers)
                if (stray := ~(np.abs(values) <= LARGEST) & ~absent & ~marked).any():
                    self.problems.append(self._strays(chunk, column, stray, other))
                if option in self._assumed:
                    self.flags[f"ambiguous {kind} in {column.name}"] = np.abs(values - other) > 0
                parsed[column.name] = np.where(marked, np.nan, values) if markers else values
        if self.problems:
            raise TableError(self.problems, self.file.options)
        return parsed

    def _readings(self, chunk: Chunk, column: Column) -> tuple[cells.Readings, np.ndarray]:
        """The two readings, and where the cell is missing."""
        raw = chunk.column(column.name)
        if column.kind == "date":
            return self._dates(chunk, column)
        # A bare number has no clear size in a column of percentages or durations.
        takes_bare = column.unit not in ("%", cells.DURATION)
        if (takes_bare and cells.is_number_type(raw.type)) or (
            column.unit == cells.DURATION and pa.types.is_duration(raw.type)
        ):
            values = cells.stored_numbers(raw, self.missing)
            return (values, values), np.isnan(values)
        text = cells.cleaned(raw, self.missing)
        first, second = cells.numbers(text, column.unit)
        absent = pc.is_null(text).to_numpy()
        if column.written_unit:
            self._check_unit(chunk, column, absent)
        if takes_bare:
            # A cell that is stored as a number says nothing of how its neighbours were typed.
            stored = np.where(absent, np.nan, chunk.stored_numbers(column.name))
            first, second = (np.where(np.isnan(stored), reading, stored) for reading in (first, second))
        return (first, second), absent

    def _check_unit(self, chunk: Chunk, column: Column, absent: np.ndarray) -> None:
        found = spellings.unit_spellings(chunk.column(column.name), column.unit)
        found = found[~absent[found.index]].drop_duplicates()
        if others := [
            row for row, unit in found.items() if not spellings.same_size(unit, column.written_unit)
        ]:
            cause = f"but the column's unit is {quoted(column.written_unit)}, and case changes its size"
            self._refuse(chunk, column, others[0], f"{cause}. Convert the cells to that unit")

    def _dates(self, chunk: Chunk, column: Column) -> tuple[cells.Readings, np.ndarray]:
        raw = chunk.column(column.name)
        if dates.is_date_type(raw.type):
            days, zone = dates.stored_days(raw), dates.zone_of(raw)
            days = dates.on_clock(days, column.zone or zone) if zone else days
            pair, absent = [days, days], np.isnan(days)
            zoned = ~absent & bool(zone)
        else:
            text, ahead = cells.cleaned(raw, self.missing), dates.offsets(raw) / 86400
            pair, absent = list(dates.written_days(text, column.century)), pc.is_null(text).to_numpy()
            if (zoned := ~np.isnan(ahead)).any() and column.zone:
                pair = [np.where(zoned, dates.on_clock(days - ahead, column.zone), days) for days in pair]
        if zoned.any() and column.zone == "" and column.has_times:
            cause = "which names a time zone, but the training file's times named none"
            remedy = "Convert them to that file's clock, and leave the zone out"
            self._refuse(chunk, column, int(zoned.argmax()), f"{cause}. {remedy}")
        return (pair[0], pair[1]), absent

    def _refuse(self, chunk: Chunk, column: Column, index: Any, text: str) -> None:
        self.problems.append(self._or_ignore(column, f"{self._place(chunk, column.name, index)}, {text}"))

    def _or_ignore(self, column: Column, text: str) -> TableProblem:
        if self._is_free(column):
            return TableProblem(f"{text}, or name the column in `ignore`.", {"ignore": [column.name]})
        return TableProblem(f"{text}.")

    def _is_free(self, column: Column) -> bool:
        """A column's role can change only while its encoding is being learnt."""
        return not self.habits and not has_role(column.name, self.file.options.targets)

    def _settle(self, kind: str, chunk: Chunk, readings: dict[str, cells.Readings]) -> Any:
        """The option's value, or None while it makes no difference."""
        option, choices = CHOICES[kind]
        witnesses, doubtful, example = np.zeros(2, int), 0, None
        for name, (first, second) in readings.items():
            fits = ~np.isnan(first), ~np.isnan(second)
            witnesses += [(fits[0] & ~fits[1]).sum(), (fits[1] & ~fits[0]).sum()]
            if (both := fits[0] & fits[1] & (first != second)).any():
                doubtful, example = doubtful + int(both.sum()), example or (name, int(both.argmax()))
        if witnesses.any() and witnesses.max() * DOUBTFUL_PER_WITNESS >= doubtful:
            return choices[witnesses.argmax()]
        if example is None:
            return None
        name, index = example
        cell = chunk.column(name)[index].as_py()
        if kind == "number" and self.file.separator == "," and "." in cell and not witnesses[1]:
            return "."
        alike = kind == "date" or self.habits.get("separator") == self.file.separator
        if alike and self.habits.get(option) is not None and not witnesses.any():
            self.file.notes.append(
                f"{quoted(cell)} is read as in training, with {option}={self.habits[option]!r}."
            )
            self._assumed.add(option)
            return self.habits[option]
        doubt = "a decimal or a thousands mark. Set `decimal` to '.' or ','"
        if kind == "date":
            doubt = "the day or the month first. Set `day_first` to true or false"
        # A comma is the decimal mark wherever it is not the separator.
        likely = choices[int(kind == "number" and "," in cell and self.file.separator != ",")]
        likely = choices[witnesses.argmax()] if kind == "date" else likely
        self.problems.append(
            TableProblem(f"{self._place(chunk, name, index)}, which may have {doubt}.", {option: likely})
        )
        return likely

    def _place(self, chunk: Chunk, name: str, index: int) -> str:
        cell = quoted(chunk.column(name)[index].as_py())
        return f"In {self.file.name}, row {chunk.rows[index]} of the column {quoted(name)} holds {cell}"

    def _strays(self, chunk: Chunk, column: Column, stray: np.ndarray, other: np.ndarray) -> TableProblem:
        name, kind, index, is_free = column.name, column.kind, int(stray.argmax()), self._is_free(column)
        place, text = self._place(chunk, name, index), cells.cleaned(chunk.column(name), self.missing)
        more = f" The same goes for {which_rows(chunk.rows[stray][1:])}." if stray.sum() > 1 else ""
        if abs(other[index]) <= LARGEST:
            option = CHOICES[kind][0]
            cause = f"{place}, but the file is read with {option}={self.settled[option]!r}.{more}"
            return self._or_ignore(column, f"{cause} Write all its {kind}s one way, or set `{option}`")
        if kind == "date" and cells.fits(dates.written_days(text[index : index + 1]))[0]:
            cause = f"{place}, and the column's years do not tell its century.{more}"
            return self._or_ignore(column, f"{cause} Write the years with four digits")
        if kind == "number" and re.fullmatch(ACCOUNTING, text[index].as_py() or ""):
            return TableProblem(
                f"{place}, which may be negative.{more} Write a minus sign before such numbers."
            )
        words = text.filter(stray)
        have_units = kind == "number" and 2 * cells.unit_counts(words).sum() >= len(words)
        if have_units and (units := kinds.mixed_units(text)):
            cause = f"{place}, and the column mixes units: it has {units}. Convert them to one unit"
        else:
            cause = f"{place}, which is not a {kind} like the column's others.{more} Correct such cells"
            # `missing` applies to every column, so a number in it would blank real values elsewhere.
            are_words = not (np.abs([other[stray], *cells.numbers(words)]) <= LARGEST).any()
            if are_words and len(words.unique()) <= MOST_MARKERS:
                written = cells.as_text(chunk.column(name)).filter(stray)
                markers = pc.utf8_trim_whitespace(written).unique().to_pylist()
                labels = " If it holds labels, name the column in `categorical`." * is_free
                return TableProblem(
                    f"{cause}, or list {listed(markers)} in `missing` to read that as no value.{labels}",
                    {"missing": markers},
                )
        if is_free and kinds.has_few_labels(text):
            return TableProblem(f"{cause}, or name the column in `categorical`.", {"categorical": [name]})
        return self._or_ignore(column, cause)
