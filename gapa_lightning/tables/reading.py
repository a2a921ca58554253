"""Reading a labelled file into splits, with a new encoding or with the one that a model was trained on."""

from collections.abc import Callable, Sequence

import numpy as np

from gapa_lightning.compat.lightning import rank_zero_info, rank_zero_warn
from gapa_lightning.errors import GAPAError, GAPAWarning
from gapa_lightning.storage.records import Record
from gapa_lightning.tables.cells import as_text, is_missing
from gapa_lightning.tables.columns import Parsed
from gapa_lightning.tables.datasets import Context, TableRows
from gapa_lightning.tables.encoding import Encoding
from gapa_lightning.tables.files import Chunk, TableFile
from gapa_lightning.tables.kinds import ends_in_total
from gapa_lightning.tables.learning import learn_encoding
from gapa_lightning.tables.notation import Notation
from gapa_lightning.tables.options import TableOptions, check_columns, listed, which_rows
from gapa_lightning.tables.split import Origin, Split
from gapa_lightning.tables.summary import describe_columns, screen

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
LEAST_ROWS = {"train": 10, "val": 10, "test": 1}


class LearntTable(Record, schema="table"):
    """All that a checkpoint keeps of the table."""

    encoding: Encoding
    split: Split
    origin: Origin


def read_first(
    path: str, options: TableOptions, plan: Callable[[int], Split]
) -> tuple[LearntTable, dict[str, TableRows]]:
    """`plan` splits a number of rows."""
    file = TableFile(path, options, options.targets)
    chunk = _labelled_rows(file, options.missing)
    split = plan(len(chunk))
    masks = split.masks()
    _check_rows(file, {name: int(mask.sum()) for name, mask in masks.items() if mask.any()})
    encoding, parsed = learn_encoding(chunk, masks["train"], Notation(file, options.missing), options)
    learnt = LearntTable(encoding, split, Origin.of(encoding.row_hashes(parsed), masks["train"]))
    return learnt, _splits(file, chunk, parsed, encoding, masks)


def read_again(path: str, options: TableOptions, learnt: LearntTable) -> dict[str, TableRows]:
    file, chunk, parsed = _read_encoded(path, options, learnt.encoding)
    if not learnt.origin.is_same_file(learnt.encoding.row_hashes(parsed)):
        raise GAPAError(
            f"{path} is not the table that the network was trained on: its rows or their order differ, so "
            "training rows could end up among the held-out ones. Use the original file, or fit again. To "
            "score new rows, put only those in a file and name it as `test_path`."
        )
    return _splits(file, chunk, parsed, learnt.encoding, learnt.split.masks())


def read_held_out(path: str, split: str, options: TableOptions, learnt: LearntTable) -> dict[str, TableRows]:
    file, chunk, parsed = _read_encoded(path, options, learnt.encoding)
    if learnt.origin.is_inside(learnt.encoding.row_hashes(parsed)):
        raise GAPAError(
            f"{path} holds the rows that the network was trained on, where its errors are too small. Give "
            f"`{split}_path` a file of other rows."
        )
    return _splits(file, chunk, parsed, learnt.encoding, {split: np.ones(len(chunk), bool)})


def _labelled_rows(file: TableFile, missing: Sequence[str]) -> Chunk:
    """Without a last row of totals, and without the rows that lack a target."""
    chunk, targets = file.whole(), file.options.targets
    check_columns(targets, chunk.cells.column_names, file.name, "Correct `target`, or add the column.")
    if len(chunk) > 1 and ends_in_total(chunk):
        file.notes.append(f"Dropped row {chunk.rows[-1]}, which holds totals.")
        chunk = chunk[:-1]
    unlabelled = np.any([is_missing(chunk.column(name), missing) for name in targets], axis=0)
    if unlabelled.all():
        raise GAPAError(f"No row of {file.name} has a value for {listed(targets)}. Fill the target in.")
    if not unlabelled.any():
        return chunk
    note = f"Dropped {which_rows(chunk.rows[unlabelled])}: the target is missing."
    written = as_text(chunk.column(targets[0]).filter(unlabelled)).unique().to_pylist()
    if len(targets) == 1 and (markers := [cell for cell in written if cell and cell.strip()]):
        note += f" If {listed(markers)} is a real value, set `missing`."
    file.notes.append(note)
    return chunk[~unlabelled]


def _read_encoded(path: str, options: TableOptions, encoding: Encoding) -> tuple[TableFile, Chunk, Parsed]:
    columns = encoding.targets + encoding.inputs
    file = TableFile(path, options, list(dict.fromkeys(column.name for column in columns)))
    missing = [*encoding.missing, *options.missing]
    chunk = _labelled_rows(file, missing)
    check_columns(file.wanted, chunk.cells.column_names, file.name, "The model needs it: add or rename it.")
    return file, chunk, Notation(file, missing, encoding.habits).read(chunk, columns)


def _check_rows(file: TableFile, sizes: dict[str, int]) -> None:
    for split, size in sizes.items():
        if size < LEAST_ROWS[split]:
            raise GAPAError(
                f"{file.name} has too few rows: {size} of its {sum(sizes.values())} usable ones are for "
                f"{SPLIT_NAMES[split]}, which needs {LEAST_ROWS[split]}. The default split needs 50 rows "
                "with a target, and error bars need some hundreds to be checked. Add rows."
            )


def _splits(
    file: TableFile, chunk: Chunk, parsed: Parsed, encoding: Encoding, masks: dict[str, np.ndarray]
) -> dict[str, TableRows]:
    screening = screen(encoding, chunk, parsed)
    kept = {split: mask & screening.usable(split) for split, mask in masks.items() if mask.any()}
    sizes = {split: int(mask.sum()) for split, mask in kept.items()}
    shares = ", ".join(f"{size:,} {SPLIT_NAMES[split]}" for split, size in sizes.items())
    lines = [*describe_columns(encoding, chunk, parsed), *file.notes]
    summary = "\n  ".join([f"Read {len(chunk):,} rows of {file.path.name}: {shares}.", *lines])
    rank_zero_info(summary)
    for warning in screening.warnings:
        rank_zero_warn(f"{file.path.name}: {warning}", category=GAPAWarning)
    _check_rows(file, sizes)
    features, y, context = encoding.features(parsed), encoding.target_values(parsed), None
    if (test := kept.get("test")) is not None:
        values = [column.values(parsed)[test] for column in encoding.inputs]
        set_aside = int((masks["test"] & screening.odd_target).sum())
        summary = "\n  ".join([summary, *screening.warnings])
        context = Context(file.path.name, encoding, chunk[test], values, set_aside, summary)
    return {
        split: TableRows(features[mask], y[mask], context if split == "test" else None)
        for split, mask in kept.items()
    }
