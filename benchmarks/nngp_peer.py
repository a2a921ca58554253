"""One timed fit and prediction in a process of its own, for `nngp_speed`.

It needs only numpy and the library that it times, since neural-tangents has its own environment.
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np

DEPTH, WEIGHT_VARIANCE, BIAS_VARIANCE, NOISE = 3, 0.8, 0.07, 1e-10


def ours():
    import gapa_lightning as gl

    def run(x, y, new):
        kernel = gl.NNGPKernel(depth=DEPTH, weight_variance=WEIGHT_VARIANCE, bias_variance=BIAS_VARIANCE)
        prediction = gl.NNGP(kernel, noise_variance=NOISE, progress=False).fit(x, y.argmax(1))(new)
        return prediction.mean.numpy(), prediction.epistemic[:, 0].numpy()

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
        return np.concatenate([p.mean for p in parts]), np.concatenate(
            [p.covariance.diagonal() for p in parts]
        )

    return run


def main(library, folder, batch):
    run = ours() if library == "ours" else neural_tangents(int(batch))
    data = np.load(Path(folder) / "data.npz")
    x, y, new = data["x"], data["y"], data["new"]
    wall, cpu = time.perf_counter(), time.process_time()
    mean, variance = run(x, y, new)
    figures = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    # Unlike ru_maxrss, this peak does not start from the parent's.
    figures["gib"] = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20
    np.savez(Path(folder) / f"{library}.npz", mean=mean, variance=variance)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
