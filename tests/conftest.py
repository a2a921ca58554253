import gc
import os
from pathlib import Path

import pytest
import torch

import gapa_lightning as gl
from tests.support import shorten_the_noise_fit

# These are about what surrounds the calibration, and so get a short fit of the noise law.
SHORT_FIT = (
    *("callbacks/", "cli/", "compat/", "devices/", "storage/", "test_fit.py", "test_ranks.py"),
    *(
        "modules/test_frames.py",
        "modules/test_gapa.py",
        "modules/test_laplace.py",
        "modules/test_nngp.py",
        "methods/gapa/test_replay.py",
    ),
)


def pytest_collection_finish():
    # The collector would walk through all that was imported, again and again.
    gc.freeze()


@pytest.fixture(autouse=True)
def _short_noise_fit(request, monkeypatch):
    test = request.node
    if test.nodeid.removeprefix("tests/").startswith(SHORT_FIT) and not test.get_closest_marker("full_law"):
        shorten_the_noise_fit(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Every test is seeded, runs in its own folder and leaves the environment as it was."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("GAPA_DATA_DIR")
    if not folder or not (Path(folder) / "concrete" / "concrete.csv").is_file():
        pytest.skip("GAPA_DATA_DIR does not point at the benchmark data")
    return Path(folder)


@pytest.fixture
def few_steps(monkeypatch):
    """Shortens the variational fits of tests that run both methods with the same options."""
    monkeypatch.setitem(gl.GAPAModule.__init__.__kwdefaults__, "steps", 40)
    monkeypatch.setattr("gapa_lightning.modules.fit.STEPS", 40)
