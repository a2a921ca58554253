import logging
import shlex
import sys

import pytest

from gapa_lightning.cli import main
from gapa_lightning.compat.lightning import info_logger


@pytest.fixture
def gapa(monkeypatch):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["gapa", *map(str, args)])
        monkeypatch.setattr(sys, "path", sys.path[:])
        main()

    return run


@pytest.fixture
def shown(gapa, capsys, monkeypatch, recwarn):
    """Runs a command, or the one that ends a printed line, and gives the lines that a user would see."""

    def run(*args, pasted=None):
        for logger in {info_logger(), *map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))}:
            monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(sys.stdout)])
            monkeypatch.setattr(logger, "propagate", False)
        capsys.readouterr()
        recwarn.clear()
        gapa(*(args or shlex.split(pasted.partition("gapa ")[2])))
        # Python hides these from users.
        warned = [str(w.message) for w in recwarn if w.category not in (DeprecationWarning, ResourceWarning)]
        return [*warned, *"".join(capsys.readouterr()).splitlines()]

    return run
