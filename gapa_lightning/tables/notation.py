"""How one file writes its numbers and dates. Its own cells decide; where they cannot, the user does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from gapa_lightning.errors import GAPAError
from gapa_lightning.tables import cells
from gapa_lightning.tables.columns import Column, Parsed
from gapa_lightning.tables.files import Chunk, TableFile
from gapa_lightning.tables.options import quoted, which_rows

# For each kind of column: the option, and its values in the order of the two readings.
CHOICES: dict[str, tuple[str, tuple[Any, Any]]] = {
    "number": ("decimal", (".", ",")),
    "date": ("day_first", (True, False)),
}
# One slip of the keyboard must not decide how all the doubtful cells are read.
DOUBTFUL_PER_WITNESS = 20
LARGEST = float(np.finfo(np.float32).max)


class Notation:
    """Once settled, a choice holds for the rest of the file.

    Args:
        habits: How the training file was written, for a later file whose cells allow both readings.
    """

    def __init__(self, file: TableFile, missing: Sequence[str], habits: dict[str, Any] | None = None) -> None:
        self.file, self.missing, self.habits = file, missing, habits or {}
        self.settled = {option: getattr(file.options, option) for option, _ in CHOICES.values()}

    def read(self, chunk: Chunk, columns: Sequence[Column]) -> Parsed:
        parsed: Parsed = {
            column.name: cells.labels(chunk.column(column.name), self.missing)
            for column in columns
            if column.kind == "category"
        }
        for kind, (option, choices) in CHOICES.items():
            read = {c.name: self._readings(chunk, c) for c in columns if c.kind == kind}
            if self.settled[option] is None:
                self.settled[option] = self._settle(
                    kind, chunk, {name: pair for name, (pair, _) in read.items()}
                )
            chosen = int(self.settled[option] == choices[1])
            for name, (pair, absent) in read.items():
                if (stray := ~(np.abs(pair[chosen]) <= LARGEST) & ~absent).any():
                    raise self._stray_error(chunk, name, kind, stray, pair[1 - chosen])
                parsed[name] = pair[chosen]
        return parsed

    def _readings(self, chunk: Chunk, column: Column) -> tuple[cells.Readings, np.ndarray]:
        """The two readings, and where the cell is missing."""
        raw = chunk.column(column.name)
        if column.kind == "number" and cells.is_number_type(raw.type) and column.unit != "%":
            values = cells.stored_numbers(raw, self.missing)
        elif column.kind == "date" and cells.is_date_type(raw.type):
            values = cells.stored_days(raw)
        else:
            text = cells.cleaned(raw, self.missing)
            pair = cells.numbers(text, column.unit) if column.kind == "number" else cells.days(text)
            absent = pc.is_null(text).to_numpy()
            if column.kind == "number" and column.unit != "%":
                # A cell that is stored as a number says nothing of how its neighbours were typed.
                stored = np.where(absent, np.nan, chunk.stored_numbers(column.name))
                first, second = (np.where(np.isnan(stored), reading, stored) for reading in pair)
                pair = first, second
            return pair, absent
        return (values, values), np.isnan(values)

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
            return self.habits[option]
        doubt = "a decimal or a thousands mark. Set `decimal` to '.' or ','"
        if kind == "date":
            doubt = "the day or the month first. Set `day_first` to true or false"
        raise GAPAError(f"{self._place(chunk, name, index)}, which may have {doubt}.")

    def _place(self, chunk: Chunk, name: str, index: int) -> str:
        cell = quoted(chunk.column(name)[index].as_py())
        return f"In {self.file.name}, row {chunk.rows[index]} of the column {quoted(name)} holds {cell}"

    def _stray_error(
        self, chunk: Chunk, name: str, kind: str, stray: np.ndarray, other: np.ndarray
    ) -> GAPAError:
        index, option = int(stray.argmax()), CHOICES[kind][0]
        place = self._place(chunk, name, index)
        more = f" The same goes for {which_rows(chunk.rows[stray][1:])}." if stray.sum() > 1 else ""
        if abs(other[index]) <= LARGEST:
            return GAPAError(
                f"{place}, but the file is read with {option}={self.settled[option]!r}.{more} Write all its "
                f"{kind}s one way, or set `{option}`."
            )
        return GAPAError(
            f"{place}, which is not a {kind} like the column's others.{more} Correct the cell or remove its "
            "row. If it means that there is no value, list it in `missing`. If the column holds labels, "
            "name it in `categorical` or `ignore` when fitting."
        )
