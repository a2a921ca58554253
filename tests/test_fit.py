import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import gapa_lightning as gl
from gapa_lightning.metrics import NLL
from tests.support import PAPER, assert_same_prediction, loader, loaders, mlp, needs_cuda, noisy

pytestmark = pytest.mark.usefixtures("few_steps")
METHODS = pytest.mark.parametrize("method", ["free", "variational"])


@pytest.fixture
def model():
    return mlp()


@pytest.fixture
def gapa(model):
    return gl.fit(model, *loaders(model))


@METHODS
def test_the_mean_is_the_models_and_the_bars_beat_a_constant(model, method):
    gapa = gl.fit(model, *loaders(model, 2000, 1500, batch_size=256, shuffle=True), method=method)
    x, y = noisy(model, 4000, seed=3)
    prediction = gapa(x)
    assert torch.equal(prediction.mean, model(x))
    assert not prediction.mean.requires_grad and not prediction.variance.requires_grad
    gain = NLL()(prediction.baseline, y) - NLL()(prediction, y)
    assert gain > {"free": 0.02, "variational": 0.1}[method]
    lower, upper = prediction.interval(0.9)
    assert ((lower <= y) & (y <= upper)).float().mean() == pytest.approx(0.9, abs=0.025)


@METHODS
@pytest.mark.parametrize("factor", [0.001, 1000])
def test_other_units_scale_the_intervals_and_keep_the_coverage(model, method, factor):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = model

        def forward(self, x):
            return factor * self.net(x)

    data = [noisy(model, 200, seed=seed) for seed in range(3)]
    plain = gl.fit(model, *(loader(x, y) for x, y in data[:2]), method=method)
    scaled = gl.fit(Scaled(), *(loader(x, factor * y) for x, y in data[:2]), method=method)
    x, y = data[2]
    (low, high), (scaled_low, scaled_high) = plain(x).interval(0.9), scaled(x).interval(0.9)
    change = ((scaled_high - scaled_low) / factor / (high - low) - 1).abs()
    # A few rows differ by up to 1%.
    assert change.quantile(0.9) < 2e-3 and change.max() < 2e-2
    assert torch.equal((low < y) & (y < high), (scaled_low < factor * y) & (factor * y < scaled_high))


def test_batch_size_shuffling_and_a_dropped_last_batch_change_nothing(model, gapa):
    train = loaders(model, batch_size=50, shuffle=True, drop_last=True)[0]
    other = gl.fit(model, train, loader(*noisy(model, 203, seed=2), batch_size=1))
    x = torch.randn(20, 3)
    assert_same_prediction(gapa(x), other(x), rtol=1e-4)
    assert_same_prediction(gapa(x)[3:4], gapa(x[3:4]))


def test_splits_made_by_samplers_are_respected(model):
    x, y = noisy(model, 400)
    both = TensorDataset(x, y)
    sampled = [DataLoader(both, 64, sampler=SubsetRandomSampler(r)) for r in (range(250), range(250, 400))]
    direct = gl.fit(model, loader(x[:250], y[:250]), loader(x[250:], y[250:]))
    assert_same_prediction(gl.fit(model, *sampled)(x), direct(x))


@METHODS
def test_the_model_is_left_as_it_was_found(method):
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 1))
    data = loaders(model.eval())
    model.train()[3].eval()
    model[0].bias.requires_grad_(False)
    model[4].weight.grad = torch.ones(1, 8)

    def snapshot():
        flags = [(m.training, len(m._forward_hooks), sorted(vars(m))) for m in model.modules()]
        grads = [(p.requires_grad, p.grad is None or p.grad.tolist()) for p in model.parameters()]
        return flags, grads, {name: value.tolist() for name, value in model.state_dict().items()}

    before = snapshot()
    gapa = gl.fit(model, *data, method=method)
    gapa.eval()(torch.randn(5, 3))
    with pytest.raises(RuntimeError):
        gapa(torch.randn(5, 4))
    assert snapshot() == before
    assert torch.is_grad_enabled()


@METHODS
def test_a_saved_calibration_predicts_the_same(model, method):
    gapa, x = gl.fit(model, *loaders(model), method=method), torch.randn(30, 3)
    gapa.save("folder/uncertainty.pt")
    loaded = gl.load("folder/uncertainty.pt", copy.deepcopy(model))(x)
    assert_same_prediction(gapa(x), loaded, rtol=0)
    assert torch.equal(loaded.novelty, gapa(x).novelty)
    assert torch.equal(loaded.interval(0.8, conformal=True)[1], gapa(x).interval(0.8, conformal=True)[1])


def test_a_failed_save_keeps_the_earlier_file(model, gapa, monkeypatch):
    gapa.save("uncertainty.pt")

    def fail(content, file):
        file.write(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(OSError, match="disk full"):
        gapa.save("uncertainty.pt")
    assert [path.name for path in Path().iterdir()] == ["uncertainty.pt"]
    x = torch.randn(3, 3)
    assert_same_prediction(gl.load("uncertainty.pt", model)(x), gapa(x))


def test_files_that_are_not_this_models_calibration_are_refused(model, gapa):
    gapa.save("good.pt")
    content = torch.load("good.pt")
    Path("short.pt").write_bytes(Path("good.pt").read_bytes()[:2000])
    torch.save(model.state_dict(), "weights.pt")
    torch.save(content | {"gapa_lightning": {"kind": "calibration", "version": 99}}, "future.pt")
    faults = {
        "short.pt": "truncated",
        "weights.pt": "not a GAPA calibration",
        "future.pt": "Upgrade",
        "no.pt": "no file",
    }
    for name, message in faults.items():
        with pytest.raises(gl.GAPAError, match=message):
            gl.load(name, model)
    with pytest.raises(gl.GAPAError, match="other weights"):
        gl.load("good.pt", mlp())


def test_weights_that_change_after_fitting_are_noticed(model, gapa):
    x, weights = torch.randn(3, 3), copy.deepcopy(model.state_dict())
    before = gapa(x)
    nn.init.normal_(model[2].weight)
    with pytest.raises(gl.GAPAError, match="weights have changed"):
        gapa(x)
    model.load_state_dict(weights)
    assert_same_prediction(gapa(x), before)


def with_nan(data, column):
    tensors = [tensor.clone() for tensor in data.dataset.tensors]
    tensors[column][-1] = torch.nan
    return loader(*tensors)


@METHODS
def test_bad_data_and_options_get_their_cause(model, method):
    train, val = loaders(model)
    x, y = val.dataset.tensors
    faults = [
        ("no validation data", model, train, None, {}),
        ("no validation data", model, train, [], {}),
        ("validation data has 3 labelled rows", model, train, loader(x[:3], y[:3]), {}),
        ("'l1' is not in the model.*names such as", model, train, val, {"layers": ["l1"]}),
        ("'4' has no activation", model, train, val, {"layers": "4"}),
        ("training inputs hold NaN", model, with_nan(train, 0), val, {}),
        ("training targets hold infinity", model, loader(x, y / 0), val, {}),
        ("validation inputs hold NaN", model, train, with_nan(val, 0), {}),
        ("validation targets hold infinity", model, train, loader(x, y / 0), {}),
        (r"shape \(64, 2\).*calls for \(64, 1\)", model, train, loader(x, y.repeat(1, 2)), {}),
        ("3 tensors.*unpack=", model, train, loader(x, y, y), {}),
        ("no target", model, train, loader(x), {}),
        ("read more than once", model, iter(train), val, {}),
        ("noise is 'student'", model, train, val, {"noise": "student"}),
        ("inducing_points is 1", model, train, val, {"inducing_points": 1}),
    ]
    for message, *arguments, options in faults:
        with pytest.raises(gl.GAPAError, match=message):
            gl.fit(*arguments, method=method, **options)


def test_copies_casts_inference_mode_and_threads_give_the_same_result(model, gapa):
    x = torch.randn(16, 3)
    expected = gapa(x)
    for other in (copy.deepcopy(gapa), pickle.loads(pickle.dumps(gapa))):
        assert_same_prediction(other(x), expected, rtol=0)
    assert_same_prediction(
        copy.deepcopy(gapa).double()(x.double()).to("cpu"), copy.deepcopy(gapa).to(torch.float64)(x.double())
    )
    torch.testing.assert_close(
        copy.deepcopy(gapa).double()(x.double()).variance.float(), expected.variance, rtol=1e-4, atol=0
    )
    with torch.inference_mode():
        assert_same_prediction(gapa(x.clone()), expected, rtol=0)
        assert_same_prediction(gl.fit(model, *loaders(model))(x), expected)
    with ThreadPoolExecutor(4) as pool:
        for row, prediction in enumerate(pool.map(gapa, x.split(1))):
            assert_same_prediction(prediction, expected[row : row + 1])
    assert model.training


def test_low_precision_keeps_the_variance_positive_and_close(model, gapa):
    x = torch.randn(200, 3)
    expected = gapa(x).variance
    with torch.autocast("cpu", torch.bfloat16):
        mixed = gapa(x)
        assert torch.equal(mixed.mean, model(x))
    for prediction in (
        mixed,
        copy.deepcopy(gapa).bfloat16()(x.bfloat16()),
        copy.deepcopy(gapa).half()(x.half()),
    ):
        torch.testing.assert_close(prediction.variance, expected, rtol=0.1, atol=0)


def test_an_empty_batch_and_a_nan_row_stay_what_they_are(gapa):
    assert gapa(torch.empty(0, 3)).variance.shape == (0, 1)
    prediction = gapa(torch.tensor([[0.0, 0, 0], [torch.nan, 0, 0]]))
    assert (
        prediction.variance.isnan().flatten().tolist() == prediction.novelty.isnan().tolist() == [False, True]
    )


@pytest.mark.parametrize("classes", [False, True])
def test_an_empty_batch_of_images_gives_empty_pixels(classes):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 1), torch.nn.ReLU(), torch.nn.Conv2d(4, 3, 3))
    x = torch.randn(24, 1, 6, 6)
    y = model(x).detach() + 0.05 * torch.randn(24, 3, 4, 4)
    y = y.argmax(1) if classes else y
    prediction = gl.fit(model, [(x[:12], y[:12])], [(x[12:], y[12:])])(x[:0])
    spread = prediction.probs if classes else prediction.interval(0.9)[1]
    assert prediction.variance.shape == spread.shape == (0, 3, 4, 4) and prediction.novelty.shape == (0,)


def test_the_papers_method_has_no_novelty(model):
    with pytest.raises(gl.GAPAError, match="joint=True"):
        _ = gl.fit(model, *loaders(model), **PAPER)(torch.randn(2, 3)).novelty


@needs_cuda
@METHODS
def test_a_gpu_fit_loads_on_the_cpu_and_predicts_without_a_synchronisation(model, method):
    data, x = loaders(model), torch.randn(40, 3)
    gapa = gl.fit(copy.deepcopy(model).cuda(), *data, method=method)
    gapa.save("uncertainty.pt")
    on_gpu = x.cuda()
    assert_same_prediction(gapa(on_gpu).to("cpu"), gl.load("uncertainty.pt", model)(x), rtol=1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        gapa(on_gpu).interval(0.9)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@METHODS
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_a_network_that_ignores_its_input_gets_the_constant(method, task):
    model, x = mlp(outputs=2), torch.randn(900, 3)
    nn.init.zeros_(model[4].weight)
    y = (
        model(x).detach() + torch.empty(900, 2).exponential_() - 1
        if task == "regression"
        else torch.randint(2, (900,))
    )
    prediction = gl.fit(
        model, loader(x[:300], y[:300]), loader(x[300:], y[300:]), method=method, joint=False
    )(x)
    assert prediction.epistemic.max() == 0
    assert NLL()(prediction, y) <= NLL()(prediction.baseline, y) + 1e-4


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


def test_a_copy_runs_its_own_layers():
    net, x = mlp(), torch.randn(5, 3)
    gapa = gl.fit(net, *loaders(net), noise="gaussian")
    expected, duplicate = gapa(x), copy.deepcopy(gapa)
    nn.init.zeros_(net[0].weight)
    assert_same_prediction(duplicate(x), expected)
