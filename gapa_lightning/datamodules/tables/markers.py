"""Numbers that stand for no value without being listed in `missing`, by the rule that all targets follow."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from gapa_lightning.core.missing import LEAST_REPEATS, FarValues, far_values, may_be_missing
from gapa_lightning.datamodules.tables import cells
from gapa_lightning.datamodules.tables.columns import Column, Parsed
from gapa_lightning.datamodules.tables.files import Chunk, TableFile
from gapa_lightning.datamodules.tables.options import quoted, which_rows
from gapa_lightning.datamodules.tables.problems import TableError, TableProblem


def names_all_markers(missing: Sequence[str]) -> bool:
    """An empty `missing`, or one with a number, is the user's whole word on numbers."""
    return not missing or bool(cells.marker_values(cells.by_value(missing)))


def marked_target(target: Column, chunk: Chunk, parsed: Parsed, file: TableFile) -> Column:
    """It blanks a conventional marker in `parsed`, and asks about any other far value that repeats."""
    if target.kind != "number":
        return target
    values = parsed[target.name]
    markers, doubtful = _far_values(target, values)
    if doubtful and not file.options.keep_extremes:
        shown, rows = [f"{value:.12g}" for value in (*doubtful, *markers)], chunk.rows[values == doubtful[0]]
        text = (
            f"In {file.name}, the target {quoted(target.name)} is {shown[0]} in {which_rows(rows)}, far from "
            f"all its other values. If that stands for no label, set missing=[{', '.join(shown)}]. If it is "
            "real, set missing=[] or `keep_extremes`."
        )
        raise TableError([TableProblem(text, {"missing": shown})], file.options)
    return _blanked(target, parsed, markers)


def marked_input(column: Column, parsed: Parsed) -> Column:
    """It blanks a conventional marker that repeats. The network can learn what any other far value means."""
    if column.kind != "number" or not may_be_missing(torch.tensor(values := parsed[column.name]), None).any():
        return column
    markers = _far_values(column, values).markers
    return _blanked(column, parsed, [value for value in markers if (values == value).sum() >= LEAST_REPEATS])


def _far_values(column: Column, values: np.ndarray) -> FarValues:
    trained_on = torch.tensor([[column.least], [column.most]], dtype=torch.float64)
    return far_values(torch.tensor(values[:, None]), trained_on if trained_on.isfinite().all() else None)


def _blanked(column: Column, parsed: Parsed, markers: list[float]) -> Column:
    if not markers:
        return column
    parsed[column.name] = np.where(np.isin(parsed[column.name], markers), np.nan, parsed[column.name])
    return replace(column, markers=[*column.markers, *markers])
