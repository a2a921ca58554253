"""Telling what each column of a table is: numbers, dates, categories, or nothing to learn from."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gapa_lightning.datamodules.tables import cells, dates
from gapa_lightning.datamodules.tables.columns import Column
from gapa_lightning.datamodules.tables.files import Chunk
from gapa_lightning.datamodules.tables.options import TableOptions, has_role, quoted
from gapa_lightning.datamodules.tables.spellings import unit_spellings

SAMPLE_CELLS = 10_000
# So few different cells are labels, if this share of them (and three at least) are no numbers.
FEW_LABELS, LABEL_SHARE = 20, 0.02
CODE_WORDS = {"key", "code", "zip", "zipcode", "postcode", "sku"}
SERIAL_WORDS = {"no", "nr", "num", "number", "index", "idx", "row", "rowid", "ref", "serial", "#"}
# Words such as "paid" and "fluid", unlike "userid".
NOT_IDS = r"(pa|ac|val|lip|o|cov|flu|gr|hum|hybr|liqu|rap|sol)id$|^[abkm]id$"
# A column named as a code is a category if its values repeat this often, and otherwise an identifier.
ROWS_PER_CODE = 10
INDEX = r"column 1|Unnamed: 0(\.\d+)?|__index_level_\d+__"
TOTALS = r"^(grand |sub)?(totals?|sum|summe|gesamt|average|mean):?$"


def markers(options: TableOptions) -> cells.Markers:
    """What stands for no value in the file that an encoding is learnt from."""
    return cells.by_value(options.missing) if options.reading_rules > 1 else options.missing


def written_kind(name: str, raw: pa.ChunkedArray, options: TableOptions) -> Column | None:
    """What most of the cells are written as, and how. None if they are all missing."""
    column = _kind(name, raw, options)
    if column is not None and column.kind == "date":
        first_year = dates.first_year(_filled_sample(raw, markers(options)))
        return replace(column, first_year=first_year, zone=dates.zone_of(raw))
    if column is not None and len(spellings := unit_spellings(raw, column.unit)):
        return replace(column, written_unit=spellings.mode()[0])
    return column


def _kind(name: str, raw: pa.ChunkedArray, options: TableOptions) -> Column | None:
    missing = markers(options)
    text = _filled_sample(raw, missing)
    if not len(text) or (cells.is_number_type(raw.type) and np.isnan(cells.stored_numbers(raw, ())).all()):
        return None
    if has_role(name, options.categorical):
        return Column(name, "category")
    if dates.is_date_type(raw.type):
        return Column(name, "date")
    if cells.is_number_type(raw.type):
        return Column(name, "number")
    best, strays = None, len(text)
    for column, fits in _ways_to_read(name, text):
        if _mostly(text, fits) and (~fits).sum() < strays:
            best, strays = column, int((~fits).sum())
        if strays == 0:
            break
    is_target = has_role(name, options.targets)
    must_be_number = has_role(name, options.numeric) or (is_target and options.task == "regression")
    if options.reading_rules > 1 and (best is None or strays):
        timed = cells.fits(cells.numbers(text, cells.DURATION))
        # Spans of time also name plans, seats and classes, so one cell that is none leaves a doubt.
        if must_be_number and _mostly(text, timed) and (~timed).sum() < strays:
            return Column(name, "number", unit=cells.DURATION)
        if timed.all() and not (is_target and has_few_labels(text)) and _all_durations(raw, missing):
            return Column(name, "number", unit=cells.DURATION)
    if has_role(name, options.numeric):
        return best or Column(name, "number", unit=_common_unit(text))
    if best is None:
        return Column(name, "category")
    # A word among a target's plain numbers must not turn a regression into classes unasked.
    must_be_number |= is_target and not best.unit
    labelled = best.kind == "number" and has_few_labels(text) and strays >= max(3, LABEL_SHARE * len(text))
    return Column(name, "category") if labelled and not must_be_number else best


def _ways_to_read(name: str, text: pa.ChunkedArray) -> Iterator[tuple[Column, np.ndarray]]:
    """Each with the cells that it can read. An earlier one wins a tie."""
    yield Column(name, "number"), cells.fits(cells.numbers(text))
    yield Column(name, "date"), cells.fits(dates.written_days(text))
    if unit := _common_unit(text):
        yield Column(name, "number", unit=unit), cells.fits(cells.numbers(text, unit))


def _all_durations(raw: pa.ChunkedArray, missing: cells.Markers) -> bool:
    return bool(cells.fits(cells.numbers(cells.cleaned(raw, missing).drop_null(), cells.DURATION)).all())


def why_not_amounts(name: str, chunk: Chunk, missing: cells.Markers) -> list[str]:
    """A line on a column of text that is nearly one of numbers, and none on any other."""
    raw = chunk.column(name)
    text = cells.cleaned(_sample(raw), missing).drop_null()
    if has_few_labels(text):
        return []
    if _mostly(text, cells.fits(cells.numbers(text, cells.DURATION))):
        text = cells.cleaned(raw, missing)
        others = np.flatnonzero(~cells.fits(cells.numbers(text, cells.DURATION)) & text.is_valid().to_numpy())
        return [
            f"{quoted(name)} is not read as durations, because row {chunk.rows[index]} holds "
            f"{quoted(raw[index].as_py())}. Correct such cells, or list them in `missing`."
            for index in others[:1].tolist()
        ]
    if mixed_units(text) and (units := mixed_units(cells.cleaned(raw, missing))):
        return [f"{quoted(name)} is not read as numbers, because it has {units}. Convert them to one unit."]
    return []


def _common_unit(text: pa.ChunkedArray) -> str:
    counts = cells.unit_counts(text)
    return str(counts.index[0]) if len(counts) and 2 * counts.iloc[0] > len(text) else ""


def has_few_labels(text: pa.ChunkedArray) -> bool:
    return len(text.drop_null().unique()) <= FEW_LABELS


def mixed_units(text: pa.ChunkedArray) -> str:
    """The units with their counts, in words, where most cells are numbers and these have several."""
    counts = {f"in {unit!r}": count for unit, count in cells.unit_counts(text)[:3].items()}
    if bare := int(cells.fits(cells.numbers(text)).sum()):
        counts["with no unit"] = bare
    if len(counts) < 2 or 2 * sum(counts.values()) <= len(text.drop_null()):
        return ""
    return " and ".join(f"{count:,} {unit}" for unit, count in counts.items())


def _sample(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.filter(np.arange(len(column)) % max(1, len(column) // SAMPLE_CELLS) == 0)


def _filled_sample(raw: pa.ChunkedArray, missing: cells.Markers) -> pa.ChunkedArray:
    text = cells.cleaned(_sample(raw), missing).drop_null()
    # A sample can miss every value of a sparse column.
    return text if len(text) else _sample(cells.cleaned(raw, missing).drop_null())


def _mostly(text: pa.ChunkedArray, fits: np.ndarray) -> bool:
    """Most cells, or most distinct ones: many a "not measured" leaves a column numeric."""
    return bool(2 * fits.sum() > len(text) or 2 * len(text.filter(fits).unique()) > len(text.unique()))


def named_role(column: Column, raw: pa.ChunkedArray, options: TableOptions) -> str | None:
    """Where the name says that the values are labels and not amounts: "identifier" or "category"."""
    words = re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name).lower())
    last = words[-1] if words else ""
    code = last in CODE_WORDS or words[:1] == ["id"] or (last.endswith("id") and not re.search(NOT_IDS, last))
    if column.kind == "date" or not (code or last in SERIAL_WORDS):
        return None
    text = cells.labels(raw[: 10 * SAMPLE_CELLS], markers(options)).drop_null()
    if column.kind == "number" and pc.any(pc.match_substring_regex(text, r"\d[.,]\d")).as_py():
        return None
    distinct = len(text.unique())
    if distinct > (max(20, len(text) / ROWS_PER_CODE) if code else 0.95 * len(text)):
        return "identifier"
    return "category" if code else None


def is_index(column: Column, raw: pa.ChunkedArray) -> bool:
    """A DataFrame's index that was saved with it. If the rows were once sorted, it gives the target away."""
    if column.kind != "number" or not re.fullmatch(INDEX, column.name):
        return False
    return pc.all(pc.utf8_is_digit(cells.labels(_sample(raw), ()))).as_py()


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
