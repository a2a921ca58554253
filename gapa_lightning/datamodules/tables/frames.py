"""A DataFrame as a table's cells."""

from contextlib import suppress
from numbers import Real
from typing import Any

import pandas as pd
import pyarrow as pa


class FrameSource:
    """It stands where a file's path does. Its copy of the frame is safe from the user's later edits."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame.copy()

    def __str__(self) -> str:
        return "the DataFrame"

    def cells(self) -> tuple[pa.Table, pa.Table]:
        """The columns and the named levels of the index and, in columns of mixed types, the true numbers."""
        index = self.frame.index
        named = [(name, values) for name, values in self.frame.items()]
        for level, name in enumerate(index.names):
            if name is not None and name not in self.frame.columns:
                named.append((name, index.get_level_values(level).to_series()))
        names = [str(name) for name, _ in named]
        pairs = [typed(values) for _, values in named]
        return pa.table([pair[0] for pair in pairs], names), pa.table([pair[1] for pair in pairs], names)


def typed(values: pd.Series) -> tuple[pa.Array, pa.Array]:
    """A column of one type keeps it. A mixed one becomes text, and its true numbers are given beside it."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    # Arrow would take a number among dates for a date.
    kinds = set(map(type, values.dropna())) if values.dtype == object else set()
    if len(kinds) < 2 or all(map(_is_number, kinds)):
        with suppress(pa.ArrowException, OverflowError, TypeError):
            # pandas' periods and intervals would come out as their inner numbers.
            if not isinstance((cells := pa.array(values, from_pandas=True)).type, pa.BaseExtensionType):
                return cells, pa.nulls(len(cells))
    known: list[Any] = [None if absent else cell for cell, absent in zip(values, values.isna(), strict=True)]
    numbers = [float(cell) if _is_number(type(cell)) else None for cell in known]
    text = [None if cell is None else str(cell) for cell in known]
    return pa.array(text, pa.string()), pa.array(numbers, pa.float64())


def _is_number(kind: type) -> bool:
    return issubclass(kind, Real) and kind is not bool
