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


# These fit many models or start processes. `make test-long` runs them, so that `make test` stays quick.
LONG = (
    *("callbacks/test_checkpoints.py", "callbacks/test_projects.py", "cli/test_commands.py"),
    *("cli/test_labelling.py", "compat/test_twins.py", "core/test_joint_outputs.py", "core/test_noise.py"),
    *("core/test_repair.py", "datamodules/test_table_reading.py", "devices/test_nccl_rules.py"),
    *("devices/test_second_device.py", "methods/gapa/test_architectures.py", "methods/gapa/test_export.py"),
    *("methods/gapa/test_language_models.py", "methods/nngp/test_recalibration.py", "modules/test_frames.py"),
    *("modules/test_laplace.py", "modules/test_nngp.py", "modules/test_trials.py", "test_docs.py"),
    *("test_docstrings.py", "test_ranks.py"),
)


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(LONG):
        item.add_marker("long")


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
