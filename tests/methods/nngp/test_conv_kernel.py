import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gapa_lightning as gl
from gapa_lightning.methods.nngp import cholesky, convolution
from tests.methods.nngp.test_kernel import assert_close, dense
from tests.methods.nngp.test_model import gpytorch_posterior

REFERENCE = json.loads((Path(__file__).parent / "neural_tangents_conv.json").read_text())
SHAPE = (2, 7, 6)


def images(count):
    """Smooth, so that positions are correlated, and of unequal norms."""
    smooth = F.avg_pool2d(torch.randn(count, 2, 9, 8), 3, stride=1)
    return (smooth * torch.linspace(1, 5, count)[:, None, None, None]).double()


@pytest.mark.parametrize("field", ["nngp", "ntk"])
@pytest.mark.parametrize("case", REFERENCE["cases"], ids=range(len(REFERENCE["cases"])))
def test_the_kernel_matches_neural_tangents(case, field):
    x1, x2 = (torch.tensor(REFERENCE[name], dtype=torch.float64).flatten(1) for name in ("x1", "x2"))
    kernel = gl.ConvNNGPKernel(SHAPE, ntk=field == "ntk", **case["options"])
    assert_close(dense(kernel, x1, x2), case[field], 1e-9)
    assert_close(kernel(x1, x2).to_dense(), case[field], 1e-9)


@pytest.mark.parametrize(
    ("name", "windows", "strides", "padding", "pool", "pooling"),
    [
        ("relu", [3, 3], [2, 1], [1, 2], 1, False),
        ("tanh", [4, 2], [1, 2], [0, 1], 1, False),
        ("relu", [3, 2], [2, 1], [1, 0], 1, True),
        ("relu", [3, 2], [1, 1], [1, 0], 2, False),
    ],
)
def test_the_kernel_is_the_covariance_of_wide_random_cnns(name, windows, strides, padding, pool, pooling):
    x, channels, networks, total = images(4), 200, 30, 0
    for _ in range(networks):
        h = x.float()
        for window, stride, zeros, side in zip(windows, strides, padding, [pool, 1], strict=True):
            weight = torch.randn(channels, h.shape[1], window, window) * (1.7 / h.shape[1]) ** 0.5 / window
            h = getattr(torch, name)(F.conv2d(h, weight, 0.05**0.5 * torch.randn(channels), stride, zeros))
            h = F.avg_pool2d(h, side)
        h = h.mean((2, 3)) if pooling else h.flatten(1)
        # The last layer's average is exact.
        total = total + (0.05 + 1.7 * h @ h.T / h.shape[1]).double() / networks
    layers = {
        "kernel_size": windows,
        "stride": strides,
        "padding": padding,
        "pool_size": pool,
        "pooling": pooling,
    }
    kernel = gl.ConvNNGPKernel(SHAPE, activation=name, weight_variance=1.7, bias_variance=0.05, **layers)
    scales = total.diagonal().sqrt()
    assert ((dense(kernel, x.flatten(1)) - total).abs() < 0.05 * scales * scales[:, None]).all()


def test_one_window_over_the_whole_image_is_a_fully_connected_network():
    x, values = torch.randn(6, 50).double(), {"weight_variance": 1.5, "bias_variance": 0.2}
    kernel = gl.ConvNNGPKernel((2, 5, 5), kernel_size=[5, 1], padding="valid", **values)
    assert_close(dense(kernel, x), dense(gl.NNGPKernel(depth=2, **values), x), 1e-10)


@pytest.mark.parametrize("pooling", [False, True])
def test_tiles_join_up_also_in_one_triangle(pooling, monkeypatch):
    monkeypatch.setattr(convolution, "CPU_VALUES", 4 * 12 ** (1 + pooling))
    x, kernel = images(45).flatten(1), gl.ConvNNGPKernel(SHAPE, kernel_size=3, stride=[2, 1], pooling=pooling)
    whole, gram, done = kernel(x).to_dense().detach(), kernel.gram(x), []
    assert_close(dense(kernel, x), whole, 1e-10)
    assert_close(kernel(x, diag=True), whole.diagonal(), 1e-10)
    assert_close(gram(gram.rows[7:], gram.rows, True, done.append).tril(7), whole[7:].tril(7), 1e-10)
    assert sum(done) == 38 * 45


def test_batches_and_gradients_agree_with_single_matrices_and_differences():
    x = images(6).flatten(1).unflatten(0, (2, 3))
    kernel = gl.ConvNNGPKernel(SHAPE, padding="same", batch_shape=torch.Size([2])).double()
    kernel.weight_variance = torch.tensor([1.0, 2.5]).double()
    for number, weight in enumerate([1.0, 2.5]):
        single = gl.ConvNNGPKernel(SHAPE, padding="same", weight_variance=weight)
        assert_close(kernel(x).to_dense()[number], dense(single, x[number]), 1e-7)
    single(x[1]).to_dense().sum().backward()
    with torch.no_grad():
        before = single(x[1]).to_dense().sum()
        single.raw_weight_variance += 1e-7
        slope = (single(x[1]).to_dense().sum() - before) / 1e-7
    assert single.raw_weight_variance.grad.item() == pytest.approx(slope.item(), rel=1e-4)


def test_the_posterior_matches_gpytorch_and_survives_saving(monkeypatch):
    monkeypatch.setattr(cholesky, "STRIP", 16)
    x, kernel = (
        images(50),
        gl.ConvNNGPKernel(SHAPE, kernel_size=[3, 2], stride=[1, 2], padding=[1, "valid"], pool_size=2),
    )
    y = x[:40, 0].mean((1, 2))
    gl.NNGP(kernel, noise_variance=0.01, progress=False).fit(x[:40], y).save("gp.pt")
    loaded = gl.NNGP.load("gp.pt")
    mean, variance, _ = gpytorch_posterior(kernel, 0.01, x[:40].flatten(1), y, x[40:].flatten(1))
    torch.testing.assert_close((loaded(x[40:]).mean, loaded(x[40:]).epistemic), (mean, variance))
    assert vars(loaded.kernel.convolutions) == vars(kernel.convolutions)


def test_a_fit_starts_with_an_estimate(capsys):
    gl.NNGP(gl.ConvNNGPKernel(SHAPE, kernel_size=3), noise_variance=0.1).fit(images(20), torch.arange(20) % 2)
    assert "20 rows need about 0.00 GiB and 00:0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gl.ConvNNGPKernel(28), "Pass .channels, height, width"),
        (lambda: gl.ConvNNGPKernel(SHAPE, kernel_size=[3, 3], stride=[1]), "a list of 2"),
        (lambda: gl.ConvNNGPKernel(SHAPE, padding="full"), "'same' or 'valid'"),
        (lambda: gl.ConvNNGPKernel(SHAPE, kernel_size=4, padding="valid"), "Layer 2 has a window of 4"),
        (lambda: gl.ConvNNGPKernel(SHAPE), "window of 7 and pools 2, but only 7 × 6"),
        (lambda: gl.ConvNNGPKernel(SHAPE, pool_size=[2, 2]), "Pass one whole number"),
        (lambda: gl.NNGP(gl.ConvNNGPKernel(SHAPE, kernel_size=3), choose=["depth"]), "layers fix its depth"),
        (
            lambda: gl.NNGP(gl.ConvNNGPKernel(SHAPE, kernel_size=3)).fit(
                images(4).movedim(1, 3), torch.ones(4)
            ),
            "channels first",
        ),
        (lambda: gl.NNGPModule(stride=2), "Also pass image_shape"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(gl.GAPAError, match=message):
        call()
