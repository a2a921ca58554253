"""Settings that people use on GPUs, shown on the CPU."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.overrides import TorchFunctionMode

import gapa_lightning as gl
from gapa_lightning.metrics import NLL
from tests.support import Regressor, exit_codes, loader, loaders, mlp, started, trainer

X = torch.linspace(-2, 2, 300).reshape(100, 3)


class Prices(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return 300_000 * (1 + self.net(x).float())


def test_float16_does_not_overflow_on_large_targets():
    net = Prices()
    data = [loader(x, net(x).detach() + 3e4 * torch.randn(len(x), 1)) for x in torch.randn(2, 300, 3)]
    module = gl.GAPAModule(net, steps=10)
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    run = trainer(plugins=[plugin])
    run.fit(module, *data)
    assert run.callback_metrics["train_nll"].isfinite()
    with torch.autocast("cpu", torch.float16):
        narrow = module(X)
    torch.testing.assert_close(narrow.std, module(X).std, rtol=0.05, atol=0)


def test_a_metric_keeps_its_precision_in_a_module_that_is_cast():
    module = Regressor()
    module.nll = NLL()
    module.to(torch.bfloat16)
    y = torch.randn(2000, 1)
    for row in y.split(2):
        module.nll.update(gl.RegressionPrediction(0 * row, 1 + 0 * row, 0 * row), row)
    expected = -torch.distributions.Normal(0, 1).log_prob(y).mean()
    assert float(module.nll.compute()) == pytest.approx(float(expected), rel=1e-5)


def with_fp32_precision():
    """The setting cannot be taken back."""
    torch.backends.fp32_precision = "ieee"
    module = gl.LaplaceModule(net := mlp(), method="last_layer")
    trainer().fit(module, *loaders(net))
    assert module(torch.zeros(2, 3)).std.isfinite().all()
    assert torch.backends.fp32_precision == "ieee" and torch.backends.cudnn.enabled


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_cudnn_can_be_turned_off_once_fp32_precision_is_set():
    assert exit_codes(started(with_fp32_precision)) == [0]


class TenBitProducts(TorchFunctionMode):
    """TF32 rounds the operands of float32 matrix products. The network's own layers are left alone."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__.strip("_") in ("matmul", "mm", "bmm", "addmm", "baddbmm"):
            args = [*args[:-2], *map(self.rounded, args[-2:])]
        return function(*args, **kwargs or {})

    @staticmethod
    def rounded(values):
        if values.dtype is not torch.float32:
            return values
        mantissa, exponent = values.detach().frexp()
        return values + (((mantissa * 2048).round() / 2048).ldexp(exponent) - values.detach())


@pytest.fixture
def _tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_tf32_does_not_reach_the_variances(_tf32, few_steps):
    net = Regressor()

    def epistemic():
        return gl.fit(net, *loaders(net), method="variational", joint=False)(X).epistemic

    with TenBitProducts():
        rounded = epistemic()
    torch.testing.assert_close(rounded, epistemic(), rtol=1e-4, atol=0)
