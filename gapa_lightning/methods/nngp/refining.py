"""Refining a table's hyperparameters on many rows, through a few inducing points.

The exact search sees a thousand rows. On noisy data they cannot show which columns matter.
"""

import dataclasses
import math
from functools import partial

import torch
from torch import Tensor

from gapa_lightning.methods.nngp.activations import CLOSED_FORMS
from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.centres import centres
from gapa_lightning.methods.nngp.kernel import NNGPKernel
from gapa_lightning.methods.nngp.relevance import Relevance, descend
from gapa_lightning.methods.nngp.selection import NOISE_ROWS, Choice

POINTS, STEPS = 96, 20
# Rows times layers. A gradient holds about a dozen values for each of these and each point.
WORK = 40_000
# A weight's gradient vanishes with it, so each starts from at least this share of the largest.
LEAST_WEIGHT = 0.05
# On the diagonal of the points' kernel and on the noise, as a share of the prior variance.
JITTER = 1e-8


def can_refine(kernel: NetworkKernel, choice: Choice, rows: int) -> bool:
    """Other kernels' gradients cost too much, and fewer rows were all seen already."""
    is_cheap = kernel.name == NNGPKernel.name and kernel.activation.name in CLOSED_FORMS and not kernel.table
    return is_cheap and choice.weights is not None and rows > NOISE_ROWS


def refined(
    kernel: NetworkKernel, choice: Choice, x: Tensor, y: Tensor, points: int, noise: float | None
) -> Choice:
    """New weights and variances for a fit with so many `points`.

    Args:
        x: Standardised inputs in random order, without the weights.
        noise: The noise variance, if it is given.
    """
    assert choice.weights is not None
    network = kernel.network(**choice.values)
    x, y = (part[: WORK // max(2, network.depth)] for part in (x, y))
    weights = choice.weights.clamp_min(LEAST_WEIGHT * choice.weights.max())
    variances = x.new_tensor([network.weight_variance, network.bias_variance, choice.noise])
    z = centres(x.cpu(), (x * weights).cpu(), min(POINTS, points)).to(x.device)
    loss = partial(_loss_with_gradient, kernel, choice.values, noise, len(z) / points)
    start = Relevance.at(network.depth, weights, variances)
    weights, weight, bias, _ = descend(loss, start, (x, y, z), STEPS).values()
    values = {"weight_variance": float(weight), "bias_variance": float(bias)}
    return dataclasses.replace(choice, values=choice.values | values, weights=weights)


def _loss_with_gradient(
    kernel: NetworkKernel,
    values: dict[str, object],
    given: float | None,
    share: float,
    point: Relevance,
    x: Tensor,
    y: Tensor,
    z: Tensor,
) -> float:
    """Minus Titsias's bound. The fit has more points than `z`, and misses only a `share` of what they do."""
    weights, weight, bias, chosen = point.values()
    own = {"weight_variance": weight, "bias_variance": bias}
    network, x, z = kernel.network(**values | own), x * weights, z * weights
    prior, identity = network.diagonal(x.square().mean(1)).value.mean(), torch.eye(len(z)).to(z)
    noise = JITTER * prior + (chosen if given is None else given)
    factor, failed = torch.linalg.cholesky_ex(kernel.evaluate(network, z, z) + JITTER * prior * identity)
    if failed:
        return math.inf
    features = torch.linalg.solve_triangular(factor, kernel.evaluate(network, z, x), upper=False)
    products = features @ features.T
    inner = torch.linalg.cholesky(products / noise + identity)
    fitted = torch.linalg.solve_triangular(inner, features @ y / noise, upper=False)
    missed = share * (len(x) * prior - products.diagonal().sum()) / noise
    determinant = len(x) * noise.log() + 2 * inner.diagonal().log().sum()
    loss = (y.square().sum() / noise - fitted.square().sum() + y.shape[1] * (determinant + missed)) / 2
    loss.backward()
    return float(loss.detach())
