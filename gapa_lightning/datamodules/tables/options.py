"""What the user said about their table, and how names and rows are spoken of."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gapa_lightning.errors import GAPAError, check_choice

T = TypeVar("T")

MISSING = ("na", "n/a", "#n/a", "nan", "null", "?", "-")


@dataclass(frozen=True)
class TableOptions:
    """`TableDataModule` describes each one."""

    targets: Sequence[str]
    task: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    missing: Sequence[str] = MISSING
    keep_extremes: bool = False
    group: str | bool | None = None
    time: str | bool | None = None
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    sheet: str | None = None
    reading_rules: int = 2
    # Not the user's: the checks that have failed already, which the search for further problems leaves out.
    failed_checks: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_choice("task", self.task, ("regression", "classification", None))
        check_choice("decimal", self.decimal, (".", ",", None))
        check_choice("reading_rules", self.reading_rules, (1, 2))
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise GAPAError(f"separator is {self.separator!r}. Pass one character, such as ';', or 'tab'.")
        for option, name in (("group", self.group), ("time", self.time)):
            if name is True or (name and has_role(name, self.targets)):
                raise GAPAError(f"{option} is {name!r}. Name a column other than the target, or pass False.")
        if not self.targets:
            raise GAPAError("target is empty. Name the column to predict.")
        for names in ([*self.targets, *self.ignore], [*self.ignore, *self.categorical, *self.numeric]):
            keys = [name_key(name) for name in names]
            if twice := [name for name in names if keys.count(name_key(name)) > 1]:
                raise GAPAError(f"The options name the column {twice[0]!r} twice. Give it one role.")


def name_key(name: str) -> str:
    """Names match whatever their case, spaces and underscores."""
    return re.sub(r"[\s_\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def has_role(name: str, names: Sequence[str]) -> bool:
    return name_key(name) in map(name_key, names)


def prefixed(ours: dict[str, T], theirs: Sequence[str]) -> dict[str, T]:
    """Our columns, all renamed if the user's table has one of their names."""
    taken, prefix = set(map(name_key, theirs)), ""
    while taken & {name_key(prefix + name) for name in ours}:
        prefix += "predicted_"
    return {prefix + name: column for name, column in ours.items()}


def absent_columns(wanted: Sequence[str], names: Sequence[str], source: str) -> str:
    """Sentences on the wanted columns that are not among the names, if there are any."""
    keys = {name_key(name): name for name in names}
    if not (absent := [name for name in wanted if name_key(name) not in keys]):
        return ""
    nearest = [keys[key] for key in difflib.get_close_matches(name_key(absent[0]), keys, cutoff=0.5)]
    hint = f"The nearest names are {listed(nearest)}" if nearest else f"It has {listed(names, 20)}"
    return f"{source} has no column named {listed(absent)}. {hint}."


def quoted(cell: object) -> str:
    """On one short line, with control characters spelt out."""
    text = str(cell)
    return repr(text if len(text) <= 60 else text[:60] + "…")


def listed(items: Sequence[object], most: int = 5) -> str:
    return _shortened([quoted(item) for item in items[:most]], len(items))


def which_rows(rows: np.ndarray) -> str:
    return ("row " if len(rows) == 1 else "rows ") + _shortened([str(row) for row in rows[:5]], len(rows))


def _shortened(shown: list[str], count: int) -> str:
    return ", ".join(shown) + (f" and {count - len(shown):,} more" if count > len(shown) else "")
