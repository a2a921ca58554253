"""A bounded record of a test run, which is the same for any batch size and number of ranks."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gapa_lightning.core.prediction import Prediction
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.sampling import sample_keys
from gapa_lightning.plots.outcomes import outcomes

SAMPLE_SIZE = 200_000
LEAST_CERTAIN = 10
# So few regression outputs may each have their own units, and are judged apart.
SEPARATE_OUTPUTS = 12


class Evidence:
    """A sample of the outcomes, and the least certain of them all. `example` counts over all ranks."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.examples, self.values = ranks, 0, 0
        self._parts: list[pd.DataFrame] = []
        self._held = 0

    def add(self, prediction: Prediction, target: Tensor) -> None:
        table, shape = outcomes(prediction, target), prediction.mean.shape
        # DistributedSampler deals rows out in turn.
        examples = (self.examples + torch.arange(len(target))) * self.ranks.size + self.ranks.rank
        self.examples, self.values = self.examples + len(target), self.values + len(table)
        if table.empty:
            return
        keys = sample_keys(examples, int(table["place"].max()) + 1).reshape(len(target), -1).numpy()
        apart = "std" in table and len(shape) == 2 and shape[1] <= SEPARATE_OUTPUTS
        table = table.assign(
            key=keys[table["example"], table["place"]],
            example=examples.numpy()[table["example"]],
            output=table["place"] if apart else 0,
        )
        self._parts.append(table)
        self._held += len(table)
        if self._held > 2 * SAMPLE_SIZE or len(self._parts) > 1000:
            self._trim()

    def _trim(self) -> None:
        table = pd.concat(self._parts, ignore_index=True)
        self._parts = [table.loc[_sample(table).index.union(_least_certain(table).index)]]
        self._held = len(self._parts[0])

    @staticmethod
    def merged(shares: list["Evidence"]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The sample and the least certain outcomes of all ranks."""
        table = pd.concat([part for share in shares for part in share._parts], ignore_index=True)
        return _sample(table).sort_values(["example", "place"]), _least_certain(table)


def _sample(table: pd.DataFrame) -> pd.DataFrame:
    return table.iloc[np.argsort(table["key"].to_numpy())[:SAMPLE_SIZE]]


def _least_certain(table: pd.DataFrame) -> pd.DataFrame:
    if "doubt" not in table:
        return table.iloc[:0]
    ranked = table.sort_values(["doubt", "example", "place"], ascending=[False, True, True])
    return ranked.groupby("output").head(LEAST_CERTAIN)
