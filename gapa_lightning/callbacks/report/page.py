"""One HTML page that needs no other file, no script and no network."""

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from gapa_lightning.callbacks.report.groups import MOST_GROUPS, Grouping, groupings
from gapa_lightning.callbacks.report.scope import Scope
from gapa_lightning.callbacks.report.verdict import Finding, against_baseline, judge, overall
from gapa_lightning.datamodules.tables.cells import as_text
from gapa_lightning.datamodules.tables.datasets import Context
from gapa_lightning.plots import checks
from gapa_lightning.plots.outcomes import share_bounds

SCORES = {
    "accuracy": ("Accuracy", "higher is better"),
    "coverage90": ("Coverage of the 90% interval", "should be near 90%"),
    "width90": ("Mean width of the 90% interval", "lower is better, at the same coverage"),
    "nll": ("Negative log likelihood (NLL)", "lower is better"),
    "crps": ("Ranked probability score (CRPS)", "lower is better; in the target's units"),
    "cqm": ("Coverage error over all levels (CQM)", "0 is ideal"),
    "brier": ("Brier score", "lower is better"),
    "ece": ("Expected calibration error (ECE)", "0 is ideal"),
}
# The column that a plot needs, its name, its drawing function and its caption.
PLOTS: list[tuple[str, str, Callable[..., None], str]] = [
    ("confidence", "Reliability", checks.draw_reliability, "Below the line, the model is too sure."),
    ("needed", "Coverage against level", checks.draw_coverage, "Below the line, the model is too sure."),
    (
        "std",
        "Error against spread",
        checks.draw_error_against_spread,
        "Above the line, errors exceed the bars.",
    ),
    ("novelty", "Novelty", checks.draw_novelty, "At the right, rows unlike the training data."),
]
SHOWN_GROUPINGS, SHOWN_CATEGORIES, SHOWN_COLUMNS = 4, 12, 30


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    figure: Figure

    @property
    def uri(self) -> str:
        image = io.BytesIO()
        # Text stays text, so the browser supplies the scripts that matplotlib's font lacks.
        with (
            matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gapa"}),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Glyph")
            self.figure.savefig(image, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


@dataclass(frozen=True)
class Section:
    """All that is shown for one target."""

    name: str
    findings: list[Finding]
    plots: list[Picture]
    groups: list[Picture]
    categories: list[pd.DataFrame]
    least_certain: pd.DataFrame


class Page:
    """`sample` and `least_certain` are outcomes; the test had `examples` rows and `values` outcomes."""

    def __init__(
        self,
        sample: pd.DataFrame,
        least_certain: pd.DataFrame,
        scores: dict[str, float],
        context: Context | None,
        scope: Scope,
        *,
        examples: int,
        values: int,
    ) -> None:
        self.scores, self.context, self.examples = scores, context, examples
        self.scope, sample = scope, scope.marked(sample)
        self.sampled = len(sample) if len(sample) < values else None
        self.sections = [
            self._section(int(part["output"].iloc[0]), part, least_certain, bool(sample["output"].any()))
            for _, part in sample.groupby("output")
        ]
        self.findings = [
            Finding(finding.grade, f"{section.name}: {finding.text}") if len(self.sections) > 1 else finding
            for section in self.sections
            for finding in section.findings
        ] + against_baseline(scores)
        if context and context.set_aside:
            why = "a class that training lacks" if context.encoding.classes else "an extreme target"
            text = f"Test rows with {why}: {context.set_aside:,}. They count as misses in this verdict only."
            self.findings.append(Finding("note", text))
        self.findings += [Finding("note", note) for note in scope.notes]
        self.verdict = overall(self.findings, scope.rows)

    def _section(
        self, output: int, table: pd.DataFrame, least_certain: pd.DataFrame, several: bool
    ) -> Section:
        context = self.context
        name = f"output {output}" if several else ""
        if context and len(context.encoding.targets) > table["place"].max() and table["place"].nunique() == 1:
            name = context.encoding.targets[output].name
        found = groupings(table, context)
        set_aside = context.set_aside * len(table) / self.examples if context else 0
        findings = judge(table, found, set_aside, self.scope.group)
        if "mean" in table:
            error, spread = (
                ((table["target"] - table["mean"]) ** 2).mean() ** 0.5,
                table["target"].std(ddof=0),
            )
            text = f"The root mean square error is {_figure(error)}; the targets vary by {_figure(spread)}."
            findings.append(Finding("note", text))
        plots = [_picture(title, text, draw, table) for needs, title, draw, text in PLOTS if needs in table]
        columns = [g.name for g in found if g.by_column and len(g.groups) <= MOST_GROUPS + 1][
            :SHOWN_GROUPINGS
        ]
        groups = [
            _picture(g.name, "", checks.draw_group_coverage, g.groups, 0.8 + 0.24 * len(g.groups))
            for g in found
            if not g.by_column or g.name in columns
        ]
        listed = self._listed(least_certain[least_certain["output"] == output])
        categories = [_by_value(grouping) for grouping in found if grouping.by_category][:SHOWN_CATEGORIES]
        return Section(name, findings, plots, groups, categories, listed)

    def _listed(self, table: pd.DataFrame) -> pd.DataFrame:
        """The least certain outcomes as text, beside the user's own cells."""
        context, examples = self.context, table["example"].to_numpy()
        columns: list[tuple[str, Any]] = [
            ("row", context.chunk.rows[examples]) if context else ("index", examples)
        ]
        if (table["place"] != table["output"]).any():
            columns.append(("position", table["place"]))
        if "std" in table:
            names = {"target": "actual", "mean": "mean", "std": "std", "lower": "lower", "upper": "upper"}
            columns += [(title, table[name].map(_figure)) for name, title in names.items()]
        elif "confidence" in table:
            classes = context.encoding.classes if context else None
            for name, title in (("target", "actual"), ("chosen", "predicted")):
                columns.append((title, [classes[i] if classes else i for i in table[name].astype(int)]))
            columns.append(("probability", table["confidence"].map("{:.1%}".format)))
        if "novelty" in table:
            columns.append(("novelty", table["novelty"].map("{:.2f}".format)))
        for name in context.chunk.cells.column_names[:SHOWN_COLUMNS] if context else ():
            cells = as_text(context.chunk.column(name).take(examples)).to_pylist()  # type: ignore[union-attr]
            columns.append((name, [checks.printable(cell or "", 60) for cell in cells]))
        rows = list(zip(*(cells for _, cells in columns), strict=True))
        return pd.DataFrame(rows, columns=[name for name, _ in columns])

    @property
    def score_rows(self) -> list[tuple[str, str, str, str]]:
        def shown(name: str) -> str:
            if name not in self.scores:
                return "–"
            value = self.scores[name]
            return f"{value:.1%}" if name.startswith(("accuracy", "coverage")) else _figure(value)

        return [
            (title, shown(name), shown(name if name == "accuracy" else f"{name}_constant"), hint)
            for name, (title, hint) in SCORES.items()
            if name in self.scores
        ]

    def html(self) -> str:
        loader = jinja2.PackageLoader("gapa_lightning.callbacks.report", "")
        templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        return templates.get_template("page.html").render(page=self)


def _by_value(grouping: Grouping) -> pd.DataFrame:
    """As text, with the most frequent value first."""
    rows = []
    for value, count, share, independent in grouping.groups.itertuples(name=None):
        low, high = share_bounds(share * independent, independent)
        rows.append((checks.printable(value, 60), f"{count:,}", f"{share:.0%}", f"{low:.0%} to {high:.0%}"))
    return pd.DataFrame(rows, columns=[grouping.name, "Rows", "Coverage", "Allowing for chance"])


def _picture(
    name: str, caption: str, draw: Callable[..., None], table: pd.DataFrame, height: float = 3
) -> Picture:
    figure = Figure(figsize=(4.2, height), layout="constrained")
    ax = figure.subplots()
    ax.spines[["top", "right"]].set_visible(False)
    draw(ax, table)
    return Picture(name, caption, figure)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
