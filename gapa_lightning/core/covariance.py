"""The error that rows share: its size, fitted on validation rows, and what it does to a single row.

A method gives each row `factors`, whose inner products are covariances up to a scale. Their squared length is
the row's leverage. A row's error is then `own · (loadings @ weights + noise)`, where the weights are the same
for all rows, the noise is the row's alone, and both are standard normal.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gapa_lightning.core.updates import Updates
from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.records import Record

# A score beyond this counts as this, so that no single row passes for a shared error.
LARGEST_SCORE = 4.0
# The scales tried make an average row's shared variance these multiples of its own, in powers of ten.
SCALES = -5.0, 1.5, 66
# Factors that differ by less than this in all differ by rounding.
ROUNDING = 1e-10
# The variance grows with the leverage to this power, up to this factor. Chosen on three tables.
POWER, MOST_WIDENING = 0.7, 8.0
# It does so from the lowest of these quantiles that costs the validation rows at most this many nats in all.
EDGES, EDGE_COST = (0.8, 0.9, 0.95, 0.99, 0.999, 1.0), 4.0


class Covariance(Record, schema="covariance"):
    """Tensors are `(channels,)`.

    Attributes:
        scale: Turns an inner product of factors into a covariance, in units of the rows' own noise.
        constant: The variance of an error that all rows have alike: the calibration's own.
        centre: `(rank,)`, the validation rows' mean factors. Their mean error is known as well as `constant`
            says, so factors count from here.
        pattern: `(channels, rank)`. Its product with a row's factors is the error that validation rows like
            it showed. It counts as one more error of that size, since groups often follow such a pattern.
        entity_share: The share of their own noise that the rows of one entity have in common.
        edge: The leverage beyond which error bars widen. None where they do not.
        updates: What `update` has added.
    """

    scale: Tensor
    constant: Tensor
    centre: Tensor
    pattern: Tensor
    entity_share: Tensor
    edge: float | None = None
    updates: Updates | None = None

    @classmethod
    def plain(cls) -> "Covariance":
        """The method's own, for any number of channels."""
        return cls(torch.ones(1), torch.zeros(1), torch.zeros(1), torch.zeros(1, 1), torch.zeros(1))

    @classmethod
    def fit(cls, factors: Tensor, scores: Tensor, residuals: Tensor, group: Tensor | None) -> "Covariance":
        """From the normal `scores` and the standardised `residuals`, `(rows, channels)` with NaN for none."""
        known = ~scores.isnan()
        scores = scores.double().clamp(-LARGEST_SCORE, LARGEST_SCORE)
        scores, centre = (scores - scores.nanmean(0)).nan_to_num(0), _tamed(factors.double()).mean(0)
        factors = _tamed(factors.double()) - centre
        entity = torch.arange(len(scores)) if group is None else group.unique(return_inverse=True)[1]
        fits = [_shared(factors[k], u[k]) for k, u in zip(known.T, scores.T, strict=True)]
        scale, pattern = (torch.stack(part).float() for part in zip(*fits, strict=True))
        # An offset too small for the law to correct is still there, and is known only to its standard error.
        offset, rows = residuals.double().nanmean(0).nan_to_num(0), known.sum(0).clamp_min(1)
        error = _summed((residuals - offset).nan_to_num(0), entity).square().sum(0) / rows.square()
        constant = offset.square() + error.maximum(1 / rows)
        share = _entity_share(scores, known, entity)
        return cls(scale, constant.float(), centre.float(), pattern, share.float())

    def prior_loadings(self, factors: Tensor) -> Tensor:
        """`(rows, channels, rank + 2)` for `(rows, rank)`."""
        factors = factors - self.centre.to(factors)
        scaled = factors[:, None] * self.scale.to(factors).sqrt()[:, None]
        seen = (factors[:, None] * self.pattern.to(factors)).sum(2, True)
        return torch.cat([scaled, seen, self.constant.to(factors).sqrt()[:, None].expand_as(seen)], 2)

    def loadings(self, factors: Tensor) -> Tensor:
        """The same for the part of the shared error that is still unknown."""
        prior = self.prior_loadings(factors)
        return prior if self.updates is None else self.updates.remaining(prior)

    def widening(self, factors: Tensor) -> Tensor:
        """`(rows,)`: the factor on the variance of a row whose activations training has hardly covered."""
        assert self.edge is not None
        return _widening(factors.norm(dim=1), math.sqrt(self.edge))

    def learnt(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The updates' factor on each variance, and their bias in earlier standard deviations."""
        assert self.updates is not None
        prior = self.prior_loadings(factors)
        before, after = (1 + part.square().sum(2) for part in (prior, self.updates.remaining(prior)))
        return after / before, self.updates.shift(prior) * before.rsqrt()

    def conditioned(self, factors: Tensor, residuals: Tensor) -> "Covariance":
        """Given rows with these residuals `(rows, channels)`, in their present standard deviations."""
        prior = self.prior_loadings(factors)
        updates = self.updates or Updates.none(*prior.shape[1:])
        in_own_noise = residuals * (1 + updates.remaining(prior).square().sum(2)).sqrt()
        return replace(self, updates=updates.added(prior, in_own_noise))

    def whole(self) -> "Covariance":
        """With all that this process knows of the updates, for results that are not stored."""
        return self if self.updates is None else replace(self, updates=self.updates.whole())


def no_covariance_error(what: str) -> GAPAError:
    return GAPAError(
        f"{what} needs the covariance between rows, and this has none. If the calibration is from an earlier "
        "release, fit it again. There is none for outputs along tokens, pixels or steps, for over 32 "
        "regression outputs, or for rows that share their activations, as a graph's nodes do: pick fewer "
        "outputs with output=, or let the model return their sum."
    )


def widening_edge(leverage: Tensor, scores: Tensor) -> float | None:
    """Validation rows say little of what lies beyond them, so widen as early as they allow."""
    squares = scores.double().square().clamp_max(LARGEST_SCORE**2).nanmean(1).nan_to_num(1)
    for edge in leverage.double().quantile(torch.tensor(EDGES, dtype=torch.float64)).tolist():
        if edge > 0:
            factor = _widening(leverage.double(), edge, POWER)
            if (factor.log() + squares * (1 / factor - 1)).sum() / 2 <= EDGE_COST:
                return edge
    return None


def _widening(size: Tensor, edge: float, power: float = 2 * POWER) -> Tensor:
    return (size / edge).clamp(1.0, MOST_WIDENING ** (1 / power)).pow(power)


def _tamed(factors: Tensor) -> Tensor:
    """A far row's score has variance 1 like any other, so it says no more than its direction."""
    length = factors.norm(dim=1, keepdim=True)
    longest = LARGEST_SCORE * length.where(length > 0, math.nan).nanmedian()
    return factors * (longest / length).nan_to_num(1).clamp_max(1)


def _shared(factors: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """One channel's scale and pattern, as posterior means. With few rows that errs on the wide side."""
    leverage, total = factors.square().sum(1), scores.square().sum()
    if not (leverage.sum() > ROUNDING and total > 0):
        return factors.new_ones(()), factors.new_zeros(factors.shape[1])
    strengths, directions = torch.linalg.eigh(factors.T @ factors)
    scales = torch.logspace(*SCALES, dtype=torch.float64) / leverage.mean()
    gained = scales[:, None] * strengths.clamp_min(0)
    pull = scores @ factors @ directions
    means = scales[:, None] * pull / (1 + gained)
    explained = means @ pull
    # The marginal likelihood, with the size of the noise at its best.
    losses = len(scores) * (1 - explained / total).clamp_min(1e-12).log() + gained.log1p().sum(1)
    chances = (-losses / 2).softmax(0)
    return chances @ scales, directions @ (chances @ means)


def _entity_share(scores: Tensor, known: Tensor, entity: Tensor) -> Tensor:
    """The correlation of two rows of one entity."""
    squares, rows = scores.square().sum(0), known.sum(0)
    products = _summed(scores, entity).square().sum(0) - squares
    pairs = _summed(known.double(), entity).square().sum(0) - rows
    return (products / pairs * rows / squares).nan_to_num(0, 0, 0).clamp(0, 1)


def _summed(values: Tensor, entity: Tensor) -> Tensor:
    return values.new_zeros(int(entity.max()) + 1, values.shape[1]).index_add_(0, entity, values)
