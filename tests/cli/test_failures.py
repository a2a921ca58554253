"""A damaged config or a failed write ends in one line and a failure, and loses nothing."""

from pathlib import Path

import pytest

import gapa_lightning as gl

CONFIG = (Path(__file__).parents[1] / "formats/37d6214/run/config.yaml").read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty or cut short"),
        (CONFIG[: CONFIG.index(b"\ndata:")], "empty or cut short"),
        (CONFIG[: CONFIG.index(b"\ndata:") + 3], "cannot be read as YAML"),
        (CONFIG[: CONFIG.index(b"\noptimizer:") - 2], "empty or cut short"),
        (CONFIG[:500] + bytes(512) + CONFIG[1012:], "cannot be read as YAML"),
        (CONFIG.decode().encode("utf-16"), "UTF-8"),
    ],
    ids=["empty", "between lines", "in a key", "in a value", "zeroed", "utf-16"],
)
def test_a_damaged_config_is_named(gapa, content, cause):
    Path("config.yaml").write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^gapa: error: config\.yaml .*{cause}"):
        gapa("fit", "--config", "config.yaml")


def test_a_fit_whose_calibration_cannot_be_written_fails_and_says_how_to_finish(gapa, monkeypatch):
    def no_room(*_):
        raise OSError("No space left on device")

    command = ["fit", "--model", "BackboneModule", "--model.width", 8, "--model.steps", 2]
    command += [
        "--data",
        "ToyDataModule",
        "--trainer.accelerator",
        "cpu",
        "--trainer.callbacks+=GAPACallback",
    ]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left") as failure:
        patch.setattr(gl.GAPA, "save", no_room)
        gapa(*command)
    gapa(*command, "--ckpt_path", str(failure.value).split("--ckpt_path ")[1].removesuffix("."))
    (path,) = Path().rglob("gapa-*.pt")
    assert gl.load(path, gl.BackboneModule.load_from_checkpoint(next(path.parent.glob("[ec]*.ckpt"))))
