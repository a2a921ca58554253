import re
from pathlib import Path

import pytest
import torch

from tests.support import shorten_the_noise_fit

ROOT = Path(__file__).parent.parent


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_examples_for_an_existing_project_run_and_do_what_they_say():
    names = {}
    for example in examples("docs/existing-project.md"):
        exec(example, names)
    x, model = names["x"], names["model"]
    assert torch.equal(names["prediction"].mean, model(x[:5]))
    assert names["scores"]["test_gapa_nll"] < names["scores"]["test_gapa_nll_constant"]
    torch.testing.assert_close(names["gapa"](x).variance, names["callback"].gapa(x).variance)


def test_the_way_from_a_dataframe_to_monthly_updates_runs_and_keeps_its_coverage(monkeypatch):
    monkeypatch.setattr("gapa_lightning.modules.stand_ins.MOST_STEPS", 60)
    shorten_the_noise_fit(monkeypatch.setattr)
    names = {}
    for example in examples("docs/deployment.md"):
        exec(example, names)
    orders, coverage = names["orders"], list(names["coverage"].values())
    assert names["quotes"].index.equals(orders.index) and names["to_label"].index.nunique() == 20
    assert coverage[1] < 0.8 < min(coverage[2:]) and 0.85 < sum(coverage) / len(coverage) < 0.95
    stale = names["gl"].load(names["checkpoint"]).predict(orders).to_frame()
    errors = [(orders["price"] - quotes["expected"]).abs().mean() for quotes in (names["quotes"], stale)]
    assert errors[0] < errors[1] / 2


def run(page):
    names = {}
    for example in examples(page):
        exec(example, names)
    return names


def test_the_examples_of_totals_and_of_choosing_rows_run():
    names = run("docs/totals.md")
    torch.testing.assert_close(names["total"].mean[0], names["prediction"].mean[:40].sum(0))
    assert len(run("docs/selection.md")["more"].unique()) == 20


def test_the_examples_of_optimisation_run():
    pytest.importorskip("botorch")
    names = run("docs/optimisation.md")
    assert names["points"].abs().max() <= 2 and names["x"].grad.abs().min() > 0


def test_every_message_in_the_troubleshooting_page_is_one_that_the_code_raises():
    source = "".join(path.read_text() for path in (ROOT / "gapa_lightning").rglob("*.py"))
    source = re.sub(r"""["']\n\s+f?["']""", "", source)
    rows = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    messages = [message for row in rows for message in re.findall("`(.*?)`", row)]
    assert len(messages) > 30
    assert [message for message in messages if message not in source] == []


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
