"""The weights θ of the variance terms, fitted by likelihood on validation rows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.calibration.minimise import minimise
from gapa_lightning.calibration.noise import NoiseLaw
from gapa_lightning.loading.targets import IGNORED

# Of the Student-t loss. On validation data, 4 to 20 were about as good.
DEGREES = 8
VARIANCE_STEPS = 60
REFITTED_VALUES = 2**14


def gaussian_nll(squared_residuals: Tensor, variance: Tensor) -> Tensor:
    return 0.5 * (variance.log() + squared_residuals / variance + math.log(2 * math.pi))


def student_nll(squared_residuals: Tensor, squared_scale: Tensor) -> Tensor:
    """Up to a constant. One wild residual cannot outweigh a batch, as it does in the Gaussian NLL."""
    return 0.5 * (squared_scale.log() + (DEGREES + 1) * (squared_residuals / squared_scale / DEGREES).log1p())


def fit_variance_weights(
    terms: Tensor, squared_residuals: Tensor, offset: Tensor, robust: bool = False
) -> Tensor:
    """`θ ≥ 0`, `(terms, channels)`, that minimises the Gaussian NLL of the variance `Σ θ·terms + offset`.

    `terms` is `(terms, rows, channels)` and its first is the constant 1. The others are `(rows, channels)`.
    A residual of NaN counts for nothing. With `robust` it minimises `student_nll`.
    """
    # With unit means the steps are the same in any units.
    inverse, unit = _inverse(terms.mean(1)), squared_residuals.nanmean(0)
    basis = (terms * inverse[:, None]).permute(2, 0, 1).contiguous()
    squares, offset = (squared_residuals / unit).T[:, None], (offset / unit).T[:, None]
    known, squares = ~squares.isnan(), squares.nan_to_num(0)
    weights = basis.new_full((len(basis), 1, len(terms)), 1 / len(terms))
    for _ in range(VARIANCE_STEPS):
        # At the optimum this ratio is 1 for every positive weight, and multiplying keeps weights positive.
        precision = torch.baddbmm(offset, weights, basis).reciprocal_().mul_(known)
        ratios = squares * precision
        if robust:
            ratios = ratios * (DEGREES + 1) / (DEGREES + ratios)
        weights *= (ratios * precision @ basis.mT) / (precision @ basis.mT).clamp_min(1e-300)
        weights[..., 0].clamp_(min=1e-6)
    return weights[:, 0].T * unit * inverse


def refit_variance_weights(
    weights: Tensor, terms: Tensor, residuals: Tensor, offset: Tensor, law: NoiseLaw
) -> Tensor:
    """`θ` again, by the NLL under `law`, starting from `weights`. The rows are in random order."""
    rows = max(256, REFITTED_VALUES // residuals.shape[1])
    sizes = terms.mean(1)
    unit = (weights * sizes).sum(0)
    basis = terms[:, :rows] * _inverse(sizes)[:, None]
    residuals, offset = residuals[:rows] / unit.sqrt(), offset[:rows] / unit
    known, residuals = ~residuals.isnan(), residuals.nan_to_num(0)

    def loss(log_shares: Tensor) -> Tensor:
        variance = (log_shares.clamp(-14, 14).exp()[:, None] * basis).sum(0) + offset
        return ((variance.log() / 2 - law.log_prob(residuals * variance.rsqrt())) * known).mean(0).sum()

    # A share that starts at zero would get no gradient.
    start = (weights * sizes / unit + 0.02).log()
    return minimise(loss, start, steps=25).clamp(-14, 14).exp() * unit * _inverse(sizes)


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
    inverse = _inverse(terms.flatten(1).mean(1))
    basis = (terms * inverse[:, None, None]).movedim(0, -1)

    def loss(log_weights: Tensor) -> Tensor:
        temperature = (basis @ log_weights.clamp(-20, 20).exp() + offset).sqrt()
        # One row's worth of smoothing keeps the temperature above zero when every row is right.
        return class_nll(logits / temperature, labels, binary, smoothing=1 / (count + 2)).sum() / count

    start = basis.new_full((len(terms),), -math.log(len(terms)))
    return minimise(loss, start, steps=50).clamp(-20, 20).exp() * inverse


def _inverse(sizes: Tensor) -> Tensor:
    """A term that is zero throughout, as behind a dead layer, says nothing and gets no weight."""
    return torch.where(sizes > 1e-30, 1 / sizes, 0)
