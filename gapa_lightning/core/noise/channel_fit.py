"""Each channel's law, grown from a Gaussian by only those parts that its rows clearly ask for."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gapa_lightning.core.minimise import minimise
from gapa_lightning.core.noise.spline import KNOTS, MIDDLE, log_likelihood, tables, variance_of

# Bounds on the work: entries in all, but this many rows for each channel.
ENTRIES, LEAST_ROWS = 2**15, 512
# Prior standard deviations of the log slopes: their skew, their growth in both tails, and local bumps.
SKEW, TAILS, BUMPS, BUMP_WIDTH = 0.3, 0.4, 0.25, 0.7
TREND = 0.3
# In the order of trial: each part, and the nats that it must gain in all and for each row. A bias is tried
# first so that no shape is bent around it, and again once the shape makes a smaller one visible.
TRIALS = (
    ("bias", 6.0, 0.005),
    ("shape", 2.5, 0.004),
    ("trend", 4.0, 0),
    ("curve", 5.0, 0),
    ("bias", 6.0, 0.01),
    ("tilt", 6.0, 0.01),
)
# From this many rows on, a curve in the trend is left to the network.
CURVE_ROWS = 10_000
SHAPE_TRIAL = (("shape", 6.0, 0.0005),)
# Beyond the score of its most extreme row, a first law's log slope grows at least this fast: the rows cannot
# vouch for a thin tail there. A Gaussian stays one up to this score.
UNSEEN_GROWTH, GAUSSIAN_REACH = 1.4, 3.0
# A law fitted to n rows is widened by this over n for each of its parts, since those are uncertain too.
WIDENING = 2.0
# A first law's variance is held to about this many times that of its rows.
MOST_VARIANCE = 1.15
# Log slopes stay this close to their start, so that no law collapses onto repeated values.
LIMIT = 12.0


@dataclass(frozen=True)
class Residuals:
    """What a law has yet to explain. Tensors are `(rows, channels)`, or broadcast against that.

    Attributes:
        values: Targets minus outputs and any bias so far, in the target's units. NaN has no label.
        scale: The factor on the slopes.
        log_slopes: The law so far, `(..., KNOTS)`.
        lean: A further bias so far, in units of the middle slope.
        censored: As in `NoiseLaw.fit`. None where no target is on a bound.
        ranks: The law's inputs, `(rows, channels, inputs)`.
    """

    values: Tensor
    scale: Tensor
    log_slopes: Tensor
    lean: Tensor
    censored: Tensor | None
    ranks: Tensor

    def first(self, rows: int) -> "Residuals":
        parts = vars(self).values()
        return Residuals(*(part if part is None else part[:rows] for part in parts))  # type: ignore[arg-type]


def shape_prior() -> Tensor:
    """The covariance of the log slopes, apart from their common level."""
    knots = tables().knots
    tails = (knots.square() + 0.25).sqrt() - 1
    bumps = (-((knots[:, None] - knots) / BUMP_WIDTH).square() / 2).exp() + 1e-2 * torch.eye(KNOTS)
    return SKEW**2 * knots.outer(knots) + TAILS**2 * tails.outer(tails) + BUMPS**2 * bumps


def powers(ranks: Tensor) -> Tensor:
    """What a trend is linear in: the ranks, and their centred squares."""
    return torch.cat([ranks, (ranks.square() - 1) / 2], -1)


def rows_to_fit(channels: int) -> int:
    return max(LEAST_ROWS, ENTRIES // channels)


def fit_channels(
    residuals: Residuals, output: Tensor, trials: Sequence[tuple[str, float, float]], first: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Changes to each channel's log slopes, to its log scale's trend in the ranks, and to its bias.

    The bias is `(channels, 2)`: a constant, and a multiple of `output`, which is centred. `first` says that
    the law so far is a mere Gaussian, with no tails of its own.
    """
    rows = rows_to_fit(output.shape[1])
    problem = _Problem(residuals.first(rows), output[:rows], first)
    free = problem.mask("level").expand(output.shape[1], -1)
    best, lowest = problem.solve(problem.start, free)
    for part, gain, gain_per_row in trials:
        if (wider := free | problem.mask(part)).equal(free) or (
            part == "curve" and len(output) >= CURVE_ROWS
        ):
            continue
        found, loss = problem.solve(best, wider)
        better = lowest - loss > (gain_per_row * problem.counts).clamp_min(gain)
        best, free = (torch.where(better[:, None], *pair) for pair in ((found, best), (wider, free)))
        lowest = torch.where(better, loss, lowest)
    parts = sum((free & problem.mask(part)).any(1) for part in problem.sizes)
    return problem.log_slopes(best, free) + (WIDENING * parts / problem.counts)[:, None], *problem.parts(
        best
    )[2:]  # type: ignore[return-value]


class _Problem:
    """The parameters of a channel are one vector: level, shape, trend, curve, bias and tilt."""

    def __init__(self, residuals: Residuals, output: Tensor, first: bool) -> None:
        self.residuals, self.output, self.first = residuals, output, first
        self.known = ~residuals.values.isnan()
        self.values, self.counts = residuals.values.nan_to_num(0), self.known.sum(0).clamp_min(1).double()
        self.powers, inputs = powers(residuals.ranks), residuals.ranks.shape[-1]
        self.sizes = {"level": 1, "shape": KNOTS, "trend": inputs, "curve": inputs, "bias": 1, "tilt": 1}
        self.uncensored = 1 if residuals.censored is None else ~residuals.censored.any(0)
        self.precision = shape_prior().inverse()
        # One step from a Gaussian's optimum would overshoot where the level is far off.
        self.start = output.new_zeros(output.shape[1], sum(self.sizes.values()))
        spread = residuals.scale * residuals.log_slopes[..., MIDDLE].exp()
        self.start[:, 0] = (residuals.values / spread).abs().nanmean(0).nan_to_num(1).clamp_min(1e-4).log()

    def mask(self, part: str) -> Tensor:
        return torch.tensor([name == part for name, size in self.sizes.items() for _ in range(size)])

    def parts(self, vectors: Tensor) -> tuple[Tensor, ...]:
        return vectors.split([1, KNOTS, 2 * self.sizes["trend"], 2], 1)

    def log_slopes(self, vectors: Tensor, free: Tensor) -> Tensor:
        level, shape = self.parts(vectors)[:2]
        if self.first:
            edge = -torch.special.ndtri(1 / self.counts.clamp_min(20))[:, None]
            beyond = tables().knots.abs() - edge.where(free[:, 1:2], edge.clamp_min(GAUSSIAN_REACH))
            shape = shape.where(beyond <= 0, shape.maximum(shape[:, MIDDLE, None] + UNSEEN_GROWTH * beyond))
        return (level + shape).clamp(-LIMIT, LIMIT)

    def losses(self, vectors: Tensor, free: Tensor) -> Tensor:
        """Each channel's negative log posterior."""
        (_, shape, trend, bias), given = self.parts(vectors), self.residuals
        slopes = (given.log_slopes + self.log_slopes(vectors, free)).exp()
        growth = (self.powers * trend).sum(-1).clamp(-LIMIT, LIMIT)
        z = (self.values - bias[:, 0] - bias[:, 1] * self.output) / (given.scale * growth.exp())
        likelihood = log_likelihood(slopes, z - given.lean * slopes[..., MIDDLE], given.censored)
        likelihood = likelihood - (growth if given.censored is None else growth * (given.censored == 0))
        prior = (shape @ self.precision * shape).sum(1) + (trend / TREND).square().sum(1)
        if self.first:
            # Far, faint tails cost the likelihood little, and would leave `variance` without meaning.
            second = (z.square() * self.known).sum(0) / self.counts + 1e-30
            excess = (variance_of(slopes[0]) / second / MOST_VARIANCE).log().clamp_min(0)
            prior = prior + self.counts * excess.square() * self.uncensored
        return prior / 2 - (likelihood * self.known).sum(0)

    def solve(self, start: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
        """Steps are scaled by a Gaussian's curvature, so that all parts and channels converge together."""
        (level, shape, trend, _), given = self.parts(start), self.residuals
        middle = (given.log_slopes + level + shape)[..., MIDDLE] + (self.powers * trend).sum(-1)
        weights = self.known / (given.scale * middle.exp()).square()
        curvature = torch.zeros(len(start), start.shape[1], start.shape[1], dtype=torch.float64)
        both = torch.cat([torch.ones(KNOTS, 1), torch.eye(KNOTS)], 1).double()
        curvature[:, : KNOTS + 1, : KNOTS + 1] = self.counts[:, None, None] * (
            both.T @ tables().information @ both
        )
        curvature[:, 1 : KNOTS + 1, 1 : KNOTS + 1] += self.precision
        diagonal = curvature.diagonal(0, 1, 2)
        diagonal[:, KNOTS + 1 : -2] = 2 * self.counts[:, None] + TREND**-2
        diagonal[:, -2], diagonal[:, -1] = weights.sum(0), (weights * self.output.square()).sum(0)
        free = free & (diagonal > 0)
        curvature = curvature * (free[:, None] & free[..., None]) + torch.diag_embed(~free)
        steps = torch.linalg.cholesky(curvature).inverse() * free[:, None]

        def moved(by: Tensor) -> Tensor:
            return start + (by[:, None] @ steps)[:, 0]

        found = moved(
            minimise(lambda by: self.losses(moved(by), free).sum(), 0 * start, steps=40, tolerance=1e-5)
        )
        return found, self.losses(found, free)


def fit_steps(z: Tensor, position: Tensor, steps: int) -> Tensor:
    """`(channels, steps)`: the log size of `z` at each step, shrunk to that of all channels, and to zero."""
    size = (z - z.nanmedian(0).values).abs()
    size = (size / size.nanmean(0).clamp_min(1e-30)).clamp_max(20)
    known, index = ~size.isnan(), position.clamp_max(steps - 1).expand_as(size)

    def summed(values: Tensor) -> Tensor:
        return values.new_zeros(steps, size.shape[1]).scatter_add(0, index, values.nan_to_num(0))

    counts = summed(known.double())
    means = (summed(size) + 1e-3) / (counts + 1e-3)
    noise = (size / means.gather(0, index) - 1).square().nanmean(0).clamp_min(0.25) / (counts + 1e-3)

    def shrunk(values: Tensor, noise: Tensor) -> Tensor:
        signal = ((values.square() / noise - 1).mean() / (1 / noise).mean()).clamp_min(0)
        return values * signal / (signal + noise)

    logs, weights = means.clamp_min(1e-3).log(), 1 / noise
    shared = shrunk((logs * weights).sum(1, True) / weights.sum(1, True), 1 / weights.sum(1, True))
    return (shared + shrunk(logs - shared, noise)).T
