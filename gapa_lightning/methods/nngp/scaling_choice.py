"""Which way of scaling suits the data, where the user has named none."""

import dataclasses
import math
from typing import Literal

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.kernel import NNGPKernel
from gapa_lightning.methods.nngp.scaling import Scalers
from gapa_lightning.methods.nngp.scoring import Problem, score_of
from gapa_lightning.methods.nngp.selection import affordable

# An image has two axes of at least this length.
IMAGE_SIDE = 8
# Two ways are compared on this many rows. One is clearly better where its squared error is under this share
# of the other's, and lower by this many standard errors.
ROWS, SHARE, STANDARD_ERRORS = 500, 0.85, 2
# A variance of this many times the squared error.
TOO_WIDE = 20


def automatic(kernel: NetworkKernel, x: Tensor, y: Tensor) -> Literal["rows", "columns"]:
    """Scaling a row by itself loses its level. A window of several series can have an image's shape too."""
    if not kernel.for_images and sum(size >= IMAGE_SIDE for size in x.shape[1:]) < 2:
        return "columns"
    x, y = _sample(x, y, ROWS)
    return "columns" if _is_clearly_better("columns", "rows", NNGPKernel(), x, y) else "rows"


def if_needed(kernel: NetworkKernel, x: Tensor, y: Tensor) -> Literal["rows", "columns", "none"]:
    """A kernel or a noise variance that is given may be meant for the data's own units."""
    mode = automatic(kernel, x, y)
    x, y = _sample(x, y, affordable(kernel, ROWS))
    return mode if _is_clearly_better(mode, "none", kernel, x, y) else "none"


def with_noise_in_units(scalers: Scalers, noise: float) -> tuple[Scalers, float]:
    """For a noise variance in the targets' own units, which outputs can share only if they scale alike."""
    variance = float(scalers.target_scale.square().mean())
    scale = torch.full_like(scalers.target_scale, math.sqrt(variance))
    return dataclasses.replace(scalers, target_scale=scale), noise / variance


def _sample(x: Tensor, y: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Classes become float targets, since a sample may lack some."""
    chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:rows]
    x, y = x[chosen], y[chosen]
    return x, y if y.is_floating_point() else (y.reshape(len(y), -1)[:, :1] == y.unique()).double()


def _is_clearly_better(
    mode: Literal["rows", "columns"],
    usual: Literal["rows", "none"],
    kernel: NetworkKernel,
    x: Tensor,
    y: Tensor,
) -> bool:
    def errors(scalers: Scalers) -> Tensor:
        """Of each row, when it is left out. Error bars that are far too wide count as errors."""
        score = score_of(kernel, {}, Problem(scalers.pair(x, y), None, False, None))
        squares = score.residuals.square().clamp_min(score.variance / TOO_WIDE)
        return (squares * (scalers.target_scale / tried.target_scale).square()).mean(1)

    tried = Scalers.measure(x, y, mode)
    try:
        own = errors(tried)
    except GAPAError:
        # The kernel overflows or collapses. If it does so either way, the fit itself says so.
        return False
    try:
        other = errors(Scalers.measure(x, y, usual))
    except GAPAError:
        return True
    gain = other - own
    beyond_chance = gain.mean() > STANDARD_ERRORS * gain.std() / math.sqrt(len(gain))
    return bool(beyond_chance and own.mean() < SHARE * other.mean())
