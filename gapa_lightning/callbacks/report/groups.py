"""Coverage within groups of test rows: by what was predicted, and by each column of a table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import beta

from gapa_lightning.datamodules.tables.columns import Column
from gapa_lightning.datamodules.tables.datasets import Context
from gapa_lightning.datamodules.tables.summary import shown_value
from gapa_lightning.plots.outcomes import LEVEL, equal_bins, group_coverage

MOST_GROUPS, MOST_STEPS = 8, 24


@dataclass(frozen=True)
class Grouping:
    """`groups` is from `group_coverage`."""

    name: str
    groups: pd.DataFrame
    # Whether it is by one of the user's columns.
    by_column: bool = False
    by_category: bool = False

    @property
    def chances(self) -> np.ndarray:
        """For each group, how likely so few hits are if its coverage is right."""
        hits, misses = (
            self.groups["independent"] * s for s in (self.groups["share"], 1 - self.groups["share"])
        )
        # The binomial distribution, for counts that need not be whole.
        return np.where(misses > 0, beta.cdf(1 - LEVEL, misses, hits + 1), 1)


def groupings(table: pd.DataFrame, context: Context | None) -> list[Grouping]:
    """The one with the most surprising shortfall comes first."""
    if "covered" not in table:
        return []
    labels = {}
    if "mean" in table:
        labels["predicted value"] = _ranges(table["mean"].to_numpy(), Column("", "number"), 5)
        if (steps := table["step"] if "step" in table else table["place"]).nunique() > 1:
            name = "step" if "step" in table else "output"
            labels[name] = _ranges(steps.to_numpy() + 1.0, Column("", "number"), MOST_STEPS, each=True)
    else:
        classes = context.encoding.classes if context else None
        labels["true class"] = _categories(table["target"].to_numpy().astype(int), classes)
    if "novelty" in table:
        labels["novelty"] = _ranges(table["novelty"].to_numpy().round(2), Column("", "number"))
    found = [Grouping(name, group_coverage(table, groups)) for name, groups in labels.items()]
    for column, values in zip(context.encoding.inputs, context.values, strict=True) if context else ():
        values = values[table["example"]]
        is_category = column.kind == "category"
        groups = (
            _categories(values, column.spellings, column.common) if is_category else _ranges(values, column)
        )
        found.append(Grouping(column.title, group_coverage(table, groups), True, is_category))
    found = [grouping for grouping in found if len(grouping.groups) > 1]
    return sorted(found, key=lambda grouping: grouping.chances.min())


def _categories(codes: np.ndarray, names: list[str] | None, most: int = MOST_GROUPS) -> pd.Categorical:
    known = codes[(codes >= 0) & (names is None or codes < len(names))]
    largest = pd.Series(known).value_counts().index[:most].tolist()
    labels = [str(code) if names is None else names[code] or "(missing)" for code in largest]
    return _labelled(pd.Index(largest).get_indexer(pd.Index(codes)), labels, "(others)")


def _ranges(values: np.ndarray, column: Column, most: int = 4, each: bool = False) -> pd.Categorical:
    """With `each`, so few distinct values get a group each."""
    known, codes, labels = ~np.isnan(values), np.full(len(values), -1), []
    if known.any():
        few = each and len(np.unique(values)) <= most
        codes[known] = np.unique(
            values if few else equal_bins(pd.Series(values[known]), most), return_inverse=True
        )[1]
    for code in range(codes.max() + 1):
        ends = values[codes == code].min(), values[codes == code].max()
        labels.append(" to ".join(dict.fromkeys(_short(column, end) for end in ends)))
    return _labelled(codes, labels, "(missing)")


def _short(column: Column, value: float) -> str:
    if column.kind == "date":
        return shown_value(column, value)[: 10 if value >= 1 or value < 0 else None]
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _labelled(codes: np.ndarray, labels: list[str], rest: str) -> pd.Categorical:
    """The code -1 takes the label `rest`."""
    return pd.Categorical(np.array([*labels, rest], object)[codes], list(dict.fromkeys([*labels, rest])))
