import sys

import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.metrics import NLL, Coverage
from gapa_lightning.modules.laplace_fit import METHODS
from tests.support import assert_same_prediction, loader, loaders, mlp, noisy, trainer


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
    approximation = module._built[0]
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


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "laplace", None)
    with pytest.raises(gl.GAPAError, match=r"\[laplace\]"):
        gl.LaplaceModule(mlp())


def test_under_learned_noise_a_few_wild_targets_do_not_choose_the_prior():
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
    assert likeness("gaussian") < 0.8
