"""The error that rows share, against gpytorch's dense covariance."""

import gpytorch
import pytest
import torch

import gapa_lightning as gl
from tests.methods.nngp.test_inducing import dense_posterior
from tests.methods.nngp.test_model import blobs, curve

KERNEL, NOISE = gl.NNGPKernel(depth=2, weight_variance=2.0, bias_variance=0.5), 0.02


def gpytorch_covariance(x, y, new):
    class GP(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), KERNEL(x))

    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
    likelihood.noise = torch.tensor(NOISE, dtype=torch.float64)
    with torch.no_grad(), gpytorch.settings.fast_computations(False, False, False):
        return GP(x, y, likelihood).eval()(new).covariance_matrix


@pytest.mark.parametrize("points", [None, 30])
def test_totals_and_samples_have_the_gps_covariance_near_the_data_and_far_from_it(points):
    (x, y), near = curve(100), curve(150)[0]
    gp, new = (
        gl.NNGP(KERNEL, noise_variance=NOISE, inducing_points=points).fit(x, y),
        torch.cat([near, near + 4]),
    )
    if points is None:
        shared = gpytorch_covariance(x, y, new)
    else:
        shared = dense_posterior(KERNEL, NOISE, gp._fitted.fitted.inputs, x, y, new)[1]
    covariance, prediction = shared + NOISE * torch.eye(300), gp(new)
    groups = 2 * (torch.arange(300) // 150) + (near[:, 0] > 0).repeat(2)
    members = torch.nn.functional.one_hot(groups).double()
    expected = (members.T @ covariance @ members).diagonal().sqrt()
    # Independent rows would be far off.
    assert (members.T @ covariance.diagonal() < expected.square() / 2).all()
    torch.testing.assert_close(prediction.total(groups).std, expected, rtol=0.06, atol=0)
    torch.testing.assert_close((prediction.sample(3000) @ members).std(0), expected, rtol=0.1, atol=0)
    factors = prediction._factors.double()
    torch.testing.assert_close(NOISE * factors.square().sum(1), shared.diagonal(), rtol=1e-5, atol=0)
    assert (NOISE * factors @ factors.T - shared).norm() < 0.07 * shared.norm()


@pytest.mark.parametrize("points", [None, 20])
def test_an_update_learns_where_the_selected_rows_lie_and_survives_a_file(points):
    def truth(x):
        return (2 * x[:, 0]).sin() + 0.05 * torch.randn(len(x))

    x, validation, pool = 2 * torch.rand(100, 1), 2 * torch.rand(80, 1), 4 * torch.rand(400, 1)
    gp = gl.NNGP(KERNEL, inducing_points=points, noise="gaussian").fit(
        x, truth(x), (validation, truth(validation))
    )
    chosen = pool[gp.select(pool, 12)]
    assert (chosen > 2).sum() >= 7
    gp.update((chosen, truth(chosen))).save("gp.pt")
    new = 2 + 2 * torch.rand(200, 1)
    before, after = gp(new), gl.NNGP.load("gp.pt")(new)
    errors = [(p.mean + p.bias - truth(new)).square().mean().sqrt() for p in (before, after)]
    assert errors[1] < errors[0] / 3 and after.std.mean() < before.std.mean()
    torch.testing.assert_close(after.mean, before.mean)


def test_a_classifier_selects_rows_near_its_boundaries():
    gp, pool = gl.NNGP(KERNEL).fit(*blobs(90), blobs(150)), blobs(300)[0]
    confidence = gp(pool).probs.amax(1)
    assert confidence[gp.select(pool, 15)].mean() < confidence.mean() - 0.1


def test_a_gp_with_no_noise_has_a_finite_total():
    prediction = gl.NNGP(KERNEL, noise_variance=0).fit(*curve(20, 0))(torch.ones(2, 3))
    torch.testing.assert_close(prediction.total().std, 2 * prediction.std[:1], rtol=1e-3, atol=0)
