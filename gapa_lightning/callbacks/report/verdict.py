"""What the test rows say, in plain words. A fault must be both large and beyond chance to be named."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

from gapa_lightning.callbacks.report.groups import Grouping
from gapa_lightning.plots.outcomes import LEVEL, equal_bins, independent_count, share_bounds

Grade = Literal["bad", "unknown", "caution", "good", "note"]

HEADLINES: dict[Grade, str] = {
    "bad": "Do not rely on these error bars: they are too confident on {}.",
    "unknown": "The test cannot tell whether the error bars hold on {}.",
    "caution": "The error bars can be used, with care, on {}.",
    "good": "The error bars hold on {}.",
}
# Shortfalls in coverage or accuracy: one worth a warning, a grave one, and one that matters within a group.
TOLERANCE, GRAVE, GROUP_TOLERANCE = 0.02, 0.05, 0.1
# A confidence interval that reaches this far below the promise leaves the question open.
OPEN_MARGIN = 0.1
NOVEL, MOST_NOVEL_SHARE = 0.95, 0.15


@dataclass(frozen=True)
class Finding:
    grade: Grade
    text: str


def overall(findings: list[Finding], rows: str) -> Finding:
    """The gravest grade, with a headline that names the rows that were tested."""
    grades = {finding.grade for finding in findings}
    grade = next(grade for grade in HEADLINES if grade in grades)
    return Finding(grade, HEADLINES[grade].format(rows))


def judge(
    table: pd.DataFrame, groupings: list[Grouping], set_aside: float, group: str | None = None
) -> list[Finding]:
    """`set_aside` more outcomes could not be scored, and count as misses."""
    examples, findings = table["example"].nunique(), []
    for opening, part in _kinds_of_rows(table, group):
        checks = [
            check for name, check in (("covered", _coverage), ("confidence", _reliability)) if name in table
        ]
        found = [check(part, set_aside * len(part) / len(table)) for check in checks]
        findings += [Finding(finding.grade, opening + finding.text) for finding in found]
    if "confidence" in table and "covered" not in table:
        findings.append(Finding("note", "There were too few validation rows for 90% prediction sets."))
    if not findings:
        return [Finding("unknown", "The fit had no validation data, so there are no probabilities.")]
    if findings[0].grade != "bad" and examples == len(table):
        findings += _weak_groups(groupings)
    if "novelty" in table:
        # A new entity's rows are meant to be novel.
        familiar = table[~table["new"]] if "new" in table and not table["new"].all() else table
        is_novel = familiar["novelty"] > NOVEL
        novel, count = is_novel.mean(), independent_count(familiar, is_novel)
        if share_bounds(novel * count, count)[0] > MOST_NOVEL_SHARE:
            text = f"{novel:.0%} of the test rows are unlike the training rows, where 5% would be usual."
            findings.append(Finding("caution", text))
    return findings


def _kinds_of_rows(table: pd.DataFrame, group: str | None) -> list[tuple[str, pd.DataFrame]]:
    """Known and new entities are judged apart. Each part comes with the words that open its findings."""
    if group is None or "entity" not in table:
        return [("", table)]
    if "new" not in table:
        return [(f"For {table['entity'].nunique():,} values of {group}: ", table)]
    known, new = table[~table["new"]], table[table["new"]]
    parts = [
        (f"For known values of {group}: ", known),
        (f"For {new['entity'].nunique():,} new values of {group}: ", new),
    ]
    return [(opening, part) for opening, part in parts if len(part)]


def against_baseline(scores: dict[str, float]) -> list[Finding]:
    if "nll_constant" not in scores:
        return []
    gain = scores["nll_constant"] - scores["nll"]
    relation = "better than" if gain > 0.01 else "worse than" if gain < -0.01 else "as good as"
    baseline = "one error bar of constant width" if "crps" in scores else "one constant temperature"
    figures = f"NLL {scores['nll']:.3f} against {scores['nll_constant']:.3f}"
    text = f"The likelihood is {relation} with {baseline}: {figures}."
    return [Finding("caution" if gain < -0.1 else "note", text)]


def _coverage(table: pd.DataFrame, set_aside: float) -> Finding:
    examples = independent_count(table, table["covered"])
    share = table["covered"].sum() / (len(table) + set_aside)
    low, high = share_bounds(share * examples, examples)
    what = "intervals" if "std" in table else "prediction sets"
    chance = f"{low:.1%} to {high:.1%}, allowing for chance"
    text = f"The {LEVEL:.0%} {what} held {share:.1%} of the targets ({chance})."
    if high < LEVEL and share < LEVEL - TOLERANCE:
        return _shortfall(text, LEVEL - share)
    if low < LEVEL - OPEN_MARGIN:
        return Finding("unknown", f"{text} More test rows would narrow that range.")
    # An interval that ends on a bound holds all of the targets that sit there.
    spare = TOLERANCE + (table["on_bound"].mean() if "on_bound" in table else 0)
    if low > LEVEL and share > LEVEL + spare and "std" in table:
        return Finding("caution", f"{text} They are wider than they need to be.")
    return Finding("good", text)


def _reliability(table: pd.DataFrame, set_aside: float) -> Finding:
    right, said = table["chosen"] == table["target"], table["confidence"].mean()
    share, examples = right.sum() / (len(table) + set_aside), independent_count(table, right)
    low, high = share_bounds(share * examples, examples)
    text = f"The predicted class was right in {share:.1%} of cases, and was given {said:.1%} on average."
    if high < said and share < said - TOLERANCE:
        return _shortfall(text, said - share)
    if low < said - OPEN_MARGIN:
        return Finding("unknown", f"{text} More test rows are needed to check that.")
    # Too much confidence in one range can cancel too little in another.
    for _, part in table.groupby(equal_bins(table["confidence"])):
        hits, claim = right[part.index], part["confidence"].mean()
        hit, count = hits.mean(), independent_count(part, hits)
        if hit < claim - GROUP_TOLERANCE and share_bounds(hit * count, count, 0.998)[1] < claim:
            return Finding("caution", f"{text} But of those given about {claim:.0%}, {hit:.0%} were right.")
    if low > said and share > said + TOLERANCE:
        return Finding("caution", f"{text} The probabilities are more modest than they need to be.")
    return Finding("good", text)


def _shortfall(text: str, size: float) -> Finding:
    remedy = "Recalibrate, or fit again, with more labelled rows like those that you want to predict."
    return Finding("bad" if size > GRAVE else "caution", f"{text} That is too few. {remedy}")


def _weak_groups(groupings: list[Grouping]) -> list[Finding]:
    # Among many groups, one always looks poor by chance.
    tests, findings = sum(len(grouping.groups) for grouping in groupings), []
    for grouping in groupings:
        shares = grouping.groups["share"]
        weak = shares[(shares < LEVEL - GROUP_TOLERANCE) & (grouping.chances < 0.05 / tests)]
        if len(weak):
            worst = str(weak.idxmin())
            where = f"Where {grouping.name} is {worst}, coverage is only {weak.min():.0%}"
            findings.append(Finding("caution", f"{where} ({grouping.groups['count'][worst]:,} rows)."))
    return findings[:3]
