import sys

import pytest

from gapa_lightning.cli import main


@pytest.fixture
def gapa(monkeypatch):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["gapa", *map(str, args)])
        monkeypatch.setattr(sys, "path", sys.path[:])
        main()

    return run
