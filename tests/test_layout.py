"""The rules of docs/architecture.md, checked on the source."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI

import gapa_lightning as gl

PACKAGE = Path(gl.__file__).parent
SHELLS = ["__init__", "cli", "callbacks", "modules", "plots", "datamodules"]
# A part imports only those after it.
ORDER = [*SHELLS, "metrics", "methods", "observe", "core", "storage", "compat", "errors"]
LEVELS = {part: level for level, parts in enumerate(ORDER) for part in parts.split()}
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def part_of(path):
    return path.parts[0].removesuffix(".py")


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private_names(tree):
    """Those that are imported, read as attributes, or defined as methods."""
    used = {part for name in imports(tree) for part in name.split(".")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            used.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            used |= {member.name for member in node.body if isinstance(member, ast.FunctionDef)}
    return {name for name in used if name.startswith("_") and not name.endswith("__")}


def test_imports_run_one_way():
    pairs = [
        (path, name.split(".")[1])
        for path, tree in TREES.items()
        for name in imports(tree)
        if name.startswith("gapa_lightning.")
    ]
    assert len(pairs) > 100
    wrong = [(path, to) for path, to in pairs if to != part_of(path) and LEVELS[to] <= LEVELS[part_of(path)]]
    assert wrong == []


def file_of(name):
    """The file of ours that holds a dotted name."""
    path = Path(*name.split(".")[1:])
    options = (file for stem in (path, *path.parents) for file in (Path(f"{stem}.py"), stem / "__init__.py"))
    return next(file for file in options if file in TREES)


def imported_files(tree):
    """With those that only a function or a type checker imports."""
    return {file_of(name) for name in imports(tree) if name.split(".")[0] == "gapa_lightning"}


def test_no_files_import_one_another_in_a_circle():
    graph = {path: imported_files(tree) for path, tree in TREES.items()}
    assert Path("core/tasks/__init__.py") in graph[Path("core/layout.py")]
    # Its error lists the circle.
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("method", ["gapa", "nngp", "laplace"])
def test_no_other_method_imports_a_method_nor_does_what_they_share(method):
    folder = Path("methods", method)
    users = {path for path, tree in TREES.items() if any(folder in f.parents for f in imported_files(tree))}
    assert users
    assert [path for path in users if part_of(path) == "methods" and folder not in path.parents] == []


def test_only_the_shells_and_compat_import_lightning():
    lightning = re.compile(r"(pytorch_)?lightning\b")
    users = {part_of(path) for path, tree in TREES.items() if any(map(lightning.match, imports(tree)))}
    assert "callbacks" in users and users <= {*SHELLS, "compat"}


def test_only_compat_uses_private_names_of_torch_and_lightning():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    theirs = {*dir(LightningModule()), *dir(LightningCLI), *dir(torch.Tensor), *dir(torch)}
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    ours |= {getattr(node, "attr", getattr(node, "id", None)) for node in stores}
    # Two of ours that a tensor has too, a named tuple's, Python's own, and laplace-torch's.
    ours = (ours - theirs) | {"_values", "_indices", "_replace", "_getframe"}
    ours |= {"_glm_predictive_marginals", "_glm_predictive_distribution"}
    used = {path: names for path, tree in TREES.items() if (names := private_names(tree) - ours)}
    assert used and {path: names for path, names in used.items() if part_of(path) != "compat"} == {}


def test_no_two_classes_share_a_name():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
