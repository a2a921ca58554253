import math
import warnings

import gpytorch
import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.core.conformal import is_reserved
from gapa_lightning.datamodules import MNISTDataModule
from gapa_lightning.methods.nngp import cholesky, costs, memory
from tests.support import needs_cuda


def curve(rows, noise=0.1):
    x = torch.randn(rows, 3).double()
    return x, x[:, 0].sin() + x[:, 1].abs() + noise * torch.randn(rows).double()


def blobs(rows):
    y = torch.arange(rows) % 3
    return torch.eye(3)[y] * 2 + torch.randn(rows, 3), y


def gpytorch_posterior(kernel, noise, x, y, new):
    class GP(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), kernel(x))

    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
    likelihood.noise = torch.tensor(noise, dtype=torch.float64)
    gp = GP(x, y, likelihood)
    with gpytorch.settings.fast_computations(False, False, False):
        evidence = likelihood(gp(x)).log_prob(y).item()
        result = gp.eval()(new)
        return result.mean.detach(), result.variance.detach(), evidence


@pytest.mark.parametrize("options", [{}, {"activation": "tanh", "depth": 1}, {"ntk": True}])
def test_the_posterior_matches_gpytorch_under_cholesky(options, monkeypatch):
    monkeypatch.setattr(cholesky, "STRIP", 32)
    monkeypatch.setattr(costs, "WIDEST", 16)
    (x, y), new, kernel = curve(101), curve(37)[0], gl.NNGPKernel(**options)
    gp = gl.NNGP(kernel, noise_variance=0.01).fit(x, y)
    mean, variance, evidence = gpytorch_posterior(kernel, 0.01, x, y, new)
    prediction = gp(new)
    actual = [prediction.mean, gp.mean(new), prediction.epistemic, prediction.variance]
    torch.testing.assert_close(actual, [mean, mean, variance, variance + 0.01], rtol=1e-8, atol=1e-10)
    assert gp.log_marginal_likelihood == pytest.approx(evidence, rel=1e-9)


def test_scaling_gives_results_in_the_datas_own_units():
    (x, y), new = curve(60), curve(5)[0]
    y = torch.stack([y, -y], 1)
    first, second = (gl.NNGP(gl.NNGPKernel(), noise_variance=0.05, scaling="auto") for _ in range(2))
    units = torch.tensor([1000, 0.01]).double()
    plain, scaled = first.fit(x, y)(new), second.fit(50 * x + 7, units * y + 3)(50 * new + 7)
    torch.testing.assert_close([scaled.mean, scaled.std], [units * plain.mean + 3, units * plain.std])
    assert second.log_marginal_likelihood == pytest.approx(first.log_marginal_likelihood - 60 * math.log(10))


@pytest.mark.parametrize("criterion", ["likelihood", "validation"])
def test_the_chosen_noise_is_that_of_the_data(criterion):
    gp = gl.NNGP(gl.NNGPKernel(), criterion=criterion).fit(*curve(300, 0.5), validation=curve(300, 0.5))
    assert gp.noise_variance == pytest.approx(0.25, rel=0.3)


def test_choosing_raises_the_likelihood_and_changes_only_what_was_named():
    data, kernel = curve(80), gl.NNGPKernel(depth=2, weight_variance=0.1, bias_variance=0.3)
    fixed, chosen = gl.NNGP(kernel).fit(*data), gl.NNGP(kernel, choose=["weight_variance"]).fit(*data)
    assert chosen.log_marginal_likelihood > fixed.log_marginal_likelihood + 10
    assert (chosen.kernel.depth, chosen.kernel.bias_variance.item()) == (2, pytest.approx(0.3))
    assert kernel.weight_variance.item() == pytest.approx(0.1)
    assert gl.NNGP().fit(*data).log_marginal_likelihood > chosen.log_marginal_likelihood - 0.5


def test_reserved_rows_reach_the_conformal_scores_and_nothing_else():
    train, (x, y), new = curve(60), curve(80), curve(5)[0]
    spoilt = y + 5 * is_reserved(torch.arange(80))
    first, second = (
        gl.NNGP(criterion="validation").fit(*train, (x, targets))(new) for targets in (y, spoilt)
    )
    for field in (lambda p: p.interval(0.9), lambda p: p.baseline.variance, lambda p: p.novelty):
        torch.testing.assert_close(field(first), field(second), rtol=0, atol=0)
    assert (second.interval(0.8, True)[1] > first.interval(0.8, True)[1] + 1).all()


def test_learned_noise_follows_skewed_residuals_and_intervals_cover():
    def skewed(rows):
        x, y = curve(rows, 0)
        return x, y + torch.empty(rows).exponential_() - 1

    train, validation, (x, y) = skewed(200), skewed(1200), skewed(2000)
    learned, gaussian = (
        gl.NNGP(gl.NNGPKernel(), noise=n).fit(*train, validation)(x) for n in ("learned", "gaussian")
    )
    torch.testing.assert_close(gaussian.variance, gl.NNGP(gl.NNGPKernel()).fit(*train)(x).variance)
    assert learned.log_prob(y).mean() > gaussian.log_prob(y).mean() + 0.1
    for conformal in (False, True):
        lower, upper = learned.interval(0.9, conformal)
        assert ((lower <= y) & (y <= upper)).double().mean() == pytest.approx(0.9, abs=0.04)


def test_novelty_is_uniform_on_familiar_rows_and_high_far_away():
    gp = gl.NNGP(gl.NNGPKernel()).fit(*curve(100), curve(400))
    assert gp(curve(1000)[0]).novelty.mean() == pytest.approx(0.5, abs=0.06)
    assert gp(curve(20)[0] + 10).novelty.min() > 0.99


def test_classes_are_regression_on_centred_one_hot_with_calibrated_probabilities():
    (x, y), (new, labels) = blobs(150), blobs(1500)
    gp = gl.NNGP(gl.NNGPKernel(), noise_variance=0.1)
    scores = gp.fit(x, torch.eye(3).double()[y] - 1 / 3).mean(new)
    prediction = gp.fit(x, y, blobs(600))(new)
    torch.testing.assert_close(prediction.mean, scores)
    confidence, chosen = prediction.probs.max(1)
    assert torch.equal(chosen, scores.argmax(1))
    assert abs(confidence.mean() - (chosen == labels).double().mean()) < 0.04
    assert prediction.log_prob(labels).mean() > prediction.baseline.log_prob(labels).mean() - 0.02
    assert prediction.prediction_set(0.9)[range(1500), labels].double().mean() == pytest.approx(0.9, abs=0.05)


def test_without_validation_the_missing_fields_say_how_to_get_them():
    prediction = gl.NNGP(gl.NNGPKernel()).fit(*blobs(30))(blobs(3)[0])
    assert (prediction.variance > 0).all()
    for field in (lambda p: p.probs, lambda p: p.novelty, lambda p: p.prediction_set(0.9)):
        with pytest.raises(gl.GAPAError, match="validation data"):
            field(prediction)


def test_a_row_does_not_depend_on_its_batch():
    x, y = torch.randn(120, 4, 4), torch.arange(120) % 2
    gp, new = gl.NNGP(gl.NNGPKernel(), noise_variance=1e-10, scaling="auto").fit(x, y), torch.randn(120, 4, 4)
    whole = gp(new)[:2]
    for batch in (new[:2], torch.cat([new, torch.ones(1, 4, 4)])):
        part = gp(batch)[:2]
        torch.testing.assert_close(
            [part.mean, part.variance], [whole.mean, whole.variance], rtol=1e-8, atol=1e-9
        )
    assert gp(new[:0]).mean.shape == (0, 2)


def test_duplicate_rows_with_no_noise_get_some_and_it_is_reported():
    x, y = curve(30, 0)
    with pytest.warns(UserWarning, match="was added to the noise variance"):
        gp = gl.NNGP(gl.NNGPKernel(), noise_variance=0).fit(x.repeat(2, 1), y.repeat(2))
    assert 0 < gp.added_noise == gp.noise_variance < 1e-8
    torch.testing.assert_close(gp(x).mean, y, rtol=0, atol=1e-5)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("scaling", ["none", "columns", "rows"])
def test_a_zero_row_and_a_constant_column_give_finite_results(activation, scaling):
    x, y = curve(30)
    x[0], x[:, 2] = 0, 0
    kernel = gl.NNGPKernel(depth=2, activation=activation, bias_variance=0)
    assert gl.NNGP(kernel, scaling=scaling).fit(x[:15], y[:15], (x, y + 1))(x).log_prob(y).isfinite().all()


def test_depth_1000_works_at_the_edge_of_chaos():
    (x, y), (new, target) = curve(40), curve(40)
    prediction = gl.NNGP(gl.NNGPKernel(depth=1000, weight_variance=2, bias_variance=0.01)).fit(x, y)(new)
    assert prediction.log_prob(target).isfinite().all()


@pytest.mark.parametrize(
    ("weight", "bias", "cause"), [(1, 0.1, "same for all"), (1, 0, "same for all"), (5, 0, "overflows")]
)
def test_depth_1000_elsewhere_names_the_cause(weight, bias, cause):
    with pytest.raises(gl.GAPAError, match=cause):
        gl.NNGP(gl.NNGPKernel(depth=1000, weight_variance=weight, bias_variance=bias)).fit(*curve(20))


def test_error_bars_that_the_training_targets_contradict_are_reported():
    data = curve(200, 0.5)
    with pytest.warns(UserWarning, match="too narrow"):
        gl.NNGP(gl.NNGPKernel(), noise_variance=1e-3).fit(*data)
    with warnings.catch_warnings(action="error"):
        gl.NNGP(gl.NNGPKernel()).fit(*data)


def test_a_fit_that_memory_cannot_hold_is_refused():
    with pytest.raises(gl.GAPAError, match=r"3,000,000 rows needs 33,5\d\d\.\d GiB.*Fit on fewer"):
        gl.NNGP().fit(torch.zeros(3_000_000, 1), torch.zeros(3_000_000))


def test_the_factor_is_one_triangle_and_within_the_estimate(monkeypatch):
    monkeypatch.setattr(cholesky, "STRIP", 16)
    held = gl.NNGP(gl.NNGPKernel(), noise_variance=0.1).fit(*curve(320))._fitted.factor.nbytes
    assert held == 8 * (320 * (320 + 16) / 2 + 20 * costs.LINE) < memory.needed_bytes(320, 3, 1)


def test_a_saved_gp_predicts_the_same_and_does_not_hold_the_matrix(tmp_path):
    gp, new = gl.NNGP(gl.NNGPKernel(), scaling="auto").fit(*curve(400), curve(60)), curve(5)[0]
    gp.save("gp.pt")
    # A row has three inputs, a weight and a hash.
    assert (tmp_path / "gp.pt").stat().st_size < 400 * 5 * 8 + 20_000
    first, second = gp(new), gl.NNGP.load("gp.pt")(new)
    torch.testing.assert_close(first.interval(0.8, True), second.interval(0.8, True), rtol=1e-12, atol=0)


def test_an_activation_of_the_users_must_be_passed_again():
    x, y = blobs(20)
    gp = gl.NNGP(gl.NNGPKernel(depth=1, activation=torch.sigmoid)).fit(x / 4, y)
    gp.save("gp.pt")
    torch.testing.assert_close(gl.NNGP.load("gp.pt", activation=torch.sigmoid).mean(x / 4), gp.mean(x / 4))
    for other in (None, torch.tanh):
        with pytest.raises(gl.GAPAError, match="same function again"):
            gl.NNGP.load("gp.pt", activation=other)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: gl.NNGP()(x), "not fitted"),
        (lambda x, y: gl.NNGP().fit(x, y[1:]), "20 training inputs but 19 targets"),
        (
            lambda x, y: gl.NNGP().fit(x, y.index_fill(0, torch.tensor(3), math.inf)),
            "targets hold infinity in row 3",
        ),
        (lambda x, y: gl.NNGP().fit(x, 100 * torch.arange(20)), "convert the targets to floats"),
        (lambda x, y: gl.NNGP().fit(x, y, (x[:3], y[:3])), "3 validation rows"),
        (lambda x, y: gl.NNGP().fit(x, torch.arange(20) % 2, (x, torch.arange(20) % 3)), "label 2"),
        (lambda x, y: gl.NNGP(criterion="validation").fit(x, y), "no validation data"),
        (lambda x, y: gl.NNGP(gl.NNGPKernel()).fit(x, y)(x[:, :2]), "rows of 3 values"),
        (lambda x, y: gl.NNGP(gl.NNGPKernel()).fit(x, y)(x / 0), "NaN or infinity in row 0"),
        (lambda x, y: gl.NNGP(choose=["width"]), "unknown hyperparameter 'width'. Choose from depth"),
        (lambda x, y: gl.NNGP(gpytorch.kernels.RBFKernel()), "NNGPKernel"),
        (lambda x, y: gl.NNGP(sharded=True).fit(x, y), "process group"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(gl.GAPAError, match=message):
        call(*curve(20))


def test_1000_mnist_images_reach_the_published_accuracy(data_dir):
    splits = MNISTDataModule(train_size=1000, data_dir=data_dir).read_splits()
    kernel = gl.NNGPKernel(depth=5, weight_variance=1.0, bias_variance=0.28)
    gp, (x, y) = gl.NNGP(kernel, noise_variance=1e-10, scaling="rows").fit(*splits["train"]), splits["test"]
    assert (gp.mean(x).argmax(1) == y).double().mean() >= 0.9204


@needs_cuda
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_gpu_agrees_with_the_cpu(activation):
    (x, y), validation, new = curve(700), curve(100), curve(50)[0]
    gp = gl.NNGP(gl.NNGPKernel(activation=activation), noise_variance=0.01)
    cpu, gpu = gp.fit(x, y, validation)(new), gp.fit(x.cuda(), y.cuda(), validation)(new.cuda())
    assert gpu.mean.is_cuda
    torch.testing.assert_close(gpu.to("cpu").interval(0.9), cpu.interval(0.9), rtol=1e-7, atol=1e-8)
