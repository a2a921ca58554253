"""Finding the table among a file's first rows: its separator, its header and its columns."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gapa_lightning.datamodules.tables.options import TableOptions, name_key, quoted, which_rows
from gapa_lightning.datamodules.tables.problems import report
from gapa_lightning.errors import GAPAError

HEAD_ROWS, HEAD_CELLS = 200, 100_000
# The comma is last and so loses a tie, because it also appears in numbers and names.
SEPARATORS = "\t;|,"
# What a column with no name is called here, and by pandas.
UNNAMED = r"column \d+|Unnamed: \d+|__index_level_\d+__"
TEXT_TYPES = (pa.string(), pa.large_string())

Row = tuple[int, Sequence[Any]]


def is_filled(cell: Any) -> bool:
    return cell is not None and (not isinstance(cell, str) or bool(cell.strip()))


def find_separator(lines: list[str], wanted: Sequence[str]) -> str:
    """The one that shows the wanted names, and then gives most rows the same width."""
    lines = lines[: _affordable([len(line) // 4 for line in lines])]

    def merit(separator: str) -> tuple[int, int, bool]:
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        widths = Counter(len(row) for row in rows if len(row) > 1)
        agreeing = max(widths.values(), default=0)
        return (
            max((_matches(row, wanted) for row in rows), default=0),
            agreeing,
            not agreeing and separator == ",",
        )

    return max(SEPARATORS, key=merit)


def _affordable(sizes: list[int]) -> int:
    """How many rows with so many cells to search, since a wide table's are costly."""
    return max(20, sum(total < HEAD_CELLS for total in itertools.accumulate(sizes)))


def _matches(cells: Sequence[Any], wanted: Sequence[str]) -> int:
    return len({name_key(str(cell)) for cell in cells if is_filled(cell)} & set(map(name_key, wanted)))


@dataclass(frozen=True)
class Header:
    """`places` are the positions in a row of the columns called `names`."""

    row: int
    names: list[str]
    places: list[int]
    # The header's length and the usual row's, which differ where only one ends in a separator.
    widths: tuple[int, int]
    matches: int
    # The rows above it, which a report repeats on each page.
    titles: frozenset[tuple[Any, ...]]

    @classmethod
    def find(cls, head: list[Row], wanted: Sequence[str]) -> "Header":
        """The first well-filled row with most of the wanted names. `head` holds no empty rows."""
        head = head[: _affordable([len(cells) for _, cells in head])]
        filled = [sum(map(is_filled, cells)) for _, cells in head]
        usual = sorted(filled)[len(filled) // 2]
        merits = [(_matches(row[1], wanted), 2 * n > usual) for row, n in zip(head, filled, strict=True)]
        index = merits.index(max(merits))
        number, cells = head[index]
        # A column with no name counts only if it has values, as a data frame's index does.
        columns = itertools.zip_longest(*(cells for _, cells in head[index:]))
        places = [place for place, column in enumerate(columns) if any(map(is_filled, column))]
        places = [place for place in places if place < len(cells)]
        names = [str(cells[p]).strip() if is_filled(cells[p]) else f"column {p + 1}" for p in places]
        width = Counter(len(cells) for _, cells in head[index:]).most_common(1)[0][0]
        titles = frozenset(tuple(cells) for _, cells in head[:index])
        return cls(number, names, places, (len(cells), width), merits[index][0], titles)

    def cells(self, cells: Sequence[Any], *, ragged: bool = False) -> Sequence[Any] | None:
        """A cell for each name. None for a row whose cells might belong to other columns than they seem."""
        if len(cells) == len(self.places) == self.places[-1] + 1:
            return cells
        if ragged:
            cells = [*cells, *[None] * (self.places[-1] + 1 - len(cells))]
        picked = [cells[place] for place in self.places if place < len(cells)]
        fits = (ragged or len(cells) in self.widths) and len(picked) == len(self.places)
        return picked if fits and sum(map(is_filled, cells)) <= sum(map(is_filled, picked)) else None

    def misfit(self, rows: list[Row], source: str) -> str:
        """What is wrong with rows that do not line up."""
        (number, cells), others = rows[0], np.array([number for number, _ in rows[1:]])
        start = quoted(" ".join(str(cell) for cell in cells if is_filled(cell)))
        more = f" The same goes for {which_rows(others)}." if len(others) else ""
        return (
            f"In {source}, row {number} ({start}) has {len(cells)} cells, which do not line up with the "
            f"{len(self.names)} columns of the header in row {self.row}.{more} Correct or remove the row, "
            "put quotes around cells that hold the separator, or set `separator`."
        )


def repeated_headers(cells: pa.Table, rows: np.ndarray, source: str) -> np.ndarray:
    """A mask of the rows that hold only the columns' names, as where several exports were joined."""
    found, fewest = np.ones(len(cells), bool), len(cells)
    columns = {name: cells[place] for place, name in enumerate(cells.column_names)}
    # A column with no name, such as an index, has nothing in those rows.
    columns = {name: column for name, column in columns.items() if not re.fullmatch(UNNAMED, name)}
    if len(columns) < 2 or any(column.type not in TEXT_TYPES for column in columns.values()):
        return ~found
    names = [name.strip().lower() for name in columns]
    for column in columns.values():
        named = pc.is_in(_plain(column), pa.array(names)).to_numpy()
        if not (found := found & named).any():
            return found
        fewest = min(fewest, int(named.sum()))
    # Categories may be spelt like the names, but then they also stand in other rows.
    if fewest > found.sum() or 2 * found.sum() > len(found):
        return np.zeros_like(found)
    words = np.stack([_plain(column.filter(found)).to_numpy() for column in columns.values()], 1)
    if (moved := (words != np.array(names, object)).any(1)).any():
        raise GAPAError(
            f"In {source}, row {rows[found][moved][0]} repeats the header with the columns in another order. "
            "Give all parts of the table one order."
        )
    return found


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.utf8_lower(pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null("")))


def check_distinct(names: Sequence[str], source: str, options: TableOptions) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (key := name_key(name)) in seen:
            text = (
                f"{source} has the columns {quoted(seen[key])} and {quoted(name)}, and names are matched "
                "without case, spaces and underscores. Rename one of them."
            )
            report(f"distinct {key}", text, options)
        seen[key] = name
