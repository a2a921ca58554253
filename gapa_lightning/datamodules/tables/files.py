"""The cells of a text, Parquet or xlsx file or of a DataFrame, a chunk of rows at a time."""

import csv
import io
import itertools
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from gapa_lightning.datamodules.tables.columns import Column
from gapa_lightning.datamodules.tables.frames import FrameSource, typed
from gapa_lightning.datamodules.tables.header import (
    HEAD_ROWS,
    Header,
    Row,
    check_distinct,
    find_separator,
    repeated_headers,
)
from gapa_lightning.datamodules.tables.options import (
    TableOptions,
    absent_columns,
    has_role,
    name_key,
    which_rows,
)
from gapa_lightning.datamodules.tables.problems import TableError, TableProblem, report
from gapa_lightning.datamodules.tables.workbook import read_sheet
from gapa_lightning.errors import GAPAError

TableSource = str | FrameSource

CHUNK_CELLS = 2**18
MAX_CELLS = 500_000_000
MAX_COLUMNS = 16_384
UNREADABLE = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".zip", ".feather", ".pkl")


@dataclass(frozen=True)
class Chunk:
    """Cells as the file has them, and their rows' numbers as a spreadsheet shows them, or as `iloc` does."""

    cells: pa.Table
    rows: np.ndarray
    # In a workbook's or a DataFrame's columns of mixed types, the cells that are stored as numbers.
    numbers: pa.Table | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | np.ndarray) -> "Chunk":
        """A slice or a mask."""
        cells, numbers = (
            table if table is None else table[rows] if isinstance(rows, slice) else table.filter(rows)
            for table in (self.cells, self.numbers)
        )
        return Chunk(cells, self.rows[rows], numbers)

    def stored_numbers(self, name: str) -> np.ndarray:
        if self.numbers is None:
            return np.full(len(self), np.nan)
        return self.numbers.column(self._places[name_key(name)]).cast(pa.float64()).to_numpy()

    def column(self, name: str) -> pa.ChunkedArray:
        return self.cells.column(self._places[name_key(name)])

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name_key(name): place for place, name in enumerate(self.cells.column_names)}


class TableFile:
    """`wanted` are column names, by which the header, the separator and the sheet are recognised."""

    def __init__(self, source: TableSource, options: TableOptions, wanted: Sequence[str]) -> None:
        self.source, self.name = source, str(source)
        self.path = Path(self.name).expanduser()
        self.options, self.wanted = options, wanted
        self.separator: str | None = None
        self.notes: list[str] = []
        if isinstance(source, str) and not self.path.exists():
            raise GAPAError(f"There is no file at {source}. Check the path.")
        if self.path.suffix.lower() in UNREADABLE:
            raise GAPAError(
                f"{source} is in a format that is not read. Save it as CSV, TSV, Parquet or xlsx."
            )

    def whole(self) -> Chunk:
        chunks = list(self.chunks(MAX_CELLS))
        if len(chunks) == 1:
            return chunks[0]
        rows = np.concatenate([chunk.rows for chunk in chunks])
        return Chunk(pa.concat_tables(chunk.cells for chunk in chunks), rows)

    def chunks(self, most_cells: float = float("inf")) -> Iterator[Chunk]:
        self._most_cells, count = most_cells, 0
        try:
            for chunk in self._read():
                if count == 0:
                    check_distinct(chunk.cells.column_names, self.name, self.options)
                # A DataFrame to predict keeps all its rows, so that results line up with its index.
                if isinstance(self.source, str) or most_cells == MAX_CELLS:
                    chunk = self._without_headers(chunk)
                count += len(chunk)
                self._check_size(count, chunk.cells.num_columns)
                if len(chunk):
                    yield chunk
        except UnicodeError as error:
            text = (
                f"{self.name} is not {self.options.encoding or 'UTF-8'} text. Save it as UTF-8, or set "
                "`encoding`: cp1252 for Western Windows, utf-16 for Excel's Unicode text."
            )
            likely = "utf-16" if b"\0" in getattr(error, "object", b"") else "cp1252"
            settings = {} if self.options.encoding else {"encoding": likely}
            raise TableError([TableProblem(text, settings)], self.options) from error
        except csv.Error as error:
            raise self._split_error("one of the first rows", error) from error
        except (OSError, pa.ArrowException) as error:
            cause = " ".join(str(error).split())
            raise GAPAError(f"{self.name} cannot be read ({cause}). Save or copy it again.") from error
        if count == 0:
            raise GAPAError(f"{self.name} is empty: it has no rows of data. Export the table again.")

    def _read(self) -> Iterator[Chunk]:
        if isinstance(self.source, FrameSource):
            cells, numbers = self.source.cells()
            yield Chunk(cells, np.arange(len(cells)), numbers)
        elif self.path.is_dir():
            yield from self._parquet_folder()
        elif self.path.stat().st_size:
            readers = {".parquet": self._parquet, ".pq": self._parquet, ".xlsx": self._xlsx}
            yield from (readers | {".xlsm": self._xlsx}).get(self.path.suffix.lower(), self._text)()

    def _without_headers(self, chunk: Chunk) -> Chunk:
        repeated = repeated_headers(chunk.cells, chunk.rows, self.name)
        if not repeated.any():
            return chunk
        self.notes.append(f"Dropped {which_rows(chunk.rows[repeated])}: the header is repeated.")
        return chunk[~repeated]

    def present(self, chunk: Chunk, columns: Sequence[Column]) -> list[Column]:
        """Those of a model's columns that the file has. It is a problem if that is not all."""
        names = chunk.cells.column_names
        if absent := absent_columns(list(dict.fromkeys(c.name for c in columns)), names, self.name):
            report("present", f"{absent} The model needs it: add or rename it.", self.options)
            return [column for column in columns if has_role(column.name, names)]
        return list(columns)

    def _check_size(self, rows: float, columns: int) -> None:
        if columns > MAX_COLUMNS:
            raise GAPAError(
                f"{self.name} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Keep fewer."
            )
        if rows * columns > self._most_cells:
            raise GAPAError(
                f"{self.name} has about {rows:,.0f} rows of {columns:,} columns, and the limit for fitting "
                f"and testing is {self._most_cells:,} cells. Use a sample of its rows."
            )

    def _parquet(self) -> Iterator[Chunk]:
        with pyarrow.parquet.ParquetFile(
            self.path, pre_buffer=False, page_checksum_verification=True
        ) as file:
            columns = len(file.schema_arrow)
            self._check_size(file.metadata.num_rows, columns)
            yield from _numbered(file.iter_batches(_chunk_rows(columns)))

    def _parquet_folder(self) -> Iterator[Chunk]:
        try:
            parts = pyarrow.dataset.dataset(self.path, format="parquet", partitioning="hive")
        except pa.ArrowInvalid as error:
            raise GAPAError(
                f"{self.name} is a folder, and holds other files than a Parquet table's parts. Name one file."
            ) from error
        self._check_size(parts.count_rows(), len(parts.schema))
        size = _chunk_rows(len(parts.schema))
        yield from _numbered(parts.to_batches(batch_size=size, batch_readahead=1, fragment_readahead=1))

    def _text(self) -> Iterator[Chunk]:
        encoding = self.options.encoding or "utf-8-sig"
        try:
            stream = io.TextIOWrapper(pa.input_stream(self.path), encoding, newline="")
        except LookupError as error:
            raise GAPAError(
                f"There is no encoding {encoding!r}. Set `encoding` to one like cp1252."
            ) from error
        with stream:
            lines = list(itertools.islice(stream, HEAD_ROWS))
            self.separator = self.options.separator or find_separator(lines, self.wanted)
            # Files that were joined end to end keep their byte-order marks.
            unmarked = (line.removeprefix("\ufeff") for line in itertools.chain(lines, stream))
            rows = self._records(unmarked, self.separator)
            if not (head := list(itertools.islice(rows, HEAD_ROWS))):
                return
            header = self._header(head)
            if len(head) == HEAD_ROWS:
                # Later rows may be longer than the first, so the estimate is halved before it refuses.
                row_bytes = sum(len(cell) + 1 for _, cells in head for cell in cells) / len(head)
                self._check_size(self.path.stat().st_size / row_bytes / 2, len(header.names))
            rows = itertools.chain((row for row in head if row[0] > header.row), rows)
            while block := list(itertools.islice(rows, _chunk_rows(len(header.names)))):
                numbers, aligned = self._aligned(header, block)
                lists = pa.array(aligned, pa.list_(pa.string(), len(header.names)))
                columns = [lists.values[place :: len(header.names)] for place in range(len(header.names))]
                yield Chunk(pa.table(columns, header.names), numbers)

    def _aligned(self, header: Header, rows: list[Row], ragged: bool = False) -> tuple[np.ndarray, list[Any]]:
        """The rows' numbers, and their cells in the header's columns."""
        rows = [row for row in rows if tuple(row[1]) not in header.titles] if header.titles else rows
        aligned = [header.cells(cells, ragged=ragged) for _, cells in rows]
        fits = np.array([cells is not None for cells in aligned], bool)
        if not fits.all():
            report("aligned", header.misfit(list(itertools.compress(rows, ~fits)), self.name), self.options)
        return np.array([number for number, _ in rows], int)[fits], list(filter(None, aligned))

    def _records(self, lines: Iterator[str], separator: str) -> Iterator[Row]:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        number = 0
        try:
            for number, cells in enumerate(reader, 1):
                if "".join(cells).strip():
                    # The garbage collector stops watching a tuple of strings, but never a list.
                    yield number, tuple(cells)
        except csv.Error as error:
            raise self._split_error(f"row {number + 1}", error) from error

    def _split_error(self, row: str, error: csv.Error) -> GAPAError:
        # The limit is shared by the whole process, so it is not ours to raise.
        if "field limit" in str(error):
            return GAPAError(
                f"In {self.name}, {row} has a cell of over {csv.field_size_limit():,} characters. Shorten "
                "it, or save the table as Parquet. If no cell is so long, a quote is left open."
            )
        return GAPAError(
            f"In {self.name}, {row} cannot be split into cells ({error}). Close its quotes, or set "
            "`separator`."
        )

    def _header(self, head: list[Row]) -> Header:
        header = Header.find(head, self.wanted)
        if above := sum(number < header.row for number, _ in head):
            self.notes.append(f"The header is row {header.row}. Rows of text skipped above it: {above}.")
        return header

    def _xlsx(self) -> Iterator[Chunk]:
        try:
            rows = read_sheet(self.path, self.options, self.wanted, self.notes)
        except (zipfile.BadZipFile, LookupError, SyntaxError) as error:
            raise GAPAError(f"{self.name} is not a whole xlsx workbook ({error}). Save it again.") from error
        if not rows:
            return
        header = self._header(rows[:HEAD_ROWS])
        # A sheet's cells cannot slip into other columns, whatever the length of their row.
        kept, aligned = self._aligned(header, [row for row in rows if row[0] > header.row], ragged=True)
        if columns := list(zip(*aligned, strict=True)):
            cells, numbers = zip(*(typed(pd.Series(column, dtype=object)) for column in columns), strict=True)
            yield Chunk(pa.table(cells, header.names), kept, pa.table(numbers, header.names))


def _numbered(batches: Iterator[pa.RecordBatch]) -> Iterator[Chunk]:
    first = 1
    for batch in batches:
        yield Chunk(pa.table(batch).replace_schema_metadata(), np.arange(first, first + len(batch)))
        first += len(batch)


def _chunk_rows(columns: int) -> int:
    return max(1024, CHUNK_CELLS // max(columns, 1))
