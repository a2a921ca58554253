"""Classifiers, and how error bars and novelty answer unfamiliar inputs.

python -m benchmarks.unfamiliar [--fashion FOLDER] [--methods free variational]
"""

import argparse

import pandas as pd
import torch
from scipy import ndimage

import gapa_lightning as gl
from benchmarks.intervals import predict
from benchmarks.sets import SETS, trained
from gapa_lightning.datamodules import FashionMNISTDataModule
from gapa_lightning.metrics import ECE, NLL, Accuracy, Brier, UnfamiliarAUROC


def auroc(familiar, unfamiliar, score="novelty"):
    metric = UnfamiliarAUROC(score)
    metric.update(familiar, unfamiliar=False)
    metric.update(unfamiliar, unfamiliar=True)
    return float(metric.compute())


def unscaled(prediction):
    """The backbone's own softmax."""
    return gl.ClassPrediction(
        prediction.mean, 0 * prediction.mean, 0 * prediction.mean, _temperature=torch.ones(())
    )


def classifier_rows(name, other, methods, split):
    model, data = trained(name)
    other.setup()
    (x, y), strange = data.splits[split], other.splits[split][0]
    rotated = torch.from_numpy(ndimage.rotate(x.numpy(), 60, axes=(-1, -2), reshape=False, order=1))
    found = {}
    for method in methods:
        gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader(), method=method)
        found[method] = [predict(gapa, images) for images in (x, rotated, strange)]
    first = found[methods[0]]
    found = {"backbone": list(map(unscaled, first)), "temperature": [p.baseline for p in first], **found}
    rows = {}
    for label, (plain, turned, far) in found.items():
        row = {kind.__name__: float(kind()(plain, y)) for kind in (Accuracy, NLL, Brier, ECE)}
        row |= {"NLL at 60°": float(NLL()(turned, y)), "AUROC entropy": auroc(plain, far, "entropy")}
        if label in methods:
            row |= {
                "AUROC novelty": auroc(plain, far),
                "novelty > 0.95": float((plain.novelty > 0.95).float().mean()),
            }
            row["changed classes"] = sum(
                int((p.probs.argmax(1) != p.mean.argmax(1)).sum()) for p in (plain, turned, far)
            )
        rows[label] = row
    return pd.DataFrame(rows).T


def shuffled_columns(name, split):
    model, data = trained(name)
    gapa, x = gl.fit(model, data.train_dataloader(), data.val_dataloader()), data.splits[split][0]
    shuffled = torch.stack([column[torch.randperm(len(x))] for column in x.T], 1)
    return auroc(predict(gapa, x), predict(gapa, shuffled))


def toy_widths(method):
    model, data = trained("toy")
    gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader(), method=method)
    places = {"beside the gap": (1, 2), "in the gap": (0, 0.8), "far outside": (6, 10)}
    widths = {}
    for place, ends in places.items():
        x = torch.linspace(*ends, 100)[:, None]
        lower, upper = gapa(torch.cat([-x, x])).interval(0.9)
        widths[place] = float((upper - lower).mean())
    return widths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", help="the folder of Fashion-MNIST's files, if not in the data folder")
    parser.add_argument("--methods", nargs="+", default=["free", "variational"])
    parser.add_argument("--split", default="test", choices=["val", "test"])
    args = parser.parse_args()
    SETS["fashion"] = lambda seed: (FashionMNISTDataModule(path=args.fashion), SETS["mnist"](seed)[1])
    for name, other in (("mnist", "fashion"), ("fashion", "mnist")):
        table = classifier_rows(name, SETS[other](0)[0], args.methods, args.split)
        print(f"\n{name} against {other}\n{table.round(4).to_string()}", flush=True)
    print("\nWidth of the toy's 90% band\n", pd.DataFrame({m: toy_widths(m) for m in args.methods}).round(3))
    for name in ("concrete", "flights", "airline"):
        print(
            f"AUROC of novelty, {name} against its shuffled columns: {shuffled_columns(name, args.split):.3f}"
        )


if __name__ == "__main__":
    main()
