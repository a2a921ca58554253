import json
import math
from pathlib import Path

import gpytorch
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gapa_lightning as gl

REFERENCE = json.loads((Path(__file__).parent / "neural_tangents.json").read_text())


def rows(count, features=5):
    """Their norms differ twentyfold."""
    return (torch.randn(count, features) * torch.logspace(-0.8, 0.5, count)[:, None]).double()


def dense(kernel, x1, x2=None):
    with torch.no_grad():
        return kernel(x1, x2).to_dense()


def assert_close(actual, expected, rtol):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=torch.float64), rtol=rtol, atol=0)


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda c: "-".join(map(str, c["options"].values())))
def test_the_kernel_matches_neural_tangents(case):
    x1, x2 = (torch.tensor(REFERENCE[name], dtype=torch.float64) for name in ("x1", "x2"))
    kernel = gl.NNGPKernel(**case["options"])
    # Our GELU is a table, and theirs a closed form.
    rtol = 1e-6 if case["options"]["activation"] == "gelu" else 1e-10
    assert_close(dense(kernel, x1, x2), case["cross"], rtol)
    assert_close(kernel(x1, x2).to_dense(), case["cross"], rtol)
    assert_close(kernel(x1, diag=True), case["diagonal"], max(rtol, 1e-8))


@pytest.mark.parametrize(("name", "function"), [("relu", torch.relu), ("tanh", torch.tanh)])
def test_the_kernel_is_the_covariance_of_wide_random_networks(name, function):
    x, width, networks = rows(5), 500, 40
    total = 0
    for _ in range(networks):
        h = x.float()
        for _ in range(2):
            h = function(
                h @ torch.randn(h.shape[1], width) * math.sqrt(1.7 / h.shape[1])
                + 0.2**0.5 * torch.randn(width)
            )
        # The last layer's average is exact.
        total = total + (0.2 + 1.7 * h @ h.T / width).double() / networks
    assert_close(
        dense(gl.NNGPKernel(depth=2, activation=name, weight_variance=1.7, bias_variance=0.2), x), total, 0.06
    )


@pytest.mark.parametrize("ntk", [False, True])
@pytest.mark.parametrize("depth", [1, 30])
@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_the_table_matches_the_closed_form_for_unequal_norms(activation, depth, ntk):
    x = rows(20)
    x = torch.cat([x, x[:2], -x[:2], x[:2] + 1e-3, 0 * x[:1]])
    options = {"activation": activation, "depth": depth, "ntk": ntk, "weight_variance": 1.9}
    table, closed = dense(gl.NNGPKernel(table=True, **options), x), dense(gl.NNGPKernel(**options), x)
    assert not torch.equal(table, closed)
    assert_close(table, closed, 1e-7)


@pytest.mark.parametrize("function", [torch.sigmoid, F.softplus, torch.nn.SiLU(inplace=True)])
def test_a_function_of_the_users_matches_gauss_hermite_quadrature(function):
    x = torch.tensor([[0.3, -0.5], [1.5, 0.4]]).double()
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(120))
    u, v = (torch.cartesian_prod(nodes, nodes) @ torch.linalg.cholesky(0.1 + 1.6 * x @ x.T / 2).T).T.clone()
    expected = 0.1 + 1.6 * (function(u) * function(v)) @ torch.kron(weights, weights) / (2 * math.pi)
    assert_close(dense(gl.NNGPKernel(depth=1, activation=function), x)[0, 1], expected, 1e-8)


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 1},
        {"depth": 3, "ntk": True},
        {"depth": 100, "weight_variance": 2.0},
        {"depth": 40, "weight_variance": 1.5, "bias_variance": 1.0},
        {"depth": 60, "activation": "erf", "weight_variance": 4.0},
        {"depth": 5, "activation": "tanh"},
    ],
)
def test_rows_of_one_norm_take_a_shortcut_that_matches_the_recursion(options):
    x = torch.randn(100, 3).double()
    x = F.normalize(torch.cat([x, x[:3], -x[:3], x[:6] + 3e-3 * x[6:12]]))
    kernel = gl.NNGPKernel(**options)
    assert kernel.gram(x).rows.on_sphere
    # With gradients the recursion runs for every entry.
    exact = kernel(x).to_dense().detach()
    assert (dense(kernel, x) - exact).abs().max() < 1e-8 * (exact.max() - exact.min()) + 1e-13 * exact.max()


def test_tiles_join_up():
    x1, x2, kernel = rows(150), rows(600), gl.NNGPKernel(ntk=True)
    assert_close(dense(kernel, x1, x2), kernel(x1, x2).to_dense(), 1e-10)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_batch_dimensions_and_the_diagonal_agree_with_single_matrices(activation):
    x1, x2 = rows(24).reshape(3, 2, 4, 5), rows(4)
    kernel = gl.NNGPKernel(activation=activation, batch_shape=torch.Size([2]))
    kernel.weight_variance = torch.tensor([1.0, 2.0])
    batched = dense(kernel, x1, x2)
    single = gl.NNGPKernel(activation=activation, weight_variance=2.0)
    assert batched.shape == (3, 2, 4, 4)
    assert_close(batched[2, 1], dense(single, x1[2, 1], x2), 1e-12)
    assert_close(kernel(x1, x2.expand_as(x1), diag=True), batched.diagonal(0, -2, -1), 1e-12)
    assert_close(kernel(x1[0])[1].to_dense(), dense(single, x1[0, 1]), 1e-12)


def test_active_dims_select_columns():
    x = rows(4)
    assert_close(dense(gl.NNGPKernel(active_dims=[0, 2]), x), dense(gl.NNGPKernel(), x[:, [0, 2]]), 1e-14)


@pytest.mark.parametrize("activation", ["relu", "erf", "tanh"])
@pytest.mark.parametrize("ntk", [False, True])
def test_gradients_match_finite_differences_with_duplicate_rows(activation, ntk):
    kernel = gl.NNGPKernel(depth=2, activation=activation, ntk=ntk)
    raw = kernel.raw_weight_variance, kernel.raw_bias_variance

    def matrix(x, *_):
        return kernel(torch.cat([x, x[:1]])).to_dense()

    assert torch.autograd.gradcheck(
        matrix, (torch.randn(3, 2).double().requires_grad_(), *raw), fast_mode=True
    )


@pytest.mark.parametrize("activation", ["relu", "erf", "tanh"])
def test_gradients_are_finite_for_equal_opposite_and_zero_rows(activation):
    x = torch.tensor([[1.0, 2], [1, 2], [-1, -2], [2, 4], [0, 0]], requires_grad=True)
    kernel = gl.NNGPKernel(depth=2, activation=activation, bias_variance=0, ntk=True)
    values = kernel(x).to_dense()
    gradients = torch.autograd.grad(values.sum(), [x, *kernel.parameters()])
    assert values.dtype == torch.float32 and all(part.isfinite().all() for part in (values, *gradients))


def test_it_trains_inside_a_users_exact_gp():
    class GP(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.ScaleKernel(gl.NNGPKernel(depth=2))

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), self.kernel(x))

    x = torch.linspace(-2, 2, 30).repeat(2)[:, None]
    y = x[:, 0].abs() + 0.05 * torch.randn(60)
    gp = GP(x, y)
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp)
    optimiser = torch.optim.Adam(gp.parameters(), lr=0.2)
    for _ in range(25):
        optimiser.zero_grad()
        (-likelihood(gp(x), y)).backward()
        optimiser.step()
    assert gp.kernel.base_kernel.weight_variance.item() != pytest.approx(1.6, rel=0.01)
    assert gp.eval()(torch.tensor([[-1.0], [1.5]])).mean.tolist() == pytest.approx([1, 1.5], abs=0.08)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": -1}, "depth is -1"),
        ({"activation": "swish"}, "Choose from relu"),
        ({"weight_variance": 0}, "positive"),
        ({"bias_variance": -1}, "zero or a positive"),
        ({"weights_variance": 2}, "no option weights_variance"),
        ({"depth": 1000, "weight_variance": 5}, "overflows"),
        ({"activation": torch.log}, "NaN or infinity"),
        ({"activation": torch.sum}, "shape"),
        ({"activation": lambda z: (200 * z).sin()}, "changes too sharply"),
    ],
)
def test_a_kernel_that_cannot_be_computed_says_why(options, message):
    with pytest.raises(gl.GAPAError, match=message):
        dense(gl.NNGPKernel(**options), torch.ones(2, 2))
