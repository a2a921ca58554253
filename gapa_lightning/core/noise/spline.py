"""A flexible distribution whose quantiles, density and moments all have closed forms.

A standard normal score `u` is sent through an increasing curve `T`. The slope of `T` is given at fixed knots,
is linear between them and constant outside. `T` is shifted to have mean zero, so it is linear in its slopes,
and every integral over it is a product of the slopes with a table. Equal slopes give a Gaussian.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from gapa_lightning.compat.torch import exact_matmul
from gapa_lightning.core.noise.law import GAUSSIAN, Distribution

KNOTS, REACH = 17, 4.0
STEP, MIDDLE = 2 * REACH / (KNOTS - 1), KNOTS // 2
# The tables run over these scores, beyond which no probability is left in float64.
GRID_REACH, GRID_STEP = 9.0, 1 / 256
# The moments of a bounded law are corrected on every such point of the grid.
COARSE = 32


@dataclass(frozen=True)
class Tables:
    knots: Tensor
    # The mean of each knot's share of the curve, and the covariance of those shares.
    centre: Tensor
    covariance: Tensor
    # The curve at the knots, `(KNOTS, KNOTS)`, for each unit slope.
    at_knots: Tensor
    # The Fisher information that one Gaussian residual holds on the log slopes.
    information: Tensor
    # `∫ Φ² dT` up to each point of the grid, `(points, KNOTS)`.
    squared_cdf: Tensor
    # A quadrature rule: the curve `(KNOTS, nodes)` and the nodes' probabilities.
    at_nodes: Tensor
    probabilities: Tensor


def _shares(score: Tensor, knots: Tensor) -> Tensor:
    """`(*score, KNOTS)`: the curve of a slope of 1 at one knot and 0 at the others, up to a constant."""
    place = (score[..., None] - knots) / STEP
    near = place.clamp(-1, 1)
    outside = (knots.abs() == REACH) & (place * knots > 0)
    return STEP * torch.where(outside, place, near - near * near.abs() / 2)


@functools.cache
@torch.inference_mode(False)
def tables(dtype: torch.dtype = torch.float64, device: torch.device | str = "cpu") -> Tables:
    knots = torch.linspace(-REACH, REACH, KNOTS, dtype=torch.float64, device="cpu")
    grid = torch.arange(-GRID_REACH, GRID_REACH + GRID_STEP / 2, GRID_STEP, dtype=torch.float64, device="cpu")
    weights, shares = (-grid.square() / 2).softmax(0), _shares(grid, knots)
    centre = weights @ shares
    shares = shares - centre
    slopes = (1 - (grid.clamp(-REACH, REACH)[:, None] - knots).abs() / STEP).clamp_min(0)
    gradients = slopes - grid[:, None] * shares
    pieces = shares.diff(dim=0) * torch.special.ndtr(grid[1:] - GRID_STEP / 2).square()[:, None]
    nodes = (grid.abs() <= 6).nonzero()[::COARSE, 0]
    values = (
        knots,
        centre,
        shares.T * weights @ shares,
        (_shares(knots, knots) - centre).T,
        gradients.T * weights @ gradients,
        torch.cat([0 * pieces[:1], pieces.cumsum(0)]),
        shares[nodes].T,
        weights[nodes] / weights[nodes].sum(),
    )
    return Tables(*(value.to(device, dtype).contiguous() for value in values))


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _ends(score: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    table = tables()
    return (_shares(table.knots.new_tensor([-score, score]), table.knots) - table.centre).T.to(device, dtype)


def variance_of(slopes: Tensor) -> Tensor:
    return (exact_matmul(slopes, tables(slopes.dtype, slopes.device).covariance) * slopes).sum(-1)


def invert(slopes: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """The score at which the curve reaches `z`, and its slope there. `slopes` is `(..., KNOTS)`."""
    values = exact_matmul(slopes, tables(slopes.dtype, slopes.device).at_knots)
    piece = (values[..., 1:-1] < z.to(values.dtype)[..., None]).sum(-1)
    first = torch.arange(0, slopes.numel(), KNOTS, device=z.device).view(slopes.shape[:-1])
    index = first + piece
    left, right, start = (
        part.to(z.dtype) for part in (slopes.take(index), slopes.take(index + 1), values.take(index))
    )
    length, rise = STEP * (left + right) / 2, z - start
    share = (rise / length).clamp(0, 1)
    slope = torch.lerp(left.square(), right.square(), share).sqrt()
    inside = share * length
    return piece * STEP - REACH + 2 * inside / (left + slope) + (rise - inside) / slope, slope


def log_likelihood(slopes: Tensor, z: Tensor, censored: Tensor | None) -> Tensor:
    """The log density of `z` or, where it is `censored` at a bound, the log probability beyond it."""
    score, slope = invert(slopes, z)
    density = GAUSSIAN.log_prob(score) - slope.log()
    if censored is None:
        return density
    return torch.where(censored == 0, density, torch.special.log_ndtr(-censored * score))


@dataclass(frozen=True)
class Spline(Distribution):
    """`shift + T(u)`, with `slopes` of shape `(*shift, KNOTS)`."""

    slopes: Tensor
    shift: Tensor

    def log_prob(self, z: Tensor) -> Tensor:
        return log_likelihood(self.slopes, z - self.shift, None)

    def score(self, z: Tensor) -> Tensor:
        return invert(self.slopes, z - self.shift)[0]

    def at(self, score: Tensor) -> Tensor:
        table = tables(self.slopes.dtype, self.slopes.device)
        shares = _shares(score.to(self.slopes), table.knots) - table.centre
        return self.shift + (self.slopes * shares).sum(-1)

    def central(self, score: float) -> tuple[Tensor, Tensor]:
        ends = exact_matmul(self.slopes, _ends(score, self.slopes.dtype, self.slopes.device))
        lower, upper = ends.unbind(-1)
        return self.shift + lower, self.shift + upper

    def crps(self, z: Tensor) -> Tensor:
        return self.squared_tail(z, -1) + self.squared_tail(z, 1)

    def squared_tail(self, z: Tensor, side: int) -> Tensor:
        """The integral of the squared probability of a tail, over all values beyond `z` on that side."""
        slopes, score = self.slopes.flip(-1) if side > 0 else self.slopes, -side * self.score(z)
        table = tables(slopes.dtype, slopes.device).squared_cdf
        place = ((score + GRID_REACH) / GRID_STEP).clamp(0, len(table) - 1.001)
        index = place.nan_to_num(0).long()
        below, above = ((table[index + step] * slopes).sum(-1).to(place.dtype) for step in (0, 1))
        return below.lerp(above, place - index) + (score - GRID_REACH).clamp_min(0) * slopes[..., -1]

    def moments_within(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance once values are clamped to these ends. The slopes must give variance 1."""
        table = tables(self.slopes.dtype, self.slopes.device)
        values = exact_matmul(self.slopes, table.at_nodes)
        low, high = low - self.shift, high - self.shift
        # Measured from the clamped centre, a law that lies wholly beyond a bound loses no digits.
        origin = torch.zeros_like(low).clamp(low, high)
        clamped = values.clamp(low[..., None], high[..., None]) - origin[..., None]
        mean, square, plain_mean, plain_square = (
            (part * table.probabilities).sum(-1)
            for part in (clamped, clamped.square(), values, values.square())
        )
        # The same rule on the unclamped law cancels its error, so far from the ends nothing changes.
        variance = (square - mean.square()) / (plain_square - plain_mean.square())
        return self.shift + origin + mean - plain_mean * variance, variance
