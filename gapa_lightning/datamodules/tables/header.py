"""Finding the table among a file's first rows: its separator, its header and its columns."""

import csv
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gapa_lightning.datamodules.tables.options import TableOptions, name_key, quoted, which_rows
from gapa_lightning.datamodules.tables.problems import report

HEAD_ROWS, HEAD_CELLS = 200, 100_000
# The comma is last and so loses a tie, because it also appears in numbers and names.
SEPARATORS = "\t;|,"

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
        return cls(number, names, places, (len(cells), width), merits[index][0])

    def cells(self, cells: Sequence[Any], *, ragged: bool = False) -> Sequence[Any] | None:
        """A cell for each name. None for a row whose cells might belong to other columns than they seem."""
        if len(cells) == len(self.places) == self.places[-1] + 1:
            return cells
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
