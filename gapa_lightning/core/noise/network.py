"""A small network that moves each row's law away from its channel's, kept only if held-out rows gain."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gapa_lightning.compat.torch import exact_matmul
from gapa_lightning.core.noise.channel_fit import Residuals
from gapa_lightning.core.noise.spline import KNOTS, MIDDLE, log_likelihood, tables
from gapa_lightning.core.sampling import scramble
from gapa_lightning.storage.records import Record

LEAST_EXAMPLES, LEAST_ENTRIES = 100, 400
FOLDS, HIDDEN = 3, 24
STEPS, BATCH, LEARNING_RATE = 1200, 320, 0.03
# Held-out rows are scored at steps that lie a tenth apart, and at least this far.
CHECK_EVERY, PATIENCE, CHECKED_ENTRIES = 10, 100, 2**13
# The network, and then its bias, must each gain this many standard errors, and nats for each entry.
GATES = ((1.5, 0.002), (3.0, 0.004))
LIMIT = 6.0


class LawNetwork(Record, schema="law network"):
    """One tanh layer. Its outputs are added to the log slopes, and its last is a bias."""

    ranks: Tensor
    features: Tensor | None
    # `(*channels, hidden)`.
    channels: Tensor
    outputs: Tensor
    constant: Tensor

    def __call__(self, ranks: Tensor, features: Tensor | None) -> Tensor:
        """Both have the output's axes, and one more."""
        hidden = exact_matmul(ranks, self.ranks).add_(self.channels)
        if self.features is not None and features is not None:
            hidden = hidden.add_(exact_matmul(features.to(ranks.dtype), self.features))
        return exact_matmul(hidden.tanh_(), self.outputs).add_(self.constant).clamp_(-LIMIT, LIMIT)

    def __truediv__(self, divisor: int) -> "LawNetwork":
        return replace(self, outputs=self.outputs / divisor, constant=self.constant / divisor)

    def __add__(self, other: "LawNetwork") -> "LawNetwork":
        """The sum of two networks' outputs is that of one with the hidden units of both."""
        features = None
        if self.features is not None and other.features is not None:
            features = torch.cat([self.features, other.features], 1)
        ranks, channels = (
            torch.cat([self.ranks, other.ranks], 1),
            torch.cat([self.channels, other.channels], 1),
        )
        outputs = torch.cat([self.outputs, other.outputs])
        return LawNetwork(ranks, features, channels, outputs, self.constant + other.constant)


def _modes() -> Tensor:
    """`(modes, KNOTS + 1)`: the smooth ways in which a row may differ. The last is its bias."""
    knots = tables().knots.float()
    bumps = [0.5 * (-((knots - centre) / 0.8).square() / 2).exp() for centre in (-2, -1, 0, 1, 2)]
    level = knots.clamp(-3, 3)
    slopes = torch.stack([torch.ones(KNOTS), 0.3 * level, 0.3 * (level.abs() - 1), *bumps])
    return torch.block_diag(slopes, torch.ones(1, 1))


def fit_network(residuals: Residuals, features: Tensor | None, place: Tensor) -> list[LawNetwork]:
    """One for each fold of examples, trained on the others and stopped on it. None if they gain little."""
    rows, channels = (~residuals.values.isnan()).nonzero().T
    if len(rows) < LEAST_ENTRIES or len(place.unique()) < LEAST_EXAMPLES:
        return []
    folds = _Folds(residuals, features, rows, channels, fold_of(place)[rows])
    with torch.no_grad():
        start = folds.held_out_losses()[0]
    best, losses = [part.detach().clone() for part in folds.parameters], start.expand(2, -1).clone()
    optimiser, improved, checked = torch.optim.Adam(folds.parameters, foreach=True), 0, 0
    for step in range(1, STEPS + 1):
        decay = (1 + math.cos(math.pi * step / STEPS)) / 2
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(step / 20, decay)
        optimiser.zero_grad()
        folds.loss().backward()
        optimiser.step()
        if step < min(STEPS, max(checked + CHECK_EVERY, 1.1 * checked)):
            continue
        with torch.no_grad():
            now = folds.held_out_losses()
            better = now.mean(1) < losses.mean(1)
            for kept, part in zip([losses, *best], [now, *folds.parameters], strict=True):
                kept[better] = part[better]
        improved, checked = step if better.any() else improved, step
        if step > 2 * improved + PATIENCE:
            break
    chosen = None
    for variant, (errors, nats) in enumerate(GATES):
        gains = start - losses[variant]
        if gains.mean() > max(nats, errors * float(gains.std()) / math.sqrt(len(gains))):
            chosen, start = variant, losses[variant]
    if chosen is None:
        return []
    return [folds.network([part[chosen, fold] for part in best], chosen) for fold in range(FOLDS)]


def fold_of(place: Tensor) -> Tensor:
    return scramble(place) % FOLDS


class _Folds:
    """Networks `(2, FOLDS)` trained side by side: those that hold the mean at zero, and those with a bias."""

    def __init__(
        self, given: Residuals, features: Tensor | None, rows: Tensor, channels: Tensor, fold: Tensor
    ):
        self.generator, self.rows, self.channels = torch.Generator().manual_seed(0), rows, channels
        shape = given.values.shape
        self.features = given.values.new_zeros(shape[0], 0) if features is None else features.double()
        spread, self.origin = (
            torch.std_mean(self.features, 0) if features is not None else (self.features[0],) * 2
        )
        # Many features must not outweigh the ranks.
        self.gain = torch.where(spread > 1e-6 * spread.sum(), 1 / spread, 0) * min(
            1, (16 / max(1, len(spread))) ** 0.5
        )
        self.features = ((self.features - self.origin) * self.gain).float()
        self.z, self.ranks = (given.values / given.scale).float(), given.ranks.float()
        self.log_slopes = given.log_slopes.float().expand(*shape, KNOTS)
        self.lean, self.censored = given.lean.float().expand(shape), given.censored
        self.training = [(fold != k).nonzero()[:, 0] for k in range(FOLDS)]
        held = [(fold == k).nonzero()[:CHECKED_ENTRIES, 0] for k in range(FOLDS)]
        self.held = torch.stack([part[: min(map(len, held))] for part in held])
        self.modes = _modes().repeat(2, 1, 1, 1)
        self.modes[0, :, -1] = 0
        inputs = self.ranks.shape[-1]
        first = torch.randn(FOLDS, inputs + len(spread), HIDDEN, generator=self.generator) * 0.4
        first[:, inputs:] *= 0.25
        hidden = torch.randn(FOLDS, 1, HIDDEN, generator=self.generator) * 0.7
        sizes = (shape[1], HIDDEN), (HIDDEN, self.modes.shape[2]), (1, self.modes.shape[2])
        parts = first, hidden, *(torch.zeros(FOLDS, *size) for size in sizes)
        self.parameters = [torch.stack([part, part]).requires_grad_() for part in parts]

    def losses(self, entries: Tensor) -> Tensor:
        """`(2, FOLDS, entries)`."""
        first, hidden, by_channel, second, constant = self.parameters
        rows, channels = self.rows[entries], self.channels[entries]
        hidden = torch.cat([self.ranks[rows, channels], self.features[rows]], -1) @ first + hidden
        if by_channel.shape[2] > 1:
            hidden = hidden + by_channel.gather(2, channels[..., None].expand(hidden.shape))
        outputs = ((hidden.tanh() @ (second / 4) + constant / 4) @ self.modes).clamp(-LIMIT, LIMIT)
        change, lean = outputs.split(KNOTS, -1)
        slopes = (self.log_slopes[rows, channels] + change).exp()
        z = self.z[rows, channels] - (self.lean[rows, channels] + lean[..., 0]) * slopes[..., MIDDLE]
        return -log_likelihood(slopes, z, None if self.censored is None else self.censored[rows, channels])

    def loss(self) -> Tensor:
        batches = [own[torch.randint(len(own), (BATCH,), generator=self.generator)] for own in self.training]
        losses = self.losses(torch.stack(batches))
        # One far residual must not throw the optimiser off for many steps.
        return (losses / (losses.detach() / 30).clamp_min(1)).mean(2).sum()

    def held_out_losses(self) -> Tensor:
        return self.losses(self.held).flatten(1)

    def network(self, parameters: list[Tensor], variant: int) -> LawNetwork:
        first, hidden, by_channel = (part.double() for part in parameters[:3])
        second, constant = ((part @ self.modes[variant, 0]).double() / 4 for part in parameters[3:])
        ranks, features = first[: self.ranks.shape[-1]], first[self.ranks.shape[-1] :] * self.gain[:, None]
        channels = hidden + by_channel - self.origin @ features
        return LawNetwork(ranks, features if len(features) else None, channels, second, constant[0])
