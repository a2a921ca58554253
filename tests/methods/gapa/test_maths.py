"""GAPA's equations against independent references."""

import numpy as np
import pytest
import scipy.optimize
import scipy.spatial
import scipy.stats
import torch
from torch import nn

import gapa_lightning as gl
from gapa_lightning.core.sampling import Sample, sample_keys
from gapa_lightning.core.weights import DEGREES, fit_variance_weights, student_nll
from gapa_lightning.methods.gapa.neurons import NeuronGPs, empirical_gps
from gapa_lightning.methods.gapa.propagation import exact_variance
from gapa_lightning.methods.gapa.variance_table import VarianceTable
from gapa_lightning.methods.gapa.variational import VariationalGPs
from tests.support import PAPER, gpytorch_variance, loader, loaders, mlp, neuron_variances, noisy, traced


def gps_of(h, points=20):
    return empirical_gps(h, h.relu(), h.amin(0), h.amax(0), points)


def untabulated(gapa, x):
    posterior, seen = gapa._fitted.posterior, traced(gapa, x)
    sites = posterior.plan.sites
    variances = [
        neuron_variances(gps, seen.pre(site)) for gps, site in zip(posterior.gps, sites, strict=True)
    ]
    return exact_variance(seen, sites, variances)


def test_the_empirical_kernel_is_the_papers():
    model = mlp(activation=nn.ReLU).double()
    x, y = noisy(model, 191)
    x = 6 * x
    gps = gl.fit(model, loader(x, y), loaders(model)[1], **PAPER)._fitted.posterior.gps[0]
    h = model[0](x).detach().numpy()
    inducing = np.quantile(h, np.arange(20) / 19, axis=0).T
    np.testing.assert_allclose(gps.inducing, inducing, rtol=1e-12)
    np.testing.assert_allclose(
        gps.lengthscale, [np.percentile(scipy.spatial.distance.pdist(z[:, None]), 25) for z in inducing]
    )
    assert gps.signal.max() > 1
    np.testing.assert_allclose(gps.signal, np.maximum(1, np.maximum(h, 0).var(0)))


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_papers_variance_matches_a_dense_jacobian_with_gpytorch(outputs):
    model = mlp(outputs=outputs).double()
    gapa = gl.fit(model, *loaders(model), **PAPER)
    gps, x = gapa._fitted.posterior.gps[0], 2 * torch.randn(15, 3).double()
    h = model[0](x).detach()
    v = [
        gpytorch_variance(gps.inducing[d], gps.lengthscale[d], gps.signal[d], gps.noise, h[:, d])
        for d in range(8)
    ]
    jacobian = torch.autograd.functional.jacobian(model[2:], h.tanh())
    expected = (jacobian.square() * torch.stack(v, 1)).sum((2, 3))
    torch.testing.assert_close(untabulated(gapa, x), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("layers", ["first", "all", ["3"], ["2"]])
def test_propagation_matches_the_layer_by_layer_rules(layers):
    model = mlp(outputs=2).double()
    gapa = gl.fit(model, *loaders(model), **PAPER | {"layers": layers})
    places = {"first": [1], "all": [1, 3]}.get(str(layers), [3])
    gps = dict(zip(places, gapa._fitted.posterior.gps, strict=True))
    x = h = torch.randn(9, 3).double()
    covariance = torch.zeros(9, 3, 3).double()
    for place, layer in enumerate(model):
        if isinstance(layer, nn.Linear):
            covariance = layer.weight @ covariance @ layer.weight.T
        else:
            slope = torch.diag_embed(1 - h.tanh().square())
            covariance = slope @ covariance @ slope
        if place in gps:
            covariance = covariance + torch.diag_embed(neuron_variances(gps[place], h))
        h = layer(h)
    torch.testing.assert_close(untabulated(gapa, x), covariance.diagonal(dim1=1, dim2=2), rtol=1e-6, atol=0)


@pytest.mark.parametrize("method", ["free", "variational"])
def test_tabulating_changes_the_variance_by_under_a_thousandth(method):
    model = mlp()
    gapa = gl.fit(model, *loaders(model), method=method, **PAPER)
    x = torch.randn(3000, 3) * torch.logspace(-1, 1.5, 3000)[:, None]
    head = gapa._fitted.calibration
    expected = head.constant + head.raw_weight * untabulated(gapa, x)
    assert (gapa(x).epistemic / gapa(x).variance).median() > 0.3
    torch.testing.assert_close(gapa(x).variance.double(), expected, rtol=1e-3, atol=0)


def test_the_table_holds_for_dead_few_valued_offset_and_outlying_neurons():
    normal = torch.randn(500)
    outlier = torch.arange(500) == 0
    columns = [0 * normal, 0 * normal + 7, normal.sign(), normal.relu(), 1e-8 * normal, 1e3 + normal]
    h = torch.stack([*columns, normal + 100 * outlier, normal + 1e6 * outlier], 1)
    gps = gps_of(h)
    table = VarianceTable(gps)
    assert len(table.direct) >= 1
    for points in (h, h + gps.lengthscale.float() * torch.randn_like(h)):
        torch.testing.assert_close(table(points).double(), neuron_variances(gps, points), rtol=1e-3, atol=0)
    far = torch.tensor([[-1e12], [1e12]]).expand(2, 8)
    torch.testing.assert_close(table(far), gps.signal.float().expand(2, 8))
    assert (table(h).median(0).values < 0.5 * gps.signal).all()
    assert table(torch.full((1, 8), torch.nan)).isnan().all()


def test_a_constant_neuron_far_from_zero_keeps_its_variance():
    h = torch.tensor([[3e8 + 9, 0.0]]).double().expand(50, 2)
    gps = gps_of(h)
    torch.testing.assert_close(VarianceTable(gps)(h), neuron_variances(gps, h), rtol=1e-3, atol=0)


def test_the_variational_variance_is_the_papers_formula():
    free = gps_of(torch.randn(300, 2), points=6)
    factor = torch.randn(2, 6, 6).tril().double()
    gps = NeuronGPs(free.inducing, free.lengthscale, free.signal * 3, 1e-4, factor)
    h = torch.randn(2, 11).double()
    for d in range(2):
        z, signal = gps.inducing[d], gps.signal[d]
        k_zz, k_zh = (
            signal * (-((z[:, None] - b) / gps.lengthscale[d]).square() / 2).exp() for b in (z, h[d])
        )
        k_zz = k_zz + 1e-4 * signal * torch.eye(6)
        root = torch.linalg.cholesky(k_zz) @ factor[d]
        a = torch.linalg.solve(k_zz, k_zh)
        torch.testing.assert_close(gps.variance(h)[d], signal - (a * ((k_zz - root @ root.T) @ a)).sum(0))


def test_variational_training_starts_at_gapa_free_and_its_small_table_follows_the_gps():
    h = torch.randn(400, 5)
    free = gps_of(h)
    gps = VariationalGPs(free)
    torch.testing.assert_close(neuron_variances(gps.gps(), h), neuron_variances(free, h), rtol=2e-3, atol=0)
    error = (gps(h, False) / neuron_variances(free, h) - 1).abs()
    assert error.median() < 0.005 and error.max() < 0.15


def test_steps_that_leave_the_lengthscales_alone_use_their_latest_values():
    h = torch.randn(400, 5)
    gps = VariationalGPs(gps_of(h))
    optimiser, before = torch.optim.SGD([gps.stretch], lr=1), gps(h, False)
    gps(h, True).mean().backward()
    optimiser.step()
    optimiser.zero_grad()
    after = gps(h, False)
    after.mean().backward()
    assert gps.stretch.grad is None and not torch.allclose(before, after)
    torch.testing.assert_close(after, gps(h, True))


def test_the_robust_weights_are_scipys_student_t_optimum_and_ignore_a_wild_residual():
    v = torch.randn(800, 1).double().exp()
    residuals = (0.3 + v).sqrt() * torch.randn(800, 1)
    residuals[0] = 1000

    def nll(theta):
        return -scipy.stats.t.logpdf(residuals, DEGREES, scale=(theta[0] + theta[1] * v).sqrt()).mean()

    best = scipy.optimize.minimize(nll, [1, 1], bounds=[(1e-6, None), (0, None)])
    terms = torch.stack([torch.ones_like(v), v])
    weights = fit_variance_weights(terms, residuals.square(), torch.zeros_like(v), robust=True)[:, 0]
    assert nll(weights) < best.fun + 2e-4 and weights.max() < 1.2
    ours = [student_nll(residuals.square(), a + b * v).mean() for a, b in (weights, (1, 1))]
    assert float(ours[0] - ours[1]) == pytest.approx(nll(weights) - nll([1, 1]))


@pytest.mark.parametrize("seed", range(4))
def test_the_weights_reach_the_optimum_that_scipy_finds(seed):
    torch.manual_seed(seed)
    v = torch.randn(800, 1).double().exp()
    squares = ((0.3 + seed / 2 * v).sqrt() * torch.randn(800, 1)).square()

    def nll(theta):
        variance = theta[0] + theta[1] * v
        return float((variance.log() + squares / variance).mean() / 2)

    best = scipy.optimize.minimize(nll, [1, 1], bounds=[(1e-6, None), (0, None)])
    weights = fit_variance_weights(torch.stack([torch.ones_like(v), v]), squares, torch.zeros_like(v))
    assert nll(weights[:, 0]) < best.fun + 2e-4


def test_a_sample_is_bounded_even_and_the_same_however_the_rows_arrive():
    rows = torch.arange(20_000)

    def sampled(shares, batch):
        samples = [Sample(500) for _ in shares]
        for sample, share in zip(samples, shares, strict=True):
            for part in share.split(batch):
                sample.add(sample_keys(part, 1), part[:, None])
                assert sample.count < 1000
        return Sample.merged(samples)[0]

    whole = sampled([rows], 20_000)
    assert torch.equal(whole, sampled([rows[::3], rows[1::3], rows[2::3].flip(0)], 77))
    assert len(whole.unique()) == 500
    assert (whole // 5000).flatten().bincount().min() > 90


def test_the_extremes_are_exact_although_the_quantiles_come_from_a_sample():
    model = mlp()
    x, y = noisy(model, 40_000)
    gapa = gl.fit(model, list(zip(x.split(4000), y.split(4000), strict=True)), loaders(model)[1], **PAPER)
    gps, h = gapa._fitted.posterior.gps[0], model[0](x).detach()
    torch.testing.assert_close(gps.inducing[:, [0, -1]].float(), torch.stack(h.aminmax(dim=0), 1))
    levels = (h[:, :, None] <= gps.inducing).float().mean(0)
    assert (levels - torch.linspace(0, 1, 20)).abs().max() < 0.02
