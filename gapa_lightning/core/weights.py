"""The weights θ of the variance terms, fitted by likelihood on validation rows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.core.minimise import minimise
from gapa_lightning.core.targets import IGNORED

# Of the Student-t loss. On validation data, 4 to 20 were about as good.
DEGREES = 8
VARIANCE_STEPS = 60
# A logit this far below zero is a mask's.
MASKED = 9999
# Smoothing counts no class as more than this far below the winner, or a masked one would outweigh all rows.
SMOOTHED_GAP = 30
# The prior standard deviation of a class's offset.
OFFSET_PRIOR = 3.0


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


def finite_logits(logits: Tensor) -> Tensor:
    """An infinite logit would give the temperature a gradient of NaN."""
    return logits.clamp(-1e9, 1e9)


def class_nll(logits: Tensor, labels: Tensor, binary: bool) -> Tensor:
    """For `(rows, channels)` logits: `(rows, 1)`, or `(rows, channels)` if binary. Ignored labels give 0."""
    if not binary:
        return F.cross_entropy(logits, labels[:, 0], reduction="none")[:, None]
    losses = F.binary_cross_entropy_with_logits(
        logits, labels.clamp_min(0).to(logits.dtype), reduction="none"
    )
    return losses * (labels != IGNORED)


def fit_temperature_weights(
    terms: Tensor,
    logits: Tensor,
    labels: Tensor,
    offset: Tensor,
    binary: bool,
    shifts: Tensor | None,
    log_counts: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`θ > 0`, `(terms,)`, that minimises the NLL of `logits / √(Σ θ·terms + offset) + shifts`.

    Given `shifts`, one for each class, they are fitted too, and held near those values. `log_counts` is that
    of `ValidationRows`.
    """
    known = labels != IGNORED
    count, inverse = max(1, int(known.sum())), _inverse(terms.flatten(1).mean(1))
    basis = (terms * inverse[:, None, None]).movedim(0, -1)
    # One row's worth of smoothed labels keeps the temperature above zero when every row is right.
    own = logits * (2 * labels - 1) if binary else logits.gather(1, labels.clamp_min(0)) - logits
    gaps = own.clamp(-SMOOTHED_GAP, SMOOTHED_GAP)
    shares = 1 / logits.shape[1] if log_counts is None else log_counts.softmax(1)
    smoothing = (gaps / 2 if binary else (gaps * shares).sum(1, keepdim=True)) * known / (count + 2)
    # A rare class's offset needs longer steps.
    probs = logits.sigmoid() if binary else logits.softmax(1)
    pace = (((probs * (1 - probs) * known).sum(0) + OFFSET_PRIOR**-2) / count).rsqrt()

    def moves(point: Tensor) -> Tensor:
        return point[len(terms) :] * pace

    def loss(point: Tensor) -> Tensor:
        coldness = (basis @ point[: len(terms)].clamp(-20, 20).exp() + offset).rsqrt()
        softened, prior = logits * coldness, logits.new_zeros(())
        if log_counts is not None:
            softened = softened + log_counts
        if shifts is not None:
            softened, prior = (
                softened + shifts + moves(point),
                (moves(point) / OFFSET_PRIOR).square().sum() / 2,
            )
        return ((class_nll(softened, labels, binary) + smoothing * coldness).sum() + prior) / count

    start = basis.new_full((len(terms),), -math.log(len(terms)))
    found = minimise(loss, start if shifts is None else torch.cat([start, 0 * shifts]), steps=50)
    theta = found[: len(terms)].clamp(-20, 20).exp() * inverse
    return theta, None if shifts is None else shifts + moves(found)


def _inverse(sizes: Tensor) -> Tensor:
    """A term that is zero throughout, as behind a dead layer, says nothing and gets no weight."""
    return torch.where(sizes > 1e-30, 1 / sizes, 0)
