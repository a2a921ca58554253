"""Predictions and their targets as one flat table, which is all that the checks of calibration need."""

import numpy as np
import pandas as pd
from scipy.stats import beta, t
from torch import Tensor

from gapa_lightning.core.prediction import Prediction

LEVEL = 0.9
LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, LEVEL, 0.95, 0.99)


def outcomes(prediction: Prediction, target: Tensor) -> pd.DataFrame:
    """A row for each labelled output of each example. A column is absent if it was not fitted.

    `example` and `place` say which output it is. `needed` is the lowest level whose interval or set holds
    the target, and `covered` whether `LEVEL` is enough. `doubt` ranks the least certain first.
    """
    columns = prediction._outcomes(target, LEVEL, LEVELS)
    examples = len(target)
    places = columns["target"].numel() // examples
    table = pd.DataFrame({name: v.detach().cpu().double().flatten().numpy() for name, v in columns.items()})
    table["example"], table["place"] = np.divmod(np.arange(len(table)), places)
    if prediction._novelty is not None:
        table["novelty"] = prediction.novelty.double().cpu().numpy()[table["example"]]
    if "needed" in table and ("reach" not in table or table["reach"].min() >= LEVEL):
        table["covered"] = table["needed"] <= LEVEL
    return table[prediction._labelled(target).flatten().cpu().numpy()]


def share_bounds(hits: float, count: float, confidence: float = 0.95) -> tuple[float, float]:
    """Clopper and Pearson's interval for a share."""
    tail = (1 - confidence) / 2
    low = beta.ppf(tail, hits, count - hits + 1) if hits > 0 else 0
    return float(low), float(beta.ppf(1 - tail, hits + 1, count - hits) if hits < count else 1)


def independent_count(table: pd.DataFrame, hits: pd.Series) -> float:
    """How many independent outcomes would tell the share of `hits` as exactly as this table's do.

    An example's outputs count as one. Rows of one `entity` count for less the more they err together, and few
    entities for less again, since they say little of that (Korn and Graubard, 1998).
    """
    examples = table["example"].nunique()
    if "entity" not in table or (entities := table["entity"].nunique()) == examples:
        return examples
    share = hits.mean()
    spread = ((hits - share).groupby(table["entity"]).sum() ** 2).sum() / len(table) ** 2
    if entities == 1 or spread == 0:
        return entities
    count = min(examples, share * (1 - share) / spread * (entities - 1) / entities)
    return max(1, count * (t.ppf(0.975, examples - 1) / t.ppf(0.975, entities - 1)) ** 2)


def equal_bins(values: pd.Series, most: int = 10, least_rows: int = 25) -> np.ndarray:
    """Bin numbers that give each bin about as many rows, and keep equal values together."""
    bins = max(1, min(most, len(values) // least_rows))
    return np.searchsorted(np.quantile(values, np.arange(1, bins) / bins), values)


def group_coverage(table: pd.DataFrame, groups: np.ndarray | pd.Categorical) -> pd.DataFrame:
    """For each group, its `count` of outcomes, the `share` covered, and how many count as `independent`."""
    grouped = (
        table.filter(["covered", "example", "entity"]).assign(group=groups).groupby("group", observed=True)
    )
    found = grouped.agg(count=("covered", "size"), share=("covered", "mean"))
    if "entity" not in table:
        return found.assign(independent=found["count"])
    return found.assign(independent=[independent_count(part, part["covered"]) for _, part in grouped])
