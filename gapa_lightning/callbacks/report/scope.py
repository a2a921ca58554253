"""Which kind of rows a table's test rows stand for, and what is known of other kinds."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from gapa_lightning.core.widening import Widening
from gapa_lightning.datamodules.tables.columns import Column
from gapa_lightning.datamodules.tables.datasets import Context, TableRows
from gapa_lightning.datamodules.tables.summary import shown_value


@dataclass(frozen=True)
class Scope:
    """`rows` names the test rows in the verdict, and `notes` speak of others.

    Attributes:
        entities: For each test row, a number that it shares with those that err together with it.
        new: Where the entity is an input: whether each test row's is new to the model.
        backtest: The backtest, as text.
    """

    rows: str = "these test rows"
    notes: list[str] = field(default_factory=list)
    group: str | None = None
    entities: np.ndarray | None = None
    new: np.ndarray | None = None
    backtest: pd.DataFrame = field(default_factory=pd.DataFrame)

    @classmethod
    def of(cls, table: TableRows | None, widening: Widening | None) -> "Scope":
        if table is None or (context := table.context) is None:
            return cls()
        group, entities, new = table.structure.group, table.entities, None
        drawn = {"random": "rows drawn at random from", "order": "the last rows of", "file": "the rows of"}
        rows, notes = f"{drawn[context.chosen]} {context.source}", []
        if inputs := table.entity_inputs:
            new = np.isin(table.features.hot, inputs).sum(1) == 0
            kinds = [kind for kind, mask in (("known", ~new), ("new", new)) if mask.any()]
            rows += f", with {' and '.join(kinds)} values of {group}"
            # The known entities are no sample: they are those that will be predicted.
            entities = None if entities is None else np.where(new, entities, -1 - np.arange(len(new)))
        elif group is not None and context.chosen != "file":
            rows = f"new values of {group}, like those in {context.source}"
        elif context.chosen == "random":
            notes.append(
                "If you will predict for other customers, sites or the like, name their column as `group`."
            )
        time = next(
            (column for column in context.encoding.inputs if column.name == table.structure.time), None
        )
        if time is None:
            notes += ["If you will predict later rows, name their `time`."] * (context.chosen == "random")
            return cls(rows, notes, group, entities, new)
        rows += _period(time, context)
        if widening is None or not widening.backtest:
            notes.append(f"No backtest was made, so nothing is known of rows with a later {time.name}.")
            return cls(rows, notes, group, entities, new)
        notes.append(
            f"Rows with a later {time.name} get wider error bars, from the backtest below. No test vouches "
            "for those: update the calibration as their labels arrive."
        )
        return cls(rows, notes, group, entities, new, _backtest(time, widening))

    def marked(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        """With the columns `entity` and `new`, where they are known."""
        marks = {"entity": self.entities, "new": self.new}
        return outcomes.assign(**{name: v[outcomes["example"]] for name, v in marks.items() if v is not None})


def _period(time: Column, context: Context) -> str:
    values = context.values[context.encoding.inputs.index(time)]
    if not len(values := values[~np.isnan(values)]):
        return ""
    return f", where {time.name} is {shown_value(time, values.min())} to {shown_value(time, values.max())}"


def _backtest(time: Column, widening: Widening) -> pd.DataFrame:
    unit = "Days" if time.kind == "date" else time.name
    formats = {
        f"{unit} after training, up to": "{:,.4g}",
        "Predictions": "{:,.0f}",
        "Errors, against before": "× {:.2f}",
        "Held by unwidened 90% intervals": "{:.0%}",
    }
    columns = zip(formats.items(), zip(*widening.backtest, strict=True), strict=False)
    return pd.DataFrame({name: list(map(style.format, values)) for (name, style), values in columns})
