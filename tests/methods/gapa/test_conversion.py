"""Inputs of another type than the model's weights."""

import pytest
import torch
from torch import nn

import gapa_lightning as gl
from tests.support import PAPER, assert_same_prediction, loaders, mlp


class Watched(nn.Module):
    def __init__(self, before=lambda x: x):
        super().__init__()
        self.net, self.before, self.calls = mlp(), before, 0

    def forward(self, x):
        self.calls += 1
        return self.net(self.before(x))


@pytest.fixture
def model():
    return Watched()


@pytest.fixture
def gapa(model):
    return gl.fit(model, *loaders(model), **PAPER)


@pytest.mark.parametrize("change", [torch.Tensor.numpy, torch.Tensor.double, lambda x: x.double().numpy()])
def test_arrays_and_other_floats_are_converted_and_then_cost_one_pass(model, gapa, change):
    x = torch.randn(5, 3)
    assert_same_prediction(gapa(change(x)), gapa(x), rtol=0)
    model.calls = 0
    gapa(change(x))
    assert model.calls == 1


def test_the_conversion_follows_a_cast_of_the_model(model, gapa):
    x = torch.randn(5, 3)
    gapa(x.double())
    model.double()
    assert torch.equal(gapa(x).mean, model(x.double()))


@pytest.mark.parametrize("change", [torch.Tensor.numpy, torch.Tensor.double])
def test_a_model_that_converts_its_own_inputs_gets_them_as_they_are(model, gapa, change):
    model.before = lambda x: (torch.as_tensor(x) - 1e9).float()
    x = change(1e9 + torch.randn(5, 3).double())
    assert torch.equal(gapa(x).mean, model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_running_out_of_memory_is_not_tried_again(model, gapa, dtype):
    def fail(x):
        raise RuntimeError("CUDA out of memory.")

    model.before, model.calls = fail, 0
    with pytest.raises(RuntimeError, match="out of memory"):
        gapa(torch.randn(5, 3, dtype=dtype))
    assert model.calls == 1
