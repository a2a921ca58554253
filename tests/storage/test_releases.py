"""What a release stored, and the names that it had, still serve. Never regenerate `tests/formats`."""

import json
from operator import attrgetter
from pathlib import Path

import pytest

import gapa_lightning as gl
from tests.storage.release import READERS, public_objects, signature

RELEASES = pytest.mark.parametrize(
    "folder",
    [path.parent for path in Path(__file__).parents[1].glob("formats/*/names.json")],
    ids=lambda p: p.name,
)
# No release's docs named these.
UNDOCUMENTED = ("Module.format_version", "Module.unpacker")
# These defaults are now chosen from the data. CHANGELOG.md has the steps.
NOW_CHOSEN = {"gapa_lightning.NNGP": "scaling", "gapa_lightning.NNGPModule": "activation"}


@RELEASES
@pytest.mark.parametrize("read", READERS)
def test_released_files_predict_as_they_did(folder, read):
    expected, found = json.loads((folder / "predictions.json").read_text())[read.__name__], read(folder)
    assert found.keys() == expected.keys()
    for name, fields in expected.items():
        for field, values in fields.items():
            assert found[name][field] == pytest.approx(values, rel=2e-5, abs=1e-6), (name, field)


@RELEASES
def test_released_names_take_their_released_arguments(folder):
    assert list(public_objects())
    for name, released in json.loads((folder / "names.json").read_text()).items():
        if name.endswith(UNDOCUMENTED):
            continue
        now = signature(attrgetter(name.removeprefix("gapa_lightning."))(gl))
        if released is not None:
            if name == "gapa_lightning.BackboneModule":
                # Its defaults follow its recipe. `test_table_network.py` has what released files get.
                released, now = ([p.rsplit(" ", 1)[0] for p in found] for found in (released, now))
            # Offsets are now fitted where the validation rows ask for them.
            released = [
                p.replace("offsets KEYWORD_ONLY False", "offsets KEYWORD_ONLY None") for p in released
            ]
            chosen = f"{NOW_CHOSEN.get(name)} KEYWORD_ONLY "
            released = [f"{chosen}None" if p.startswith(chosen) else p for p in released]
            # An argument may have become optional.
            needed = {p.rsplit(" ", 1)[0]: p for p in released if p.endswith(" required")}
            now = [needed.get(" ".join(p.split()[:2]), p) for p in now]
            assert set(released) <= set(now), name
            positional = [parameter for parameter in released if "POSITIONAL" in parameter]
            assert now[: len(positional)] == positional, name
            assert not [p for p in set(now) - set(released) if "required" in p and "VAR_" not in p], name
