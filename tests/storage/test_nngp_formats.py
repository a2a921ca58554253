"""Files written by released versions, which every later version must open. Never regenerate them."""

import json
from pathlib import Path

import pytest
import torch

import gapa_lightning as gl

FORMATS = Path(__file__).parents[1] / "formats"
EXPECTED = json.loads((FORMATS / "nngp_v1.json").read_text())
X = torch.tensor([[-1.0, 0.5], [0.2, 0.1], [6.0, -4.0]])


def assert_as_stored(values, name):
    for field, value in values.items():
        # A conformal bound has a margin for ties, which is not part of the file.
        tolerance = 2e-4 if field == "upper" else 1e-7
        assert value.flatten().tolist() == pytest.approx(EXPECTED[name][field], rel=tolerance), field


def test_a_checkpoint_of_version_1():
    path = FORMATS / "nngp_v1.ckpt"
    p = gl.NNGPModule.load_from_checkpoint(path, map_location="cpu", weights_only=True)(X)
    assert_as_stored(
        {"mean": p.mean, "variance": p.variance, "upper": p.interval(0.8, True)[1]}, "checkpoint"
    )


def test_a_saved_gp_of_version_1():
    p = gl.NNGP.load(FORMATS / "nngp_v1.pt")(X)
    assert_as_stored({"probs": p.probs, "variance": p.variance, "novelty": p.novelty}, "gp")


@pytest.mark.parametrize("name", ["nngp_conv_v2.pt", "nngp_conv_v2.pickle", "nngp_conv_v3.pt"])
def test_a_convolutional_gp(name):
    path = FORMATS / name
    gp = torch.load(path, weights_only=False) if path.suffix == ".pickle" else gl.NNGP.load(path)
    p = gp(torch.linspace(-1, 2, 18).view(2, 3, 3))
    expected = json.loads((FORMATS / "nngp_conv.json").read_text())
    assert torch.cat([p.mean, *p.interval(0.9)]).tolist() == pytest.approx(expected, rel=1e-7)
    assert gp.kernel.options()["kernel_size"] == [2, 2]


def test_a_gp_with_inducing_points_and_the_factors_that_its_updates_refer_to():
    p = gl.NNGP.load(FORMATS / "nngp_inducing_v3.pt")(X)
    expected = json.loads((FORMATS / "nngp_inducing.json").read_text())
    actual = torch.cat([p.mean, p.variance, p._factors[:, 160:176].flatten()])
    assert actual.tolist() == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_a_newer_version_and_another_kind_of_file_are_refused():
    content = torch.load(FORMATS / "nngp_v1.pt", weights_only=True)
    content["gapa_lightning"]["version"] += 99
    torch.save(content, "newer.pt")
    with pytest.raises(gl.GAPAError, match="Upgrade"):
        gl.NNGP.load("newer.pt")
    with pytest.raises(gl.GAPAError, match="does not hold an NNGP"):
        gl.NNGP.load(FORMATS / "backbone_v1.ckpt")
