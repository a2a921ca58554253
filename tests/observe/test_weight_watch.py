"""Changes of the weights that torch's own counters miss."""

import pytest
import torch

import gapa_lightning as gl
from tests.core.known import fitted, plain, rows


def fused(model):
    model(torch.randn(9, 3)).sum().backward()
    torch.optim.Adam(model.parameters(), fused=True).step()


def rebound(model):
    model.head.weight.data = 2 * model.head.weight.data


@pytest.mark.parametrize("change", [fused, rebound, lambda model: model.hidden.bias.data.add_(0.1)])
def test_training_that_goes_on_is_refused_until_the_weights_are_back(change):
    gapa, (x, _) = fitted(plain, 30, noise="gaussian"), rows(plain, 5)
    before, weights = gapa(x), {name: value.clone() for name, value in gapa.model.state_dict().items()}
    change(gapa.model)
    with pytest.raises(gl.GAPAError, match="weights have changed"):
        gapa(x)
    gapa.model.load_state_dict(weights)
    assert torch.equal(gapa(x).variance, before.variance)
