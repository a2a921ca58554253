"""Installing into an environment that holds exactly the floors. `make test-oldest` runs these."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]


def run(*command, **environment):
    result = subprocess.run(
        [*map(str, command)], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def test_this_environment_holds_the_floors():
    for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(line)
        floor = next(part.version for part in requirement.specifier if part.operator == ">=")
        assert Version(version(requirement.name).partition("+")[0]) == Version(floor), line


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_it_replaces_no_package_and_its_command_works(kind):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "gapa_lightning", "source/gapa_lightning", ignore=ignored)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    pip = sys.executable, "-m", "pip"
    if kind == "wheel":
        run(*pip, "wheel", "--no-deps", "./source")
        (source,) = Path().glob("*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "."],
        ):
            run("git", "-C", "source", *words)
        source = f"git+{Path('source').absolute().as_uri()}"
    report = json.loads(run(*pip, "install", "--quiet", "--dry-run", "--report", "-", source))
    assert {item["metadata"]["name"] for item in report["install"]} <= {"gapa-lightning"}
    run(*pip, "install", "--no-deps", "--target", "site", source)
    site = {"PYTHONPATH": str(Path("site").absolute())}
    data = ["--data", "ToyDataModule", "--trainer.accelerator", "cpu", "--trainer.callbacks+=GAPACallback"]
    run("site/bin/gapa", "fit", "--model", "BackboneModule", "--model.steps", 40, *data, **site)
    (checkpoint,) = Path().rglob("epoch*.ckpt")
    run("site/bin/gapa", "test", "--ckpt_path", checkpoint, "--report", "report.html", **site)
    run("site/bin/gapa", "predict", "--ckpt_path", checkpoint, "--output", "out.csv", **site)
    table = pd.read_csv("out.csv")
    assert Path("report.html").is_file() and (table.lower < table.upper).all() and len(table) == 500
