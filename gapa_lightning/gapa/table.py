"""Neuron variances by linear interpolation, so that their cost does not depend on the inducing points."""

import torch
from torch import Tensor

from gapa_lightning.gapa.neurons import NeuronGPs

KNOTS_PER_LENGTHSCALE = 32
# This many lengthscales from every inducing point, the variance is the prior's to float32 rounding.
MARGIN = 6
# A neuron whose outliers would need more knots is computed directly.
MAX_KNOTS = 2**14
VALUES_AT_ONCE = 2**14


class VarianceTable:
    """`table(h)` is `v(h)`, for `h` of shape `(..., neurons)`. Each neuron has as many knots as it needs."""

    def __init__(self, gps: NeuronGPs) -> None:
        step = gps.lengthscale / KNOTS_PER_LENGTHSCALE
        start = gps.inducing[:, 0] - MARGIN * gps.lengthscale
        knots = ((gps.inducing[:, -1] - gps.inducing[:, 0]) / step).ceil().long()
        knots += 2 * MARGIN * KNOTS_PER_LENGTHSCALE + 1
        self.direct = (knots > MAX_KNOTS).nonzero()[:, 0]
        self.direct_gps = gps.select(self.direct)
        knots[self.direct] = 2
        offset = knots.cumsum(0) - knots
        values = gps.signal.new_empty(int(knots.sum()))
        for neurons in _similar_groups(knots):
            index = torch.arange(int(knots[neurons].max()), device=knots.device)
            inside = index < knots[neurons, None]
            variance = gps.select(neurons).variance(start[neurons, None] + step[neurons, None] * index)
            values[(offset[neurons, None] + index)[inside]] = variance[inside]
        values[offset] = values[offset + knots - 1] = gps.signal
        self.values, self.rises = values.float(), values.diff(append=values[-1:]).float()
        self.offset, self.last = offset.int(), (knots - 1).float()
        # The start is rounded to float32, so it is subtracted first and its rounding error added back.
        self.start, self.density = start.float(), step.reciprocal().float()
        self.correction = ((self.start.double() - start) / step).float()

    def __call__(self, h: Tensor) -> Tensor:
        place = (
            torch.addcmul(self.correction, h - self.start, self.density).clamp_min_(0).clamp_max_(self.last)
        )
        # NaN must reach the result but not the index.
        index = place.nan_to_num(0).int().add_(self.offset).reshape(-1)
        values = self.values.index_select(0, index).view(h.shape).to(h.dtype)
        variance = values.addcmul_(self.rises.index_select(0, index).view(h.shape), place.frac_())
        if len(self.direct):
            points = h[..., self.direct]
            exact = self.direct_gps.variance(points.reshape(-1, len(self.direct)).T.double())
            variance[..., self.direct] = exact.T.reshape(points.shape).to(h.dtype)
        return variance


def _similar_groups(knots: Tensor) -> list[Tensor]:
    """Neurons with similar numbers of knots, in groups small enough to stay in cache."""
    ordered, order = knots.sort(descending=True)
    sizes, groups, first = ordered.tolist(), [], 0
    while first < len(sizes):
        groups.append(order[first : first + max(1, VALUES_AT_ONCE // sizes[first])])
        first += len(groups[-1])
    return groups
