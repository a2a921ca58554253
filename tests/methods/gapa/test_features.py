"""GAPA's covariance between rows against a dense reference, its gradients, and BoTorch."""

import functools

import pytest
import torch
from torch import nn

import gapa_lightning as gl
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods import gram
from tests.support import loaders, mlp, noisy


def gain_jacobian(model, x):
    """`(rows, neurons)` for each layer: the output's derivative by a factor on each activation."""

    def output(first, second):
        return model[4](model[2:4](model[:2](x) * first) * second)[:, 0]

    return torch.func.jacrev(output, (0, 1))(*torch.ones(2, model[0].out_features).double())


def test_the_covariance_is_that_of_a_gp_with_the_dense_jacobians_kernel(monkeypatch):
    monkeypatch.setattr(gram, "PENDING_ROWS", 100)
    model, x = mlp(width=32).double(), torch.randn(6, 3).double()
    train, val = loaders(model, 700, 50)
    factors = gl.fit(model, train, val, noise="gaussian")(x)._factors
    seen, new = (gain_jacobian(model, part) for part in (train.dataset.tensors[0], x))
    lengths = torch.cat(seen, 1).norm(dim=1, keepdim=True)
    units = [block.norm(dim=1).log().mean().exp() * 2**0.5 for block in seen]
    seen, new = (torch.cat([b / u for b, u in zip(blocks, units, strict=True)], 1) for blocks in (seen, new))
    seen = seen * (lengths.topk(10, 0).values[-1] / lengths).clamp_max(1)
    noise = gram.RIDGE * 700
    solved = torch.linalg.solve(seen @ seen.T + noise * torch.eye(700), seen @ new.T)
    expected = (new @ new.T - new @ seen.T @ solved) / noise
    torch.testing.assert_close(factors @ factors.T, expected.detach(), rtol=1e-4, atol=1e-6)


def test_the_stored_matrix_of_few_rows_does_not_span_them():
    features, matrix = torch.randn(60, 100), gram.FeatureSums()
    matrix.add([features])
    strengths, directions = torch.linalg.eigh(gram.FeatureSums.whitener([matrix.reduced()]).double())
    known = directions[:, strengths < 0.9999 * strengths[-1]]
    assert known.shape[1] == 6
    assert ((features.double() @ known).norm(dim=1) / features.norm(dim=1)).max() < 0.8


def test_a_wild_row_is_no_direction_by_itself():
    features, matrix = torch.randn(500, 20), gram.FeatureSums()
    features[7] *= 1e6
    matrix.add([features])
    strengths = torch.linalg.eigvalsh(gram.FeatureSums.whitener([matrix.reduced()]))
    assert strengths[-1] / strengths[0] < 2


@functools.cache
def fitted(outputs=1):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = mlp(outputs=outputs).double()
        gapa = gl.fit(model, *loaders(model, 200, 300))
        x, y = noisy(model, 20, seed=3)
        return gapa.update([(x, y + 0.2)])


@pytest.mark.parametrize("outputs", [1, 2])
def test_gradients_of_the_expected_target_and_the_variance_match_finite_differences(outputs):
    gapa, x = fitted(outputs), (1.5 * torch.randn(40, 3).double()).requires_grad_()
    step, prediction = 1e-3 * torch.randn_like(x), gapa.differentiable()(x)
    assert not gapa(x).variance.requires_grad
    for quantity in (lambda p: p.mean + p.bias, lambda p: p.variance, lambda p: p.interval(0.9)[1]):
        torch.testing.assert_close(quantity(prediction), quantity(gapa(x)))
        (gradient,) = torch.autograd.grad(quantity(prediction).sum(), x, retain_graph=True)
        change = (quantity(gapa(x + step)) - quantity(gapa(x - step))).sum(1) / 2
        assert ((gradient * step).sum(1) / change - 1).abs().quantile(0.75) < 0.02
    prediction.variance.sum().backward()
    assert all(parameter.grad is None for parameter in gapa.model.parameters())


def test_botorch_optimises_its_acquisition_on_the_adapter():
    pytest.importorskip("botorch")
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.optim import optimize_acqf

    gapa, x = fitted(), torch.randn(5, 3).double()
    model, prediction = gapa.as_botorch(), gapa(x)
    posterior = model.posterior(x, observation_noise=True)
    torch.testing.assert_close(posterior.mean, prediction.mean + prediction.bias)
    torch.testing.assert_close(posterior.variance, prediction.variance, rtol=0.1, atol=0)
    twice = model.posterior(x[[0, 0]]).rsample(torch.Size([200]))[..., 0]
    assert torch.corrcoef(twice.T)[0, 1] > 0.99
    assert fitted(2).as_botorch().posterior(x.expand(4, 5, 3)).rsample().shape == (1, 4, 5, 2)
    acquisition, bounds = qLogExpectedImprovement(model, 0.5), torch.tensor([[-1.0] * 3, [1.0] * 3]).double()
    _, value = optimize_acqf(acquisition, bounds, 2, 2, 8, {"maxiter": 15})
    assert value > acquisition(2 * torch.rand(50, 2, 3).double() - 1).max()


def test_gradients_of_a_wide_output_are_refused():
    model = mlp(outputs=40, activation=nn.ReLU)
    with pytest.raises(GAPAError, match="at most 32 outputs"):
        gl.fit(model, *loaders(model, 30, 30), noise="gaussian").differentiable()
