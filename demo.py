"""Train a network on Flights through the command line, add both kinds of GAPA, and compare them."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import gapa_lightning as gl
from gapa_lightning.datamodules import FlightsDataModule

METRICS = ["nll", "crps", "cqm", "coverage90", "width90"]


def gapa(command: str, folder: Path, *args: str) -> Path:
    """Run one command, and return its log folder."""
    line = [command, *args, "--trainer.default_root_dir", str(folder)]
    print("$ gapa", *line, flush=True)
    subprocess.run([str(Path(sys.executable).with_name("gapa")), *line], check=True)
    return folder / "lightning_logs" / "version_0"


def fit_and_test(folder: Path, *args: str) -> tuple[Path, "pd.Series[float]"]:
    run = gapa("fit", folder, *args, "--data", "FlightsDataModule", "--trainer.accelerator", "cpu")
    checkpoint = next(run.glob("checkpoints/*.ckpt"))
    test = gapa("test", folder / "test", "--config", str(run / "config.yaml"), "--ckpt_path", str(checkpoint))
    return checkpoint, pd.read_csv(test / "metrics.csv").iloc[-1]


def plot(checkpoint: Path, path: Path) -> None:
    data = FlightsDataModule()
    data.setup()
    x, y = (part[:150] for part in data.splits["test"])
    prediction = gl.GAPAModule.load_from_checkpoint(checkpoint, map_location="cpu")(x)
    order = prediction.variance[:, 0].argsort()
    prediction, y, rows = prediction[order], y[order, 0], range(len(x))
    figure = Figure(figsize=(9, 4), layout="constrained")
    ax = figure.subplots()
    for label, source, color in (
        ("constant", prediction.baseline, "0.6"),
        ("GAPA-Variational", prediction, "C0"),
    ):
        lower, upper = (end[:, 0] - prediction.mean[:, 0] for end in source.interval(0.9))
        ax.fill_between(rows, lower, upper, color=color, alpha=0.3, lw=0, label=f"90% interval, {label}")
    ax.scatter(rows, y - prediction.mean[:, 0], s=8, color="0.15", label="actual error")
    ax.set(
        xlabel="test flights, from the most certain to the least", ylabel="error in arrival delay (minutes)"
    )
    ax.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))
    backbone, free = fit_and_test(
        folder / "free",
        *("--model", "BackboneModule", "--model.recipe", "plain", "--model.steps", "3000"),
        "--trainer.callbacks+=GAPACallback",
    )
    checkpoint, variational = fit_and_test(
        folder / "variational",
        *("--model", "GAPAModule", "--model.backbone_checkpoint", str(backbone), "--model.steps", "400"),
    )
    table = {
        "Constant variance": [free[f"test_gapa_{name}_constant"] for name in METRICS],
        "GAPA-Free": [free[f"test_gapa_{name}"] for name in METRICS],
        "GAPA-Variational": [variational[f"test_{name}"] for name in METRICS],
    }
    plot(checkpoint, folder / "intervals.png")
    print("\nArrival delays of New York flights, test rows. Lower is better; coverage90 should be 0.9.")
    print(pd.DataFrame(table, index=METRICS).T.round(3).to_string())
    print(f"\nThe plot is {folder / 'intervals.png'}")


if __name__ == "__main__":
    main()
