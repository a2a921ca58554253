"""What is scaled when the user says nothing."""

import logging

import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.compat.lightning import info_logger
from gapa_lightning.datamodules import MNISTDataModule
from gapa_lightning.methods.nngp.scaling_choice import automatic
from gapa_lightning.metrics import Coverage
from tests.methods.nngp.test_model import curve, gpytorch_posterior
from tests.support import loader, trainer


def rmse(gp, x, y):
    return (gp.mean(x) - y).square().mean().sqrt().item()


def walks(rows, shape):
    steps = torch.Size(shape).numel()
    series = 50 + 10 * torch.randn(rows, 1) + torch.randn(rows, steps + 1).cumsum(1)
    return series[:, :-1].reshape(rows, *shape), series[:, -1]


@pytest.mark.parametrize("shape", [(6, 2), (2, 3, 2), (8, 8)])
def test_windows_of_a_series_keep_their_level_whatever_their_shape(shape):
    assert rmse(gl.NNGP().fit(*walks(120, shape)), *walks(300, shape)) < 1.6


def test_images_are_scaled_as_images_unless_their_brightness_matters(data_dir):
    x, y = MNISTDataModule(train_size=200, data_dir=data_dir).read_splits()["train"]
    assert automatic(gl.NNGPKernel(), x, y) == "rows"
    brightness = torch.rand(200)
    lit = x + brightness.view(-1, *[1] * (x.ndim - 1))
    assert automatic(gl.ConvNNGPKernel((1, 28, 28)), lit, brightness) == "columns"


@pytest.mark.parametrize(("unit", "level"), [(1e4, 0), (1, 1e5), (1e-4, 0)])
@pytest.mark.parametrize("given", ["nothing", "kernel", "noise"])
def test_the_targets_units_do_not_matter(given, unit, level):
    (x, y), (new, target) = curve(80), curve(400)
    options = {"kernel": {"kernel": gl.NNGPKernel()}, "noise": {"noise_variance": (0.1 * unit) ** 2}}
    gp, target = gl.NNGP(**options.get(given, {})).fit(x, unit * y + level), unit * target + level
    assert rmse(gp, new, target) < 0.3 * unit
    assert Coverage()(gp(new), target) > 0.8 and gp(new).std.median() < 0.5 * unit
    if given == "noise":
        assert (gp(new).variance - gp(new).epistemic).mean() == pytest.approx((0.1 * unit) ** 2)


def test_a_kernel_and_a_noise_give_exactly_that_gp_in_any_units():
    (x, y), new, kernel = curve(40), curve(5)[0], gl.NNGPKernel()
    prediction = gl.NNGP(kernel, noise_variance=0.5).fit(x, 0.01 * y + 1)(new)
    expected = gpytorch_posterior(kernel, 0.5, x, 0.01 * y + 1, new)[:2]
    torch.testing.assert_close((prediction.mean, prediction.epistemic), expected)


def test_a_kernel_that_suits_the_datas_units_sees_them():
    (x, y), new, kernel = curve(60), curve(5)[0], gl.NNGPKernel(depth=1, weight_variance=0.01)
    gp = gl.NNGP(kernel).fit(100 * x, y)
    expected = gpytorch_posterior(kernel, gp.noise_variance, 100 * x, y, 100 * new)[0]
    torch.testing.assert_close(gp.mean(100 * new), expected)


@pytest.mark.parametrize("points", [None, 100])
def test_outputs_with_different_noise_each_get_error_bars_that_hold(points):
    def data(rows):
        x = torch.randn(rows, 2)
        return x, x[:, :1].sin() + torch.tensor([0.05, 0.05, 0.05, 1]) * torch.randn(rows, 4)

    (x, y), kernel = data(2000), gl.NNGPKernel(depth=1)
    lower, upper = gl.NNGP(kernel, scaling="auto", inducing_points=points).fit(*data(400))(x).interval(0.9)
    coverage = ((lower <= y) & (y <= upper)).double().mean(0)
    assert coverage[3] == pytest.approx(0.9, abs=0.04) and coverage.min() > 0.86


def test_saving_an_exact_gp_says_that_the_file_holds_its_rows(caplog, monkeypatch):
    monkeypatch.setattr(info_logger(), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, info_logger().name)
    gl.NNGP(gl.NNGPKernel()).fit(*curve(30)).save("gp.pt")
    assert "gp.pt. The file holds its 30 training rows" in caplog.text
    trainer().fit(gl.NNGPModule(depth=1, weight_variance=1.0), loader(*curve(40)))
    assert "checkpoint. The file holds its 40 training rows" in caplog.text
