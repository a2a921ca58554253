import copy
import pickle

import pytest
import torch
from torch import nn

import gapa_lightning as gl
from gapa_lightning.gapa.mlp_shortcut import PlainMLP
from tests.support import assert_same_prediction, loader, loaders, mlp, noisy, trainer


class Wrapped(nn.Module):
    """The same network, in a form that only the tracer can read."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)


@pytest.fixture
def shortcuts(monkeypatch):
    taken, run = [], PlainMLP.trace
    monkeypatch.setattr(PlainMLP, "trace", lambda self, x: taken.append(x) or run(self, x))
    return taken


def mixed(outputs):
    shared = nn.Sigmoid()
    inner = nn.Sequential(nn.Linear(5, 5, bias=False), nn.SiLU(inplace=True), nn.Dropout(), nn.Identity())
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(3, 5), nn.GELU("tanh"), inner, nn.Linear(5, 6), nn.ReLU(inplace=True)),
        *(
            nn.Linear(6, 4),
            shared,
            nn.Linear(4, 4),
            nn.GELU(),
            nn.Linear(4, 1),
            shared,
            nn.Linear(1, outputs),
        ),
    ).eval()


def backbone(outputs):
    net, x = gl.BackboneModule(depth=2, width=6), 5 * torch.randn(64, 3) + 2
    trainer(max_epochs=1).fit(net, loader(x, 30 * x[:, :outputs] - 7))
    return net.eval()


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("layers", ["first", "all"])
@pytest.mark.parametrize("make", [mixed, backbone])
def test_the_shortcut_predicts_what_the_tracer_does(make, layers, outputs, shortcuts):
    net, x = make(outputs), 3 * torch.randn(20, 3)
    data, mean = loaders(net), net(x)
    quick, traced = (gl.fit(m, *data, layers=layers, noise="gaussian") for m in (net, Wrapped(net)))
    net.train()
    with torch.inference_mode():
        prediction = quick(x)
    expected = traced(x)
    assert len(shortcuts) == 1
    assert torch.equal(prediction.mean, mean) and not prediction.variance.is_inference()
    assert_same_prediction(prediction, expected)
    torch.testing.assert_close(prediction.epistemic, expected.epistemic, rtol=1e-4, atol=0)
    torch.testing.assert_close(prediction.novelty, expected.novelty)


@pytest.mark.parametrize("change", ["hook", "global hook", "forward", "layer"])
def test_what_changes_a_layers_result_after_the_fit_is_not_skipped(change, request):
    net = mlp()
    gapa, x = gl.fit(net, *loaders(net), noise="gaussian"), torch.randn(5, 3)
    before = gapa(x).mean
    if change == "hook":
        net[4].register_forward_hook(lambda _, inputs, output: output + 1)
    elif change == "global hook":
        request.addfinalizer(
            nn.modules.module.register_module_forward_hook(lambda m, x, y: y + 1 if m is net else y).remove
        )
    elif change == "forward":
        net.forward = lambda x: nn.Sequential.forward(net, x) + 1
    else:
        net.append(nn.Softplus())
    assert torch.equal(gapa(x).mean, net(x)) and not torch.equal(net(x), before)


@pytest.mark.parametrize(
    "change", ["class before the fit", "class after the fit", "layer's type", "root's type"]
)
def test_a_forward_that_is_not_torchs_own_is_traced(change, monkeypatch):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * nn.functional.linear(x, self.weight, self.bias)

    net, x = mlp(), torch.randn(5, 3)
    if change == "class before the fit":
        monkeypatch.setattr(nn.Linear, "forward", Doubled.forward)
    data = loaders(net)
    quick, traced = (gl.fit(m, *data, noise="gaussian") for m in (net, Wrapped(net)))
    if change == "class after the fit":
        monkeypatch.setattr(nn.Linear, "forward", Doubled.forward)
    elif change == "layer's type":
        net[2].__class__ = Doubled
    elif change == "root's type":
        net.__class__ = type("Renamed", (nn.Sequential,), {})
    torch.testing.assert_close(quick(x).epistemic, traced(x).epistemic, rtol=1e-4, atol=0)


def test_one_neuron_at_several_positions_is_not_taken_for_several_neurons():
    net, x = nn.Sequential(nn.Linear(3, 1), nn.Flatten(), nn.Tanh(), nn.Linear(5, 1)), torch.randn(200, 5, 3)
    data = [loader(x, net(x).detach() + 0.1 * torch.randn(200, 1))] * 2
    quick, traced = (gl.fit(m, *data, noise="gaussian") for m in (net, Wrapped(net)))
    assert_same_prediction(quick(x[:7]), traced(x[:7]))


def test_a_subclass_keeps_its_own_forward():
    class Shifted(gl.BackboneModule):
        def forward(self, x):
            return super().forward(x) + 1

    net = Shifted(depth=2, width=6)
    net.load_state_dict(backbone(1).state_dict())
    x = noisy(net, 5)[0]
    assert torch.equal(gl.fit(net, *loaders(net), noise="gaussian")(x).mean, net(x))


def test_a_copy_runs_its_own_layers():
    net, x = mlp(), torch.randn(5, 3)
    gapa = gl.fit(net, *loaders(net), noise="gaussian")
    expected, duplicate = gapa(x), copy.deepcopy(gapa)
    nn.init.zeros_(net[0].weight)
    assert_same_prediction(duplicate(x), expected)


def test_a_pickle_from_a_release_without_the_shortcut_predicts_as_before():
    net, x = mlp(), torch.randn(5, 3)
    gapa = gl.fit(net, *loaders(net), noise="gaussian")
    expected = gapa(x)
    del gapa._shortcut, gapa._names, gapa._fitted.posterior.tables[0].below
    assert_same_prediction(pickle.loads(pickle.dumps(gapa))(x), expected, rtol=0)
    calibration = pickle.loads(pickle.dumps(gapa._fitted))
    assert_same_prediction(gl.GAPA(net, calibration)(x), expected, rtol=0)
