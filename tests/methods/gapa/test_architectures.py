import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gapa_lightning as gl
from gapa_lightning.metrics import NLL, Accuracy, Coverage
from tests.methods.gapa import architectures as nets
from tests.support import assert_same_prediction, loaders, mlp, neuron_variances, propagated


def batches(model, count, labels=None, rows=16):
    reference = copy.deepcopy(model).eval()
    made = []
    for _ in range(count):
        inputs = model.inputs(rows)
        y = reference.twin(lambda h, a: a, *inputs).detach()
        made.append((inputs, labels(inputs, y) if labels else y + 0.3 * y.std(0) * torch.randn_like(y)))
    return made


def dense_variance(gapa, inputs, last_only=False):
    """`Σ J² v`, with the whole Jacobian of the twin for one example at a time."""
    model, rows = copy.deepcopy(gapa.model).eval(), []
    for example in zip(*(tensor.split(1) for tensor in inputs), strict=True):
        seen = []
        model.twin(lambda h, a, seen=seen: seen.append(h.detach()) or a, *example)

        def nudged(*nudges, example=example):
            queue = iter(nudges)
            return model.twin(lambda h, a: a + next(queue), *example)[0]

        jacobians = torch.autograd.functional.jacobian(
            nudged, tuple(map(torch.zeros_like, seen)), vectorize=last_only
        )
        parts = zip(jacobians[-last_only:], seen[-last_only:], gapa._fitted.posterior.gps, strict=True)
        rows.append(
            sum((j.square() * neuron_variances(gps, h)).flatten(-h.ndim).sum(-1) for j, h, gps in parts)
        )
    return torch.stack(rows)


@pytest.mark.parametrize("kind", nets.EXACT)
def test_the_variance_matches_a_dense_jacobian_in_any_batch(kind):
    model = kind().double()
    before = copy.deepcopy(model.state_dict())
    gapa, inputs = gl.fit(model, batches(model, 4), batches(model, 3)), model.inputs(5)
    prediction = gapa(*inputs)
    torch.testing.assert_close(propagated(gapa, *inputs), dense_variance(gapa, inputs), rtol=1e-3, atol=0)
    assert all(module.training for module in model.modules())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(prediction.mean, model.eval()(*inputs))
    with torch.inference_mode():
        alone = gapa(*(tensor[2:3].clone() for tensor in inputs))
    assert alone.mean.shape == alone.variance.shape == model(*(tensor[2:3] for tensor in inputs)).shape
    torch.testing.assert_close(alone.variance.flatten(), prediction.variance[2].flatten(), rtol=1e-6, atol=0)
    assert alone.novelty == prediction.novelty[2]


@pytest.mark.parametrize(
    "kind", [nets.InPlace, nets.Checkpointed, nets.PackedGRU, nets.Transformer, nets.Segmenter]
)
def test_variational_training_lowers_the_loss_and_leaves_the_model_alone(kind, few_steps):
    def labels(inputs, y):
        # Noise that the GPs can learn, since it is a sharper form of GAPA-Free's own variance.
        v = propagated(first, *inputs)
        return y + (v / v.median()).pow(2) * torch.randn_like(y)

    model = kind().double()
    first = gl.fit(model, batches(model, 4), batches(model, 2))
    data = batches(model, 4, labels, 64), batches(model, 4, labels, 64)
    inputs, y = batches(model, 1, labels, 400)[0]
    free, variational = (
        gl.fit(model, *data, method=method, noise="gaussian", joint=False)(*inputs)
        for method in ("free", "variational")
    )
    assert NLL()(variational, y) < NLL()(free, y)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    "kind",
    [
        *(nets.Functional, nets.Convolutional, nets.InPlaceOnViews),
        *(nets.TimeFirstLSTM, nets.BatchFirstLSTM, nets.PackedGRU),
    ],
)
def test_the_float32_mean_is_the_models_bit_for_bit_without_gradients_too(kind):
    def single(values):
        return tuple(x.float() if x.is_floating_point() else x for x in values)

    model = kind().double()
    data = [[(single(x), y.float()) for x, y in batches(model, 2)] for _ in range(2)]
    gapa, inputs = gl.fit(model.float().eval(), *data), single(model.inputs(9))
    with torch.no_grad():
        assert torch.equal(gapa(*inputs).mean, model(*inputs))


def tags(inputs, logits):
    return torch.distributions.Categorical(logits=3 * logits).sample().masked_fill(inputs[0] == 0, -100)


@pytest.mark.parametrize("layers", [None, "all"])
@pytest.mark.parametrize("kind", [nets.PackedGRU, nets.Transformer, nets.Tagger])
def test_padding_changes_nothing(kind, layers):
    model, labels = kind().double(), tags if kind is nets.Tagger else None
    gapa = gl.fit(model, batches(model, 4, labels), batches(model, 4, labels), layers=layers)
    ids = torch.tensor([[3, 1, 4]])
    bare = gapa(ids)
    for left, right in [(0, 5)] if kind is nets.PackedGRU else [(0, 5), (2, 1)]:
        padded = gapa(torch.cat([F.pad(ids, (left, right)), torch.full((1, 3 + left + right), 2)]))[:1]
        real = padded.variance[:, left : left + 3] if kind is nets.Tagger else padded.variance
        torch.testing.assert_close(real, bare.variance, rtol=1e-5, atol=0)
        assert padded.novelty == bare.novelty
    assert bare.variance.min() > 0


def classes(inputs, logits):
    return torch.distributions.Categorical(logits=logits.movedim(1, -1)).sample()


@pytest.mark.parametrize(
    ("kind", "labels", "layers"),
    [
        (nets.ManyClasses, classes, None),
        (nets.Segmenter, classes, None),
        (nets.Segmenter, None, "all"),
        (nets.Tagger, tags, "all"),
    ],
)
def test_wide_outputs_come_within_a_fifth_of_the_exact_deviation_whatever_the_batch(kind, labels, layers):
    model = kind().double()
    gapa, inputs = (
        gl.fit(model, batches(model, 4, labels), batches(model, 3, labels), layers=layers),
        model.inputs(6),
    )
    ratio = propagated(gapa, *inputs) / dense_variance(gapa, inputs, last_only=layers is None)
    assert (ratio.sqrt() - 1).abs().median() < 0.2
    assert ratio.mean() == pytest.approx(1, abs=0.15)
    assert_same_prediction(gapa(*inputs)[4:5], gapa(*(tensor[4:5] for tensor in inputs)))
    assert gapa(*inputs).variance.shape == gapa(*inputs).mean.shape == model(*inputs).shape


def test_ignored_labels_count_for_nothing():
    model = nets.Segmenter().double()
    train, val = batches(model, 2, classes), batches(model, 3, classes)
    holes = [torch.rand(y.shape) < 0.4 for _, y in val]
    marked = [
        [(x, y.masked_fill(hole, mark)) for (x, y), hole in zip(val, holes, strict=True)]
        for mark in (-100, 255)
    ]
    (x,), y = marked[0][0]
    prediction = gl.fit(model, train, marked[0])(x)
    assert torch.equal(prediction.probs, gl.fit(model, train, marked[1])(x).probs)
    assert NLL()(prediction, y) == pytest.approx(float(F.nll_loss(prediction.probs.log(), y)))
    assert Accuracy()(prediction, y) == pytest.approx(
        float((model(x).argmax(1) == y)[y >= 0].double().mean())
    )
    assert (
        prediction.entropy.shape == y.shape and prediction.prediction_set(0.9).shape == prediction.mean.shape
    )


@pytest.mark.parametrize("kind", [nets.Rescaled, nets.Segmenter])
def test_each_output_is_calibrated_in_its_own_units(kind):
    def labels(inputs, y):
        scales = torch.tensor([1e3, 1e-3, 1.0])[: y.shape[1]].reshape(-1, *[1] * (y.ndim - 2))
        return y + scales * torch.randn_like(y)

    model = kind().double()
    gapa = gl.fit(model, batches(model, 2, labels), batches(model, 2, labels, rows=500))
    inputs, y = batches(model, 1, labels, rows=1000)[0]
    lower, upper = gapa(*inputs).interval(0.8)
    covered = ((lower < y) & (y < upper)).double().movedim(1, 0).flatten(1).mean(1)
    assert (covered - 0.8).abs().max() < 0.05


class Returning(nn.Module):
    def __init__(self, net, wrap):
        super().__init__()
        self.net, self.wrap = net, wrap

    def forward(self, x):
        return self.wrap(self.net(x))


@pytest.mark.parametrize(
    ("wrap", "output"),
    [
        (lambda y: y[:, 0], None),
        (lambda y: (y, F.softplus(y)), 0),
        (lambda y: torch.cat([F.softplus(y), y], 1), 1),
        (lambda y: {"hidden": 2 * y, "mean": y}, "mean"),
        (lambda y: {"loss": None, "hidden": 2 * y, "logits": y}, None),
        (lambda y: torch.distributions.Normal(y, y.exp()), "mean"),
    ],
)
def test_the_prediction_is_picked_from_whatever_the_model_returns(wrap, output):
    net = mlp()
    data, x = loaders(net), torch.randn(7, 3)
    expected, prediction = gl.fit(net, *data)(x), gl.fit(Returning(net, wrap), *data, output=output)(x)
    torch.testing.assert_close(prediction.variance.flatten(), expected.variance.flatten())
    assert Coverage()(prediction, x[:, :1]) == Coverage()(expected, x[:, 0])


class Looping(nets.Base):
    def forward(self, x):
        x = self.a(x)
        for _ in range(1 + (len(x) < 5)):
            x = self.b(x).tanh()
        return self.out(x)[:, :1]


def test_a_model_that_breaks_the_assumptions_gets_an_error_and_no_number():
    net = mlp()
    data, mixes = loaders(net), "depends on the others in its batch"
    norm = nn.BatchNorm1d(8, track_running_stats=False)
    faults = [
        (mixes, nn.Sequential(*net[:2], norm, *net[2:])),
        (mixes, nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), net)),
        (mixes, Returning(net, lambda y: y.cumsum(0))),
        (mixes, nn.Sequential(Returning(nn.LSTM(3, 3), lambda y: y[0]), net)),
        ("different outputs for the same batch", Returning(net, lambda y: F.dropout(y, 0.3))),
        ("does not pick one tensor", Returning(net, lambda y: (y, y))),
        ("not depend on any activation", Returning(net, lambda y: y.detach())),
        ("no forward method", nn.ModuleList([net])),
    ]
    for message, model in faults:
        with pytest.raises(gl.GAPAError, match=message):
            gl.fit(model, *data)
    with pytest.raises(gl.GAPAError, match="ran 2 times, and not as it did"):
        gl.fit(Looping(), *data)(torch.randn(2, 3))
    with pytest.raises(gl.GAPAError, match="batch axis"):
        gl.fit(net, *data)(torch.randn(2, 4, 3))


@pytest.mark.parametrize("method", ["free", "variational"])
@pytest.mark.parametrize("filler", [-100, 0])
def test_padded_targets_of_a_per_token_regression_count_for_nothing(method, filler, few_steps):
    class MeanOfTwo(nets.Tagger):
        def head(self, x, ids):
            return self.out(x).unbind(-1)[0] + 5

    def padded(longest):
        (ids,) = nets.tokens(64, longest)
        return ids, (model(ids).detach() + 0.1 * torch.randn(ids.shape)).masked_fill(ids == 0, filler)

    model = MeanOfTwo().eval()
    gapa, (ids, y) = gl.fit(model, *([padded(6), padded(9)] for _ in range(2)), method=method), padded(7)
    assert gapa(ids).std[ids > 0].median() == pytest.approx(0.1, rel=0.15)
    expected = -gapa(ids).log_prob(y)[ids > 0].mean()
    assert NLL()(gapa(ids), y.masked_fill(ids == 0, -100)) == pytest.approx(float(expected))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masked = "index" in func.__name__ and any(
            t.dtype is torch.bool for t in tree_leaves(args[1:2]) if torch.is_tensor(t)
        )
        self.names["mask" if masked else func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [None, nets.Residual, nets.Convolutional, nets.Segmenter])
def test_a_prediction_waits_for_a_gpu_only_to_compare_the_weights(kind):
    if kind is None:
        # The outlier sends the first layer's neurons past their table.
        model = mlp()
        train, val = loaders(model)
        train.dataset.tensors[0][0] = 1e5
        gapa, inputs = gl.fit(model, train, val), [torch.randn(4, 3)]
        assert len(gapa._fitted.posterior.tables[0].direct)
    else:
        model = kind().double().eval()
        gapa, inputs = gl.fit(model, batches(model, 2), batches(model, 2), noise="gaussian"), model.inputs(4)
    for _ in range(2):
        with Operators() as seen:
            gapa(*inputs).interval(0.9)
    assert "index_select" in seen.names
    assert seen.names["equal"] <= len({weight.dtype for weight in model.state_dict().values()})
    assert not seen.names.keys() & {
        "_local_scalar_dense",
        "nonzero",
        "mask",
        "_linalg_check_errors",
        "lift_fresh",
    }
