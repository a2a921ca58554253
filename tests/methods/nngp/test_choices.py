"""A weight for each column, and rows that copy other rows."""

import re

import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.methods.nngp import repeats
from gapa_lightning.methods.nngp.activations import find_activation
from gapa_lightning.methods.nngp.network import Network
from gapa_lightning.methods.nngp.relevance import Relevance, _loss_with_gradient, describe
from gapa_lightning.metrics import Coverage


def table(rows, columns=3, noise=0.2):
    x = torch.randn(rows, columns)
    return x, (1.5 * x[:, 0]).sin() + 0.5 * x[:, 1] + noise * torch.randn(rows)


def fit(x, y, validation=None, scaling="auto"):
    return gl.NNGP(scaling=scaling, progress=False).fit(x, y, validation)


def scores(gp, x, y):
    prediction = gp(x)
    return (prediction.mean - y).square().mean().sqrt().item(), Coverage()(prediction, y).item()


def test_the_columns_that_matter_are_found_and_stored():
    (x, y), new = table(150, 12), table(500, 12)
    fit(x, y).save("gp.pt")
    gp = gl.NNGP.load("gp.pt")
    assert gp.relevance[2:].max() < 0.5 * gp.relevance[:2].min()
    assert scores(gp, *new)[0] < 0.25 < 0.4 < scores(fit(x, y, scaling="columns"), *new)[0]


def test_a_kernel_that_is_given_gets_no_weights():
    (x, y), gps = table(40), [gl.NNGP(gl.NNGPKernel(), scaling=mode) for mode in ("auto", "columns")]
    assert torch.equal(gps[0].fit(x, y).mean(x), gps[1].fit(x, y).mean(x)) and gps[0].relevance is None


def test_fifty_rows_of_noise_are_not_overfitted():
    results = []
    for _ in range(4):
        x, y = torch.randn(1050, 20), torch.randn(1050)
        results.append(scores(fit(x[:50], y[:50]), x[50:], y[50:]))
    error, coverage = torch.tensor(results).mean(0)
    assert error < 1.1 and coverage > 0.85


def test_the_gradient_of_the_likelihood_matches_differences():
    x, y = (part.double() for part in table(140))
    network, logs = Network(2, find_activation("relu", False), 1.0, 1.0, False), 0.3 * torch.randn(7).double()

    def loss(point):
        return _loss_with_gradient(network, Relevance(2, point.requires_grad_()), x, y[:, None], None)

    differences = [(loss(logs + step) - loss(logs - step)) / 2e-5 for step in 1e-5 * torch.eye(7).double()]
    loss(logs)
    assert logs.grad.tolist() == pytest.approx(differences, rel=1e-4, abs=1e-5)


def test_the_line_names_the_largest_weights_first():
    line = describe(torch.tensor([0.3, 0.01, 1.0]), ["age", "id", "cement"])
    assert line.endswith("cement 1.00, age 0.30; the other 1 at most 0.01")


@pytest.mark.parametrize(("jitter", "fresh_noise"), [(0, False), (1e-3, False), (0, True), (1e-3, True)])
def test_repeated_rows_leave_the_noise_and_the_coverage_right(jitter, fresh_noise):
    (x, f), new = table(120, noise=0), table(1000)
    y = f + 0.2 * torch.randn(120)
    again = f[:36] + 0.2 * torch.randn(36) if fresh_noise else y[:36]
    clean = fit(x, y)
    gp = fit(torch.cat([x, x[:36] + jitter * torch.randn(36, 3)]), torch.cat([y, again]))
    error, coverage = scores(gp, *new)
    assert gp.noise_variance == pytest.approx(clean.noise_variance, rel=0.4)
    assert error < 1.05 * scores(clean, *new)[0] and coverage > 0.85
    # A second measurement is kept, and a copy is not.
    assert len(gp._fitted.fitted.inputs) == (156 if fresh_noise else 120)


def test_rows_that_agree_by_chance_are_kept():
    x = torch.randint(3, (150, 2)).float()
    counts = torch.poisson(x[:, 0] ** 2)
    assert len(fit(x, counts)._fitted.fitted.inputs) == 150


@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_validation_rows_that_repeat_training_rows_are_left_out(jitter, caplog):
    (x, y), (x_val, y_val) = table(100), table(40)
    with caplog.at_level("INFO"):
        fit(x, y, (torch.cat([x_val, x[:30] + jitter * torch.randn(30, 3)]), torch.cat([y_val, y[:30]])))
    assert re.search("4[01] new rows out of 70", caplog.text)


@pytest.mark.parametrize(("rows", "columns"), [(100, 1), (150, 1), (200, 3)])
def test_a_wiggly_function_is_not_taken_for_noise(rows, columns):
    def wiggly(x):
        return x, x[:, 0].sin() + (2.3 * x[:, 0]).cos() + 0.05 * torch.randn(len(x))

    x, new = 60 * torch.rand(rows, columns) - 30, 60 * torch.rand(500, columns) - 30
    x[:, 0] = torch.linspace(-30, 30, rows)
    fit(*wiggly(x)).save("gp.pt")
    error, coverage = scores(gl.NNGP.load("gp.pt"), *wiggly(new))
    assert error < 0.075 and coverage > 0.85


def test_a_layer_of_sines_is_the_rbf_kernel_and_agrees_with_its_table():
    x, options = torch.randn(9, 2).double(), {"depth": 1, "activation": "sine", "weight_variance": 1.0}
    rbf = (-torch.cdist(x, x).square() / 4).exp()
    torch.testing.assert_close(gl.NNGPKernel(bias_variance=0, **options)(x).to_dense(), rbf)
    closed, tabulated = (gl.NNGPKernel(ntk=True, table=table, **options)(x) for table in (False, True))
    torch.testing.assert_close(closed.to_dense(), tabulated.to_dense())


@pytest.mark.parametrize("columns", [1, 20])
def test_copies_are_found_without_comparing_all_pairs(columns, monkeypatch):
    monkeypatch.setattr(repeats, "CELL_ROWS", 64)
    x, y = torch.randn(2000, columns).double(), torch.randn(2000, 1).double()
    x = torch.linspace(0, 1, 2000)[:, None].double() if columns == 1 else x
    x, y = torch.cat([x, x[:500] + 5e-6 * torch.randn(500, columns)]), torch.cat([y, y[:500]])
    assert repeats.originals(x, y, y.new_tensor(1e-6)).tolist() == [*range(2000), *range(500)]
    assert sum(len(cell) ** 2 for cell in repeats._cells(x)) < 3 * 64 * len(x)
