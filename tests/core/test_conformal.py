import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.core.conformal import Conformal, is_reserved
from tests.support import assert_same_prediction, loader, loaders, mlp, noisy


@pytest.mark.parametrize(
    ("rows", "level", "rank"), [(9, 0.9, 9), (19, 0.9, 18), (20, 0.9, 19), (99, 0.99, 99), (4, 0.5, 3)]
)
def test_the_threshold_is_the_finite_sample_order_statistic(rows, level, rank):
    assert Conformal.from_scores(torch.randperm(rows) + 1.0).threshold(level) == pytest.approx(rank, rel=2e-4)


def test_too_few_rows_say_how_many_are_needed_and_that_many_suffice():
    model = mlp()
    with pytest.raises(
        gl.GAPAError, match=r"needs 99 reserved rows, and there are 5\d.*about 400 validation rows"
    ):
        gl.fit(model, *loaders(model))(torch.randn(2, 3)).interval(0.99, conformal=True)
    assert gl.fit(model, *loaders(model, val=400))(torch.randn(2, 3)).interval(0.99, True)[1].isfinite().all()


def test_the_reserved_quarter_follows_no_cycle_in_the_rows():
    reserved = is_reserved(torch.arange(6000)).float()
    for period in (2, 3, 4, 10):
        assert (reserved.view(-1, period).mean(0) - 0.25).abs().max() < 0.01


@pytest.mark.parametrize("method", ["free", "variational"])
def test_reserved_rows_reach_nothing_but_the_conformal_interval(method, few_steps):
    model, x = mlp(), torch.randn(20, 3)
    train, (val_x, val_y) = loaders(model)[0], noisy(model, 300)
    shift = 3.0 * is_reserved(torch.arange(300))[:, None]
    plain = gl.fit(model, train, loader(val_x, val_y), method=method)(x)
    changed = gl.fit(model, train, loader(val_x + shift, val_y + 30 * shift), method=method)(x)
    assert_same_prediction(plain, changed, rtol=0)
    assert torch.equal(plain.novelty, changed.novelty)
    assert torch.equal(plain.interval(0.9)[1], changed.interval(0.9)[1])
    assert (changed.interval(0.9, conformal=True)[1] > plain.interval(0.9, conformal=True)[1] + 1).all()


def test_coverage_meets_the_guarantee_on_average_under_the_wrong_law():
    model, covered = mlp(), []
    train = loaders(model, train=60)[0]
    for _ in range(40):
        x = torch.randn(1076, 3)
        y = model(x).detach() + torch.empty(1076, 1).cauchy_()
        gapa = gl.fit(
            model, train, loader(x[:76], y[:76], batch_size=76), noise="gaussian", layers="first", joint=False
        )
        lower, upper = gapa(x[76:]).interval(0.8, conformal=True)
        covered.append(((lower <= y[76:]) & (y[76:] <= upper)).float().mean())
    # With 19 reserved rows the expectation is 16 / 20, and the mean of 40 runs has a deviation of 0.014.
    assert is_reserved(torch.arange(76)).sum() == 19
    assert torch.stack(covered).mean() == pytest.approx(0.8, abs=0.035)


@pytest.mark.parametrize("seed", range(6))
def test_rows_that_tie_with_the_threshold_are_covered(seed):
    torch.manual_seed(seed)
    x, reserved = torch.eye(3)[torch.randint(3, (800,))], is_reserved(torch.arange(800))
    labels, counts = torch.randint(3, (800,)), torch.poisson(torch.ones(800, 1))
    sets = gl.fit(mlp(outputs=3), *[loader(x, labels, batch_size=400)] * 2, joint=False)(x)
    intervals = gl.fit(mlp(), *[loader(x, counts, batch_size=400)] * 2, joint=False, noise="gaussian")(x)
    for level in (0.5, 0.7, 0.9):
        lower, upper = intervals.interval(level, conformal=True)
        for covered in (
            sets.prediction_set(level).gather(1, labels[:, None]),
            (lower <= counts) & (counts <= upper),
        ):
            assert covered[reserved].float().mean() >= level
