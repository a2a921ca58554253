"""A kernel is one class. Nothing outside this file knows of the one here."""

import math

import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.methods.nngp import cholesky, gram
from gapa_lightning.methods.nngp.base_kernel import KERNELS, NetworkKernel
from tests.methods.nngp.test_model import curve, gpytorch_posterior
from tests.support import loader, trainer


class ResidualKernel(NetworkKernel, name="residual"):
    """Each layer adds `branch` times its output to its input."""

    def __init__(self, *, branch=1.0, **shared):
        super().__init__(**shared)
        self.branch = branch

    def evaluate(self, network, x1, x2):
        def linear(products):
            return network.weight_variance * products + network.bias_variance

        def layer(covariance, variance1, variance2):
            std1, std2 = variance1.sqrt(), variance2.sqrt()
            correlation = (covariance / (std1 * std2)).clamp(-1, 1)
            return covariance + self.branch**2 * linear(network.activation.values(std1, std2, correlation))

        first, second = linear(x1.square().mean(-1, True)), linear(x2.square().mean(-1, True).mT)
        cross = linear(x1 @ x2.mT / x1.shape[-1])
        for _ in range(network.depth):
            cross, first, second = layer(cross, first, second), layer(*[first] * 3), layer(*[second] * 3)
        return cross


def test_a_new_kernel_gives_gpytorchs_posterior_also_once_saved(monkeypatch):
    monkeypatch.setattr(cholesky, "STRIP", 32)
    monkeypatch.setattr(gram, "CPU_TILE", (7, 11))
    (x, y), new, kernel = curve(70), curve(20)[0], ResidualKernel(depth=2, branch=0.5)
    gl.NNGP(kernel, noise_variance=0.01).fit(x, y).save("gp.pt")
    loaded = gl.NNGP.load("gp.pt")
    mean, variance, evidence = gpytorch_posterior(kernel, 0.01, x, y, new)
    torch.testing.assert_close([loaded(new).mean, loaded(new).epistemic], [mean, variance])
    assert loaded.log_marginal_likelihood == pytest.approx(evidence)
    assert (type(loaded.kernel), loaded.kernel.branch) == (ResidualKernel, 0.5)
    monkeypatch.delitem(KERNELS, "residual")
    with pytest.raises(gl.GAPAError, match="unknown kernel 'residual'"):
        gl.NNGP.load("gp.pt")


def test_a_new_kernel_is_tuned_and_calibrated_under_a_trainer():
    train, (x, y), kernel = curve(80), curve(300), ResidualKernel(depth=1, weight_variance=0.04)
    module, run = gl.NNGPModule(), trainer()
    module.nngp = gl.NNGP(kernel, choose=["weight_variance"], noise="gaussian")
    run.fit(module, loader(*train), loader(*curve(40)))
    loaded = gl.NNGPModule.load_from_checkpoint(run.checkpoint_callback.best_model_path)
    assert loaded.nngp.log_marginal_likelihood > gl.NNGP(kernel).fit(*train).log_marginal_likelihood + 5
    torch.testing.assert_close(loaded(x).interval(0.8, True), module(x).interval(0.8, True))
    assert (loaded(x).mean - y).std() < y.std() / 2


def test_a_subclass_with_another_formula_does_not_get_its_parents_shortcut(monkeypatch):
    monkeypatch.setitem(KERNELS, "doubled", None)

    class Doubled(gl.NNGPKernel, name="doubled"):
        def evaluate(self, network, x1, x2):
            return 2 * super().evaluate(network, x1, x2)

    (x, y), root = curve(30), math.sqrt(2)
    doubled = gl.NNGP(Doubled(), noise_variance=0.2).fit(x, root * y)(x + 1)
    torch.testing.assert_close(
        doubled.std, root * gl.NNGP(gl.NNGPKernel(), noise_variance=0.1).fit(x, y)(x + 1).std
    )
