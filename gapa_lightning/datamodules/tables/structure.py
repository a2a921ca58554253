"""What ties a table's rows together: the entity that each is about, its time, and its copies."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from gapa_lightning.datamodules.tables import cells, kinds
from gapa_lightning.datamodules.tables.columns import Column, Parsed
from gapa_lightning.datamodules.tables.copies import copy_units
from gapa_lightning.datamodules.tables.encoding import Encoding
from gapa_lightning.datamodules.tables.files import Chunk
from gapa_lightning.datamodules.tables.learning import LEAST_COVER, MAX_COMMON, Candidates
from gapa_lightning.datamodules.tables.options import TableOptions, absent_columns, has_role, name_key, quoted
from gapa_lightning.datamodules.tables.split import Split
from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.records import Record

# Fewer entities say too little of how entities differ. It takes twice as many to infer a group.
LEAST_ENTITIES = 10
# An identifier is a group if this share of the rows repeat one of its values.
LEAST_REPEATS = 0.05
# A backtest needs so many different times.
LEAST_TIMES = 4
# A date sorts the file, perhaps within each entity, if this share of at least so many changes go one way.
SORTED_SHARE, LEAST_CHANGES = 0.8, 10


class Structure(Record, schema="structure"):
    """The names of the `group` and `time` columns, and whether `copies` were kept together."""

    group: str | None = None
    time: str | None = None
    copies: bool = False

    def entities(self, chunk: Chunk, encoding: Encoding, parsed: Parsed) -> np.ndarray | None:
        """`(rows,)`: a number for each entity or, without a group, for each row and its copies."""
        if self.copies:
            return copy_units(encoding.inputs, encoding.targets, parsed)
        return self.named_entities(chunk, encoding)

    def named_entities(self, chunk: Chunk, encoding: Encoding) -> np.ndarray | None:
        """A later file need not have the group's column, unless it is an input."""
        if self.group is None or not has_role(self.group, chunk.cells.column_names):
            return None
        return _entities(chunk, self.group, encoding.markers(()))

    def time_input(self, encoding: Encoding) -> int | None:
        """The place of the time among the model's inputs."""
        return next(iter(_inputs_of(self.time, encoding)), None)

    def entity_inputs(self, encoding: Encoding) -> list[int]:
        """The inputs that name the entity, if any do. They are all 0 for an entity that is new."""
        named = any(column.name == self.group and column.kind == "category" for column in encoding.inputs)
        return _inputs_of(self.group, encoding) if named else []

    def describe(self, encoding: Encoding, entities: np.ndarray | None) -> list[str]:
        lines, count = [], 0 if entities is None else int(entities.max()) + 1
        if count and self.group is not None:
            effect = (
                "It is also an input, so new ones get wider error bars. So do those kept whole for the test"
                if self.entity_inputs(encoding)
                else "Each stays on one side of the split, so the error bars are for new ones"
            )
            lines.append(f"The `group` is {quoted(self.group)}, with {count:,} entities. {effect}.")
        elif entities is not None:
            lines.append(
                f"{len(entities) - count:,} rows are copies of others, and stay on their side of the split. "
                "If new rows will repeat these rows too, set `group` to false."
            )
        if self.time_input(encoding) is not None:
            lines.append(
                f"The `time` is {quoted(self.time)}. Error bars for later rows widen as a backtest suggests."
            )
        return lines


def check_names(chunk: Chunk, source: str, options: TableOptions) -> None:
    for option, name in (("group", options.group), ("time", options.time)):
        if isinstance(name, str) and (absent := absent_columns([name], chunk.cells.column_names, source)):
            raise GAPAError(f"{absent} Correct `{option}`.")


def structured(
    split: Split,
    targets: list[Column],
    candidates: Candidates,
    chunk: Chunk,
    parsed: Parsed,
    options: TableOptions,
) -> tuple[Structure, Split]:
    """The table's structure, and a split of that size which respects it. It settles the group's kind."""
    group, time = _group(candidates, chunk, parsed, options, split), _time(candidates, parsed, options)
    if options.group is False:
        return Structure(None, time), split
    if group is not None:
        entities = _entities(chunk, group, kinds.markers(options))
        if (count := int(entities.max()) + 1) < LEAST_ENTITIES:
            raise GAPAError(
                f"The group {quoted(group)} has {count} different values, and error bars for new ones need "
                f"{LEAST_ENTITIES} at least. Add rows of others, or leave `group` out to predict for these."
            )
        column = candidates[group] = _group_kind(candidates[group], entities, options)
        if not isinstance(column, Column) or column.kind != "category":
            return Structure(group, time), split.keeping(entities)
        parsed[group] = cells.labels(chunk.column(group), kinds.markers(options))
    inputs = [c for c in candidates.values() if isinstance(c, Column) and not _numbers_rows(c, chunk, parsed)]
    copies = copy_units(inputs, targets, parsed) if inputs else None
    if group is not None:
        return Structure(group, time), split.keeping(copies, half_of_test=entities)
    return Structure(None, time, copies is not None), split if copies is None else split.keeping(copies)


def _group(
    candidates: Candidates, chunk: Chunk, parsed: Parsed, options: TableOptions, split: Split
) -> str | None:
    """Of several identifiers, one that is no input wins, and then the one with the fewest values."""
    if isinstance(options.group, str):
        return _spelt(options.group, candidates)
    if options.group is False or split.seed is None:
        return None
    found = []
    for name, column in candidates.items():
        is_input = isinstance(column, Column)
        if (isinstance(column, Column) and column.kind != "category") or column == "empty":
            continue
        role = kinds.named_role(Column(name, "number"), chunk.column(name), options)
        if not (is_input or role):
            continue
        counts = np.bincount(
            _numbered(parsed[name]) if is_input else _entities(chunk, name, kinds.markers(options))
        )
        if not 2 * LEAST_ENTITIES <= len(counts) <= (1 - LEAST_REPEATS) * len(chunk):
            continue
        scattered = is_input and _is_scattered(counts)
        if role == "identifier" or scattered or (role and re.search(r"^id|id$", name_key(name))):
            found.append((is_input and not scattered, len(counts), name))
    return min(found)[-1] if found else None


def _group_kind(column: Column | str, entities: np.ndarray, options: TableOptions) -> Column | str:
    """A number that names an entity is no amount. Like any code, it is a category if it repeats enough."""
    if isinstance(column, str) or has_role(column.name, [*options.numeric, *options.categorical]):
        return column
    counts = np.bincount(entities)
    if _is_scattered(counts) or (column.kind == "number" and counts.mean() < kinds.ROWS_PER_CODE):
        return "an identifier (`categorical` keeps it)"
    return column if column.kind == "date" else replace(column, kind="category", unit="")


def _time(candidates: Candidates, parsed: Parsed, options: TableOptions) -> str | None:
    if isinstance(options.time, str):
        values = parsed.get(name := _spelt(options.time, candidates), np.empty(0))
        if (count := len(pd.unique(values[~np.isnan(values)]))) < LEAST_TIMES:
            raise GAPAError(
                f"The time {quoted(name)} has {count} different values, and a backtest needs {LEAST_TIMES} "
                "at least. Name a finer column, or leave `time` out."
            )
        return name
    dates = [name for name, c in candidates.items() if isinstance(c, Column) and c.kind == "date"]
    shares = {name: _sorted_share(parsed[name]) for name in dates if options.time is not False}
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best is not None and shares[best] >= SORTED_SHARE else None


def _sorted_share(days: np.ndarray) -> float:
    days = days[~np.isnan(days)]
    changes = np.sign(np.diff(days))
    changes = changes[changes != 0]
    # A time of day alone falls on day 0.
    if len(changes) < LEAST_TIMES - 1 or ((days >= 0) & (days < 1)).all():
        return 0
    share = (1 + abs(changes.mean())) / 2
    return share if share == 1 or len(changes) >= LEAST_CHANGES else 0


def _entities(chunk: Chunk, name: str, missing: cells.Markers) -> np.ndarray:
    return _numbered(cells.labels(chunk.column(name), missing))


def _numbered(labels: pa.ChunkedArray) -> np.ndarray:
    """From 0. A row that names no entity is one by itself."""
    codes = pd.factorize(labels.to_pandas())[0]
    return pd.factorize(np.where(codes < 0, -1 - np.arange(len(codes)), codes))[0]


def _is_scattered(counts: np.ndarray) -> bool:
    """Whether the frequent values of a column of text fill too few rows for it to be an input."""
    return bool(np.sort(counts[counts > 1])[-MAX_COMMON:].sum() < LEAST_COVER * counts.sum())


def _numbers_rows(column: Column, chunk: Chunk, parsed: Parsed) -> bool:
    """Whether it is a row's number or name, in which copies differ although it will be no input."""
    values = parsed[column.name]
    if column.kind == "category":
        return _is_scattered(values.drop_null().value_counts().field("counts").to_numpy())
    return column.kind == "number" and kinds.counts_rows(values, column.name == chunk.cells.field(0).name)


def _spelt(name: str, candidates: Candidates) -> str:
    return next(own for own in candidates if name_key(own) == name_key(name))


def _inputs_of(name: str | None, encoding: Encoding) -> list[int]:
    """In the order of `Encoding.features`."""
    columns = sorted(encoding.inputs, key=lambda column: column.kind == "category")
    owners = [column for column in columns for _ in column.feature_names]
    return [place for place, column in enumerate(owners) if column.name == name and column.kind != "gap"]
