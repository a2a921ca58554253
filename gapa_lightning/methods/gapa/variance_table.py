"""Neuron variances by linear interpolation, so that their cost does not depend on the inducing points."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gapa_lightning.methods.gapa.neurons import NeuronGPs

# Each neuron gets the knots that its curvature needs for this relative error, found from a coarse trial.
TOLERANCE = 5e-4
TRIAL_DENSITY, MAX_DENSITY = 6, 128
# A neuron whose outliers stretch it over more lengthscales than this is computed directly.
MAX_SPAN = 512
VALUES_AT_ONCE = 2**14


class VarianceTable:
    """`table(h)` is `v(h)`, for `h` of shape `(..., neurons)`."""

    def __init__(self, gps: NeuronGPs) -> None:
        span = (gps.inducing[:, -1] - gps.inducing[:, 0]) / gps.lengthscale + 2 * gps.reach
        # Far from zero, rounding the start could move a narrow table off its neuron.
        margin = (gps.inducing[:, 0] - _start(gps)) / gps.lengthscale
        self.direct = ((span > MAX_SPAN) | ((margin - gps.reach).abs() > 0.1)).nonzero()[:, 0]
        self.direct_gps = gps.select(self.direct)
        span[self.direct] = 1
        density = _knots_per_lengthscale(gps, span)
        knots = (span * density).ceil().long() + 1
        offset = knots.cumsum(0) - knots
        values = gps.signal.new_empty(int(knots.sum()))
        for neurons, variance in _on_grid(gps, knots, density):
            index = torch.arange(variance.shape[1], device=knots.device)
            inside = index < knots[neurons, None]
            values[(offset[neurons, None] + index)[inside]] = variance[inside]
        values[offset] = values[offset + knots - 1] = gps.signal
        # Both ends of a step come from one array, so that the second lookup finds them in cache.
        values = torch.cat([values, values[-1:]]).float()
        self.below, self.above = values[:-1], values[1:]
        self.offset, self.last = offset.int(), (knots - 1).float()
        self.start, self.scale = _start(gps).float(), (density / gps.lengthscale).float()
        self.first = torch.zeros_like(self.last)

    def __call__(self, h: Tensor) -> Tensor:
        place = (h - self.start).mul_(self.scale).clamp_(self.first, self.last)
        # NaN must reach the result, but it turns into any integer.
        index = place.int().add_(self.offset).clamp_(0, self.below.shape[0] - 1).reshape(-1)
        below, above = self.below.index_select(0, index), self.above.index_select(0, index)
        variance = below.lerp_(above, place.frac_().reshape(-1).float()).view(h.shape).to(h.dtype)
        if self.direct.numel():
            points = h[..., self.direct]
            exact = self.direct_gps.variance(points.flatten(0, -2).T.double())
            variance[..., self.direct] = exact.T.reshape(points.shape).to(h.dtype)
        return variance


def _start(gps: NeuronGPs) -> Tensor:
    """The first knot. It is a float32 number, so that subtracting it adds no error."""
    return (gps.inducing[:, 0] - gps.reach * gps.lengthscale).float().double()


def _knots_per_lengthscale(gps: NeuronGPs, span: Tensor) -> Tensor:
    """Interpolation errs by an eighth of the second difference, which falls with the square of the step."""
    density = torch.full_like(span, TRIAL_DENSITY)
    # Where a variance dips towards zero, the other neurons and θ₂ hide a small absolute error.
    # This is the median, which CUDA has no deterministic kernel for.
    slack = 0.1 * gps.variance(gps.inducing).sort(1).values[:, (gps.inducing.shape[1] - 1) // 2, None]
    error = torch.empty_like(span)
    for neurons, variance in _on_grid(gps, (span * density).ceil().long() + 1, density):
        error[neurons] = (variance.diff(2).abs() / 8 / (variance[:, 1:-1] + slack[neurons])).amax(1)
    needed = TRIAL_DENSITY * (error / TOLERANCE).sqrt()
    return needed.nan_to_num(MAX_DENSITY).clamp(TRIAL_DENSITY, MAX_DENSITY)


def _on_grid(gps: NeuronGPs, knots: Tensor, density: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Groups of neurons with similar numbers of knots, small enough to stay in cache, and their variances."""
    ordered, order = knots.sort(descending=True)
    sizes, first = ordered.tolist(), 0
    while first < len(sizes):
        neurons = order[first : first + max(1, VALUES_AT_ONCE // sizes[first])]
        group, index = gps.select(neurons), torch.arange(sizes[first], device=knots.device)
        step = group.lengthscale / density[neurons]
        yield neurons, group.variance(_start(group)[:, None] + step[:, None] * index)
        first += len(neurons)
