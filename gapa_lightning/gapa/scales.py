"""The weights θ of the variance terms, fitted by likelihood on validation rows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.targets import IGNORED

VARIANCE_STEPS = 60


def gaussian_nll(squared_residuals: Tensor, variance: Tensor) -> Tensor:
    return 0.5 * (variance.log() + squared_residuals / variance + math.log(2 * math.pi))


def fit_variance_weights(terms: Tensor, squared_residuals: Tensor, offset: Tensor) -> Tensor:
    """`θ ≥ 0`, `(terms, channels)`, that minimises the Gaussian NLL of the variance `Σ θ·terms + offset`.

    `terms` is `(terms, rows, channels)` and its first is the constant 1. The others are `(rows, channels)`.
    """
    # With unit means the steps are the same in any units.
    sizes, unit = terms.mean(1, keepdim=True).clamp_min(1e-300), squared_residuals.mean(0)
    basis = (terms / sizes).permute(2, 0, 1).contiguous()
    squares, offset = (squared_residuals / unit).T[:, None], (offset / unit).T[:, None]
    weights = basis.new_full((len(basis), 1, len(terms)), 1 / len(terms))
    for _ in range(VARIANCE_STEPS):
        # At the optimum this ratio is 1 for every positive weight, and multiplying keeps weights positive.
        precision = torch.baddbmm(offset, weights, basis).reciprocal_()
        weights *= (squares * precision.square() @ basis.mT) / (precision @ basis.mT).clamp_min(1e-300)
        weights[..., 0].clamp_(min=1e-6)
    return weights[:, 0].T * unit / sizes[:, 0]


def class_nll(logits: Tensor, labels: Tensor, binary: bool, smoothing: float = 0.0) -> Tensor:
    """For `(rows, channels)` logits: `(rows, 1)`, or `(rows, channels)` if binary. Ignored labels give 0."""
    if not binary:
        return F.cross_entropy(logits, labels[:, 0], reduction="none", label_smoothing=smoothing)[:, None]
    smoothed = labels.clamp_min(0).to(logits.dtype) * (1 - smoothing) + smoothing / 2
    return F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none") * (labels != IGNORED)


def fit_temperature_weights(
    terms: Tensor, logits: Tensor, labels: Tensor, offset: Tensor, binary: bool
) -> Tensor:
    """`θ > 0`, `(terms,)`, that minimises the NLL of `logits / √(Σ θ·terms + offset)`."""
    count = int((labels != IGNORED).sum())
    sizes = terms.flatten(1).mean(1).clamp_min(1e-300)
    basis = (terms / sizes[:, None, None]).movedim(0, -1)
    log_weights = basis.new_full((len(terms),), -math.log(len(terms)), requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [log_weights], max_iter=50, tolerance_change=1e-10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        temperature = (basis @ log_weights.clamp(-20, 20).exp() + offset).sqrt()
        # One row's worth of smoothing keeps the temperature above zero when every row is right.
        value = class_nll(logits / temperature, labels, binary, smoothing=1 / (count + 2)).sum() / count
        value.backward()
        return value

    with torch.enable_grad():
        optimiser.step(loss)
    return log_weights.detach().clamp(-20, 20).exp() / sizes
