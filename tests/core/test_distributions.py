"""The distributions that a prediction can hold, against quadrature, sampling and properscoring."""

import math

import numpy as np
import properscoring
import pytest
import scipy.integrate
import torch

import gapa_lightning as gl
from gapa_lightning.core.bounds import Bounds
from gapa_lightning.core.fitted import Calibration, Measurement
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.noise.law import Conditions
from gapa_lightning.core.noise.learned import LearnedNoise
from gapa_lightning.core.noise.mixture import GaussianMixture
from gapa_lightning.core.predicting import predict

MEAN = torch.tensor([[1.0, -3.0]]).double()


def mixture():
    weights, means = torch.tensor([0.8, 0.2]).double(), torch.tensor([-0.25, 1.0]).double()
    scales = torch.tensor([0.3, 2.55]).double().sqrt()
    return GaussianMixture(weights.expand(2, 2), torch.stack([means, -means]), scales.expand(2, 2))


def spline(bias=0.0):
    ones = torch.ones(9, 2).double()
    law = LearnedNoise._from(Conditions(ones, ones, ones), None, torch.float64)
    slopes = 0.35 * torch.linspace(-4, 4, 17).outer(torch.tensor([1, -1])).T + 0.2 * torch.randn(2, 17)
    return law._moved(slopes.double(), 0, torch.tensor([[bias, 0]] * 2).double())


def predicted(law, bounds=None):
    variance = torch.tensor([4.0, 0.01]).double()
    calibration = Calibration(variance, variance, 0 * variance, variance, None, law, bounds=bounds)
    return predict(calibration, OutputLayout("regression", 2, [2], False), MEAN, Measurement(0 * MEAN))


@pytest.fixture(params=[mixture, spline, lambda: spline(0.3)], ids=["mixture", "spline", "biased"])
def prediction(request):
    return predicted(request.param())


@pytest.mark.parametrize("output", [0, 1])
def test_density_moments_cdf_and_crps_agree_with_quadrature(prediction, output):
    grid = prediction.mean + prediction.std * torch.linspace(-40, 40, 80_001).double()[:, None]
    many = prediction[torch.zeros(len(grid), dtype=torch.long)]
    y, density, cdf = (part[:, output].numpy() for part in (grid, many.log_prob(grid).exp(), many.cdf(grid)))
    mean, variance = (
        float((prediction.mean + prediction.bias)[0, output]),
        float(prediction.variance[0, output]),
    )
    moments = [scipy.integrate.trapezoid(density * (y - mean) ** power, y) for power in range(3)]
    assert moments == pytest.approx([1, 0, variance], abs=2e-5)
    np.testing.assert_allclose(scipy.integrate.cumulative_trapezoid(density, y, initial=0), cdf, atol=2e-5)
    for distance in (0.7, -30, 30):
        target = prediction.mean + distance * prediction.std
        expected = properscoring.crps_ensemble(float(target[0, output]), y[::16], density[::16])
        assert float(prediction.crps(target)[0, output]) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("q", [1e-9, 0.05, 0.5, 0.9, 1 - 1e-9])
def test_the_quantile_inverts_the_cdf(prediction, q):
    expected = torch.full((1, 2), q, dtype=torch.float64)
    torch.testing.assert_close(prediction.cdf(prediction.quantile(q)), expected, rtol=1e-6, atol=0)


def test_intervals_are_central_and_lean_with_each_outputs_skew(prediction):
    lower, upper = prediction.interval(0.9)
    torch.testing.assert_close((lower, upper), (prediction.quantile(0.05), prediction.quantile(0.95)))
    lean = (upper + lower) / 2 - prediction.mean - prediction.bias
    assert lean[0, 0] > 0 > lean[0, 1]
    assert prediction.quantile(0).tolist() == [[-math.inf] * 2]
    assert prediction.quantile(1).tolist() == [[math.inf] * 2]
    mixed = prediction.quantile(torch.tensor([[0.05, 0.95]]).double())
    torch.testing.assert_close(mixed, torch.stack([lower[:, 0], upper[:, 1]], 1))


@pytest.mark.parametrize("law", [spline, lambda: None], ids=["spline", "gaussian"])
def test_a_bounded_law_is_the_plain_one_clamped(law):
    law, low, high = law(), torch.tensor([0.0, -math.inf]).double(), torch.tensor([4.0, -2.95]).double()
    free, bounded = predicted(law), predicted(law, Bounds(low, high, False))
    levels = ((torch.arange(100_000).double() + 0.5) / 100_000)[:, None].expand(-1, 2)
    draws = free[torch.zeros(len(levels), dtype=torch.long)].quantile(levels).clamp(low, high)
    torch.testing.assert_close(bounded.bias[0], draws.mean(0) - MEAN[0], rtol=5e-3, atol=0)
    torch.testing.assert_close(bounded.std[0], draws.std(0), rtol=5e-3, atol=0)
    torch.testing.assert_close(bounded.quantile(0.02)[0], draws[2000], rtol=1e-4, atol=0)
    torch.testing.assert_close(
        bounded.log_prob(high[None]).exp()[0], (draws == high).double().mean(0), rtol=1e-3, atol=0
    )
    assert bounded.cdf(high[None]).tolist() == [[1, 1]] and bounded.cdf(-1)[0, 0] == 0
    for target in (MEAN, MEAN + 5, high[None]):
        expected = [
            properscoring.crps_ensemble(float(target[0, i]), draws[25::50, i].numpy()) for i in (0, 1)
        ]
        assert bounded.crps(target)[0].tolist() == pytest.approx(expected, rel=5e-3)
    samples = bounded.sample(20_000)
    assert (samples >= low).all() and (samples <= high).all()
    torch.testing.assert_close(samples.std(0), bounded.std, rtol=0.05, atol=0)


def test_a_prediction_built_by_hand_has_independent_outputs():
    prediction = gl.RegressionPrediction(torch.zeros(1, 3), torch.ones(1, 3), torch.zeros(1, 3))
    torch.testing.assert_close(prediction.sample(20_000)[:, 0].T.cov(), torch.eye(3), atol=0.05, rtol=0)
    torch.testing.assert_close(prediction.interval(0.9**3, simultaneous=True), prediction.interval(0.9))
