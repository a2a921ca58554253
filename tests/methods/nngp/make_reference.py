"""Writes both neural_tangents files. Run it in an environment with neural-tangents 0.6.5 and jax 0.4.30."""

import json
from pathlib import Path

import jax
import numpy as np
from neural_tangents import stax

jax.config.update("jax_enable_x64", True)
ACTIVATIONS = {"relu": stax.Relu, "erf": stax.Erf, "gelu": stax.Gelu}

random = np.random.RandomState(0)
x1, x2 = ((random.randn(rows, 5) * random.uniform(0.2, 3, (rows, 1))).round(3) for rows in (4, 3))
cases = []
for name, activation in ACTIVATIONS.items():
    for depth, weight, bias in [(0, 1.3, 0.2), (1, 2.0, 0.0), (3, 0.8, 0.07), (20, 1.9, 0.3)]:
        dense = stax.Dense(1, W_std=weight**0.5, b_std=bias**0.5)
        kernel = stax.serial(*[dense, activation()] * depth, dense)[2]
        cross, own = kernel(x1, x2), kernel(x1, None)
        options = {"activation": name, "depth": depth, "weight_variance": weight, "bias_variance": bias}
        for ntk, field in [(False, "nngp"), (True, "ntk")]:
            values = {
                "cross": getattr(cross, field).tolist(),
                "diagonal": getattr(own, field).diagonal().tolist(),
            }
            cases.append({"options": options | {"ntk": ntk}, **values})
content = {"x1": x1.tolist(), "x2": x2.tolist(), "cases": cases}
Path(__file__).with_name("neural_tangents.json").write_text(json.dumps(content) + "\n")

images = [random.randn(rows, 2, 7, 6).round(2) for rows in (3, 2)]
cases = []
for name, windows, strides, padding, pool, pooling in [
    ("relu", [3, 3], [1, 1], "same", 1, False),
    ("relu", [4, 1, 2], [2, 1, 2], "same", 1, False),
    ("erf", [3, 2], [2, 1], "valid", 1, False),
    ("relu", [3, 2], [2, 1], "same", 1, True),
    ("erf", [2, 3], [1, 2], "valid", 1, True),
    ("relu", [3, 2], [1, 1], "same", 2, False),
    ("erf", [2, 2], [1, 1], "valid", 2, True),
    ("relu", [2], [1], "same", 3, False),
]:
    scales, layers = {"W_std": 1.7**0.5, "b_std": 0.2**0.5}, []
    for window, stride in zip(windows, strides, strict=True):
        layers += [stax.Conv(1, (window,) * 2, (stride,) * 2, padding.upper(), **scales), ACTIVATIONS[name]()]
    layers[2:2] = [stax.AvgPool((pool,) * 2, (pool,) * 2)] * (pool > 1)
    kernel = stax.serial(
        *layers, stax.GlobalAvgPool() if pooling else stax.Flatten(), stax.Dense(1, **scales)
    )[2]
    cross = kernel(*(part.transpose(0, 2, 3, 1) for part in images))
    options = {"activation": name, "kernel_size": windows, "stride": strides, "padding": padding}
    options |= {"pool_size": pool, "pooling": pooling, "weight_variance": 1.7, "bias_variance": 0.2}
    cases.append({"options": options, "nngp": cross.nngp.tolist(), "ntk": cross.ntk.tolist()})
content = {"x1": images[0].tolist(), "x2": images[1].tolist(), "cases": cases}
Path(__file__).with_name("neural_tangents_conv.json").write_text(json.dumps(content) + "\n")
