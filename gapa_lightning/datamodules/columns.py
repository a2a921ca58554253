"""Reading a file of known layout into tensors, and saying where it departs from that layout."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import torch
from pandas.errors import ParserWarning

from gapa_lightning.datamodules.base import Pair
from gapa_lightning.errors import GAPAError


def read_table(file: Path, *, header: bool = True, rows: int | None = None) -> pd.DataFrame:
    """The first `rows` of a Parquet file, or of comma-separated text, which may be compressed."""
    try:
        if file.suffix.lower() == ".parquet":
            return pd.read_parquet(file).iloc[:rows]
        # Left to itself, pandas shifts every column by one when the first row is longer than the header.
        # With index_col=False it allows a trailing comma, but only warns when it drops a value.
        with warnings.catch_warnings(action="error", category=ParserWarning):
            return pd.read_csv(file, header=0 if header else None, nrows=rows, index_col=False)
    except (ValueError, OSError, EOFError, BadZipFile, ParserWarning) as error:
        raise GAPAError(
            f"{file} cannot be read ({str(error).strip()}). Supply a complete .parquet file, or "
            "comma-separated UTF-8 text."
        ) from error


def select(table: pd.DataFrame, names: Sequence[str], file: Path) -> pd.DataFrame:
    """The named columns, all of which must be there."""
    if missing := [name for name in names if name not in table.columns]:
        raise GAPAError(
            f"{file} has no column named {', '.join(missing)}. Its columns are {list(table.columns)}. "
            "Supply a file with those names; text needs them on its first line, separated by commas."
        )
    return table[list(names)]


def finite_numbers(table: pd.DataFrame, file: Path) -> pd.DataFrame:
    """The table as float64. Its first cell that is not a finite number is an error."""
    numbers = table.apply(pd.to_numeric, errors="coerce").astype("float64")
    bad = ~np.isfinite(numbers.to_numpy())
    if bad.any():
        row, column = np.unravel_index(bad.argmax(), bad.shape)
        cell = table.iloc[int(row), int(column)]
        found = "is empty or NaN" if pd.isna(cell) else f"holds '{cell!s}', which is not a finite number"
        raise GAPAError(
            f"In {file}, column {table.columns[column]} of data row {row + 1} {found}. Correct or remove "
            f"such rows: the file has {bad.any(axis=1).sum():,}."
        )
    return numbers


def minutes_since_midnight(hhmm: pd.Series) -> pd.Series:
    return hhmm // 100 * 60 + hhmm % 100


def to_tensors(table: pd.DataFrame, target: str | int) -> Pair:
    """Float32 inputs `(rows, columns - 1)` and targets `(rows, 1)`."""

    def convert(part: pd.DataFrame) -> torch.Tensor:
        # pandas stores columns contiguously, but batches are gathered by row.
        return torch.from_numpy(np.array(part, dtype=np.float32, order="C"))

    return convert(table.drop(columns=target)), convert(table[[target]])
