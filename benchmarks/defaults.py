"""The measurements behind two defaults: GAPA-Free's σ_n², and its layers. Validation rows only.

python -m benchmarks.defaults airline flights taxi-sample
"""

import sys

import pandas as pd

import gapa_lightning as gl
from benchmarks.intervals import predict
from benchmarks.sets import trained
from gapa_lightning.methods.gapa import neurons
from gapa_lightning.metrics import NLL


def main():
    gains = {}
    for name in sys.argv[1:]:
        model, data = trained(name)
        x, y = data.splits["val"]
        for layers, noise in [("first", 1.0), *(("all", noise) for noise in (1e-6, 1e-2, 1.0, 10.0))]:
            neurons.FREE_NOISE = noise
            loaders = data.train_dataloader(), data.val_dataloader()
            prediction = predict(gl.fit(model, *loaders, layers=layers, noise="gaussian", joint=False), x)
            gain = float(NLL()(prediction.baseline, y) - NLL()(prediction, y))
            gains.setdefault(name, {})[f"{layers}, σ_n² = {noise:g} σ_f²"] = gain
    print("Nats gained over a constant variance\n", pd.DataFrame(gains).round(3).to_string())


if __name__ == "__main__":
    main()
