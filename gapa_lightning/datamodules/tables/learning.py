"""Learning a table's encoding. All rows tell a column's kind; only training rows give its figures."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from gapa_lightning.datamodules.tables import cells, kinds, spellings
from gapa_lightning.datamodules.tables.columns import FENCE, PERIODS, Column, Parsed
from gapa_lightning.datamodules.tables.encoding import Encoding
from gapa_lightning.datamodules.tables.files import Chunk
from gapa_lightning.datamodules.tables.notation import Notation
from gapa_lightning.datamodules.tables.options import (
    TableOptions,
    absent_columns,
    has_role,
    listed,
    name_key,
    quoted,
)
from gapa_lightning.datamodules.tables.problems import ROLES, TableError, TableProblem, report
from gapa_lightning.errors import GAPAError

MAX_COMMON, MAX_LEVELS, MAX_CLASSES = 100, 10_000, 1000
# Scaling makes a rarer category's input enormous.
RAREST_SHARE = 0.001
# Text is an input if its common values fill this share of the rows.
LEAST_COVER = 0.2
# So few distinct whole numbers might be amounts or classes.
DOUBTFUL_CLASSES = 10
# A thin tail reaches further in new rows. The margin beyond each end of the training range is the stretch of
# that end's last few values, within these shares of the range.
TAIL_ROWS, MARGINS = 10, np.array([0.05, 0.2])
# The steps of float32 may be this share of a column's spread. An input is then centred, and a target refused.
COARSEST_INPUT, COARSEST_TARGET = 1e-3, 1e-2

# By name: a column's kind, or why it is left out.
Candidates = dict[str, Column | str]


def find_columns(chunk: Chunk, source: str, options: TableOptions) -> tuple[list[Column], Candidates]:
    """The kinds of the targets and of the other columns."""
    names = chunk.cells.column_names
    for option in ROLES:
        if absent := absent_columns(getattr(options, option), names, source):
            report(option, f"{absent} Correct `{option}`.", options)
    spelt = {name_key(name): name for name in names}
    targets = [_target_kind(spelt[name_key(name)], chunk, options) for name in options.targets]
    others = [name for name in names if not has_role(name, options.targets)]
    # Sorted, so that the order of the file's columns makes no difference.
    candidates = {name: _input_kind(name, chunk, options) for name in sorted(others, key=name_key)}
    # The hours between two dates need one clock for both.
    zoned = [column for column in candidates.values() if isinstance(column, Column) and column.zone]
    return targets, candidates | {column.name: replace(column, zone=zoned[0].zone) for column in zoned}


def learn_encoding(
    targets: list[Column],
    candidates: Candidates,
    chunk: Chunk,
    parsed: Parsed,
    train: np.ndarray,
    notation: Notation,
) -> Encoding:
    source, options = notation.file.name, notation.file.options
    targets = [_with_task(target, chunk, parsed, options) for target in targets]
    targets = [_with_spelling(target, chunk, parsed, None, train, notation) for target in targets]
    targets = [_fit_target(target, chunk, parsed, train, options) for target in targets]
    outcome = targets[0].values(parsed)
    if targets[0].kind == "number":
        outcome = np.searchsorted(np.quantile(outcome[train], [0.25, 0.5, 0.75]), outcome)
    for name, column in candidates.items():
        if isinstance(column, Column):
            column = _with_spelling(column, chunk, parsed, outcome, train, notation)
            candidates[name] = _fit_input(column, chunk, parsed, train, options)
            if column.kind == "category" and not has_role(name, options.categorical):
                notation.file.notes += kinds.why_not_amounts(name, chunk, notation.missing)
    inputs = [column for column in candidates.values() if isinstance(column, Column)]
    dropped = [[name, reason] for name, reason in candidates.items() if isinstance(reason, str)]
    if not inputs:
        reasons = "".join(f" {quoted(name)}: {reason}." for name, reason in dropped[:5])
        reasons += "".join(f" {note}" for note in notation.file.notes[:5])
        raise GAPAError(f"{source} has no column to predict from.{reasons} Add one, or check `separator`.")
    # A time of day alone falls on day 0, and has no distance from a date.
    dates = [
        c.name for c in sorted(inputs, key=lambda c: c.centre) if c.kind == "date" and not 0 <= c.centre < 1
    ]
    gaps = [Column(name, "gap", since=dates[0]) for name in dates[1:]]
    inputs += [_fit_number(gap, v, options) for gap in gaps if _varies(v := gap.values(parsed)[train])]
    by_value = options.reading_rules > 1
    habits = {"separator": notation.file.separator, **notation.settled}
    return Encoding(inputs, targets, dropped, list(options.missing), **habits, missing_by_value=by_value)


def _target_kind(name: str, chunk: Chunk, options: TableOptions) -> Column:
    column = kinds.written_kind(name, chunk.column(name), options)
    assert column is not None
    if options.task == "classification":
        return Column(name, "category")
    if column.kind == "date":
        raise GAPAError(
            f"The target {quoted(name)} holds dates. Predict a number, such as the days until then."
        )
    return replace(column, kind="number") if options.task == "regression" else column


def _with_task(target: Column, chunk: Chunk, parsed: Parsed, options: TableOptions) -> Column:
    if target.kind == "number" and options.task is None and len(options.targets) == 1:
        values = parsed[target.name]
        distinct = [] if (values % 1).any() else sorted(pd.unique(values))
        if distinct == [0, 1]:
            parsed[target.name] = cells.labels(chunk.column(target.name), kinds.markers(options))
            return Column(target.name, "category")
        if 1 < len(distinct) <= DOUBTFUL_CLASSES:
            text = (
                f"The target {quoted(target.name)} holds {len(distinct)} different whole numbers, such as "
                f"{values[0]:,.0f} in row {chunk.rows[0]}, which may be amounts or classes. Set `task` to "
                "regression or classification."
            )
            likely = "regression" if len(distinct) > 2 else "classification"
            raise TableError([TableProblem(text, {"task": likely})], options)
    if target.kind == "category" and len(options.targets) > 1:
        raise GAPAError(
            f"The target {quoted(target.name)} holds classes, and several targets must all be numbers. "
            "Fit one model for each column of classes."
        )
    return target


def _with_spelling(
    column: Column,
    chunk: Chunk,
    parsed: Parsed,
    outcome: np.ndarray | None,
    train: np.ndarray,
    notation: Notation,
) -> Column:
    """Categories are read again, as they are written, if merging their spellings lost something."""
    if column.kind != "category":
        return column
    raw = chunk.column(column.name)
    if not (
        spellings.lookalike_marker(raw, notation.missing)
        or spellings.keeps_apart(raw, parsed[column.name], outcome, train)
    ):
        return column
    parsed[column.name] = cells.labels(raw, (), exact=True)
    return replace(column, exact=True)


def _fit_target(
    target: Column, chunk: Chunk, parsed: Parsed, train: np.ndarray, options: TableOptions
) -> Column:
    if target.kind == "number":
        if _varies(values := parsed[target.name][train]):
            if _coarseness(values) > COARSEST_TARGET:
                raise GAPAError(
                    f"The target {quoted(target.name)} varies too little around {np.median(values):.10g} for "
                    "a network's 32-bit numbers. Subtract a constant from it."
                )
            return replace(_fit_number(target, values, options), centred=False)
    elif len(counts := _counts(target, parsed, train)) > min(MAX_CLASSES, train.sum() / 2):
        raise GAPAError(
            f"The target {quoted(target.name)} has {len(counts):,} different labels in {train.sum():,} "
            f"training rows, such as {listed(list(counts.index), 3)}. Classes must repeat, and the limit is "
            f"{MAX_CLASSES:,}. If these are amounts, write them as plain numbers."
        )
    elif len(counts) > 1:
        levels = sorted(counts.index, key=lambda level: level.zfill(20) if level.isdigit() else level)
        return replace(target, levels=levels, spellings=_spellings(target, levels, chunk, parsed, train))
    raise GAPAError(
        f"The target {quoted(target.name)} is the same in every training row that has one. Name another, or "
        "set `missing` if one of its classes is written like a missing value."
    )


def _input_kind(name: str, chunk: Chunk, options: TableOptions) -> Column | str:
    if has_role(name, options.ignore):
        return "named in `ignore`"
    if (column := kinds.written_kind(name, chunk.column(name), options)) is None:
        return "empty"
    if has_role(name, [*options.numeric, *options.categorical]):
        return column
    if kinds.is_index(column, chunk.column(name)):
        return "a DataFrame's index (`numeric` keeps it)"
    role = kinds.named_role(column, chunk.column(name), options)
    if role == "identifier":
        return "an identifier (`numeric` or `categorical` keeps it)"
    return Column(name, "category") if role else column


def _fit_input(
    column: Column, chunk: Chunk, parsed: Parsed, train: np.ndarray, options: TableOptions
) -> Column | str:
    name = column.name
    if column.kind != "category":
        counts_rows = kinds.counts_rows(parsed[name], first=name == chunk.cells.field(0).name)
        if column.kind == "number" and counts_rows and not has_role(name, options.numeric):
            return "a row number or identifier (`numeric` keeps it)"
        values = parsed[name][train]
        return _fit_number(column, values, options) if _varies(values) else "the same in every training row"
    counts = _counts(column, parsed, train)
    if len(counts) == 1:
        return "the same in every training row"
    common = counts[counts >= max(2, RAREST_SHARE * train.sum())].iloc[:MAX_COMMON]
    if common.sum() < LEAST_COVER * train.sum() and not has_role(name, options.categorical):
        return "an identifier or free text (`categorical` keeps it)"
    if common.empty:
        return "no value is frequent enough to learn from"
    levels = list(counts.index[:MAX_LEVELS])
    written = _spellings(column, levels[: len(common)], chunk, parsed, train)
    return replace(column, levels=levels, spellings=written, had_missing="" in levels)


def _varies(values: np.ndarray) -> bool:
    absent = np.isnan(values)
    return not absent.all() and bool(absent.any() or values.min() < values.max())


def _fit_number(column: Column, values: np.ndarray, options: TableOptions) -> Column:
    known = values[~np.isnan(values)]
    centre = float(np.median(known))
    column = replace(column, centre=centre, had_missing=len(known) < len(values))
    # Without the median's repeats, a column of mostly zeros is judged by its other values.
    rest = known[known != centre]
    if not options.keep_extremes and len(rest) >= 20:
        low = min(centre, float(np.quantile(rest, 0.01, method="higher")))
        high = max(centre, float(np.quantile(rest, 0.99, method="lower")))
        column = replace(column, low=low - FENCE * (high - low), high=high + FENCE * (high - low))
    usual = np.sort(known[~column.is_extreme(known)])
    margins = np.clip([np.ptp(usual[:TAIL_ROWS]), np.ptp(usual[-TAIL_ROWS:])], *MARGINS * np.ptp(usual))
    column = replace(column, least=float(usual[0]), most=float(usual[-1]), margins=margins.tolist())
    if column.kind != "date":
        return replace(column, centred=_coarseness(usual) > COARSEST_INPUT)
    # A cycle that the data does not span twice is only a second, bent copy of the trend.
    return replace(column, periods=[p for p in PERIODS if np.ptp(known) > 2 * p and np.ptp(known % p) > 0])


def _coarseness(values: np.ndarray) -> float:
    """The step of float32 at the median, as a share of the values' usual distance from it."""
    centre = np.median(values)
    away = np.abs(values[values != centre] - centre)
    return float(np.spacing(np.float32(abs(centre))) / np.median(away)) if len(away) else 0.0


def _counts(column: Column, parsed: Parsed, train: np.ndarray) -> pd.Series:
    """Training rows for each label, the most frequent first."""
    found = pc.value_counts(parsed[column.name].filter(train).fill_null(""))
    counts = pd.Series(found.field("counts").to_numpy(), index=found.field("values").to_pandas())
    return counts.sort_values(ascending=False, kind="stable")


def _spellings(
    column: Column, levels: list[str], chunk: Chunk, parsed: Parsed, train: np.ndarray
) -> list[str]:
    """The most frequent way in which each level is written."""
    pairs = pd.DataFrame(
        {
            "level": parsed[column.name].filter(train).to_pandas(),
            "written": cells.as_text(chunk.column(column.name)).filter(train).to_pandas(),
        }
    )
    usual = pairs[pairs["level"].isin(levels)].value_counts().reset_index().drop_duplicates("level")
    written = dict(zip(usual["level"], usual["written"].str.strip(), strict=True))
    return [written.get(level, "") for level in levels]
