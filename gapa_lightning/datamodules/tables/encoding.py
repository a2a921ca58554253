"""From parsed columns to a model's inputs and targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gapa_lightning.datamodules.tables.cells import Markers, by_value
from gapa_lightning.datamodules.tables.columns import UNKNOWN, Column, Parsed
from gapa_lightning.datamodules.tables.options import MISSING
from gapa_lightning.storage.records import Record


@dataclass(frozen=True)
class Features:
    """Inputs with their categories kept as codes until a batch is asked for, which spares the memory.

    `dense` is `(rows, numbers)`. `hot` is `(rows, categories)`: the input that is 1, or `width` for none.
    """

    dense: np.ndarray
    hot: np.ndarray
    width: int

    def __getitem__(self, rows: slice | np.ndarray) -> "Features":
        return Features(self.dense[rows], self.hot[rows], self.width)

    def tensor(self) -> Tensor:
        x = np.zeros((len(self.dense), self.width + 1), np.float32)
        x[:, : self.dense.shape[1]] = self.dense
        np.put_along_axis(x, self.hot, 1, axis=1)
        return torch.from_numpy(x[:, :-1].copy())


class Encoding(Record, schema="encoding"):
    """`dropped` pairs each unused column with the reason. `habits` tell how the file was written.

    Without `missing_by_value`, as in version 1, a number in `missing` matches text only as it is spelt.
    """

    inputs: list[Column]
    targets: list[Column]
    dropped: list[list[str]]
    missing: list[str]
    separator: str | None
    decimal: str | None
    day_first: bool | None
    missing_by_value: bool

    @property
    def classes(self) -> list[str] | None:
        return self.targets[0].spellings or None

    @property
    def habits(self) -> dict[str, Any]:
        return {"separator": self.separator, "decimal": self.decimal, "day_first": self.day_first}

    def markers(self, more: Sequence[str]) -> Markers:
        """What stands for no value in a later file."""
        if more == MISSING:
            # The default must not bring back a marker that the fit took for a label.
            columns = self.targets + [column for column in self.inputs if not column.exact]
            labels = {level.lower() for column in columns for level in column.levels}
            more = [marker for marker in more if marker not in labels]
        missing = [*self.missing, *more]
        return by_value(missing) if self.missing_by_value else missing

    @property
    def feature_names(self) -> list[str]:
        """In the order of `features`."""
        inputs = sorted(self.inputs, key=lambda column: column.kind == "category")
        return [name for column in inputs for name in column.feature_names]

    def features(self, parsed: Parsed) -> Features:
        """Numbers and dates come first, then one input for each common category."""
        rows = len(parsed[self.inputs[0].name])
        dense = [f for c in self.inputs if c.kind != "category" for f in c.features(c.values(parsed))]
        categories = [column for column in self.inputs if column.kind == "category"]
        first, width = len(dense), len(dense) + sum(column.common for column in categories)
        hot = np.empty((rows, len(categories)), np.int32)
        for place, column in enumerate(categories):
            codes = column.values(parsed)
            hot[:, place] = np.where((codes != UNKNOWN) & (codes < column.common), first + codes, width)
            first += column.common
        return Features(np.stack(dense, 1) if dense else np.empty((rows, 0), np.float32), hot, width)

    def target_values(self, parsed: Parsed) -> np.ndarray:
        """`(rows, targets)`: floats, or class numbers."""
        values = np.stack([target.values(parsed) for target in self.targets], 1)
        return values.astype(np.int64 if self.classes else np.float32)

    def flags(self, parsed: Parsed) -> dict[str, np.ndarray]:
        return {flag: rows for column in self.inputs for flag, rows in column.flags(parsed).items()}

    def row_hashes(self, parsed: Parsed) -> np.ndarray:
        """`(rows,)`, the same for the same values in any file format and on any machine."""
        hashes = np.zeros(len(parsed[self.inputs[0].name]), np.uint64)
        for column in self.inputs + self.targets:
            values = column.values(parsed) - column.origin
            bits = np.nan_to_num(values.astype(np.float32) + 0, nan=np.inf).view(np.uint32)
            hashes = (hashes ^ (hashes >> 29) ^ bits) * np.uint64(0x9E3779B97F4A7C15)
        return hashes
