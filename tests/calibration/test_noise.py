import numpy as np
import properscoring
import pytest
import scipy.integrate
import scipy.stats
import torch

import gapa_lightning as gl
from gapa_lightning.calibration.noise import GAUSSIAN, GaussianMixture


def skewed(rows):
    z = (0.8 * torch.randn(rows).double()).exp()
    return z - np.exp(0.32)


@pytest.fixture
def prediction():
    law = GaussianMixture.fit(torch.stack([skewed(5000), -skewed(5000)], 1))[0]
    variance = torch.tensor([[4.0, 0.01]]).double()
    return gl.RegressionPrediction(torch.tensor([[1.0, -3.0]]).double(), variance, variance, _noise=law)


@pytest.mark.parametrize("output", [0, 1])
def test_density_moments_cdf_and_crps_agree_with_quadrature(prediction, output):
    grid = prediction.mean + prediction.std * torch.linspace(-40, 40, 40_001).double()[:, None]
    many = prediction[torch.zeros(len(grid), dtype=torch.long)]
    y, density, cdf = (
        values[:, output].numpy() for values in (grid, many.log_prob(grid).exp(), many.cdf(grid))
    )
    mean, variance = float(prediction.mean[0, output]), float(prediction.variance[0, output])
    moments = [scipy.integrate.trapezoid(density * (y - mean) ** power, y) for power in range(3)]
    assert moments == pytest.approx([1, 0, variance], abs=1e-7)
    np.testing.assert_allclose(scipy.integrate.cumulative_trapezoid(density, y, initial=0), cdf, atol=1e-5)
    target = prediction.mean + 0.7 * prediction.std
    expected = properscoring.crps_ensemble(float(target[0, output]), y[::16], density[::16])
    assert float(prediction.crps(target)[0, output]) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("q", [1e-9, 0.05, 0.5, 0.9, 1 - 1e-9])
def test_the_quantile_inverts_the_cdf(prediction, q):
    torch.testing.assert_close(
        prediction.cdf(prediction.quantile(q)), torch.full((1, 2), q).double(), rtol=1e-6, atol=0
    )


def test_intervals_are_central_and_lean_with_each_outputs_skew(prediction):
    lower, upper = prediction.interval(0.9)
    torch.testing.assert_close((lower, upper), (prediction.quantile(0.05), prediction.quantile(0.95)))
    lean = (upper + lower) / 2 - prediction.mean
    assert lean[0, 0] > 0 > lean[0, 1]
    assert prediction.quantile(0).tolist() == [[-np.inf] * 2] and prediction.quantile(1).tolist() == [
        [np.inf] * 2
    ]
    mixed = prediction.quantile(torch.tensor([[0.05, 0.95]]).double())
    torch.testing.assert_close(mixed, torch.stack([lower[:, 0], upper[:, 1]], 1))


def test_a_skewed_law_is_learned_to_near_its_true_likelihood():
    law, variance = GaussianMixture.fit(skewed(20_000))
    z = skewed(50_000)
    truth = scipy.stats.lognorm(0.8, -np.exp(0.32)).logpdf(z).mean()
    assert (law.log_prob(z / variance.sqrt()) - variance.log() / 2).mean() > truth - 0.02


@pytest.mark.parametrize("rows", [20, 150, 5000])
def test_gaussian_residuals_cost_next_to_nothing(rows):
    z, fresh = torch.randn(rows, 30).double(), torch.randn(5000, 30).double()
    law, variance = GaussianMixture.fit(z)
    learned = law.log_prob(fresh / variance.sqrt()) - variance.log() / 2
    plain = z.square().mean(0)
    assert (GAUSSIAN.log_prob(fresh / plain.sqrt()) - plain.log() / 2 - learned).mean() < 0.02


@pytest.mark.parametrize(
    "make", [lambda z: z + 1.5, lambda z: z.round(), lambda z: z * (z > 1), lambda z: 0 * z]
)
def test_biased_or_repeated_residuals_keep_a_meaningful_variance(make):
    z = make(torch.randn(3000).double())
    law, variance = GaussianMixture.fit(z)
    assert law.log_prob(torch.linspace(-5, 5, 9)).isfinite().all()
    assert 0.5 * z.square().mean() <= variance <= 4 * z.square().mean() + 1e-9


def test_two_modes_under_a_heavy_tail_are_found():
    law = torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(torch.tensor([0.48, 0.48, 0.04])),
        torch.distributions.Normal(torch.tensor([-0.5, 0.5, 0]), torch.tensor([0.25, 0.25, 4])),
    )
    z = law.sample((20_000,))
    fitted, variance = GaussianMixture.fit(z)
    assert (fitted.log_prob(z / variance.sqrt()) - variance.log() / 2).mean() > law.log_prob(z).mean() - 0.005
