"""`map`, against closed forms and draws."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy import stats

import gapa_lightning as gl
from gapa_lightning.core.prediction.maps import Curves
from gapa_lightning.metrics import Coverage
from tests.support import loader, mlp

MEAN, STD = torch.tensor([0.0, 1.0, 12.0]), torch.tensor([1.0, 0.5, 0.3])
NORMAL = gl.RegressionPrediction(MEAN, STD.square(), 0.1 * STD.square())


def test_the_exponential_of_a_gaussian_is_a_lognormal():
    mapped, truth = (
        NORMAL.map(torch.exp),
        stats.lognorm(STD.double().numpy(), scale=MEAN.double().exp().numpy()),
    )
    y = torch.tensor(truth.ppf(0.8))
    assert torch.equal(mapped.mean, MEAN.exp())
    assert all(map(torch.equal, mapped.interval(0.9), (end.exp() for end in NORMAL.interval(0.9))))
    np.testing.assert_allclose(mapped.mean + mapped.bias, truth.mean(), rtol=1e-4)
    np.testing.assert_allclose(mapped.variance, truth.var(), rtol=1e-3)
    np.testing.assert_allclose(mapped.log_prob(y), truth.logpdf(y), rtol=1e-5)
    np.testing.assert_allclose(mapped.cdf(y), 0.8, rtol=1e-5)
    z = (y.log() - MEAN) / STD
    normal = torch.distributions.Normal(0, 1).cdf
    crps = y * (2 * normal(z) - 1) - 2 * torch.tensor(truth.mean()) * (
        normal(z - STD) + normal(STD / 2**0.5) - 1
    )
    np.testing.assert_allclose(mapped.crps(y), crps, rtol=3e-3)
    assert (mapped.log_prob(-1.0) == -math.inf).all() and (mapped.cdf(-1.0) == 0).all()


def test_a_flat_stretch_is_a_point_mass():
    mapped = NORMAL[:2].map(lambda y: y.clamp_min(0))
    np.testing.assert_allclose(mapped.log_prob(0).exp(), stats.norm.cdf([0, -2]), rtol=1e-4)
    assert Coverage()(mapped, torch.zeros(2)) == 0.5


def test_a_function_with_a_value_for_each_row_survives_a_choice_of_rows():
    shift = torch.tensor([10.0, 20.0, 30.0])
    mapped = NORMAL.map(lambda y: 2 * y.numpy() + shift.numpy())[torch.tensor([2, 0])]
    torch.testing.assert_close(mapped.quantile(0.9), (2 * NORMAL.quantile(0.9) + shift)[[2, 0]])
    torch.testing.assert_close(mapped.std, 2 * STD[[2, 0]])
    assert mapped.sample(5).shape == (5, 2)


@pytest.mark.parametrize("function", [torch.neg, torch.square, torch.log, torch.zeros_like, torch.sum])
def test_a_function_that_is_not_increasing_is_refused(function):
    with pytest.raises(gl.GAPAError, match="map needs"):
        NORMAL.map(function)


def test_the_expected_value_is_right_under_a_fitted_skewed_law():
    net, x = mlp(), torch.randn(1600, 3)
    y = net(x).detach() + 0.3 * (torch.empty(1600, 1).exponential_() - 1)
    gapa = gl.fit(
        net, loader(x[:200], y[:200]), loader(x[200:1400], y[200:1400], batch_size=600), joint=False
    )
    plain = gapa(x[1400:1600])
    mapped, drawn = pickle.loads(pickle.dumps(plain.map(torch.exp))), plain.sample(1000).exp().mean()
    assert (mapped.mean + mapped.bias).mean() / drawn == pytest.approx(1, abs=0.012)
    assert (plain.mean + plain.bias).exp().mean() / drawn < 0.975


def test_a_list_of_levels_gives_a_quantile_for_each():
    levels = [0.05, 0.5, 0.95]
    torch.testing.assert_close(NORMAL.quantile(levels), torch.stack([NORMAL.quantile(q) for q in levels]))
    assert NORMAL.map(torch.exp).quantile(levels[:2]).shape == (2, 3)
    assert NORMAL.quantile(torch.tensor(levels)).shape == (3,)


@pytest.mark.parametrize("function", [torch.expm1, torch.sigmoid, lambda y: 3 * y - 1, torch.relu])
def test_curves_stand_for_their_function(function):
    x = MEAN + STD * torch.linspace(-4, 4, 41)[:, None]
    curves = Curves.through(function, MEAN, STD)
    kink = 0.02 if function is torch.relu else 1e-4
    torch.testing.assert_close(curves(x), function(x), rtol=1e-3, atol=kink)
