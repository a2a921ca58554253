"""A trained network's table, by which its error bars read DataFrames and files without a Trainer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from gapa_lightning.core.prediction.columns import Columns
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.datamodules.base import EVALUATION_BATCH_SIZE, Pair, already_collated
from gapa_lightning.datamodules.tables.datasets import NewRows
from gapa_lightning.datamodules.tables.files import Chunk, TableSource
from gapa_lightning.datamodules.tables.frames import FrameSource
from gapa_lightning.datamodules.tables.options import TableOptions, prefixed
from gapa_lightning.datamodules.tables.reading import LearntTable, read_held_out
from gapa_lightning.datamodules.tables.split import Origin
from gapa_lightning.datamodules.tables.structure import Structure
from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.formats import check_version
from gapa_lightning.storage.records import Record

# The options that bear on a DataFrame too, and those that only say how a file is written.
FRAME_OPTIONS = ("keep_extremes", "decimal", "day_first")
FILE_OPTIONS = ("missing", "encoding", "separator", "sheet")


@dataclass(frozen=True)
class FrameRows:
    """The rows that a prediction is for, with the names that its columns take."""

    frame: pd.DataFrame
    flags: np.ndarray
    targets: list[str]
    classes: list[str] | None

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: Any) -> Self:
        places = np.atleast_1d(np.arange(len(self))[rows.cpu().numpy() if isinstance(rows, Tensor) else rows])
        return replace(self, frame=self.frame.iloc[places], flags=self.flags[places])

    def beside(self, columns: Columns) -> pd.DataFrame:
        ours = prefixed(columns | {"flags": self.flags}, [str(name) for name in self.frame.columns])
        return self.frame.assign(**ours)


class TrainedTable(Record, schema="trained table"):
    """`calibrated_on` knows the rows that `update` or `recalibrate` has given to the calibration."""

    learnt: LearntTable
    options: dict[str, Any]
    calibrated_on: Origin | None = None

    @classmethod
    def of(cls, learnt: LearntTable, options: TableOptions, calibrated_on: Origin | None) -> Self:
        return cls(
            learnt, {name: getattr(options, name) for name in (*FRAME_OPTIONS, *FILE_OPTIONS)}, calibrated_on
        )

    @classmethod
    def of_checkpoint(cls, state: dict[str, Any], arguments: dict[str, Any]) -> Self:
        """From the DataModule's state and its arguments."""
        check_version(state["version"], "table", "This checkpoint's table encoding")
        options = {name: arguments[name] for name in FRAME_OPTIONS if name in arguments}
        return cls(LearntTable.from_state(state), options)

    def continuing(self, stored: dict[str, Any] | None) -> Self:
        """For the calibration in a file that holds `stored` as its table."""
        return replace(self, calibrated_on=self.from_state(stored).calibrated_on if stored else None)

    def new_rows(self, table: Any) -> NewRows:
        return NewRows(_source(table), self._options, self.learnt.encoding, Ranks())

    def inputs(self, table: Any) -> Iterator[Tensor]:
        return (x for x, _ in self.new_rows(table))

    def cells_at(self, table: Any, places: np.ndarray) -> pa.Table:
        """The table's own cells, in the order of `places`."""
        ordered, parts, start = np.sort(places), [], 0
        for chunk in self.new_rows(table)._file(self._options).chunks():
            parts.append(
                chunk.cells.take(ordered[(ordered >= start) & (ordered < start + len(chunk))] - start)
            )
            start += len(chunk)
        return pa.concat_tables(parts).take(np.searchsorted(ordered, places))

    def described_inputs(self, frame: Any) -> tuple[list[Tensor], FrameRows, Tensor | None]:
        if not isinstance(frame, pd.DataFrame):
            raise GAPAError("predict takes a DataFrame. For a file, use PredictionWriter or gapa predict.")
        inputs, own = zip(*self.new_rows(frame), strict=True)
        flags = np.concatenate([part.flags.to_numpy(zero_copy_only=False) for part in own])
        encoding = self.learnt.encoding
        rows = FrameRows(frame.copy(), flags, [c.name for c in encoding.targets], encoding.classes)
        chunk = Chunk(pa.concat_tables([part.cells for part in own]), np.arange(len(frame)))
        entities = (self.learnt.structure or Structure()).named_entities(chunk, encoding)
        return list(inputs), rows, None if entities is None else torch.from_numpy(entities)

    def labelled(self, table: Any, *, adding: bool) -> tuple[DataLoader[Pair], Self]:
        """A loader, and the table of the calibration that learns from it: afresh, or `adding` to this one."""
        earlier = self.calibrated_on if adding else None
        splits, hashes = read_held_out(_source(table), "new", self._options, self.learnt, earlier)
        loader = DataLoader(splits["new"], EVALUATION_BATCH_SIZE, collate_fn=already_collated)
        return loader, replace(self, calibrated_on=self.learnt.origin.for_later(hashes, earlier))

    @property
    def _options(self) -> TableOptions:
        return TableOptions([column.name for column in self.learnt.encoding.targets], **self.options)


def _source(table: Any) -> TableSource:
    return FrameSource(table) if isinstance(table, pd.DataFrame) else str(table)
