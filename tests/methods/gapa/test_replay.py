"""A call that is repeated runs as a recorded program. Nothing but its speed may show that."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gapa_lightning as gl
from gapa_lightning.compat.programs import OperatorLog
from gapa_lightning.core.rows import Inputs
from gapa_lightning.methods.gapa import replay
from tests.support import loader, mlp


@pytest.fixture(autouse=True)
def _recorded_at_once(monkeypatch):
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 1)


def fitted(net, shape=(3,), targets=lambda y: y + torch.randn_like(y).exp()):
    x = torch.randn(400, *shape, dtype=next(net.parameters()).dtype)
    y = targets(net(x.clone()).detach())
    return gl.fit(net, loader(x[:200], y[:200]), loader(x[200:], y[200:])), x


def replays(gapa, x):
    """Whether the fourth of these calls is spared GAPA's own Python. Each must equal a first call."""
    gapa._check_weights()
    for row, scale in enumerate((1, -1, 30, 2)):
        rows = scale * x[row : row + 2]
        expected = gapa._predict(Inputs((rows.clone(),)), pooled=True)
        with pytest.MonkeyPatch.context() as patch:
            measured, measuring = [], gapa._measuring
            patch.setattr(gapa, "_measuring", lambda *args, m=measured, f=measuring: m.append(1) or f(*args))
            found = gapa(rows)
        tensors = [{k: v for k, v in vars(p).items() if torch.is_tensor(v)} for p in (found, expected)]
        torch.testing.assert_close(*tensors, rtol=0, atol=0, equal_nan=True)
        assert not any(tensor.is_inference() or tensor.requires_grad for tensor in tensors[0].values())
    return not measured


def convolutional():
    layers = nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(12, 3)).eval()


def test_a_write_through_a_view_is_replayed():
    def work():
        return ((x @ weight).tanh_() @ weight).sum(-1)

    x, weight = torch.randn(2, 4, 3), torch.randn(3, 3)
    log = OperatorLog([x])
    program = log.program([log.run(work)])
    x = torch.randn(2, 4, 3)
    assert torch.equal(program(x)[0], work())


@pytest.mark.parametrize(
    "make",
    [
        lambda: fitted(mlp()),
        lambda: fitted(mlp(outputs=2).double(), targets=lambda y: (y + torch.randn_like(y)).clamp_min(0)),
        lambda: fitted(convolutional(), (1, 5, 5), lambda y: y.softmax(1).multinomial(1)[:, 0]),
    ],
    ids=["skewed", "bounded", "classes"],
)
def test_a_replay_equals_a_first_call_bit_for_bit(make):
    gapa, x = make()
    assert replays(gapa, x)
    earlier = gapa(x[:2])
    kept = earlier.variance.clone()
    assert gapa(x[:2] * torch.nan).mean.isnan().all()
    with torch.inference_mode():
        assert replays(gapa, x[10:].clone())
    assert torch.equal(earlier.variance, kept)
    assert all(replays(other, x) for other in (copy.deepcopy(gapa), pickle.loads(pickle.dumps(gapa))))


class Around(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.net, self.before, self.scale, self.calls = mlp(), before, 1, 0

    def forward(self, x):
        self.calls += 1
        return self.scale * self.net(self.before(x))


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x if x.abs().max() < 10 else x.clamp(-10, 10),
        lambda x: x.new_tensor(x.tolist()),
        lambda x: torch.from_numpy(x.detach().numpy().clip(-10, 10)),
        lambda x: x.mul_(2),
    ],
    ids=["branch", "list", "numpy", "write"],
)
def test_a_model_that_reads_values_in_python_or_writes_to_its_input_is_not_replayed(before):
    assert not replays(*fitted(Around(before)))


def test_the_model_runs_once_for_each_call_and_changes_to_it_are_noticed():
    gapa, x = fitted(net := Around(torch.clone))
    assert replays(gapa, x)
    net.calls = 0
    gapa(x[:2])
    assert net.calls == 1
    assert replays(gapa.double(), x.double())
    net.scale = 3
    assert not replays(gapa, x.double())
    net.net[0].bias.data += 1
    with pytest.raises(gl.GAPAError, match="weights have changed"):
        gapa(x[:2].double())
