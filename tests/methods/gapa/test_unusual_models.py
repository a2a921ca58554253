"""Models without activations, with loops of any length, with derivatives inside, and with embeddings."""

import pytest
import torch
from torch import nn

import gapa_lightning as gl
from tests.support import loader, mlp, propagated, traced

PLAIN = {"noise": "gaussian"}


def batches(model, inputs, noise=0.1):
    pairs = [(x, model(*x).detach()) for x in inputs]
    return [(x, y + noise * torch.randn_like(y)) for x, y in pairs]


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(60, 4), nn.Embedding(20, 4)

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(3, 3), nn.ModuleList(mlp() for _ in range(3))

    def forward(self, x):
        share, chosen = self.gate(x).softmax(1).max(1)
        out = x.new_zeros(len(x), 1)
        for number, expert in enumerate(self.experts):
            if len(rows := (chosen == number).nonzero()[:, 0]):
                out = out.index_add(0, rows, share[rows, None] * expert(x[rows]))
        return out


@pytest.mark.parametrize("make", [lambda: nn.Linear(3, 2), Experts])
def test_a_model_with_no_activation_of_its_rows_gets_error_bars(make):
    model, x = make(), torch.randn(50, 3)
    gapa = gl.fit(model, *(batches(model, [(torch.randn(300, 3),)]) for _ in "tv"), **PLAIN)
    assert torch.equal(gapa(x).mean, model(x))
    assert gapa(x).std.median() == pytest.approx(0.1, rel=0.2)
    torch.testing.assert_close(gapa(x[:1]).std, gapa(x).std[:1])
    assert gapa(30 * x).novelty.median() > 0.99


def test_an_index_that_training_never_saw_is_novel_and_covered():
    model = Factors()
    pairs = [(torch.randint(50, (rows,)), torch.randint(20, (rows,))) for rows in (600, 300, 500)]
    # Pairs repeat, as discrete inputs do.
    gapa = gl.fit(model, batches(model, pairs[:1]), batches(model, pairs[1:2]))
    assert gapa(*pairs[2]).std.median() == pytest.approx(0.1, rel=0.25)
    user, item = torch.randint(50, 60, (500,)), pairs[2][1]
    y = (torch.randn(500, 4) * model.items(item)).sum(1)
    gapa.save("gapa.pt")
    prediction = gl.load("gapa.pt", model)(user, item)
    lower, upper = prediction.interval(0.9)
    assert prediction.novelty.min() > 0.99 and ((lower <= y) & (y <= upper)).float().mean() > 0.8


class Loop(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.stem, self.head = cell, nn.Linear(1, 1), nn.Linear(4, 1)

    def forward(self, x):
        x, h = torch.tanh(self.stem(x)), x.new_zeros(len(x), 4)
        for step in x.unbind(1):
            is_cell = isinstance(self.cell, nn.GRUCell)
            h = self.cell(step, h) if is_cell else torch.tanh(self.cell(torch.cat([step, h], 1)))
        return self.head(h.sigmoid())


@pytest.mark.parametrize("cell", [lambda: nn.GRUCell(1, 4), lambda: nn.Linear(5, 4)], ids=["cell", "by hand"])
def test_a_loop_may_take_any_number_of_steps(cell):
    model = Loop(cell())
    data = [batches(model, [(torch.randn(60, steps, 1),) for steps in (5, 3, 7)]) for _ in "tv"]
    gapa = gl.fit(model, *data, **PLAIN)
    for steps in (1, 4, 12):
        x = torch.randn(6, steps, 1)
        assert torch.equal(gapa(x).mean, model(x))
    # Against finite differences: the site's turns are the hidden states.
    seen, (_, loop, _) = traced(gapa, x), gapa._fitted.posterior.plan.sites
    assert seen.pre(loop).shape == (6, 12, 4)
    gradient = seen.pull_back([loop], torch.ones(6, 1))[0]
    last = seen.post(loop)[:, -1].requires_grad_()
    torch.testing.assert_close(
        gradient[:, -1], torch.autograd.grad(model.head(last.sigmoid()).sum(), last)[0]
    )
    assert (gradient[:, -2] != 0).any() and (propagated(gapa, x) > 0).all()


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            energy = self.net(x)[:, 0]
            return {"energy": energy, "forces": -torch.autograd.grad(energy.sum(), x)[0]}


@pytest.mark.parametrize("output", ["energy", "forces"])
def test_a_model_that_differentiates_itself_gets_error_bars_for_either(output):
    model, x = Potential(), torch.randn(600, 3)
    own = model(x)[output].detach()
    y = own + 0.02 * torch.randn_like(own)
    gapa = gl.fit(model, loader(x[:300], y[:300]), loader(x[300:], y[300:]), output=output, **PLAIN)
    torch.testing.assert_close(gapa(x).mean, own)
    assert gapa(x).std.median() == pytest.approx(0.02, rel=0.2) and (propagated(gapa, x) > 0).all()


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(1, 1)

    def forward(self, x, kept=slice(None)):
        return self.net(x.cumsum(1))[:, kept]


def test_a_call_that_returns_only_its_last_positions_gets_their_error_bars():
    model, x = Sequence(), torch.randn(200, 4, 1)
    y = model(x).detach() + torch.tensor([0.01, 0.01, 0.1, 0.4])[:, None] * torch.randn(200, 4, 1)
    gapa = gl.fit(model, [(x[:60], y[:60])], [(x[60:], y[60:])])
    torch.testing.assert_close(gapa(x, slice(2, None)).std, gapa(x).std[:, 2:])
    assert gapa(x[:9], slice(2, None)).sample(5).shape == (5, 9, 2, 1)
    with pytest.raises(gl.GAPAError, match="not the last"):
        gapa(x, slice(2))
    with pytest.raises(gl.GAPAError, match="error bars reach 4"):
        gapa(torch.randn(3, 5, 1))
