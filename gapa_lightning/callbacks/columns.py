"""The columns of a file of predictions, and the error for a file that cannot be written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from gapa_lightning.core.prediction import ClassPrediction, Prediction, RegressionPrediction
from gapa_lightning.datamodules.tables.cells import as_text
from gapa_lightning.datamodules.tables.datasets import OwnRows
from gapa_lightning.datamodules.tables.options import name_key
from gapa_lightning.errors import GAPAError

Columns = dict[str, pa.Array]

# A spreadsheet computes a cell that starts like this, unless it is a plain number.
FORMULA = r"^[\s\p{Z}]*[-+=@＝＋－＠]|^[\t\r]"
PLAIN_NUMBER = r"^\s*[-+]?[\d.,' ]*([eE][-+]?\d+)?%?\s*$"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GAPAError(f"{path} cannot be written ({error}). Close the file, or name another.") from error


def prediction_table(
    prediction: Prediction | Tensor, own: OwnRows | None, *, level: float, conformal: bool
) -> pa.Table:
    """The user's own columns, where the batch came from a table, and then ours."""
    classes = own.encoding.classes if own else None
    targets = [target.name for target in own.encoding.targets] if own else None
    if isinstance(prediction, ClassPrediction):
        columns = _class_columns(prediction, classes, level)
    elif isinstance(prediction, RegressionPrediction):
        lower, upper = prediction.interval(level, conformal)
        columns = _spread(dict(mean=prediction.mean, std=prediction.std, lower=lower, upper=upper), targets)
    elif classes:
        assert isinstance(prediction, Tensor)
        columns = {"class": _named(prediction.argmax(1), classes)}
    else:
        assert isinstance(prediction, Tensor)
        columns = _spread({"mean": prediction}, targets)
    if isinstance(prediction, Prediction) and prediction._novelty is not None:
        columns |= _spread({"novelty": prediction.novelty})
    if own is None:
        return pa.table(columns)
    columns = {name: column[: len(own.flags)] for name, column in columns.items()} | {"flags": own.flags}
    taken, prefix = set(map(name_key, own.cells.column_names)), ""
    while taken & {name_key(prefix + name) for name in columns}:
        prefix += "predicted_"
    names = own.cells.column_names + [prefix + name for name in columns]
    return pa.table([*own.cells.columns, *columns.values()], names)


def _spread(fields: dict[str, Tensor], names: list[str] | None = None) -> Columns:
    """A column for each output of each field: `mean`, or `mean_0`, `mean_1`, or with the outputs' names."""
    columns = {}
    for field, values in fields.items():
        values = torch.atleast_1d(values).detach()
        if values.is_floating_point():
            values = values.to(torch.promote_types(values.dtype, torch.float32))
        parts = values.reshape(len(values), -1).T.contiguous().cpu().numpy()
        for name, part in zip(names or range(len(parts)), parts, strict=True):
            columns[field if len(parts) == 1 else f"{field}_{name}"] = pa.array(part)
    return columns


def _named(codes: Tensor, classes: list[str]) -> pa.Array:
    return pa.array(classes).take(codes.cpu().numpy())


def _class_columns(prediction: ClassPrediction, classes: list[str] | None, level: float) -> Columns:
    chosen, axis = prediction._chosen, prediction._class_axis
    columns = {"class": _named(chosen, classes)} if classes and axis else _spread({"class": chosen})
    if prediction._temperature is None:
        rank_zero_warn("Only the class is written. For probabilities and sets, fit with validation data.")
        return columns
    columns |= _spread({"probability": prediction.probs}, classes if axis else None)
    try:
        sets = prediction.prediction_set(level).movedim(axis or -1, -1).cpu().numpy()
    except GAPAError as error:
        rank_zero_warn(f"No prediction set is written. {error}")
        return columns
    names = np.array(classes or [str(number) for number in range(sets.shape[-1])], object)
    places = sets.reshape(len(sets), -1, len(names)).swapaxes(0, 1)
    for place, masks in enumerate(places):
        name = "prediction_set" if len(places) == 1 else f"prediction_set_{place}"
        columns[name] = pa.array([" | ".join(names[mask]) for mask in masks], pa.string())
    return columns


def for_spreadsheets(table: pa.Table) -> pa.Table:
    """With an apostrophe before each name and cell that a spreadsheet would take for a formula."""
    columns = [column if _is_plain(column.type) else _defused(as_text(column)) for column in table.columns]
    return pa.table(columns, _defused(pa.chunked_array([table.column_names])).to_pylist())


def _is_plain(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind)


def _defused(text: pa.ChunkedArray) -> pa.ChunkedArray:
    risky = pc.and_not(pc.match_substring_regex(text, FORMULA), pc.match_substring_regex(text, PLAIN_NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)
