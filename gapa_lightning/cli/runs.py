"""The config that a fit in Python implies, so that the commands can use its checkpoint."""

import json
from typing import Any

from gapa_lightning.storage.files import read_torch_file
from gapa_lightning.storage.formats import kind_of
from gapa_lightning.storage.locations import is_file, matching, parent

MODULES = {"backbone": "BackboneModule", "nngp": "NNGPModule"}


def config_of_checkpoint(path: str) -> str | None:
    """As text, for a run of our own network or of the NNGP on a table. None for any other."""
    content = read_torch_file(path) if is_file(path) else {}
    kind = kind_of(content) or kind_of(content.get("state_dict", {}).get("_extra_state"))
    if kind not in MODULES or "TableDataModule" not in content:
        return None
    table = _arguments(content["datamodule_hyper_parameters"])
    # A DataFrame has left no path, and the parser asks for one.
    table["path"] = table.get("path") or ""
    config: dict[str, Any] = {
        "model": {"class_path": MODULES[kind], "init_args": _arguments(content["hyper_parameters"])},
        "data": {"class_path": "TableDataModule", "init_args": table},
    }
    if kind == "backbone" and matching(parent(path), "gapa-*.pt"):
        config["trainer"] = {"callbacks": [{"class_path": "GAPACallback"}]}
    return json.dumps(config)


def _arguments(saved: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in saved.items() if not name.startswith("_")}
