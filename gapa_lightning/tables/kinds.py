"""Telling what each column of a table is: numbers, dates, categories, or nothing to learn from."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gapa_lightning.tables import cells
from gapa_lightning.tables.columns import Column
from gapa_lightning.tables.files import Chunk
from gapa_lightning.tables.options import TableOptions, name_key

SAMPLE_CELLS = 10_000
CODE_WORDS = {"key", "code", "zip", "zipcode", "postcode", "sku"}
SERIAL_WORDS = {"no", "nr", "num", "number", "index", "idx", "row", "rowid", "ref", "serial", "#"}
# Words such as "paid" and "fluid", unlike "userid".
NOT_IDS = r"(pa|ac|val|lip|o|cov|flu|gr|hum|hybr|liqu|rap|sol)id$|^[abkm]id$"
# A column named as a code is a category if its values repeat this often, and otherwise an identifier.
ROWS_PER_CODE = 10
TOTALS = r"^(grand |sub)?(totals?|sum|summe|gesamt|average|mean):?$"


def has_role(name: str, names: Sequence[str]) -> bool:
    return name_key(name) in map(name_key, names)


def written_kind(name: str, raw: pa.ChunkedArray, options: TableOptions) -> Column | None:
    """What most of the cells are written as. None if they are all missing."""
    text = cells.cleaned(_sample(raw), options.missing).drop_null()
    # A sample can miss every value of a sparse column.
    text = text if len(text) else _sample(cells.cleaned(raw, options.missing).drop_null())
    if not len(text) or (cells.is_number_type(raw.type) and np.isnan(cells.stored_numbers(raw, ())).all()):
        return None
    if has_role(name, options.categorical):
        return Column(name, "category")
    if cells.is_date_type(raw.type):
        return Column(name, "date")
    if cells.is_number_type(raw.type) or _mostly(text, cells.numbers(text)):
        return Column(name, "number")
    if _mostly(text, cells.days(text)):
        return Column(name, "date")
    unit = cells.common_unit(text)
    if (unit and _mostly(text, cells.numbers(text, unit))) or has_role(name, options.numeric):
        return Column(name, "number", unit=unit)
    return Column(name, "category")


def _sample(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.filter(np.arange(len(column)) % max(1, len(column) // SAMPLE_CELLS) == 0)


def _mostly(text: pa.ChunkedArray, readings: cells.Readings) -> bool:
    """Most cells, or most distinct ones: many a "not measured" leaves a column numeric."""
    fits = ~(np.isnan(readings[0]) & np.isnan(readings[1]))
    return bool(2 * fits.sum() > len(text) or 2 * len(text.filter(fits).unique()) > len(text.unique()))


def named_role(column: Column, raw: pa.ChunkedArray, options: TableOptions) -> str | None:
    """Where the name says that the values are labels and not amounts: "identifier" or "category"."""
    words = re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name).lower())
    last = words[-1] if words else ""
    code = last in CODE_WORDS or words[:1] == ["id"] or (last.endswith("id") and not re.search(NOT_IDS, last))
    if column.kind == "date" or not (code or last in SERIAL_WORDS):
        return None
    text = cells.labels(raw[: 10 * SAMPLE_CELLS], options.missing).drop_null()
    if column.kind == "number" and pc.any(pc.match_substring_regex(text, r"\d[.,]\d")).as_py():
        return None
    distinct = len(text.unique())
    if distinct > (max(20, len(text) / ROWS_PER_CODE) if code else 0.95 * len(text)):
        return "identifier"
    return "category" if code else None


def counts_rows(values: np.ndarray, first: bool) -> bool:
    """Distinct whole numbers that leave few gaps, or that rise down the table's first column."""
    values = values[~np.isnan(values)]
    if len(values) < 2 or (values % 1).any():
        return False
    if first and (np.diff(values) > 0).all():
        return True
    span = values.max() - values.min()
    return bool(span < 2 * len(values) and np.bincount((values - values.min()).astype(int)).max() == 1)


def ends_in_total(chunk: Chunk) -> bool:
    """Whether the last row opens with a word like "Total" that no other row has in that column."""
    for raw in chunk.cells.columns:
        last = cells.cleaned(raw[-1:], ())[0].as_py()
        if last is not None:
            return (
                bool(re.match(TOTALS, last)) and pc.sum(pc.equal(cells.cleaned(raw, ()), last)).as_py() == 1
            )
    return False
