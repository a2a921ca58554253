"""The columns of a file of predictions, and the error for a file that cannot be written."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from gapa_lightning.core.prediction import Prediction
from gapa_lightning.core.prediction.columns import Levels, class_column, number_columns
from gapa_lightning.datamodules.tables.cells import as_text
from gapa_lightning.datamodules.tables.datasets import OwnRows
from gapa_lightning.datamodules.tables.options import prefixed
from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.locations import Location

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


def prediction_table(
    prediction: Prediction | Tensor, own: OwnRows | None, *, level: Levels, conformal: bool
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
