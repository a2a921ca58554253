"""The sheet of an xlsx workbook that holds the table."""

import itertools
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gapa_lightning.datamodules.tables.header import HEAD_ROWS, Header, Row, is_filled
from gapa_lightning.datamodules.tables.options import TableOptions, listed, name_key
from gapa_lightning.datamodules.tables.problems import TableError, TableProblem
from gapa_lightning.errors import GAPAError

MAX_BYTES = 4 * 2**30


def read_sheet(path: Path, options: TableOptions, wanted: Sequence[str], notes: list[str]) -> list[Row]:
    """The rows that are not empty, of the named sheet or of the one with most of the wanted columns."""
    # Only those who bring a workbook wait for this import.
    import openpyxl

    named = options.sheet
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_BYTES:
            raise GAPAError(f"{path} unpacks to over {MAX_BYTES >> 30} GiB. Save it as CSV.")
    with path.open("rb") as stream:
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if named is not None and named not in sheets:
            raise GAPAError(
                f"{path} has no sheet {named!r}. Set `sheet` to one of {listed(list(sheets), 20)}."
            )
        titles = sheets if named is None else [named]
        heads = {title: list(itertools.islice(_rows(sheets[title]), HEAD_ROWS)) for title in titles}
        headers = {title: Header.find(head, wanted) for title, head in heads.items() if head}
        if not headers:
            return []
        title = max(headers, key=lambda title: (headers[title].matches, len(headers[title].names)))
        rivals = [other for other, header in headers.items() if header.matches == headers[title].matches]
        if len(rivals) > 1 and headers[title].matches:
            text = f"In {path}, the sheets {listed(rivals)} all have the columns. Set `sheet`."
            raise TableError([TableProblem(text, {"sheet": title})], options)
        if len(sheets) > 1:
            notes.append(f"The table is on the sheet {title!r}.")
        written = openpyxl.load_workbook(stream, read_only=True)[title]
        _check_computed(sheets[title], written, headers[title], path, options, wanted)
        return list(_rows(sheets[title]))


def _check_computed(
    values: Any, written: Any, header: Header, path: Path, options: TableOptions, wanted: Sequence[str]
) -> None:
    """A program that writes formulas need not save their values, and those cells would seem to be empty."""
    written.reset_dimensions()
    # A new fit wants only the targets by name, and uses all other columns too.
    used = header.names if wanted == options.targets else wanted
    keys = set(map(name_key, used)) - set(map(name_key, options.ignore))
    places = {
        place for place, name in zip(header.places, header.names, strict=True) if name_key(name) in keys
    }
    for row, formulas in itertools.islice(zip(values.rows, written.rows, strict=False), HEAD_ROWS):
        for place, (cell, formula) in enumerate(zip(row, formulas, strict=False)):
            if place in places and formula.data_type == "f" and (cell.value, cell.data_type) == (None, "n"):
                raise GAPAError(
                    f"In {path}, the cell {formula.coordinate} holds a formula that was never computed. Open "
                    "the workbook in a spreadsheet program, and save it."
                )


def _rows(sheet: Any) -> Iterator[Row]:
    # Some programs record a wrong size, at which openpyxl would stop.
    sheet.reset_dimensions()
    return (row for row in enumerate(sheet.iter_rows(values_only=True), 1) if any(map(is_filled, row[1])))
