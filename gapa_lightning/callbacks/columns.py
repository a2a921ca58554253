"""A file of rows for the user: its columns, its format, and the error if it cannot be written."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from torch import Tensor

from gapa_lightning.core.prediction import ClassPrediction, Prediction
from gapa_lightning.core.prediction.columns import Levels, class_column, number_columns
from gapa_lightning.datamodules.tables.cells import as_text
from gapa_lightning.datamodules.tables.datasets import OwnRows
from gapa_lightning.datamodules.tables.options import prefixed
from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.files import atomic_write
from gapa_lightning.storage.locations import Location, StrPath

WRITERS = {".csv": pyarrow.csv.CSVWriter, ".parquet": pyarrow.parquet.ParquetWriter}
# A spreadsheet computes a cell that starts like this, unless it is a plain number.
FORMULA = r"^[\s\p{Z}]*[-+=@＝＋－＠]|^[\t\r]"
# A spreadsheet that splits at semicolons or tabs does not heed our quotes, and starts a cell at these.
INNER_FORMULA = r'([;\t\r\n])([ \p{Z}"]*[-+=@＝＋－＠])'
PLAIN_NUMBER = r"^\s*[-+]?[\d.,' ]*([eE][-+]?\d+)?%?\s*$"


@contextmanager
def writing(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GAPAError(f"{path} cannot be written ({error}). Close the file, or name another.") from error


def check_format(path: StrPath) -> None:
    if Path(path).suffix.lower() not in WRITERS:
        raise GAPAError(f"The format of {path} is unknown. End its name with .csv or .parquet.")


class TableWriter:
    """A CSV or Parquet file, which replaces an earlier one only if it is closed without an error."""

    def __init__(self, path: Location) -> None:
        self.path, self.rows = path, 0
        self._files = ExitStack()
        self._writer: Any = None

    def write(self, rows: pa.Table) -> None:
        suffix = Path(self.path).suffix.lower()
        rows = for_spreadsheets(rows) if suffix == ".csv" else rows
        with writing(self.path):
            if self._writer is None:
                scratch = self._files.enter_context(atomic_write(self.path))
                self._writer = self._files.enter_context(WRITERS[suffix](scratch, rows.schema))
            self._writer.write_table(rows)
        self.rows += len(rows)

    def close(self, error: BaseException | None = None) -> None:
        self._writer = None
        with writing(self.path):
            self._files.__exit__(None if error is None else type(error), error, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close(error)


def prediction_table(
    prediction: Prediction | Tensor,
    own: OwnRows | None,
    *,
    level: Levels,
    conformal: bool,
    risk: float | None,
) -> pa.Table:
    """The user's own columns, where the batch came from a table, and then ours."""
    classes = own.encoding.classes if own else None
    targets = [target.name for target in own.encoding.targets] if own else None
    if isinstance(prediction, Prediction):
        arrays = prediction._all_columns(level, conformal, targets, classes)
    elif classes:
        arrays = class_column(prediction.argmax(1), classes)
    else:
        arrays = number_columns({"mean": prediction}, targets)
    if risk is not None:
        if not isinstance(prediction, ClassPrediction):
            raise GAPAError("risk is for a run that predicts classes with error bars. Leave it out.")
        arrays |= number_columns({"accepted": prediction.accept(risk)})
    columns = {name: pa.array(v, pa.string() if v.dtype == object else None) for name, v in arrays.items()}
    if own is None:
        return pa.table(columns)
    columns = {name: column[: len(own.flags)] for name, column in columns.items()} | {"flags": own.flags}
    names = [*own.cells.column_names, *prefixed(columns, own.cells.column_names)]
    return pa.table([*own.cells.columns, *columns.values()], names)


def for_spreadsheets(table: pa.Table) -> pa.Table:
    """With an apostrophe before each name and cell that a spreadsheet would take for a formula."""
    columns = [column if _is_plain(column.type) else _defused(as_text(column)) for column in table.columns]
    return pa.table(columns, _defused(pa.chunked_array([table.column_names])).to_pylist())


def _is_plain(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind)


def _defused(text: pa.ChunkedArray) -> pa.ChunkedArray:
    risky = pc.and_not(pc.match_substring_regex(text, FORMULA), pc.match_substring_regex(text, PLAIN_NUMBER))
    text = pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)
    return pc.replace_substring_regex(text, INNER_FORMULA, r"\1'\2")
