"""A table's rows as torch data sets, which keep the user's cells for the report and the predictions."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from gapa_lightning.compat.lightning import rank_zero_info, rank_zero_warn
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.datamodules.tables.columns import Parsed
from gapa_lightning.datamodules.tables.encoding import Encoding, Features
from gapa_lightning.datamodules.tables.files import Chunk, TableFile, TableSource
from gapa_lightning.datamodules.tables.notation import Notation
from gapa_lightning.datamodules.tables.options import TableOptions, quoted
from gapa_lightning.datamodules.tables.problems import TableError, with_all_problems
from gapa_lightning.datamodules.tables.structure import Structure
from gapa_lightning.errors import GAPAWarning
from gapa_lightning.observe.loading.reader import EVALUATION_BATCH_SIZE, Pair


@dataclass(frozen=True)
class Context:
    """What the report says of the test rows.

    Attributes:
        values: For each input column, its values in these rows.
        set_aside: Test rows that are not scored, since their target is extreme or an unknown class.
        summary: What was printed when the file was read.
    """

    source: str
    encoding: Encoding
    chunk: Chunk
    values: list[np.ndarray]
    set_aside: int
    summary: str
    # How the rows were chosen: at "random" or by their "order" in the training file, or as a "file".
    chosen: str = "random"


class TableRows(Dataset[Pair]):
    """`entities` numbers the rows' entities from 0, where some rows share one."""

    # A release's pickle has none of these.
    structure: Structure = Structure()
    encoding: Encoding | None = None
    entities: np.ndarray | None = None

    def __init__(
        self,
        features: Features,
        y: np.ndarray,
        context: Context | None,
        structure: Structure,
        encoding: Encoding,
        entities: np.ndarray | None,
    ) -> None:
        self.features, self.y, self.context = features, y, context
        self.structure, self.encoding, self.entities = structure, encoding, entities

    @property
    def time_input(self) -> int | None:
        return None if self.encoding is None else self.structure.time_input(self.encoding)

    @property
    def entity_inputs(self) -> list[int]:
        return [] if self.encoding is None else self.structure.entity_inputs(self.encoding)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> Pair:
        x, y = self.__getitems__([index])
        return x[0], y[0]

    def __getitems__(self, indices: list[int]) -> Pair:
        rows = np.array(indices, dtype=np.int64)
        return self.features[rows].tensor(), torch.from_numpy(self.y[rows])


class OwnRows:
    """The second item of a batch to predict. Lightning would try to move a dataclass's fields."""

    def __init__(self, encoding: Encoding, cells: pa.Table, flags: pa.Array) -> None:
        self.encoding, self.cells, self.flags = encoding, cells, flags


class NewRows(IterableDataset[tuple[Tensor, OwnRows]]):
    """Batches of a file to predict. The ranks' batches, joined in rank order, are in the file's order.

    Every rank reads every row, so that they all settle on one notation, and all stop at a bad cell.
    """

    def __init__(self, path: TableSource, options: TableOptions, encoding: Encoding, ranks: Ranks) -> None:
        self.path, self.options, self.encoding, self.ranks = path, options, encoding, ranks

    def __iter__(self) -> Iterator[tuple[Tensor, OwnRows]]:
        try:
            yield from self._batches()
        except TableError:
            with_all_problems(lambda options: sum(1 for _ in self._parsed(self._file(options))), self.options)
            raise

    def _file(self, options: TableOptions) -> TableFile:
        return TableFile(self.path, options, list(dict.fromkeys(c.name for c in self.encoding.inputs)))

    def _parsed(self, file: TableFile) -> Iterator[tuple[Chunk, Parsed, dict[str, np.ndarray]]]:
        notation = Notation(file, self.encoding.markers(file.options.missing), self.encoding.habits)
        for chunk in file.chunks():
            yield chunk, notation.read(chunk, file.present(chunk, self.encoding.inputs)), notation.flags

    def _batches(self) -> Iterator[tuple[Tensor, OwnRows]]:
        encoding, rank, size, file = self.encoding, self.ranks.rank, self.ranks.size, self._file(self.options)
        counts: dict[str, int] = {}
        total = flagged = 0
        for chunk, parsed, doubts in self._parsed(file):
            features, flags = encoding.features(parsed), np.full(len(chunk), "", object)
            for flag, rows in (encoding.flags(parsed) | doubts).items():
                if rows.any():
                    flags[rows] = [f"{before}; {flag}" if before else flag for before in flags[rows]]
                    counts[flag] = counts.get(flag, 0) + int(rows.sum())
            total, flagged = total + len(chunk), flagged + int((flags != "").sum())
            for start in range(0, len(chunk), EVALUATION_BATCH_SIZE * size):
                count = min(EVALUATION_BATCH_SIZE * size, len(chunk) - start)
                own = slice(start + count * rank // size, start + count * (rank + 1) // size)
                # A rank with no row keeps step by predicting one that is not written.
                x = features[own if own.start < own.stop else slice(1)].tensor()
                yield x, OwnRows(encoding, chunk.cells[own], pa.array(flags[own], pa.string()))
        for note in file.notes:
            rank_zero_info(f"{file.name}: {note}")
        if counts:
            found = ", ".join(f"{quoted(flag)} {count:,}" for flag, count in counts.items())
            rank_zero_warn(
                f"{flagged:,} of the {total:,} rows of {file.name} are flagged, and their error bars may "
                f"be too narrow: {found}.",
                category=GAPAWarning,
            )
