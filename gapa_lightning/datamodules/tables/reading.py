"""Reading a labelled file into splits, with a new encoding or with the one that a model was trained on."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from gapa_lightning.compat.lightning import rank_zero_info, rank_zero_warn
from gapa_lightning.datamodules.tables.cells import Markers, as_text, is_missing
from gapa_lightning.datamodules.tables.columns import Column, Parsed
from gapa_lightning.datamodules.tables.datasets import Context, TableRows
from gapa_lightning.datamodules.tables.encoding import Encoding
from gapa_lightning.datamodules.tables.files import Chunk, TableFile, TableSource
from gapa_lightning.datamodules.tables.kinds import ends_in_total, markers
from gapa_lightning.datamodules.tables.learning import find_columns, learn_encoding
from gapa_lightning.datamodules.tables.markers import marked_input, marked_target, names_all_markers
from gapa_lightning.datamodules.tables.notation import Notation
from gapa_lightning.datamodules.tables.options import (
    MISSING,
    TableOptions,
    absent_columns,
    listed,
    quoted,
    which_rows,
)
from gapa_lightning.datamodules.tables.problems import TableError, TableProblem, with_all_problems
from gapa_lightning.datamodules.tables.spellings import lookalike_marker
from gapa_lightning.datamodules.tables.split import Origin, Split
from gapa_lightning.datamodules.tables.structure import Structure, check_names, structured
from gapa_lightning.datamodules.tables.summary import describe_columns, screen, sentinel_hints
from gapa_lightning.errors import GAPAError, GAPAWarning
from gapa_lightning.storage.records import Record

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test", "new": "newly labelled"}
LEAST_ROWS = {"train": 10, "val": 10, "test": 1, "new": 1}


class LearntTable(Record, schema="table"):
    """All that a checkpoint keeps of the table."""

    encoding: Encoding
    split: Split
    origin: Origin
    structure: Structure | None = None


def read_first(
    path: TableSource, options: TableOptions, plan: Callable[[int], Split]
) -> tuple[LearntTable, dict[str, TableRows]]:
    """`plan` splits a number of rows."""
    file, chunk, parsed, learnt = with_all_problems(partial(_read_new, path, plan), options)
    return learnt, _splits(file, chunk, parsed, learnt, learnt.split.masks())


def _read_new(
    path: TableSource, plan: Callable[[int], Split], options: TableOptions
) -> tuple[TableFile, Chunk, Parsed, LearntTable]:
    file = TableFile(path, options, options.targets)
    notation = Notation(file, markers(options))
    chunk = _labelled_rows(file, notation.missing, asking=options.missing == MISSING)
    check_names(chunk, file.name, options)
    targets, candidates = find_columns(chunk, file.name, options)
    inputs = [column for column in candidates.values() if isinstance(column, Column)]
    parsed = notation.read(chunk, targets + inputs)
    if not names_all_markers(options.missing):
        targets = [marked_target(target, chunk, parsed, file) for target in targets]
        candidates |= {column.name: marked_input(column, parsed) for column in inputs}
    chunk, parsed = _with_targets(chunk, parsed, targets, file)
    structure, split = structured(plan(len(chunk)), targets, candidates, chunk, parsed, options)
    masks = split.masks()
    _check_rows(file, {name: int(mask.sum()) for name, mask in masks.items() if mask.any()})
    encoding = learn_encoding(targets, candidates, chunk, parsed, masks["train"], notation)
    origin = Origin.of(encoding.row_hashes(parsed), masks["train"])
    return file, chunk, parsed, LearntTable(encoding, split, origin, structure)


def read_again(path: TableSource, options: TableOptions, learnt: LearntTable) -> dict[str, TableRows]:
    file, chunk, parsed = with_all_problems(partial(_read_encoded, path, learnt.encoding), options)
    if not learnt.origin.is_same_file(learnt.encoding.row_hashes(parsed)):
        raise GAPAError(
            f"{path} is not the table that the network was trained on: its rows or their order differ, so "
            "training rows could end up among the held-out ones. Use the original file, or fit again. To "
            "score new rows, put only those in a file and name it as `test_path`."
        )
    return _splits(file, chunk, parsed, learnt, learnt.split.masks())


def read_held_out(
    path: TableSource,
    split: str,
    options: TableOptions,
    learnt: LearntTable,
    calibrated_on: Origin | None = None,
) -> tuple[dict[str, TableRows], np.ndarray]:
    """The rows, and their hashes."""
    read = partial(_read_encoded, path, learnt.encoding, is_new=True)
    file, chunk, parsed = with_all_problems(read, options)
    hashes = learnt.encoding.row_hashes(parsed)
    known = {"the network was trained on": learnt.origin, "the calibration has learnt from": calibrated_on}
    for use, origin in known.items():
        if origin is not None and (shared := origin.shared_rows(hashes))[1]:
            which = f": about {shared[1]:.0%} of its rows, such as {which_rows(chunk.rows[shared[0][:3]])}"
            raise GAPAError(
                f"{path} holds the rows that {use}{which * (shared[1] < 1)}. They would make the errors seem "
                "better known or smaller than they are. Use only other rows."
            )
    return _splits(file, chunk, parsed, learnt, {split: np.ones(len(chunk), bool)}), hashes


def _labelled_rows(file: TableFile, missing: Markers, *, asking: bool = False) -> Chunk:
    """Without a last row of totals, and without the rows that lack a target."""
    chunk, targets = file.whole(), file.options.targets
    if absent := absent_columns(targets, chunk.cells.column_names, file.name):
        raise GAPAError(f"{absent} Correct `target`, or add the column.")
    if asking and (problems := _doubtful_markers(chunk, file)):
        raise TableError(problems, file.options)
    if len(chunk) > 1 and ends_in_total(chunk):
        file.notes.append(f"Dropped row {chunk.rows[-1]}, which holds totals.")
        chunk = chunk[:-1]
    return _without(
        np.any([is_missing(chunk.column(name), missing) for name in targets], axis=0), chunk, file
    )


def _doubtful_markers(chunk: Chunk, file: TableFile) -> list[TableProblem]:
    """A class that is spelt like a missing value would lose all its rows."""
    return [
        TableProblem(
            f"In {file.name}, the target {quoted(name)} holds {quoted(word)}, which may be a class or stand "
            "for no value. Set `missing` without it, or with it.",
            {"missing": tuple(marker for marker in MISSING if marker != word.lower())},
        )
        for name in file.options.targets
        if (word := lookalike_marker(chunk.column(name), MISSING))
    ]


def _with_targets(
    chunk: Chunk, parsed: Parsed, targets: list[Column], file: TableFile
) -> tuple[Chunk, Parsed]:
    """A target such as 9,999 or -1 kg proves to be missing only once it is read as a number."""
    unlabelled = np.any([target.is_missing(parsed) for target in targets], axis=0)
    if not unlabelled.any():
        return chunk, parsed
    kept = ~unlabelled
    parsed = {name: v[kept] if isinstance(v, np.ndarray) else v.filter(kept) for name, v in parsed.items()}
    return _without(unlabelled, chunk, file), parsed


def _without(unlabelled: np.ndarray, chunk: Chunk, file: TableFile) -> Chunk:
    targets = file.options.targets
    if unlabelled.all():
        raise GAPAError(f"No row of {file.name} has a value for {listed(targets)}. Fill the target in.")
    if not unlabelled.any():
        return chunk
    note = f"Dropped {which_rows(chunk.rows[unlabelled])}: the target is missing."
    written = as_text(chunk.column(targets[0]).filter(unlabelled)).unique().to_pylist()
    if len(targets) == 1 and (words := [cell for cell in written if cell and cell.strip()]):
        note += f" If {listed(words)} is a real value, set `missing` without it."
    file.notes.append(note)
    return chunk[~unlabelled]


def _read_encoded(
    path: TableSource, encoding: Encoding, options: TableOptions, *, is_new: bool = False
) -> tuple[TableFile, Chunk, Parsed]:
    file = TableFile(path, options, list(dict.fromkeys(c.name for c in encoding.targets + encoding.inputs)))
    notation = Notation(file, encoding.markers(options.missing), encoding.habits)
    chunk = _labelled_rows(file, notation.missing)
    parsed = notation.read(chunk, encoding.targets + file.present(chunk, encoding.inputs))
    if is_new and not (names_all_markers(encoding.missing) or names_all_markers(options.missing)):
        for target in encoding.targets:
            marked_target(target, chunk, parsed, file)
    return file, *_with_targets(chunk, parsed, encoding.targets, file)


def _check_rows(file: TableFile, sizes: dict[str, int]) -> None:
    for split, size in sizes.items():
        if size < LEAST_ROWS[split]:
            raise GAPAError(
                f"{file.name} has too few rows: {size} of its {sum(sizes.values())} usable ones are for "
                f"{SPLIT_NAMES[split]}, which needs {LEAST_ROWS[split]}. The default split needs 50 rows "
                "with a target, and error bars need some hundreds to be checked. Add rows."
            )


def _splits(
    file: TableFile, chunk: Chunk, parsed: Parsed, learnt: LearntTable, masks: dict[str, np.ndarray]
) -> dict[str, TableRows]:
    encoding, structure = learnt.encoding, learnt.structure or Structure()
    entities = structure.entities(chunk, encoding, parsed)
    # The training file keeps the rows that the fit had.
    screening = screen(encoding, chunk, parsed, file.options.keep_extremes and "train" not in masks)
    kept = {split: mask & screening.usable(split) for split, mask in masks.items() if mask.any()}
    sizes = {split: int(mask.sum()) for split, mask in kept.items()}
    shares = ", ".join(f"{size:,} {SPLIT_NAMES[split]}" for split, size in sizes.items())
    lines = [*describe_columns(encoding, chunk, parsed), *file.notes, *sentinel_hints(encoding, parsed)]
    lines += structure.describe(encoding, entities) if "train" in masks else []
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
        chosen = "file" if "train" not in masks else "order" if learnt.split.seed is None else "random"
        context = Context(file.path.name, encoding, chunk[test], values, set_aside, summary, chosen)

    def rows(split: str, mask: np.ndarray) -> TableRows:
        own = None if entities is None else pd.factorize(entities[mask])[0]
        return TableRows(
            features[mask], y[mask], context if split == "test" else None, structure, encoding, own
        )

    return {split: rows(split, mask) for split, mask in kept.items()}
