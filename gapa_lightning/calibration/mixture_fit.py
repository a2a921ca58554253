"""Fitting a Gaussian mixture with mean 0 to standardised residuals."""

import math

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gapa_lightning.calibration.minimise import minimise

MAX_COMPONENTS = 5
VARIANCE_PENALTY = 0.1
BINS = 256
LOG_2PI = math.log(2 * math.pi)


@torch.inference_mode(False)
def fit_mixture(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit zero-mean mixtures to `z` of shape `(rows, *outputs)`, with as many components as BIC allows.

    Returns the weights, means and variances, each `(*outputs, components)`.
    """
    rows, outputs = len(z), z.shape[1:]
    if z.isnan().any():
        # Each output has rows of its own. Components of weight 0 fill up the smaller mixtures.
        columns = [fit_mixture(column[~column.isnan()]) for column in z.reshape(rows, -1).T]
        parts = zip(zip(*columns, strict=True), (0.0, 0.0, 1.0), strict=True)
        weights, means, variances = (
            pad_sequence(list(part), True, fill).view(*outputs, -1) for part, fill in parts
        )
        return weights, means, variances
    bins = _binned(z.detach().double().reshape(rows, -1).T.clone())
    best = z.new_zeros((3, len(bins[0]), MAX_COMPONENTS), dtype=torch.float64)
    best[2] = 1
    best_bic = best.new_full((len(bins[0]),), math.inf)
    for components in range(1, MAX_COMPONENTS + 1):
        # Nested components suit heavy tails. Where they stall, components side by side find several modes.
        for side_by_side in (False, True):
            mixture, log_likelihood = _fit_components(*bins, components, side_by_side)
            bic = (3 * components - 2) * math.log(rows) - 2 * log_likelihood
            if (better := bic < best_bic).any():
                break
        else:
            break
        best[:, better, :components] = mixture[:, better]
        best_bic = torch.where(better, bic, best_bic)
    weights, means, variances = best[..., best[0].any(0)].reshape(3, *outputs, -1)
    return weights, means, variances


def _binned(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Means, variances and counts of runs of sorted values, so that the fit's cost ignores the rows.

    The runs shrink to single values in the tails.
    """
    rows = z.shape[1]
    levels = (torch.arange(rows, device=z.device, dtype=z.dtype) + 0.5) / rows
    _, index, counts = (torch.special.ndtri(levels) * BINS / 9).floor().unique(False, True, True)
    ordered = z.sort(1).values
    zeros = z.new_zeros(len(z), len(counts))
    means = zeros.index_add(1, index, ordered) / counts
    variances = zeros.index_add(1, index, (ordered - means[:, index]).square()) / counts
    return means, variances, counts.to(z.dtype)


def _fit_components(
    z: Tensor, spread: Tensor, counts: Tensor, components: int, side_by_side: bool
) -> tuple[Tensor, Tensor]:
    """Weights, means and variances `(3, outputs, components)` for binned values, and the log likelihood."""
    share = counts / counts.sum()
    second_moment = ((z.square() + spread) @ share).clamp_min(1e-12)[:, None]
    quartiles = z[:, torch.searchsorted(share.cumsum(0), share.new_tensor([0.25, 0.75]))]
    width = quartiles.diff().maximum(1e-2 * second_moment.sqrt())

    def mixture(free: Tensor) -> Tensor:
        weights, scales = free[0].softmax(1), width * free[2].clamp(-20, 20).exp()
        means = free[1] * scales
        # The floor stops a component from collapsing onto repeated values.
        variances = scales.square() + (0.1 * width).square()
        return torch.stack([weights, means - (weights * means).sum(1, keepdim=True), variances])

    def log_likelihood(fitted: Tensor) -> Tensor:
        weights, means, variances = fitted[..., None]
        squares = ((z[:, None] - means).square() + spread[:, None]) / variances
        return ((weights + 1e-300).log() - 0.5 * (variances.log() + LOG_2PI + squares)).logsumexp(1) @ counts

    def loss(free: Tensor) -> Tensor:
        weights, means, variances = fitted = mixture(free)
        # Biased residuals would otherwise be fitted by a far, faint component that only cancels the bias,
        # and `variance` would mean nothing.
        variance = (weights * (variances + means.square())).sum(1, keepdim=True)
        excess = (variance / second_moment).log().square().sum()
        return VARIANCE_PENALTY * excess - log_likelihood(fitted).sum() / counts.sum()

    if components == 1:
        fitted = torch.stack([torch.ones_like(width), torch.zeros_like(width), second_moment])
    else:
        start = z.new_zeros(3, len(z), components)
        start[2] = torch.linspace(-1, 1, components)
        if side_by_side:
            start[1, :, :-1], start[2, :, :-1] = torch.linspace(-1.5, 1.5, components - 1), -1
        fitted = mixture(minimise(loss, start, steps=150))
    return fitted, log_likelihood(fitted)
