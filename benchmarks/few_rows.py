"""Test NLL of GAPA-Free with few validation rows, as the mean over random draws of them.

python -m benchmarks.few_rows airline flights taxi-sample
"""

import sys

import pandas as pd
import torch

import gapa_lightning as gl
from benchmarks.sets import trained
from gapa_lightning.metrics import NLL, Coverage

DRAWS, TRAINING_ROWS, TEST_ROWS = 20, 4096, 8192


def main():
    rows = []
    for name in sys.argv[1:]:
        model, data = trained(name)
        (x, y), (val_x, val_y), (test_x, test_y) = (data.splits[split] for split in ("train", "val", "test"))
        generator = torch.Generator().manual_seed(0)
        train, test = (torch.randperm(len(part), generator=generator) for part in (x, test_x))
        train, test = train[:TRAINING_ROWS], test[:TEST_ROWS]
        for count in (50, 100, 300):
            for _ in range(DRAWS):
                drawn = torch.randperm(len(val_x), generator=generator)[:count]
                prediction = gl.fit(model, [(x[train], y[train])], [(val_x[drawn], val_y[drawn])])(
                    test_x[test]
                )
                scores = {
                    type(metric).__name__: float(metric(prediction, test_y[test]))
                    for metric in (NLL(), Coverage())
                }
                rows.append({"set": name, "rows": count, **scores})
    print(pd.DataFrame(rows).groupby(["set", "rows"]).mean().round(3).to_string())


if __name__ == "__main__":
    main()
