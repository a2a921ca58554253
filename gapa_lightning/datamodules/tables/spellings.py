"""Whether two spellings, such as Oslo and OSLO or AA and Aa, are one thing or two."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.stats import chi2_contingency

from gapa_lightning.datamodules.tables import cells

# Labels of one or two letters are codes, in which case may be all that differs. These are words.
SHORT_WORDS = {"y", "n", "no", "ok", "ja", "si"}
# How often a column whose spellings do mean the same is kept apart, which costs little.
FALSE_ALARMS = 0.001
MOST_TESTS = 100
# Milli or mega, pico or peta, and bits or bytes.
SIZE_LETTERS = r"^(?!mph|mpg|min|mi$|mo$|pc|pt|pp)[mp](?=[a-zω]{0,2}(?:/|$))|(?<=^[kmgt])b"


def keeps_apart(
    raw: pa.ChunkedArray, merged: pa.ChunkedArray, outcome: np.ndarray | None, train: np.ndarray
) -> bool:
    """Whether a column's spellings make a distinction that its `merged` labels have lost.

    Args:
        outcome: `(rows,)`. The target, in a few classes, where the column is an input.
    """
    if len(raw.unique()) == len(merged.unique()):
        return False
    written = cells.labels(raw, (), exact=True)
    rows = pd.DataFrame(
        {"label": merged.fill_null("").to_pandas(), "written": written.fill_null("").to_pandas()}
    )
    spellings = rows.value_counts().reset_index()
    clashes = spellings[spellings.duplicated("label", keep=False)].groupby("label", sort=False)["written"]
    if any(label and _are_codes(list(words)) for label, words in clashes):
        return True
    if outcome is None:
        return False
    tested = list(clashes.groups)[:MOST_TESTS]
    rows = rows.assign(outcome=outcome)[train & rows["label"].isin(tested).to_numpy()]
    tables = (pd.crosstab(own["written"], own["outcome"]) for _, own in rows.groupby("label"))
    chances = (chi2_contingency(table, lambda_="log-likelihood").pvalue for table in tables)
    return any(chance * len(tested) < FALSE_ALARMS for chance in chances)


def _are_codes(spellings: list[str]) -> bool:
    """Typing and exporting give lower case, upper case and capitals. They do not give AaBb beside Aabb."""
    words = {word.rstrip(".") for word in spellings}
    some = min(words)
    if len(some) <= 2 and some.isalpha() and some.lower() not in SHORT_WORDS:
        return len(words) > 1
    mixed = {word for word in words if word not in (word.lower(), word.upper())}
    return len(mixed) > 1 and any(word not in (word.title(), word.capitalize()) for word in mixed)


def lookalike_marker(raw: pa.ChunkedArray, missing: cells.Markers) -> str | None:
    """A cell that stands for no value, but is just like the column's labels: NA beside EU, or - beside +."""
    distinct = pa.chunked_array([raw.unique()])
    text, absent = pc.utf8_trim_whitespace(cells.as_text(distinct)), cells.is_missing(distinct, missing)
    markers, labels = text.filter(absent).to_pylist(), text.filter(~absent)
    if "NA" in markers and len(labels) and pc.all(pc.match_substring_regex(labels, "^[A-Z]{2}$")).as_py():
        return "NA"
    return "-" if "-" in markers and "+" in labels.to_pylist() else None


def unit_spellings(raw: pa.ChunkedArray, unit: str) -> pd.Series:
    """How each cell spells `unit`, where case changes its size. Otherwise empty."""
    if not re.search(SIZE_LETTERS, unit):
        return pd.Series([], dtype=object)
    found = pc.extract_regex(cells.normalised(raw), rf"(?i)(?P<unit>\Q{unit}\E)")
    return pc.struct_field(found, "unit").to_pandas().dropna()


def same_size(spelling: str, other: str) -> bool:
    return re.findall(SIZE_LETTERS, spelling, re.I) == re.findall(SIZE_LETTERS, other, re.I)
