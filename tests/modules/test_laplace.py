import sys
import warnings

import pytest
import torch
from torch import nn

import gapa_lightning as gl
from gapa_lightning.methods.laplace.approximation import METHODS
from gapa_lightning.methods.laplace.weights import choose_weights
from gapa_lightning.metrics import NLL, Coverage
from tests.support import Regressor, assert_same_prediction, loader, loaders, mlp, noisy, trainer


def fitted(net, data, **options):
    module = gl.LaplaceModule(net, inducing_points=5, seconds=0, **options)
    run = trainer()
    run.fit(module, *data)
    return module, run.checkpoint_callback.best_model_path


@pytest.mark.parametrize("method", METHODS)
def test_each_method_keeps_the_mean_is_calibrated_and_comes_back_from_its_checkpoint(method):
    net = mlp(width=4)
    module, path = fitted(net, loaders(net, val=1500), method=method)
    x, y = noisy(net, 1500, seed=5)
    prediction = module(x)
    assert torch.equal(prediction.mean, net(x))
    assert Coverage(0.9)(prediction, y) == pytest.approx(0.9, abs=0.04)
    assert NLL()(prediction, y) < NLL()(prediction.baseline, y)
    assert_same_prediction(
        gl.LaplaceModule.load_from_checkpoint(path, backbone=mlp(width=4))(x), prediction, 1e-3
    )
    scores = trainer().test(
        gl.LaplaceModule(mlp(width=4)), loader(x, y, batch_size=750), ckpt_path=path, verbose=False
    )
    assert scores[0]["test_nll"] == pytest.approx(float(NLL()(prediction, y)), abs=1e-3)


def test_the_last_layers_variance_is_proportional_to_that_of_bayesian_linear_regression():
    net = mlp(width=4).double()
    train, val = loaders(net)
    module, x = fitted(net, (train, val), method="last_layer")[0], torch.randn(9, 3).double()
    module(x)
    approximation = module._calibrated._approximation
    seen, new = (
        torch.nn.functional.pad(net[:4](rows), (0, 1), value=1) for rows in (train.dataset.tensors[0], x)
    )
    precision = (
        seen.T @ seen / approximation.units.noise** 2 + approximation.estimator.prior_precision * torch.eye(5)
    )
    ratio = approximation.variance(x)[:, 0] / (new @ precision.inverse() * new).sum(1)
    torch.testing.assert_close(ratio, ratio[:1].expand(9), rtol=1e-6, atol=0)


@pytest.mark.parametrize("method", ["kfac", "last_layer_kfac"])
def test_a_classifier_gets_calibrated_probabilities(method):
    net, x = mlp(outputs=3, width=4), torch.randn(1200, 3)
    truth = torch.distributions.Categorical(logits=4 * net(x))
    y = truth.sample()
    module = fitted(net, (loader(x[:300], y[:300]), loader(x[300:], y[300:])), method=method)[0]
    assert (module(x).probs - truth.probs).abs().mean() < 0.03


class Ending(nn.Module):
    """An MLP, what follows its last layer, and a second head that runs later still."""

    def __init__(self, net, end, second=False):
        super().__init__()
        self.net, self.end, self.second = net, end, nn.Linear(3, 1) if second else None

    def forward(self, x):
        output = self.end(self.net(x))
        return (output, self.second(x)) if self.second else output


@pytest.mark.parametrize("method", ["last_layer", "last_layer_kfac"])
def test_what_follows_the_last_layer_is_part_of_its_variance(method):
    net = Ending(mlp(width=4), lambda y: (3 * y).exp()).double()
    train, val = loaders(net)
    (module, path), x = fitted(net, (train, val), method=method), torch.randn(9, 3).double()
    module(x)
    approximation = module._calibrated._approximation
    seen, new = (
        3 * net(rows) * nn.functional.pad(net.net[:4](rows), (0, 1), value=1) / approximation.units.noise
        for rows in (train.dataset.tensors[0], x)
    )
    if method == "last_layer":
        precision = seen.T @ seen + approximation.estimator.prior_precision * torch.eye(5)
        expected = (new @ precision.inverse() * new).sum(1)
    else:
        expected = approximation.estimator.posterior_precision.inv_square_form(new[:, None])[:, 0, 0]
    torch.testing.assert_close(approximation.variance(x)[:, 0], expected * approximation.units.noise**2)
    loaded = gl.LaplaceModule.load_from_checkpoint(path, backbone=net).double()
    assert_same_prediction(loaded(x), module(x))


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        *[("last_layer", "column"), ("last_layer_kfac", "column"), ("last_layer_kfac", "convolution")],
        *[("last_layer_kfac", "second head"), ("kfac", "second head"), ("kfac", "norm")],
    ],
)
def test_a_network_that_laplace_torch_alone_refuses_is_calibrated(method, kind):
    net = mlp(width=4, outputs=2 if kind == "column" else 1)
    net = {
        "column": net,
        "convolution": nn.Sequential(*net[:4], nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 1, 2), nn.Flatten()),
        "second head": Ending(net, lambda y: y, second=True),
        "norm": nn.Sequential(net[0], nn.LayerNorm(4), *net[1:]),
    }[kind]
    x, output = torch.randn(3000, 3), 0 if kind in ("column", "second head") else None
    mean = (net(x)[0] if kind == "second head" else net(x)[:, :1]).detach()
    y = mean + 0.1 * torch.randn_like(mean)
    y, data = y[1500:], (loader(x[:300], y[:300]), loader(x[300:1500], y[300:1500]))
    prediction = fitted(net, data, method=method, output=output)[0](x[1500:])
    torch.testing.assert_close(prediction.mean.flatten(), mean[1500:, 0])
    assert Coverage(0.9)(prediction, y.view_as(prediction.mean)) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(
    ("task", "end"), [("regression", lambda y: 5 * y - 2), ("classification", lambda y: y.log_softmax(1))]
)
def test_a_change_of_units_keeps_laplace_torchs_fast_path(task, end):
    assert choose_weights(Ending(mlp(outputs=3), end), torch.randn(64, 3), "last_layer", task) is None


def test_a_second_fit_uses_its_own_data_and_a_resumed_one_keeps_the_result():
    net = mlp(width=4)
    (train, val), x = loaders(net), torch.randn(50, 3)
    module, path = fitted(net, (train, val))
    before, (rows, y) = module(x), val.dataset.tensors
    wider = loader(rows, y + 30 * torch.randn_like(y))
    trainer().fit(module, train, wider)
    assert module(x).std.median() == pytest.approx(30, rel=0.25)
    trainer().fit(module, train, wider, ckpt_path=path)
    assert_same_prediction(module(x), before)


@pytest.mark.parametrize("method", METHODS)
def test_a_fitted_module_follows_a_cast_or_says_that_it_cannot(method):
    net, x = mlp(width=4), torch.randn(9, 3)
    module = fitted(net, loaders(net), method=method)[0]
    expected = module(x).variance.double()
    if method in ("ella", "valla"):
        with pytest.raises(gl.GAPAError, match="Cast the module back"):
            module.double()(x.double())
    else:
        torch.testing.assert_close(module.double()(x.double()).variance, expected, rtol=1e-2, atol=0)


def test_a_network_that_casts_its_own_inputs_is_not_taken_for_a_cast_module():
    class Casting(nn.Sequential):
        def forward(self, x):
            return super().forward(x.float())

    net = Casting(*mlp(width=4))
    data = [loader(rows.dataset.tensors[0].double(), rows.dataset.tensors[1]) for rows in loaders(net)]
    x = torch.randn(9, 3).double()
    assert torch.equal(fitted(net, data, method="valla")[0](x).mean, net(x))


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm])
def test_a_last_layer_whose_weight_is_computed_is_still_the_last(wrap):
    net = mlp(width=4)
    wrap(net[4])
    assert choose_weights(net.eval(), torch.randn(64, 3), "last_layer", "regression") is None


@pytest.mark.parametrize("option", [{"train_rows": 0}, {"val_rows": -5}, {"task": "binary"}])
def test_a_bad_option_is_named(option):
    with pytest.raises(gl.GAPAError, match=next(iter(option))):
        gl.LaplaceModule(mlp(), **option)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "laplace", None)
    with pytest.raises(gl.GAPAError, match=r"\[laplace\]"):
        gl.LaplaceModule(mlp())


def test_a_few_wild_targets_do_not_choose_the_prior():
    net, x = mlp(width=4), 2 * torch.randn(1500, 3)
    train = loaders(net)[0]
    seen, new = (
        torch.nn.functional.pad(net[:4](rows).detach(), (0, 1), value=1)
        for rows in (train.dataset.tensors[0], x)
    )
    # The noise has the shape of the weakest prior's variance, and the wild rows that of the strongest's.
    weak, strong = (new @ (seen.T @ seen).inverse() * new).sum(1), new.square().sum(1)
    residuals = (weak / weak.mean()).sqrt() * torch.randn(1500)
    residuals[(strong * (weak < weak.quantile(0.8))).topk(8).indices] = 60
    val = loader(x, net(x).detach() + 0.1 * residuals[:, None])

    def likeness(noise):
        variance = fitted(net, (train, val), method="last_layer", noise=noise)[0](x).epistemic[:, 0]
        return torch.corrcoef(torch.stack([variance, weak]))[0, 1]

    assert likeness("learned") > 0.95
    assert likeness("gaussian") > 0.95


@pytest.mark.full_law
def test_recalibrating_repairs_a_shift_in_a_new_module_whose_state_dict_holds_it():
    net = mlp(width=4)
    train, val = loaders(net)
    module, (x, y) = fitted(net, (train, val))[0], noisy(net, 1300, seed=5)
    before, fresh = module(x), module.recalibrate(loader(x[:300], y[:300] + 2))
    assert Coverage(0.9)(fresh(x[300:]), y[300:] + 2) == pytest.approx(0.9, abs=0.05)
    assert_same_prediction(module(x), before, rtol=0)
    loaded = gl.LaplaceModule(mlp(width=4))
    loaded.load_state_dict(fresh.state_dict())
    assert_same_prediction(loaded(x), fresh(x))
    with pytest.raises(gl.GAPAError, match="are also training rows"):
        module.recalibrate(train)


class Stepping(Regressor):
    """By its batch's form it would be read with the wrong inputs and the wrong targets."""

    def forward(self, features):
        return self.net(features)

    def training_step(self, batch, batch_idx=0):
        return nn.functional.mse_loss(self(features=batch[0] / 10), batch[1] / 100)

    def predict_step(self, batch, batch_idx=0):
        return self(features=batch[0] / 10)


def test_the_backbones_steps_say_what_is_predicted():
    net = mlp(width=4)
    data = loaders(net)
    raw = [loader(10 * rows.dataset.tensors[0], 100 * rows.dataset.tensors[1]) for rows in data]
    x, y = noisy(net, 500, seed=5)
    expected, (module, path) = fitted(net, data)[0](x), fitted(Stepping(net), raw)
    torch.testing.assert_close(module(x).std, expected.std, rtol=0.02, atol=0)
    new = loader(10 * x, 100 * y, batch_size=500)
    (found,) = trainer().predict(gl.LaplaceModule(Stepping(mlp(width=4))), new, ckpt_path=path)
    torch.testing.assert_close(found.mean, expected.mean)
    assert Coverage(0.9)(module.recalibrate(new)(x), y) == pytest.approx(0.9, abs=0.04)


def test_a_fit_neither_warns_of_the_frozen_backbone_nor_leaves_a_warning_filter():
    net, run = mlp(width=4), trainer()
    module = gl.LaplaceModule(net)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.fit(module, *loaders(net))
        assert not [entry for entry in warnings.filters if "eval mode" in str(entry[1])]
    assert not [entry for entry in caught if "eval mode" in str(entry.message)]
    assert not [name for name in vars(run.fit_loop) if "eval_mode" in name]
