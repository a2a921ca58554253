"""What the command line prints."""

import io
import sys

import pandas as pd
import pytest
from tqdm import tqdm

from gapa_lightning.cli import console
from tests.tables import changed, houses, saved

FIT = ["fit", "--model", "BackboneModule", "--model.width", 8, "--model.steps", 6]
FIT += ["--trainer.accelerator", "cpu", "--data", "TableDataModule", "--data.target", "price", "--data.path"]


def test_a_fit_prints_few_lines_and_its_next_commands_run_as_printed(shown):
    path = saved(changed("area", 9, 1e6), "my houses.csv")
    lines = shown(*FIT, path, "--trainer.callbacks+=GAPACallback", "--trainer.default_root_dir", "my runs")
    text = "\n".join(lines)
    assert len([line for line in lines if not line.startswith("  ")]) <= 30
    assert "'area' is extreme in row 9" in text and "Read 100 rows of my houses.csv" in text
    assert [word for word in ("GPU available", "Seed set", "workers", "params", "Tip") if word in text] == []
    lines = shown(pasted=lines[-1])
    scores = pd.read_csv("my runs/lightning_logs/version_1/metrics.csv").iloc[0]
    (nll,) = [line.split()[1:] for line in lines if line.startswith("test_gapa_nll")]
    assert list(map(float, nll)) == pytest.approx(scores[["test_gapa_nll", "test_gapa_nll_constant"]], 1e-4)
    assert not any("dirpath" in line for line in lines)
    saved(houses(7), "NEW.csv")
    shown(pasted=lines[-1])
    assert len(pd.read_csv("predictions.csv")) == 7


def test_lightnings_own_output_appears_on_request(shown):
    text = "\n".join(shown(*FIT, saved(houses()), "--lightning_output"))
    assert "GPU available" in text and "Trainable params" in text


def test_a_terminal_gets_one_bar_for_all_epochs(gapa, monkeypatch):
    bars = []

    def bar(**options):
        bars.append(tqdm(**options | {"delay": 0, "file": io.StringIO()}))
        return bars[-1]

    monkeypatch.setattr(console, "tqdm", bar)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    gapa(*FIT, saved(houses()))
    assert [(bar.desc, bar.n, bar.total) for bar in bars] == [("Training", 6, 6)]


def test_three_problems_give_one_message_whose_command_then_runs(shown):
    table = houses().assign(sold=[f"0{row % 9 + 1}/02/2024" for row in range(100)])
    path = saved(changed("area", 9, "don't know", table), encoding="cp1252")
    with pytest.raises(SystemExit) as caught:
        shown(*FIT, path)
    first, encoding, word, dates, _, command = caught.value.code.splitlines()
    assert first == "gapa: error: The table has 3 problems." and "`encoding`" in encoding
    assert "row 9 of the column 'area'" in word and "`missing`" in word
    assert "row 2 of the column 'sold'" in dates and "`day_first`" in dates
    text = "\n".join(shown(pasted=command))
    assert "1 missing" in text and "2024-02-01 to 2024-02-09" in text and "'Zürich'" in text
