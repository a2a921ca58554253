"""Tensors as the named columns of a table."""

from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from gapa_lightning.core.conformal import check_level
from gapa_lightning.errors import GAPAError

# Numbers, or text with the type `object`.
Columns = dict[str, np.ndarray]
Levels = float | Sequence[float]
# The columns whose names start like this depend on the level.
BY_LEVEL = ("lower", "upper", "prediction_set")


class SourceRows(Protocol):
    """The rows of a DataFrame that a prediction is for."""

    @property
    def targets(self) -> list[str]: ...

    @property
    def classes(self) -> list[str] | None: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any) -> Self: ...

    def beside(self, columns: Columns) -> Any: ...


def listed_levels(level: Levels) -> list[float]:
    levels = list(dict.fromkeys(np.atleast_1d(level).tolist()))
    if not levels:
        raise GAPAError("level is empty. Pass a probability such as 0.9, or a list of them.")
    for each in levels:
        check_level(each)
    return levels


def joined_levels(columns: dict[float, Columns]) -> Columns:
    """With several levels, a column that depends on it ends in its percentage: `lower_50`, `lower_90`."""
    return {
        f"{name}_{100 * level:.10g}" if len(columns) > 1 and name.startswith(BY_LEVEL) else name: values
        for level, own in columns.items()
        for name, values in own.items()
    }


def number_columns(fields: dict[str, Tensor], names: list[str] | None = None) -> Columns:
    """A column for each output of each field: `mean`, or `mean_0`, `mean_1`, or with the outputs' names."""
    columns = {}
    for field, values in fields.items():
        values = torch.atleast_1d(values).detach()
        if values.is_floating_point():
            values = values.to(torch.promote_types(values.dtype, torch.float32))
        parts = values.reshape(len(values), -1).T.contiguous().cpu().numpy()
        for name, part in zip(names or range(len(parts)), parts, strict=True):
            columns[field if len(parts) == 1 else f"{field}_{name}"] = part
    return columns


def class_column(codes: Tensor, classes: list[str]) -> Columns:
    return {"class": np.array(classes, object)[codes.cpu().numpy()]}
