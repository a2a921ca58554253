"""Each stored format's version, and the migrations that `schemas.py` cannot express as an added key."""

import re
from typing import Any

import torch

from gapa_lightning.errors import GAPAError

VERSIONS = {"calibration": 3, "gapa": 3, "laplace": 4, "nngp": 3, "backbone": 2, "table": 3, "config": 3}
# By a config's version and the name of one of our classes: the arguments that make it do what it did up to
# that version.
FORMER_DEFAULTS: dict[int, dict[str, dict[str, Any]]] = {
    1: {"BackboneModule": {"recipe": "plain"}, "TableDataModule": {"reading_rules": 1}},
    2: {"TableDataModule": {"group": False, "time": False}},
}


def stamp(kind: str) -> dict[str, Any]:
    """The entry by which a stored dictionary is recognised."""
    return {"gapa_lightning": {"kind": kind, "version": VERSIONS[kind]}}


def kind_of(content: Any) -> str | None:
    return content.get("gapa_lightning", {}).get("kind") if isinstance(content, dict) else None


def upgraded(content: Any, kind: str, source: str, otherwise: str) -> dict[str, Any]:
    """A stamped dictionary in the newest version. `otherwise` ends the error for one of another kind."""
    if kind_of(content) != kind:
        raise GAPAError(f"{source} {otherwise}")
    version = content["gapa_lightning"]["version"]
    check_version(version, kind, source)
    if (kind, version) == ("nngp", 1) and content["fitted"] is not None:
        return content | {"fitted": nngp_with_shared_calibration(content["fitted"])}
    return content


def check_version(found: int, kind: str, source: str) -> None:
    if found > VERSIONS[kind]:
        raise GAPAError(
            f"{source} has format version {found}, but this release reads versions up to {VERSIONS[kind]}. "
            "Upgrade gapa-lightning."
        )


def upgraded_config(config: Any, version: int, source: str) -> Any:
    """A run's config, or a part of it, in the newest version. Whatever it sets itself is kept."""
    check_version(version, "config", source)
    if not isinstance(config, dict):
        return config
    config = {key: upgraded_config(value, version, source) for key, value in config.items()}
    ours = re.fullmatch(r"(?:gapa_lightning\.(?:\w+\.)*)?(\w+)", config.get("class_path", ""))
    for last, defaults in FORMER_DEFAULTS.items():
        if ours and version <= last and ours[1] in defaults:
            config["init_args"] = defaults[ours[1]] | (config.get("init_args") or {})
    return config


def nngp_with_shared_calibration(fitted: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had a factor on the GP's whole variance or, for classes, both weights and a temperature."""
    old, scalers = fitted["calibration"], fitted["scalers"]
    if old is None:
        return fitted
    if scalers["classes"] is None:
        noise = max(fitted["solution"]["noise_variance"], 1e-100) * scalers["target_scale"].square()
        weights, baseline = (old["scale"] * noise.view_as(old["scale"]), old["scale"]), old["constant"]
    else:
        weights, baseline = old["scale"], old["constant"].square()
    new = {"constant": weights[0], "propagated": weights[1], "joint": torch.zeros_like(baseline)}
    new["familiarity"] = {"ranked": old["familiar"], "lengthscale": 0.0, "edge": 0.0, "reach": 0.0}
    return fitted | {"calibration": old | new | {"baseline": baseline}}
