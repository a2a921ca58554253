import gpytorch
import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.methods.nngp import centres, fitting, inducing, streams
from gapa_lightning.metrics import Coverage
from tests.methods.nngp.test_model import blobs, curve, gpytorch_posterior
from tests.support import QUICK, loader, trainer

KERNELS = {
    "relu": lambda: gl.NNGPKernel(depth=2),
    "ntk": lambda: gl.NNGPKernel(depth=1, ntk=True, activation="erf"),
    "convolutional": lambda: gl.ConvNNGPKernel((1, 3), kernel_size=2, depth=1),
}


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    for module in (inducing, streams):
        monkeypatch.setattr(module, "BATCH", 96)
    monkeypatch.setattr(inducing, "STRIP", 8)


def dense_posterior(kernel, noise, points, x, y, new):
    """Titsias's mean, covariance and bound, from gpytorch's kernels of all rows."""

    def exact(a, b):
        return kernel(a, b).to_dense().detach()

    def projected(a, b):
        return exact(a, points) @ torch.linalg.solve(exact(points, points), exact(points, b))

    matrix = projected(x, x) + noise * torch.eye(len(x)).double()
    gain = torch.linalg.solve(matrix, projected(x, new)).T
    with gpytorch.settings.fast_computations(False, False, False):
        evidence = gpytorch.distributions.MultivariateNormal(0 * y, matrix).log_prob(y)
    bound = evidence - (exact(x, x) - projected(x, x)).trace() / (2 * noise)
    return gain @ y, exact(new, new) - gain @ projected(x, new), float(bound)


@pytest.mark.parametrize("name", KERNELS)
def test_the_posterior_and_the_bound_are_those_of_the_dense_formulas(name):
    (x, y), new, kernel = curve(300, 0.5), curve(110)[0], KERNELS[name]()
    gl.NNGP(kernel, noise_variance=0.5, inducing_points=20).fit(x, y).save("gp.pt")
    gp = gl.NNGP.load("gp.pt")
    mean, covariance, bound = dense_posterior(kernel, 0.5, gp._fitted.fitted.inputs, x, y, new)
    actual = [gp(new).mean, gp.mean(new), gp(new).variance]
    torch.testing.assert_close(actual, [mean, mean, covariance.diagonal() + 0.5], rtol=1e-6, atol=1e-7)
    assert gp.log_marginal_likelihood == pytest.approx(bound, rel=1e-7)


def test_with_every_row_as_an_inducing_point_it_is_the_exact_gp():
    (x, y), new, kernel = curve(70), curve(20)[0], gl.NNGPKernel()
    mean, variance, evidence = gpytorch_posterior(kernel, 0.01, x, y, new)
    gram = kernel.gram(x)
    sums = inducing.Sums(gram, 1)
    sums.add(x, y[:, None])
    solution, summary, _ = sums.solve(0.01, chosen=False)
    moments = summary.moments(gram, solution.weights, new, False)
    torch.testing.assert_close(moments, (mean[:, None], variance), rtol=1e-6, atol=1e-8)
    assert solution.log_marginal_likelihood == pytest.approx(evidence, rel=1e-6)
    prediction = gl.NNGP(kernel, noise_variance=0.01, inducing_points=70).fit(loader(x, y))(new)
    torch.testing.assert_close([prediction.mean, prediction.epistemic], [mean, variance])


def test_all_rows_count_and_the_error_bars_hold_with_no_validation_data(monkeypatch):
    monkeypatch.setattr(fitting, "NOISE_ROWS", 150)
    monkeypatch.setattr("gapa_lightning.methods.nngp.selection.NOISE_ROWS", 150)
    (x, y), (new, target) = curve(3000, 0.3), curve(3000, 0.3)
    gp, few = gl.NNGP(inducing_points=60).fit(x, 1000 * y), gl.NNGP().fit(x[:60], 1000 * y[:60])
    errors = [(fit.mean(new) / 1000 - target).square().mean().sqrt() for fit in (gp, few)]
    assert errors[0] < 0.315 < errors[1]
    assert float(Coverage()(gp(new), 1000 * target)) == pytest.approx(0.9, abs=0.02)


def test_many_rows_show_a_column_that_is_too_weak_for_the_first_search(monkeypatch):
    monkeypatch.setattr("gapa_lightning.methods.nngp.selection.NOISE_ROWS", 60)
    x = torch.randn(4000, 6)
    gp = gl.NNGP(inducing_points=20).fit(x, 0.7 * x[:, 0].abs() + torch.randn(4000))
    assert gp.relevance[1:].max() < 0.3
    assert (gp.mean(x) - 0.7 * x[:, 0].abs()).square().mean().sqrt() < 0.07


def test_a_loader_of_any_batches_gives_the_result_of_tensors_and_markers_are_no_labels(monkeypatch):
    monkeypatch.setattr(fitting, "LEAST_SAMPLE", 200)
    (x, y), validation, new = curve(700), curve(90), curve(9)[0]
    options = {"noise_variance": 0.05, "inducing_points": 10, "noise": "gaussian"}
    y[-40:] = torch.nan
    plain = gl.NNGP(gl.NNGPKernel(), **options).fit(x, y, validation)
    read = gl.NNGP(gl.NNGPKernel(), **options)
    read.fit(loader(x, y, batch_size=7, shuffle=True), validation=loader(*validation, batch_size=11))
    torch.testing.assert_close(read(new).interval(0.8, True), plain(new).interval(0.8, True))
    read.fit(loader(x, y.nan_to_num(-999)))
    assert read._fitted.fitted.rows == 660 and (read.mean(new) - plain.mean(new)).abs().max() < 1


def test_classes_that_the_sample_lacks_are_known(monkeypatch):
    monkeypatch.setattr(fitting, "LEAST_SAMPLE", 1)
    (x, y), (new, labels) = blobs(3000), blobs(600)
    y[5] = 3
    assert 3 not in streams.Stream.of_pair("training", x, y, fitting.Ranks()).sample(200).y
    gp = gl.NNGP(gl.NNGPKernel(depth=1), inducing_points=10).fit(
        loader(x, y, batch_size=500), None, blobs(300)
    )
    confidence, chosen = gp(new).probs.max(1)
    assert gp(new).probs.shape == (600, 4) and (chosen == labels).double().mean() > 0.82
    assert abs(confidence.mean() - (chosen == labels).double().mean()) < 0.05


def test_every_centre_averages_ten_rows_even_beside_an_outlier():
    x = torch.randn(300, 2) ** 3
    # Each row's share in a centre can be read from the identity's columns.
    shares = centres.centres(torch.eye(300), x, 30)
    assert len(shares) > 25 and shares.max() <= 0.1
    assert centres.centres(torch.eye(300), x, 299).max() <= 0.5


def test_the_centres_summarise_the_rows_better_than_random_ones():
    (x, y), kernel = curve(1000), gl.NNGPKernel(depth=2)
    gp = gl.NNGP(kernel, noise_variance=0.5, inducing_points=30).fit(x, y)
    for points in x[:150].split(30):
        sums = inducing.Sums(kernel.gram(points), 1)
        sums.add(x, y[:, None])
        assert sums.solve(0.5, chosen=False).solution.log_marginal_likelihood < gp.log_marginal_likelihood
    assert torch.cdist(gp._fitted.fitted.inputs, x).min() > 1e-3


def test_two_ranks_give_the_result_of_one():
    data = loader(*curve(501), batch_size=50, shuffle=True), loader(*curve(61), batch_size=10)
    options = {"depth": 1, "bias_variance": 0.3, "inducing_points": 25, "noise": "gaussian"}
    alone, shared, new = gl.NNGPModule(**options), gl.NNGPModule(**options), curve(9)[0]
    trainer().fit(alone, *data)
    run = trainer(devices=2, strategy=QUICK)
    run.fit(shared, *data)
    loaded = gl.NNGPModule.load_from_checkpoint(run.checkpoint_callback.best_model_path)
    assert loaded.nngp._fitted.fitted.rows == 501
    torch.testing.assert_close(loaded(new).interval(0.8, True), alone(new).interval(0.8, True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: gl.NNGP(inducing_points=0.5), "whole number"),
        (lambda x, y: gl.NNGP().fit(x), "no targets"),
        (lambda x, y: gl.NNGP().fit(loader(x, y), loader(x, y)), "validation=other_loader"),
        (lambda x, y: gl.NNGP(inducing_points=9).fit(loader(x, y * torch.nan)), "no rows with a target"),
        (
            lambda x, y: gl.NNGP(inducing_points=9).fit(
                loader(x.index_fill(0, torch.tensor(170), torch.inf), y)
            ),
            "infinity in row 170",
        ),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(gl.GAPAError, match=message):
        call(*curve(200))
