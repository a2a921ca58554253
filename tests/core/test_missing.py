"""Markers and fill values among regression targets."""

import math

import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.core.missing import far_values
from gapa_lightning.metrics import NLL
from tests.core.known import METHODS, Known, fit_with, fitted, plain, rows, width


def marked(value, share=0.1, truth=plain):
    return lambda x: (y := truth(x)).masked_fill(torch.rand(y.shape) < share, value)


@pytest.mark.parametrize(
    ("others", "extra", "markers", "doubtful"),
    [
        (torch.linspace(-4, 4, 50), [-999, 9999, 9999], [-999, 9999], []),
        (torch.linspace(-4, 4, 50), [1e30, 9.969209968386869e36], [1e30, 9.969209968386869e36], []),
        (torch.linspace(0, 1e6, 50), [-999] * 5, [-999], []),
        (torch.linspace(-4, 4, 50), [-777] * 3 + [-888] * 3 + [-9999, 500], [-9999], [-888, -777]),
        (torch.arange(1, 6), [77] * 9, [], [77]),
        (torch.arange(99), [99] * 9, [], []),
        (torch.linspace(199, 599, 50), [999] * 9, [], []),
        (torch.linspace(0.1, 9, 50), [0] * 90, [], []),
        (torch.tensor([0, 0, 0]), [1000] * 9, [], []),
    ],
)
def test_the_rule_tells_markers_from_doubtful_and_real_values(others, extra, markers, doubtful):
    target = torch.cat([others.double(), torch.tensor(extra, dtype=torch.float64)])
    assert far_values(target[:, None]) == (markers, doubtful)


@pytest.mark.parametrize(("method", "value"), [*zip(METHODS, [-999, 1e30, -999, 9.96921e36], strict=True)])
def test_a_marker_is_no_label_in_the_fit_the_scores_or_a_repair(method, value, caplog):
    with caplog.at_level("INFO"):
        gapa = fit_with(method, rows(marked(value), 300), rows(marked(value), 400))
    assert caplog.text.count("in the validation targets is taken for no label") == 1
    x, y = rows(marked(value), 500)
    for prediction in (gapa(x), gapa.recalibrate([(x, y)])(x)):
        assert width(prediction) == pytest.approx(1, rel=0.2) and width(prediction, conformal=True) < 1.4
        assert NLL()(prediction, y) < 0.5 and NLL()(prediction.baseline, y) < 0.5


def test_markers_go_at_each_position_and_leave_a_bound_to_be_inferred():
    def sales(x):
        return (x[:, :1, None] + 0.3 * torch.randn(len(x), 6, 2)).clamp_min(0)

    lower, upper = fitted(marked(-999, truth=sales), 200, 6, 2)(torch.ones(5, 3) / 4).interval(0.9)
    assert lower.min() == 0 and upper.mean() == pytest.approx(0.75, abs=0.1)


@pytest.mark.parametrize("method", ["free", "nngp"])
def test_another_far_value_that_repeats_is_an_error_whose_remedies_work(method):
    data, x = (rows(plain, 300), rows(marked(-77.7, 0.2), 300)), torch.randn(50, 3)
    with pytest.raises(gl.GAPAError, match=r"pass missing=\[-77.7\]. If it is real, pass missing=\[\]"):
        fit_with(method, *data)
    gapa = fit_with(method, *data, missing=[-77.7])
    for each in (gapa, gapa.recalibrate([data[1]])):
        assert width(each(x)) == pytest.approx(1, rel=0.25)
    assert width(fit_with(method, *data, missing=[])(x)) > 20


def test_an_infinite_target_is_an_error_in_a_fit_and_in_a_score():
    with pytest.raises(gl.GAPAError, match="hold infinity"):
        gl.fit(Known(), [rows(plain, 50)], [rows(marked(math.inf), 50)])
    x, y = rows(marked(math.inf), 50)
    with pytest.raises(gl.GAPAError, match="hold infinity"):
        NLL()(gl.RegressionPrediction(x[:, :1], torch.ones(50, 1), torch.ones(50, 1)), y)
