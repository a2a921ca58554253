"""Knowing a table's loader, without importing pandas for those who have none."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gapa_lightning.datamodules.tables.datasets import TableRows


def table_rows(loaders: Sequence[Any]) -> "TableRows | None":
    """The table's rows, if they are what the one loader among these reads."""
    rows = getattr(loaders[0], "dataset", None) if len(loaders) == 1 else None
    tables = sys.modules.get("gapa_lightning.datamodules.tables.datasets")
    return rows if tables is not None and isinstance(rows, tables.TableRows) else None
