import base64
import dataclasses
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure

import gapa_lightning as gl
from gapa_lightning import plots
from gapa_lightning.callbacks import ReportWriter
from gapa_lightning.callbacks.report import evidence
from gapa_lightning.callbacks.report.groups import groupings
from gapa_lightning.callbacks.report.verdict import judge, overall
from gapa_lightning.core.conformal import Conformal
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.metrics import NLL, Coverage
from gapa_lightning.plots.outcomes import outcomes
from tests.support import QUICK, Regressor, loader, loaders, mlp, noisy, trainer
from tests.tables import fitted, houses, network, saved, tensors


class Parsed(HTMLParser):
    """The page's tags, text, table rows and the text of its pictures."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.rows, self.drawn, self.cell = set(), "", [], [], False
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.cell = tag in ("td", "th")
        if tag == "tr":
            self.rows.append([])
        if self.cell:
            self.rows[-1].append("")
        if tag == "img":
            image = dict(attributes)["src"].removeprefix("data:image/svg+xml;base64,")
            self.drawn += ElementTree.fromstring(base64.b64decode(image)).itertext()

    def handle_endtag(self, tag):
        self.cell = False

    def handle_data(self, data):
        self.text += data
        if self.cell:
            self.rows[-1][-1] += data

    def score(self, name):
        return next(row[1:3] for row in self.rows if name in row[0])


def gaussian(rows, spread=1.0):
    """Predictions, and targets that scatter `spread` times as widely as predicted."""
    mean, std = torch.randn(rows, 1), torch.rand(rows, 1) + 0.5
    spread = spread(mean) if callable(spread) else spread
    return gl.RegressionPrediction(mean, std**2, std**2), mean + spread * std * torch.randn(rows, 1)


def classes(rows, temperature=1.0):
    logits = 2 * torch.randn(rows, 3)
    zero, labels = torch.zeros_like(logits), torch.multinomial(logits.softmax(1), 1)[:, 0]
    return gl.ClassPrediction(logits, zero, zero, _temperature=zero + temperature), labels


def verdict(prediction, target, set_aside=0):
    table = outcomes(prediction, target)
    findings = judge(table, groupings(table, None), set_aside)
    return overall(findings, "rows").grade, " ".join(finding.text for finding in findings)


@pytest.mark.parametrize(
    ("rows", "spread", "grade"),
    [(3000, 1, "good"), (3000, 1.4, "bad"), (3000, 0.6, "caution"), (15, 1, "unknown")],
)
def test_the_verdict_follows_the_true_spread(rows, spread, grade):
    assert verdict(*gaussian(rows, spread))[0] == grade


@pytest.mark.parametrize(("temperature", "grade"), [(1, "good"), (0.4, "bad"), (2, "caution")])
def test_the_verdict_follows_a_classifiers_confidence(temperature, grade):
    assert verdict(*classes(3000, temperature))[0] == grade


def test_the_verdict_names_a_weak_group_unfamiliar_rows_and_counts_unscored_rows_as_misses():
    grade, text = verdict(*gaussian(3000, lambda mean: torch.where(mean > 0.7, 1.6, 0.75)))
    assert grade == "caution" and re.search(r"Where predicted value is 0\.8.*coverage is only [67]\d%", text)
    prediction, target = gaussian(1000)
    grade, text = verdict(dataclasses.replace(prediction, _novelty=torch.ones(1000)), target)
    assert grade == "caution" and "100% of the test rows are unlike" in text
    assert verdict(prediction, target, set_aside=200)[0] == "bad"


def drawn(plot, *args):
    ax = Figure().subplots()
    plot(ax, *args)
    return ax


def test_the_plots_draw_the_true_figures():
    prediction, target = gaussian(20_000, spread=2)
    levels, shares = drawn(plots.plot_coverage, prediction, target).lines[-1].get_data()
    assert shares == pytest.approx([float(Coverage(level)(prediction, target)) for level in levels], abs=1e-3)
    spread, error = drawn(plots.plot_error_against_spread, prediction, target).lines[-1].get_data()
    np.testing.assert_allclose(error, 2 * spread, rtol=0.06)
    groups = np.where(np.arange(20_000) < 500, "$a_", "b")
    ax = drawn(plots.plot_group_coverage, prediction, target, groups)
    assert ax.containers[0].lines[0].get_xdata()[0] == pytest.approx(
        float(Coverage()(prediction[:500], target[:500]))
    )
    ax = drawn(plots.plot_novelty, dataclasses.replace(prediction, _novelty=torch.full((20_000,), 0.97)))
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([0] * 9 + [1])
    prediction, labels = classes(20_000)
    np.testing.assert_allclose(
        *drawn(plots.plot_reliability, prediction, labels).lines[-1].get_data(), atol=0.04
    )
    prediction = dataclasses.replace(
        prediction, _conformal=Conformal.from_scores(-prediction.log_prob(labels)[:30])
    )
    levels, shares = drawn(plots.plot_coverage, prediction, labels).lines[-1].get_data()
    inside = [
        prediction.prediction_set(level)[range(20_000), labels].double().mean().item() for level in levels
    ]
    assert max(levels) == 0.95 and shares == pytest.approx(inside)


def test_the_evidence_is_bounded_and_the_same_for_any_batches_and_ranks(monkeypatch):
    monkeypatch.setattr(evidence, "SAMPLE_SIZE", 100)
    prediction, target = gaussian(1001)
    alone, shares = evidence.Evidence(Ranks()), [evidence.Evidence(Ranks(rank, 2)) for rank in range(2)]
    alone.add(prediction, target)
    for rank, share in enumerate(shares):
        for rows in torch.arange(1001)[rank::2].split(50):
            share.add(prediction[rows], target[rows])
            assert sum(map(len, share._parts)) <= 200
    (sample, worst), (together, worst_together) = map(evidence.Evidence.merged, ([alone], shares))
    assert len(sample) == 100 and sample["example"].tolist() == together["example"].tolist()
    expected = prediction.std[:, 0].topk(10).indices.tolist()
    assert worst["example"].tolist() == worst_together["example"].tolist() == expected


class FigureLogger(CSVLogger):
    def __init__(self):
        super().__init__(".")
        self.figures = {}

    def log_image(self, key, images):
        self.figures[key] = images[0]


def test_a_users_own_trainer_gets_the_same_page_on_one_rank_and_on_two():
    module, callback, logger = Regressor(), gl.GAPACallback(), FigureLogger()
    run = trainer(callbacks=[ReportWriter("one.html"), callback], logger=logger)
    run.fit(module, *loaders(mlp()))
    x, y = noisy(module, 129)
    run.test(module, loader(x, y), verbose=False)
    page, prediction = Parsed("one.html"), callback.gapa(x)
    expected = [float(NLL()(one, y)) for one in (prediction, prediction.baseline)]
    assert list(map(float, page.score("NLL"))) == pytest.approx(expected, rel=1e-3)
    assert f"held {float(Coverage()(prediction, y)):.1%} of the targets" in page.text
    listed = [int(row[0]) for row in page.rows[-10:]]
    torch.testing.assert_close(prediction.std[listed, 0], prediction.std[:, 0].topk(10).values)
    assert logger.figures["report/novelty"].axes[0].get_xlabel() == "novelty"
    two = trainer(callbacks=[callback, ReportWriter("two.html")], devices=2, strategy=QUICK)
    two.test(module, loader(x, y), verbose=False)
    assert Parsed("two.html").text == page.text and "129 test rows" in page.text


def reported(table, target):
    checkpoint, gapa = fitted(saved(table), target=target, split="order")
    data = TableDataModule("houses.csv", target=target)
    trainer(callbacks=[gl.GAPACallback(), ReportWriter()]).test(network(), data, checkpoint, verbose=False)
    return Parsed("report.html"), gapa(tensors(data.test_dataloader())[0])


def test_a_classifiers_page_shows_the_users_names_and_cells_as_text():
    labels = {"Oslo": "<script>alert(1)</script>", "Zürich": "$\\frac{$ 東京\x1b", "New York": "{{ 7 * 7 }}"}
    name = '"><iframe src=x>'
    table = houses(300).replace(labels).rename(columns={"town": name})
    page, prediction = reported(table, name)
    assert not page.tags & {"script", "iframe", "link", "a"}
    assert name in page.text and "Reliability" in page.text
    assert {label.replace("\x1b", " ") for label in labels.values()} <= set(page.drawn)
    header, first = page.rows[-11:-9]
    row = table.iloc[240 + int(prediction.probs.amax(1).argmin())]
    assert int(first[0]) == row["id"] + 1 and first[1] == row[name]
    assert float(first[header.index("area")]) == row["area"]


def test_each_target_is_judged_apart_and_an_extreme_one_is_a_miss(monkeypatch):
    monkeypatch.setattr("gapa_lightning.callbacks.report.page.SHOWN_GROUPINGS", 0)
    table = houses(300)
    table.loc[299, "price"] = 429491
    page, prediction = reported(table, ["price", "area"])
    lower, upper = prediction.interval(0.9)
    y = torch.tensor(table[["price", "area"]][240:299].to_numpy().copy())
    for name, hits in zip(("price", "area"), ((lower <= y) & (y <= upper)).sum(0), strict=True):
        assert f"{name}: The 90% intervals held {hits / 60:.1%}" in page.text
    assert "Test rows with an extreme target: 1." in page.text and "row 301 (429,491)" in page.text


def test_a_run_without_error_bars_is_refused_before_training():
    with pytest.raises(gl.GAPAError, match="has no error bars"):
        trainer(callbacks=[ReportWriter()]).fit(Regressor(), *loaders(mlp()))
