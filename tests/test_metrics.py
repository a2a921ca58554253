import numpy as np
import properscoring
import pytest
import scipy.stats
import torch

import gapa_lightning as gl
from gapa_lightning.metrics import CQM, CRPS, NLL, Coverage, IntervalWidth


def in_batches(metric, prediction, target):
    for rows in torch.arange(len(target)).split(37):
        metric.update(prediction[rows], target[rows])
    return float(metric.compute())


@pytest.mark.parametrize("seed", range(3))
def test_gaussian_scores_match_scipy_and_properscoring(seed):
    torch.manual_seed(seed)
    mean, log_std, y = torch.randn(3, 200, 2).double()
    std = log_std.exp()
    prediction, law = gl.RegressionPrediction(mean, std**2, 0 * std), scipy.stats.norm(mean, std)

    def coverage(level):
        lower, upper = law.interval(level)
        return ((lower <= y.numpy()) & (y.numpy() <= upper)).mean()

    expected = {
        NLL(): -law.logpdf(y).mean(),
        CRPS(): properscoring.crps_gaussian(y.numpy(), mean.numpy(), std.numpy()).mean(),
        CQM(): 0.1 * sum(abs(coverage(k / 10) - k / 10) for k in range(1, 10)),
        Coverage(0.8): coverage(0.8),
        IntervalWidth(0.5): np.subtract(*law.interval(0.5)[::-1]).mean(),
    }
    for metric, value in expected.items():
        assert in_batches(metric, prediction, y) == pytest.approx(value, rel=1e-9)


def test_a_flat_target_lines_up_with_a_column_and_any_other_shape_is_refused():
    mean, y = torch.randn(2, 6, 1)
    prediction = gl.RegressionPrediction(mean, torch.ones(6, 1), torch.zeros(6, 1))
    for metric in (NLL, CRPS, CQM, Coverage):
        assert metric()(prediction, y[:, 0]) == metric()(prediction, y)
        with pytest.raises(gl.GAPAError, match="targets have shape"):
            metric()(prediction, y.repeat(1, 6))


def test_a_level_in_per_cent_is_refused():
    with pytest.raises(gl.GAPAError, match=r"pass 0\.9"):
        Coverage(90)
