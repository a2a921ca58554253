"""CPU time and memory of GAPA at ten times the rows, the width, the outputs and a table's columns.

python -m benchmarks.growth [usual rows width outputs table columns]
"""

import logging
import resource
import sys
import warnings

import pandas as pd
import torch
from torch import nn

import gapa_lightning as gl
from benchmarks.timing import measured
from gapa_lightning.datamodules import TableDataModule

USUAL = {"rows": 10_000, "width": 100, "outputs": 2, "columns": 20}
# What each case has ten times of, and whether its rows come from a table.
CASES = {name: (name, False) for name in ("usual", "rows", "width", "outputs")}
CASES |= {"table": (None, True), "columns": ("columns", True)}
GROUPS, CHOSEN, BATCH = 100, 100, 1000
MEMORY_CAP = 3 * 2**30


def network(columns, width, outputs):
    layers = nn.Linear(columns, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def costs(rows, width, outputs, columns, from_table):
    """Seconds and MiB of each job. The network is not trained, and explains the targets up to noise."""
    torch.manual_seed(0)
    model, x = network(columns, width, outputs), torch.randn(rows, columns)
    with torch.no_grad():
        y = torch.cat([model(part) for part in x.split(BATCH)])
    y += 0.1 * torch.randn_like(y)
    batches = list(zip(x.split(BATCH), y.split(BATCH), strict=True))
    frame = pd.DataFrame(torch.cat([x, y], 1).numpy()).add_prefix("column ") if from_table else None

    def fit():
        if frame is None:
            return gl.fit(model, batches[: len(batches) * 4 // 5], batches[len(batches) * 4 // 5 :])
        data = TableDataModule(frame, target=list(frame.columns[columns:]), batch_size=BATCH)
        data.setup("fit")
        return gl.fit(model, data.train_dataloader(), data.val_dataloader())

    found = {}
    gapa, *found["fit"] = measured(fit)
    prediction, *found["predict"] = measured(lambda: gapa.predict(batches))
    _, *found["total"] = measured(lambda: prediction.total(by=torch.arange(rows) % GROUPS).interval(0.9))
    _, *found["select"] = measured(lambda: gapa.select(batches, CHOSEN))
    return {job: f"{seconds:.2f} s, {memory:.0f} MiB" for job, (seconds, memory) in found.items()}


def main():
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    # The first use of each library costs more.
    costs(5 * BATCH, 8, 1, 2, True)
    for case in sys.argv[1:] or CASES:
        larger, from_table = CASES[case]
        sizes = {name: size * (10 if name == larger else 1) for name, size in USUAL.items()}
        print(case, costs(**sizes, from_table=from_table), flush=True)


if __name__ == "__main__":
    main()
