"""A regression's prediction in other units."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from gapa_lightning.core.prediction.base import Prediction, _padded_cat
from gapa_lightning.core.prediction.maps import Curves, UserFunction
from gapa_lightning.core.prediction.regression import RegressionPrediction
from gapa_lightning.errors import GAPAError

NORMAL = statistics.NormalDist()
# Expectations are sums over normal scores with this step, out to `LAST_SCORE`.
SCORE_STEP, LAST_SCORE = 0.125, 7.0
# Validation rows say little of a law beyond this score, and an exponential would blow its guess up.
TRUSTED_SCORE = 3.0
# In standard deviations: values this close are one point.
POINT = 1e-4
HALVINGS = 48


class MappedPrediction(RegressionPrediction):
    """What `map` returns. It asks `base` every question, in that one's units.

    Args:
        entries: `(batch, *shape, axes)`. Where only some of an example's entries are kept, or their shape
            changes, each one's coordinates in that example of `base`.
    """

    def __init__(
        self,
        base: RegressionPrediction,
        function: UserFunction | Curves,
        mean: Tensor,
        entries: Tensor | None = None,
    ) -> None:
        self._inner, self._function, self._entries = base, function, entries
        shared = {name: getattr(base, name) for name in ("_novelty", "_distance", "_constant", "_positional")}
        vars(self).update(
            shared, mean=mean, _axes=max(1, mean.ndim), _entities=base._entities, _source=base._source
        )
        if entries is None:
            vars(self).update(_position_novelty=base._position_novelty, _step=base._step)

    @classmethod
    def _of(cls, base: RegressionPrediction, function: Callable[[Tensor], Any]) -> Self:
        own = UserFunction(function, base.mean.detach())
        mapped = cls(base, own, own(base.mean))
        if not mapped._is_increasing:
            raise GAPAError(
                "map needs a function that is defined and increasing wherever the targets are likely, and "
                "this one is not. For any other, apply it to draws from sample()."
            )
        return mapped

    @property
    def _is_increasing(self) -> bool:
        """Between the 0.1% and the 99.9% quantile. It may be flat in places, as a clamp is."""
        low, high = (self._kept(self._inner.quantile(q)).double() for q in (0.001, 0.999))
        values = torch.stack([self._function(low.lerp(high, step / 16)) for step in range(17)])
        known = ~(low + high).isnan()
        rises = values.diff(dim=0)[:, known]
        rounding = 4 * torch.finfo(torch.float32).eps * values[1:, known].abs()
        return bool((rises >= -rounding).all() and ((rises > 0).any() or not (high > low).any()))

    # Between the two sets of entries, and the two units.

    @cached_property
    def _index(self) -> tuple[Any, ...]:
        assert self._entries is not None
        rows = torch.arange(len(self.mean), device=self.mean.device).view(-1, *[1] * (self.mean.ndim - 1))
        return rows.expand_as(self.mean), *self._entries.nan_to_num(0).long().unbind(-1)

    def _kept(self, values: Tensor) -> Tensor:
        """Values for the base's entries, as ours."""
        return values if self._entries is None else values[(..., *self._index)]

    def _spread(self, values: Tensor) -> Tensor:
        """Values for our entries, as the base's. The others get NaN."""
        if self._entries is None:
            return values
        blank = torch.full_like(self._inner.mean, math.nan, dtype=values.dtype)
        real = ~self.mean.isnan()
        return blank.index_put(tuple(part[real] for part in self._index), values.expand_as(real)[real])

    def _through(self, values: Tensor) -> Tensor:
        return self._function(self._kept(values))

    @cached_property
    def _base_scale(self) -> tuple[Tensor, Tensor]:
        return self._kept(self._inner.mean).double(), self._kept(self._inner.std).double()

    @cached_property
    def _base_ends(self) -> list[Tensor]:
        return [self._kept(self._inner.quantile(q)).double() for q in (0.0, 1.0)]

    @property
    def _slope(self) -> Tensor | None:
        return self._function.slope if isinstance(self._function, Curves) else None

    def _preimage(self, y: Tensor | float) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value of the base that the function takes to `y`, by bisection."""
        y, (centre, scale), found = self._like_mean(y).expand_as(self.mean), self._base_scale, []
        for is_below in (torch.lt, torch.le):
            place = torch.zeros_like(centre)
            for halving in range(HALVINGS):
                value = self._function(centre + scale * place.sinh())
                # Where the function is undefined, the way back to the centre is the one to take.
                rise = is_below(value, y).where(~value.isnan(), place < 0)
                place = place + (rise.double() - 0.5) * 2 ** (4 - halving)
            x = (centre + scale * place.sinh()).where(~y.isnan(), math.nan)
            for end in self._base_ends:
                x = x.where(~((x - end).abs() < POINT * scale), end)
            found.append(x)
        return found[0], found[1]

    def _asked(self, question: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return self._kept(question(self._spread(x)))

    # The distribution.

    def _draws(self) -> Iterator[tuple[float, Tensor]]:
        """Weights, and the base's values at evenly spaced scores, with Gaussian tails beyond the trusted."""
        count, trusted = round(LAST_SCORE / SCORE_STEP), round(TRUSTED_SCORE / SCORE_STEP)
        for side in (-1, 1):
            value = before = self._kept(self._inner.quantile(0.5)).double()
            for step in range(count + 1):
                score = side * step * SCORE_STEP
                if step <= trusted:
                    before, value = value, self._kept(self._inner.quantile(NORMAL.cdf(score))).double()
                else:
                    before, value = value, 2 * value - before
                yield SCORE_STEP * NORMAL.pdf(score) / (1 if step else 2), value.clamp(*self._base_ends)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """The bias, and how many times the base's variance the new one is."""
        bias = self._kept(self._inner.bias)
        if self._slope is not None:
            return self._slope * bias, self._slope.square()
        sums = torch.zeros(4, *self.mean.shape, dtype=torch.float64, device=self.mean.device)
        for weight, x in self._draws():
            old, new = x - self._base_scale[0], (self._function(x) - self.mean).nan_to_num(0)
            sums += weight * torch.stack([old, new, old.square(), new.square()])
        old, new = (sums[2:] - sums[:2].square()).clamp_min(1e-60)
        # What the sums miss of the base's own moments is put back, so that a straight line is exact.
        ratio = (new / old).where(old > 1e-60, 1)
        return (sums[1] + ratio.sqrt() * (bias - sums[0])).to(bias.dtype), ratio.to(bias.dtype)

    @property
    def bias(self) -> Tensor:
        return self._moments[0]

    @property  # type: ignore[misc]
    def variance(self) -> Tensor:  # type: ignore[override]
        return self._moments[1] * self._kept(self._inner.variance)

    @property  # type: ignore[misc]
    def epistemic(self) -> Tensor:  # type: ignore[override]
        return self._moments[1] * self._kept(self._inner.epistemic)

    @property
    def baseline(self) -> RegressionPrediction:
        return type(self)(self._inner.baseline, self._function, self.mean, self._entries)

    def log_prob(self, y: Tensor | float) -> Tensor:
        (first, last), scale, (lowest, highest) = self._preimage(y), self._base_scale[1], self._base_ends
        x, step = (first + last) / 2, POINT * scale
        slope = (self._function(x + step) - self._function(x - step)) / (2 * step)
        density = self._asked(self._inner.log_prob, x) - slope.log().where((x != lowest) & (x != highest), 0)
        # Where the function is flat, all that it takes to `y` is one point mass.
        mass = self._asked(self._inner.cdf, last) - self._asked(self._inner.cdf, first - step)
        density = density.where(~(last - first > step), mass.log())
        # And no value leads to a `y` beyond the function's range.
        y = self._like_mean(y)
        missed = (y < self._function(first - step)) | (y > self._function(last + step))
        return density.masked_fill(missed, -math.inf).to(self.variance.dtype)

    def cdf(self, y: Tensor | float) -> Tensor:
        return self._asked(self._inner.cdf, self._preimage(y)[1])

    def crps(self, y: Tensor | float) -> Tensor:
        if self._slope is not None:
            return self._slope * self._asked(self._inner.crps, self._preimage(y)[0])
        y, total, count = self._like_mean(y), torch.zeros_like(self.variance), round(5 / SCORE_STEP)
        # Twice the mean of the quantile loss over all levels.
        for score in (step * SCORE_STEP for step in range(-count, count + 1)):
            error, level = y - self.quantile(NORMAL.cdf(score)), NORMAL.cdf(score)
            total += 2 * SCORE_STEP * NORMAL.pdf(score) * torch.maximum(level * error, (level - 1) * error)
        return total

    def _quantile(self, levels: Tensor) -> Tensor:
        if levels.ndim:
            levels = self._spread(self._like_mean(levels)).nan_to_num(0.5)
        return self._through(self._inner._quantile(levels))

    def interval(
        self, level: float, conformal: bool = False, *, simultaneous: bool = False
    ) -> tuple[Tensor, Tensor]:
        lower, upper = self._inner.interval(level, conformal, simultaneous=simultaneous)
        return self._through(lower), self._through(upper)

    def sample(self, count: int, *, generator: torch.Generator | None = None) -> Tensor:
        return self._through(self._inner.sample(count, generator=generator))

    def _loadings(self) -> Tensor:
        return self._kept(self._inner._loadings())

    def _entity_share(self) -> Tensor:
        return self._kept(self._inner._entity_share())

    def _needed(self, y: Tensor) -> Tensor:
        nearest = self._kept(self._inner.quantile(0.5)).double().clamp(*self._preimage(y))
        return self._asked(self._inner._needed, nearest)

    # Rows.

    def __getitem__(self, rows: slice | Tensor) -> Self:
        entries = None if self._entries is None else self._entries[rows]
        return type(self)(self._inner[rows], self._function[rows], self.mean[rows], entries)

    def to(self, device: torch.device | str) -> Self:
        entries = None if self._entries is None else self._entries.to(device)
        return type(self)(self._inner.to(device), self._function.to(device), self.mean.to(device), entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner, self._function, self.mean, self._entries)

    @staticmethod
    def _joined(parts: Sequence[Any]) -> Any:
        """All have curves and entries. A batch of one row takes the others' axes."""
        largest = max(parts, key=lambda part: len(part.mean)).mean

        def cat(*tensors: Tensor) -> Tensor:
            shaped = [
                tensor.reshape(1, *largest.shape[1:], *tensor.shape[part.mean.ndim :])
                if part.mean.numel() == largest[0].numel()
                else tensor
                for tensor, part in zip(tensors, parts, strict=True)
            ]
            return _padded_cat(*shaped, least_axes=1)

        mean, entries = (cat(*(getattr(part, name) for part in parts)) for name in ("mean", "_entries"))
        curves = Curves.joined([part._function for part in parts], cat)
        return MappedPrediction(Prediction._joined([part._inner for part in parts]), curves, mean, entries)


RegressionPrediction._map_with = MappedPrediction._of
