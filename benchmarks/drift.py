"""Coverage and width of GAPA-Free's 90% interval after drift, before and after `recalibrate` on 200 rows.

python -m benchmarks.drift
"""

import pandas as pd
import torch

import gapa_lightning as gl
from benchmarks.intervals import predict
from benchmarks.sets import trained
from gapa_lightning.metrics import NLL, Coverage, IntervalWidth

DRAWS, NEW_ROWS, TEST_ROWS = 20, 200, 10_000


def scores(gapa, x, y):
    prediction = predict(gapa, x)
    return {
        type(metric).__name__: float(metric(prediction, y)) for metric in (Coverage(), IntervalWidth(), NLL())
    }


def main():
    for name in ("flights", "taxi-sample"):
        model, data = trained(name)
        gapa, (x, y) = gl.fit(model, data.train_dataloader(), data.val_dataloader()), data.splits["test"]
        with torch.no_grad():
            drifts = {"targets + RMSE": (x, y + (model(x) - y).square().mean().sqrt())}
        if "shifted" in data.splits:
            drifts["trips of 2025"] = data.splits["shifted"]
        rows = [{"rows": "no drift", "calibration": "first", **scores(gapa, x, y)}]
        for drift, (x, y) in drifts.items():
            rows.append({"rows": drift, "calibration": "first", **scores(gapa, x, y)})
            for _ in range(DRAWS):
                order = torch.randperm(len(x))
                new, test = order[:NEW_ROWS], order[NEW_ROWS:][:TEST_ROWS]
                repaired = gapa.recalibrate([(x[new], y[new])])
                rows.append({"rows": drift, "calibration": "repaired", **scores(repaired, x[test], y[test])})
        table = pd.DataFrame(rows).groupby(["rows", "calibration"], sort=False).mean()
        print(f"\n{name}\n{table.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
