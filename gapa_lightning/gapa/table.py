"""Neuron variances by linear interpolation, so that their cost does not depend on the inducing points."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gapa_lightning.gapa.neurons import NeuronGPs

# Each neuron gets the knots that its curvature needs for this relative error, found from a coarse trial.
TOLERANCE = 5e-4
TRIAL_DENSITY, MAX_DENSITY = 6, 128
# This many lengthscales from every inducing point, the variance is the prior's to float32 rounding.
MARGIN = 5
# A neuron whose outliers stretch it over more lengthscales than this is computed directly.
MAX_SPAN = 512
VALUES_AT_ONCE = 2**14


class VarianceTable:
    """`table(h)` is `v(h)`, for `h` of shape `(..., neurons)`."""

    def __init__(self, gps: NeuronGPs) -> None:
        span = (gps.inducing[:, -1] - gps.inducing[:, 0]) / gps.lengthscale + 2 * MARGIN
        self.direct = (span > MAX_SPAN).nonzero()[:, 0]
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
        self.values, self.rises = values.float(), values.diff(append=values[-1:]).float()
        self.offset, self.last = offset.int(), (knots - 1).float()
        # The start is rounded to float32, so it is subtracted first and its rounding error added back.
        start, scale = _start(gps), density / gps.lengthscale
        self.start, self.scale = start.float(), scale.float()
        self.correction = ((self.start.double() - start) * scale).float()

    def __call__(self, h: Tensor) -> Tensor:
        place = torch.addcmul(self.correction, h - self.start, self.scale).clamp_min_(0).clamp_max_(self.last)
        # NaN must reach the result but not the index.
        index = place.nan_to_num(0).int().add_(self.offset).reshape(-1)
        values = self.values.index_select(0, index).view(h.shape).to(h.dtype)
        variance = values.addcmul_(self.rises.index_select(0, index).view(h.shape), place.frac_())
        if self.direct.numel():
            points = h[..., self.direct]
            exact = self.direct_gps.variance(points.flatten(0, -2).T.double())
            variance[..., self.direct] = exact.T.reshape(points.shape).to(h.dtype)
        return variance


def _start(gps: NeuronGPs) -> Tensor:
    return gps.inducing[:, 0] - MARGIN * gps.lengthscale


def _knots_per_lengthscale(gps: NeuronGPs, span: Tensor) -> Tensor:
    """Interpolation errs by an eighth of the second difference, which falls with the square of the step."""
    density = torch.full_like(span, TRIAL_DENSITY)
    # Where a variance dips towards zero, the other neurons and θ₂ hide a small absolute error.
    slack = 0.1 * gps.variance(gps.inducing).median(1, keepdim=True).values
    error = torch.empty_like(span)
    for neurons, variance in _on_grid(gps, (span * density).ceil().long() + 1, density):
        error[neurons] = (variance.diff(2).abs() / 8 / (variance[:, 1:-1] + slack[neurons])).amax(1)
    return (
        (TRIAL_DENSITY * (error / TOLERANCE).sqrt()).nan_to_num(MAX_DENSITY).clamp(TRIAL_DENSITY, MAX_DENSITY)
    )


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
