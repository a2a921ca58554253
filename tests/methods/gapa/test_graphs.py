"""Activations on nodes and edges, and nonlinearities that torch does not call activations."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn

import gapa_lightning as gl
from tests.support import assert_same_prediction, loader, loaders, mlp, neuron_variances, propagated


def graphs(count, nodes=None):
    """Chains of 1 to 7 nodes, joined into one batch."""
    sizes = torch.randint(1, 8, (count,)) if nodes is None else torch.full((count,), nodes)
    owner = torch.arange(count).repeat_interleave(sizes)
    sources = (owner[1:] == owner[:-1]).nonzero()[:, 0]
    edges = torch.stack([sources, sources + 1])
    x = torch.randn(len(owner), 3).double()
    return SimpleNamespace(x=x, edges=torch.cat([edges, edges.flip(0)], 1), owner=owner, count=count)


def alone(batch, index):
    kept = batch.owner == index
    edges = batch.edges[:, kept[batch.edges[0]]] - kept.nonzero().min()
    return SimpleNamespace(x=batch.x[kept], edges=edges, owner=0 * batch.owner[kept], count=1)


class MessagePassing(nn.Module):
    def __init__(self, pooled=True):
        super().__init__()
        self.node, self.edge, self.out, self.pooled = (
            nn.Linear(3, 4),
            nn.Linear(4, 4),
            nn.Linear(4, 2),
            pooled,
        )
        self.double()

    def forward(self, batch, tap=lambda h, a: a):
        nodes = tap(h := self.node(batch.x), h.tanh())
        messages = tap(h := self.edge(nodes[batch.edges[0]]), h.relu())
        nodes = nodes.index_add(0, batch.edges[1], messages)
        return self.out(
            nodes.new_zeros(batch.count, 4).index_add(0, batch.owner, nodes) if self.pooled else nodes
        )


def labelled(model, batch):
    output = model(batch).detach()
    batch.y = output + 0.1 * torch.randn_like(output)
    return batch


def dense_variance(gapa, run, sites):
    """`run(tap)` gives the output. Every activation gets a perturbation, and autograd the whole Jacobian."""
    seen = []
    run(lambda h, a: (seen.append(h.detach()), a)[1])

    def perturbed(*changes):
        pending = iter(changes)
        return run(lambda h, a: a + next(pending))

    jacobians = torch.autograd.functional.jacobian(perturbed, tuple(map(torch.zeros_like, seen)))
    parts = zip(jacobians[:sites], seen[:sites], gapa._fitted.posterior.gps, strict=True)
    return sum((j.square() * neuron_variances(gps, h)).sum((-1, -2)) for j, h, gps in parts)


@pytest.mark.parametrize(("count", "nodes"), [(20, None), (16, 4), (1, None)])
def test_a_graphs_variance_matches_a_dense_jacobian_whatever_the_batches_of_the_fit(count, nodes):
    model = MessagePassing()
    data = [
        [labelled(model, graphs(count, nodes or (3 if count == 1 else None))) for _ in range(16)]
        for _ in range(2)
    ]
    gapa, batch = gl.fit(model, *data), graphs(70)
    expected = dense_variance(gapa, lambda tap: model(batch, tap), 2)
    torch.testing.assert_close(propagated(gapa, batch), expected, rtol=1e-3, atol=0)
    with torch.inference_mode():
        whole = gapa(
            SimpleNamespace(**{k: v.clone() if torch.is_tensor(v) else v for k, v in vars(batch).items()})
        )
    for index in (0, 33, 69):
        assert_same_prediction(gapa(alone(batch, index)), whole[index : index + 1])
        assert gapa(alone(batch, index)).novelty == whole.novelty[index]


def test_nodes_that_share_activations_get_an_unbiased_sketch():
    model = MessagePassing(pooled=False)
    gapa, batch = gl.fit(model, *([labelled(model, graphs(30))] for _ in range(2))), graphs(40)
    ratio = propagated(gapa, batch) / dense_variance(gapa, lambda tap: model(batch, tap), 2)
    assert ratio.mean() == pytest.approx(1, abs=0.06) and ratio.std() < 0.4


def test_a_batch_statistic_over_the_nodes_of_all_graphs_is_refused():
    model = MessagePassing()
    model.out = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), model.out).double()
    with pytest.raises(gl.GAPAError, match="depends on the others in its batch"):
        gl.fit(model, *([labelled(model, graphs(30))] for _ in range(2)))


class Masked(LightningModule):
    """Nodes on a ring, which each read a share of their neighbour. The steps score some of them."""

    def __init__(self, share, train, val):
        super().__init__()
        self.net, self.share, self.train_nodes, self.val_nodes = mlp(), share, train, val

    def forward(self, x):
        return self.net(x + self.share * x.roll(1, 0) if self.share else x)

    def training_step(self, batch):
        return F.mse_loss(self(batch[0])[self.train_nodes], batch[1][self.train_nodes])

    def validation_step(self, batch):
        self.log("val_loss", F.mse_loss(self(batch[0])[self.val_nodes], batch[1][self.val_nodes]))


def test_the_masks_of_the_steps_say_which_nodes_train_and_which_calibrate():
    module, x = Masked(0.1, slice(200), slice(200, 500)), torch.randn(600, 3)
    y = module(x).detach() + 0.02 * torch.randn(600, 1)
    x[500:599] += 9
    y[500:] = 99
    mixed = x + 0.1 * x.roll(1, 0)
    expected = gl.fit(module.net, loader(mixed[:200], y[:200]), loader(mixed[200:500], y[200:500]))
    gapa = gl.fit(module, [(x, y)], [(x, y)])
    torch.testing.assert_close(
        gapa._fitted.posterior.gps[0].inducing, expected._fitted.posterior.gps[0].inducing
    )
    assert gapa(x).std[200:500].median() == pytest.approx(0.02, rel=0.15)
    assert gapa(x).novelty[501:599].min() > 0.99


def test_training_nodes_stay_out_of_the_calibration_however_well_they_are_predicted():
    module, x = Masked(0, slice(600), slice(600, None)), torch.randn(1000, 3)
    y = module(x).detach()
    noise = y.std().item()
    y[600:] += noise * torch.randn(400, 1)
    assert gl.fit(module, [(x, y)], [(x, y)])(x).std.median() == pytest.approx(noise, rel=0.15)


@pytest.mark.parametrize("like", ["expand_as", "type_as", "to"])
def test_dividing_by_a_count_is_no_site(like):
    class Mean(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.out = nn.Linear(3, 5), nn.Linear(5, 5), nn.Linear(5, 2)

        def forward(self, x):
            total = self.b(self.a(x).tanh())
            return self.out(total / getattr(torch.full((len(x), 5), 3.0), like)(total))

    model = Mean().double()
    assert [site.function for site in gl.fit(model, *loaders(model))._fitted.posterior.plan.sites] == ["tanh"]


# Each gives the pre-activation and the activation of its site, and what follows from those.
NONLINEARITIES = {
    "sine": lambda h, tap: tap(30 * h, torch.sin(30 * h)),
    "in place": lambda h, tap: tap(h.clone(), h.cos_()),
    "snake": lambda h, tap: h + tap(h, h.sin()) ** 2,
    "bump": lambda h, tap: (-tap(h, h**2)).exp(),
    "product": lambda h, tap: tap(h, h * h),
    "clamp": lambda h, tap: tap(h, h.clamp(min=0)),
    "maximum": lambda h, tap: tap(h, torch.maximum(torch.zeros_like(h), h)),
    "where": lambda h, tap: tap(h, torch.where(h > 0, h, 0.1 * h)),
    "mask": lambda h, tap: tap(h, (h > 0) * h),
    "erf": lambda h, tap: tap(h, torch.special.erf(h)),
    "hand-written norm": lambda h, tap: tap(g := h * h.pow(2).mean(1, keepdim=True).rsqrt(), g.atan()),
    "hand-written gelu": lambda h, tap: h * (1 + tap(g := 0.8 * (h + 0.045 * h**3), g.tanh())) / 2,
}


@pytest.mark.parametrize("name", NONLINEARITIES)
def test_any_elementwise_nonlinearity_is_a_site(name):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.out = nn.Linear(3, 5), nn.Linear(5, 5), nn.Linear(5, 2)

        def forward(self, x, tap=lambda h, a: a):
            hidden = self.b(NONLINEARITIES[name](self.a(x), tap))
            return self.out(tap(hidden, hidden.tanh())).exp()

    model, x = Net().double(), torch.randn(7, 3).double()
    gapa = gl.fit(model, *loaders(model), noise="gaussian")
    assert torch.equal(gapa(x).mean, model(x))
    expected = dense_variance(gapa, lambda tap: model(x, tap), 2)
    torch.testing.assert_close(propagated(gapa, x), expected, rtol=1e-3, atol=0)
