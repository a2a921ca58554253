"""What the test rows say, in plain words. A fault must be both large and beyond chance to be named."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

from gapa_lightning.callbacks.report.groups import Grouping
from gapa_lightning.plots.outcomes import LEVEL, equal_bins, share_bounds

Grade = Literal["bad", "unknown", "caution", "good", "note"]

HEADLINES: dict[Grade, str] = {
    "bad": "Do not rely on these error bars: they are too confident.",
    "unknown": "These test rows cannot tell whether the error bars hold.",
    "caution": "The error bars can be used, with care.",
    "good": "The error bars hold on these test rows.",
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


def overall(findings: list[Finding]) -> Finding:
    """The gravest grade, with its headline."""
    grades = {finding.grade for finding in findings}
    grade = next(grade for grade in HEADLINES if grade in grades)
    return Finding(grade, HEADLINES[grade])


def judge(table: pd.DataFrame, groupings: list[Grouping], set_aside: float) -> list[Finding]:
    """`set_aside` more outcomes could not be scored, and count as misses."""
    # Outputs of one example err together, so only the examples count as independent.
    examples, findings = table["example"].nunique(), []
    if "covered" in table:
        findings.append(_coverage(table, examples, set_aside))
    if "confidence" in table:
        findings.append(_reliability(table, examples, set_aside))
        if "covered" not in table:
            findings.append(Finding("note", "There were too few validation rows for 90% prediction sets."))
    if not findings:
        return [Finding("unknown", "The fit had no validation data, so there are no probabilities.")]
    if findings[0].grade != "bad" and examples == len(table):
        findings += _weak_groups(groupings)
    if "novelty" in table:
        novel = (table["novelty"] > NOVEL).mean()
        if share_bounds(novel * examples, examples)[0] > MOST_NOVEL_SHARE:
            text = f"{novel:.0%} of the test rows are unlike the training rows, where 5% would be usual."
            findings.append(Finding("caution", text))
    return findings


def against_baseline(scores: dict[str, float]) -> list[Finding]:
    if "nll_constant" not in scores:
        return []
    gain = scores["nll_constant"] - scores["nll"]
    relation = "better than" if gain > 0.01 else "worse than" if gain < -0.01 else "as good as"
    baseline = "one error bar of constant width" if "crps" in scores else "one constant temperature"
    figures = f"NLL {scores['nll']:.3f} against {scores['nll_constant']:.3f}"
    text = f"The likelihood is {relation} with {baseline}: {figures}."
    return [Finding("caution" if gain < -0.1 else "note", text)]


def _coverage(table: pd.DataFrame, examples: int, set_aside: float) -> Finding:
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


def _reliability(table: pd.DataFrame, examples: int, set_aside: float) -> Finding:
    right, said = table["chosen"] == table["target"], table["confidence"].mean()
    share = right.sum() / (len(table) + set_aside)
    low, high = share_bounds(share * examples, examples)
    text = f"The predicted class was right in {share:.1%} of cases, and was given {said:.1%} on average."
    if high < said and share < said - TOLERANCE:
        return _shortfall(text, said - share)
    if low < said - OPEN_MARGIN:
        return Finding("unknown", f"{text} More test rows are needed to check that.")
    # Too much confidence in one range can cancel too little in another.
    for _, part in table.groupby(equal_bins(table["confidence"])):
        hit, claim, count = right[part.index].mean(), part["confidence"].mean(), part["example"].nunique()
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
        shares = grouping.groups["hits"] / grouping.groups["count"]
        weak = shares[(shares < LEVEL - GROUP_TOLERANCE) & (grouping.chances < 0.05 / tests)]
        if len(weak):
            worst = str(weak.idxmin())
            where = f"Where {grouping.name} is {worst}, coverage is only {weak.min():.0%}"
            findings.append(Finding("caution", f"{where} ({grouping.groups['count'][worst]:,} rows)."))
    return findings[:3]
