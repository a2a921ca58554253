"""Telling rows that were repeated from rows that are equal by chance, as those of discrete data are."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gapa_lightning.datamodules.tables.columns import Column, Parsed

# Equal rows are chance if independent draws would be expected to give this share of their repeats.
CHANCE = 0.05
# So common a row will come again in new data, whatever made it common: a share of the rows, and a count.
COMMON_SHARE, COMMON_ROWS = 0.02, 10
# The inputs settle the target if they alone tell this share of the distinct rows apart.
SETTLED = 0.95


def copy_units(inputs: Sequence[Column], targets: Sequence[Column], parsed: Parsed) -> np.ndarray | None:
    """`(rows,)`: a number that only a row's copies share with it. None if there are no copies.

    Rows that are equal by chance get a number each, since new rows will repeat them too.
    """
    cell, chance_of_inputs = _joint(inputs, parsed)
    rows = len(cell)
    if cell.max() + 1 == rows:
        return None
    label, chance_of_target = _joint(targets, parsed)
    row = _paired(cell, label)
    equal, alike = _counts(row), _counts(cell)
    # Columns that move together repeat more than independent ones. Rows with other targets show how much.
    expected = np.maximum(rows * chance_of_inputs, alike - equal)
    if cell.max() + 1 < SETTLED * (row.max() + 1):
        expected = expected * chance_of_target
    copied = (expected < CHANCE * (equal - 1)) & (equal < max(COMMON_SHARE * rows, COMMON_ROWS))
    return pd.factorize(np.where(copied, row, rows + np.arange(rows)))[0] if copied.any() else None


def _joint(columns: Sequence[Column], parsed: Parsed) -> tuple[np.ndarray, np.ndarray]:
    """A number for each combination of values, and its probability if the columns were independent."""
    rows = len(parsed[columns[0].name])
    joint, chance = np.zeros(rows, np.int64), np.ones(rows)
    for name in dict.fromkeys(column.name for column in columns):
        values = parsed[name] if isinstance(parsed[name], np.ndarray) else parsed[name].to_pandas()
        codes = pd.factorize(values, use_na_sentinel=False)[0]
        joint, chance = _paired(joint, codes), chance * _counts(codes) / rows
        if joint.max() + 1 == rows:
            break
    return joint, chance


def _paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return pd.factorize(first * (second.max() + 1) + second)[0]


def _counts(codes: np.ndarray) -> np.ndarray:
    return np.bincount(codes)[codes]
