"""What the learned law finds, where the true noise is known."""

import math
import warnings

import pytest
import scipy.stats
import torch
from torch import nn

import gapa_lightning as gl
from gapa_lightning.metrics import NLL
from tests.core.known import Known, covered, fitted, plain, rows, width
from tests.support import loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore:The prediction does no better")


def skewed(x):
    """Its size grows with the prediction, and its skew changes sign with the second input."""
    noise = (0.6 * torch.randn(len(x), 1)).exp() - math.exp(0.18)
    return x[:, :1] + noise * (0.7 * x[:, :1]).exp() * 0.2 * x[:, 1:2].sign()


def growing(x):
    return x[:, :1] + 0.2 * (0.7 * x[:, :1]).exp() * torch.randn(len(x), 1)


def by_fifth(prediction, y, key):
    return [float(covered(prediction, y)[part].mean()) for part in key.flatten().argsort().chunk(5)]


def test_size_and_skew_follow_the_row_to_near_the_true_likelihood():
    gapa, (x, y) = fitted(skewed, 6000), rows(skewed, 20_000)
    prediction, size = gapa(x), (0.7 * x[:, :1]).exp() * 0.2
    truth = (
        scipy.stats.lognorm(0.6, -math.exp(0.18)).logpdf((y - x[:, :1]) / size * x[:, 1:2].sign())
        - size.log().numpy()
    )
    assert NLL()(prediction, y) < -truth.mean() + 0.15
    for key in (prediction.mean, prediction.std, x[:, 1]):
        assert by_fifth(prediction, y, key) == pytest.approx([0.9] * 5, abs=0.035)
    lean = sum(prediction.interval(0.9)) / 2 - prediction.mean
    assert (lean.sign() == x[:, 1:2].sign()).float().mean() > 0.9
    assert torch.equal(prediction.mean, gapa.model(x)) and not prediction.bias.any()
    torch.testing.assert_close(gapa(x[:1]).interval(0.9), prediction[:1].interval(0.9), rtol=1e-4, atol=1e-5)
    program = gapa.export(x[:5]).module()
    torch.testing.assert_close(
        program(x[:50])["upper"], prediction.interval(0.9)[1][:50], rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("method", ["nngp", "laplace"])
def test_the_other_methods_get_the_same_law(method):
    train, val, (x, y) = (rows(growing, count) for count in (200, 1500, 5000))
    if method == "nngp":
        predictor = gl.NNGP(gl.NNGPKernel(depth=0), bounds=(-9, None)).fit(*train, validation=val)
    else:
        predictor = gl.LaplaceModule(Known(), method="diag", bounds=(-9, None))
        trainer(enable_checkpointing=False, limit_val_batches=1.0).fit(
            predictor, loader(*train), loader(*val, batch_size=500)
        )
    prediction = predictor(x)
    assert by_fifth(prediction, y, x[:, 0]) == pytest.approx([0.9] * 5, abs=0.05)
    assert (prediction.quantile(0) == -9).all()


@pytest.mark.parametrize("count", [30, 150, 2000])
def test_gaussian_noise_stays_gaussian_and_unbiased(count):
    def truth(x):
        return x[:, :1] + 0.3 * torch.randn(len(x), 20)

    x, y = rows(truth, 2000)
    prediction = fitted(truth, count, 20)(x)
    assert NLL()(prediction, y) < NLL()(prediction.baseline, y) + 0.03 + 1 / count
    reach = (prediction.interval(0.9)[1] - prediction.mean) / prediction.std
    assert ((reach - 1.645).abs() < 0.03).float().mean() > 0.75 and (
        prediction.bias == 0
    ).float().mean() > 0.9


def test_two_modes_under_a_heavy_tail_are_found():
    law = torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(torch.tensor([0.48, 0.48, 0.04])),
        torch.distributions.Normal(torch.tensor([-0.5, 0.5, 0]), torch.tensor([0.25, 0.25, 4])),
    )

    def truth(x):
        return x[:, :1] + law.sample((len(x), 1))

    x, y = rows(truth, 20_000)
    assert NLL()(fitted(truth, 10_000, joint=False)(x), y) < -law.log_prob(y - x[:, :1]).mean() + 0.04


@pytest.mark.parametrize(("shift", "tilt"), [(3, 0), (0, 0.5)])
def test_a_clear_bias_is_reported_and_does_not_widen_the_interval(shift, tilt):
    def truth(x):
        return plain(x) + shift + tilt * x[:, :1]

    gapa, (x, y) = fitted(truth, 300), rows(truth, 5000)
    prediction = gapa(x)
    assert torch.equal(prediction.mean, gapa.model(x))
    assert (prediction.bias - shift - tilt * x[:, :1]).abs().mean() < 0.05
    assert prediction.std.median() == pytest.approx(0.3, rel=0.15)
    assert covered(prediction, y, 0.5).mean() == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("change", [torch.round, lambda z: z * (z > 1), lambda z: 0 * z])
def test_repeated_residuals_keep_a_meaningful_variance(change):
    model, x = Known(), torch.randn(2300, 3)
    noise = change(torch.randn(2300, 1))
    y = model(x).detach() + noise
    prediction = gl.fit(model, [(x[:300], y[:300])], [(x[300:], y[300:])], joint=False)(x)
    assert prediction.log_prob(y + 1).isfinite().all()
    assert 0.4 * noise.var() <= prediction.variance.median() <= 4 * noise.var() + 1e-9


def test_far_from_the_data_the_interval_still_widens():
    gapa, x = fitted(growing, 2000), torch.randn(200, 3)
    far = x + torch.tensor([0, 30, -30])
    assert width(gapa(far)) > 3 * width(gapa(x))
    distances = gapa(torch.tensor([[0.0, 30, 0], [0, 60, 0]]))
    assert distances.novelty.tolist() == [1, 1] and distances.distance[1] > 1.9 * distances.distance[0]


def sales(x):
    return (x[:, :1] + 0.5 * torch.randn(len(x), 1)).clamp_min(0)


def test_zero_sales_get_a_point_mass_at_an_inferred_bound(caplog):
    with caplog.at_level("INFO"):
        gapa = fitted(sales, 3000)
    assert "all targets are at least 0" in caplog.text
    x, y = rows(sales, 5000)
    prediction, chance = gapa(x), torch.special.ndtr(-x[:, :1] / 0.5)
    assert (prediction.cdf(0) - chance).abs().mean() < 0.02
    torch.testing.assert_close(prediction.log_prob(0).exp(), prediction.cdf(0))
    assert prediction.interval(0.9)[0].min() == 0 > prediction.interval(0.9, conformal=True)[0].min()
    assert (y - prediction.mean - prediction.bias).mean().abs() < 0.02
    assert covered(prediction, y, conformal=True).mean() > 0.88
    with pytest.warns(gl.GAPAWarning, match="outside the bounds that were inferred.*at least 0"):
        assert prediction.log_prob(y - 0.1).isfinite().all()
    program = gapa.export(x[:5]).module()
    torch.testing.assert_close(program(x[:9])["lower"], prediction.interval(0.9)[0][:9], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("truth", "count", "options", "ends"),
    [
        (lambda x: plain(x).clamp(0, 1), 200, {}, (0, 1)),
        (lambda x: plain(x) + 20, 200, {}, (-math.inf, math.inf)),
        (sales, 30, {}, (-math.inf, math.inf)),
        (sales, 200, {"bounds": (None, None)}, (-math.inf, math.inf)),
        (sales, 200, {"noise": "gaussian"}, (-math.inf, math.inf)),
        (lambda x: plain(x).clamp(0.1, 2), 200, {"bounds": (0.1, [2]), "noise": "gaussian"}, (0.1, 2)),
    ],
)
def test_only_bounds_that_are_plain_or_given_hold(truth, count, options, ends):
    prediction = fitted(truth, count, **options)(torch.randn(50, 3))
    assert (float(prediction.quantile(0).min()), float(prediction.quantile(1).max())) == pytest.approx(ends)
    if options.get("bounds") and ends[0] > 0:
        assert prediction.interval(0.9, conformal=True)[0].min() == pytest.approx(0.1)
        assert prediction.cdf(0.1).mean() > 0.3


def test_the_gain_over_a_bounded_baseline_is_the_same_in_any_units():
    model, data, gains = Known(), [rows(sales, 300) for _ in range(3)], []
    for factor in (1, 0.01):
        scaled = nn.Sequential(model, nn.Linear(1, 1, bias=False))
        scaled[1].weight.data.fill_(factor)
        train, val, (x, y) = ((x, factor * y) for x, y in data)
        prediction = gl.fit(scaled, [train], [val])(x)
        gains.append(float(NLL()(prediction.baseline, y) - NLL()(prediction, y)))
    assert gains[0] == pytest.approx(gains[1], abs=0.01) and gains[0] > 0


def test_one_negative_training_target_rules_the_bound_out():
    train = rows(sales, 300)
    train[1][7] = -0.01
    assert gl.fit(Known(), [train], [rows(sales, 300)])(train[0]).interval(0.9)[0].min() < 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (0, None)}, "targets hold -.*outside the bounds, at least 0"),
        ({"bounds": (1, 0)}, "not below its upper end"),
        ({"bounds": 0}, r"Pass \(low, high\)"),
        ({"bounds": ([0, 0], None)}, "2 values at one end.*1 outputs"),
        ({"class_offsets": True}, "is for classifiers"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(gl.GAPAError, match=message):
        fitted(plain, 100, **options)


@pytest.mark.parametrize("method", ["free", "variational"])
@pytest.mark.parametrize("noise", ["learned", "gaussian"])
def test_wild_targets_are_named_and_do_not_widen_the_intervals(method, noise):
    model, train, (x, y) = Known(), rows(plain, 300), rows(plain, 380)
    options = {"noise": noise, "method": method} | ({"steps": 10} if method == "variational" else {})
    with warnings.catch_warnings():
        warnings.simplefilter("error", gl.GAPAWarning)
        clean = gl.fit(model, [train], [(x, y)], **options)(x)
    y[[3, 10, 200]] = torch.tensor([[987.0], [-9876], [987_654]])
    with pytest.warns(gl.GAPAWarning, match="987 in row 3, -9876 in row 10, 987654 in row 200"):
        wild = gl.fit(model, [train], [(x, y)], **options)(x)
    assert width(wild) == pytest.approx(width(clean), rel=0.05)
    assert width(wild, conformal=True) < 1.2 * width(clean, conformal=True)
    assert wild.baseline.std.mean() == pytest.approx(0.3, rel=0.15)


@pytest.mark.parametrize("shape", [(1,), (4,), (6, 2)])
def test_missing_entries_leave_the_intervals_as_they_were(shape):
    def truth(x):
        return x[:, 0].view(-1, *[1] * len(shape)) + 0.3 * torch.randn(len(x), *shape)

    model, (x, y) = Known(*shape), rows(truth, 900)
    holed = y.masked_fill(torch.rand(y.shape) < 0.3, math.nan)
    whole, part = (gl.fit(model, [(x[:300], t[:300])], [(x[300:], t[300:])])(x) for t in (y, holed))
    assert width(part) == pytest.approx(width(whole), rel=0.1)
    assert NLL()(part, holed) == pytest.approx(0.215, abs=0.1)


@pytest.mark.parametrize("where", ["training", "validation"])
def test_rare_counts_stay_a_regression(where):
    x, y = torch.randn(600, 3), (torch.rand(600, 1) < 0.1).long()
    y[299 if where == "training" else 599] = 2
    gapa = gl.fit(Known(), loader(x[:300], y[:300], batch_size=20), loader(x[300:], y[300:], batch_size=20))
    assert isinstance(gapa(x), gl.RegressionPrediction)


def test_float64_targets_keep_their_digits():
    model, (x, y) = Known().double(), (part.double() for part in rows(plain, 700))
    model.head.bias.data += 1.7e12
    y += 1.7e9
    prediction = gl.fit(model, [(x[:300], y[:300])], [(x[300:], y[300:])])(x)
    assert [float(p.std.median()) for p in (prediction, prediction.baseline)] == pytest.approx(
        [0.3] * 2, rel=0.15
    )


def test_an_inferred_bound_gives_way_to_a_prediction_clearly_beyond_it_unless_targets_sit_on_it(tmp_path):
    def mild(count):
        x = torch.randn(count, 3)
        x[:, 0] = 1.5 + 15 * torch.rand(count)
        return x, plain(x)

    x = torch.tensor([[-4.0, 0, 0], [0.1, 0, 0]])
    gl.fit(model := Known(), [mild(300)], [mild(300)], joint=False).save(tmp_path / "gapa.pt")
    gapa = gl.load(tmp_path / "gapa.pt", model)
    exported = gapa.export(x).module()(x)
    for lower, upper in (gapa(x).interval(0.9), (exported["lower"], exported["upper"])):
        assert [*lower[:, 0].tolist(), float(upper[0])] == pytest.approx([-4.5, 0, -3.5], abs=0.15)
    assert gapa(x)[:1].cdf(-4) == pytest.approx(0.5, abs=0.1) and gapa(x).sample(9)[:, 0].max() < 0
    assert fitted(sales, 300)(x).cdf(0)[0] > 0.99
