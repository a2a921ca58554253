"""What a calibrated method asks of its table, which `datamodules` provides, to take DataFrames."""

import os
import sys
from collections.abc import Iterable
from typing import Any, Protocol, Self

from torch import Tensor

from gapa_lightning.core.prediction.columns import SourceRows
from gapa_lightning.errors import GAPAError


class TableReader(Protocol):
    def state(self) -> dict[str, Any]: ...

    def continuing(self, stored: dict[str, Any] | None) -> Self: ...

    def inputs(self, table: Any) -> Iterable[Tensor]: ...

    def described_inputs(self, frame: Any) -> tuple[list[Tensor], SourceRows, Tensor | None]:
        """The batches, their rows, and a number for each row's entity where the table has a group."""

    def labelled(self, table: Any, *, adding: bool) -> tuple[Any, Self]: ...


def is_table(data: object) -> bool:
    """A DataFrame, or a file's path. Whoever has a DataFrame has imported pandas."""
    return isinstance(data, str | os.PathLike | getattr(sys.modules.get("pandas"), "DataFrame", str))


def needed(table: TableReader | None) -> TableReader:
    if table is None:
        raise GAPAError(
            "These error bars know no table, and so cannot read one. Get them with gl.load from the "
            "checkpoint of a fit on a TableDataModule, or pass a loader of batches."
        )
    return table
