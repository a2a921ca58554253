"""One timed run in a process of its own, for `nngp_speed`.

It needs only numpy and the library that it times, since neural-tangents has its own environment.
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np

DEPTH, WEIGHT_VARIANCE, BIAS_VARIANCE, NOISE = 3, 0.8, 0.07, 1e-10
WINDOWS, STRIDES = (7, 3, 3), (2, 2, 1)


def ours():
    import gapa_lightning as gl

    def run(x, y, new):
        kernel = gl.NNGPKernel(depth=DEPTH, weight_variance=WEIGHT_VARIANCE, bias_variance=BIAS_VARIANCE)
        prediction = gl.NNGP(kernel, noise_variance=NOISE, progress=False).fit(x, y.argmax(1))(new)
        return {"mean": prediction.mean.numpy(), "variance": prediction.epistemic[:, 0].numpy()}

    return run


def our_convolutions():
    import torch

    import gapa_lightning as gl

    values = {"weight_variance": WEIGHT_VARIANCE, "bias_variance": BIAS_VARIANCE}
    kernel = gl.ConvNNGPKernel((28, 28), kernel_size=WINDOWS, stride=STRIDES, **values)

    @torch.no_grad()
    def run(x, y, new):
        return {"kernel": kernel(torch.from_numpy(x), torch.from_numpy(new)).to_dense().numpy()}

    return run


def their_convolutions(batch):
    import jax
    import neural_tangents as nt

    jax.config.update("jax_enable_x64", True)
    scales, layers = {"W_std": WEIGHT_VARIANCE**0.5, "b_std": BIAS_VARIANCE**0.5}, []
    for window, stride in zip(WINDOWS, STRIDES, strict=True):
        layers += [nt.stax.Conv(1, (window,) * 2, (stride,) * 2, "SAME", **scales), nt.stax.Relu()]
    kernel = nt.batch(nt.stax.serial(*layers, nt.stax.Flatten(), nt.stax.Dense(1, **scales))[2], batch)

    def run(x, y, new):
        return {"kernel": np.asarray(kernel(x.reshape(-1, 28, 28, 1), new.reshape(-1, 28, 28, 1), "nngp"))}

    return run


def neural_tangents(batch):
    import jax
    import neural_tangents as nt

    jax.config.update("jax_enable_x64", True)
    dense = nt.stax.Dense(1, W_std=WEIGHT_VARIANCE**0.5, b_std=BIAS_VARIANCE**0.5)
    kernel = jax.jit(nt.stax.serial(*[dense, nt.stax.Relu()] * DEPTH, dense)[2], static_argnames="get")

    def run(x, y, new):
        predict = nt.predict.gradient_descent_mse_ensemble(
            kernel, x, y, diag_reg=NOISE, diag_reg_absolute_scale=True
        )
        # It computes the whole covariance of the test rows, so batches save it time and memory.
        parts = [
            predict(x_test=part, get="nngp", compute_cov=True) for part in np.split(new, len(new) // batch)
        ]
        variance = np.concatenate([part.covariance.diagonal() for part in parts])
        return {"mean": np.concatenate([part.mean for part in parts]), "variance": variance}

    return run


def main(library, folder, batch, convolutional=None):
    own, theirs = (our_convolutions, their_convolutions) if convolutional else (ours, neural_tangents)
    run = own() if library == "ours" else theirs(int(batch))
    data = np.load(Path(folder) / "data.npz")
    x, y, new = data["x"], data["y"], data["new"]
    wall, cpu = time.perf_counter(), time.process_time()
    results = run(x, y, new)
    figures = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    # Unlike ru_maxrss, this peak does not start from the parent's.
    figures["gib"] = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20
    np.savez(Path(folder) / f"{library}.npz", **results)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
