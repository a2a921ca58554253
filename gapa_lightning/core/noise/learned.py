"""The default law: a spline whose size, shape and bias may all depend on the row."""

import functools
import math
import operator
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.noise.channel_fit import (
    SHAPE_TRIAL,
    TRIALS,
    Residuals,
    fit_channels,
    fit_steps,
    powers,
    rows_to_fit,
)
from gapa_lightning.core.noise.law import GAUSSIAN, Conditions, Distribution, NoiseLaw
from gapa_lightning.core.noise.network import LawNetwork, fit_network, fold_of
from gapa_lightning.core.noise.ranks import RankScale
from gapa_lightning.core.noise.spline import KNOTS, MIDDLE, tables
from gapa_lightning.core.sampling import scramble

# Whole targets are spread over their unit unless the model's error is below this.
LEAST_ROUNDED_ERROR = 0.1
# A residual that this share of the rows have is spread over the size of the mean error.
REPEATED_SHARE = 0.02
# In log size.
DIFFERENT_STEPS = 0.3


class LearnedNoise(NoiseLaw, schema="learned noise"):
    """Each channel has a law. A trend, the steps' sizes and a network then move it for each row."""

    name = "spline"
    ranks: RankScale
    # `(*channels, KNOTS)`.
    log_slopes: Tensor
    # The log size's slope in each rank and in its square, `(*channels, 2 * inputs)`.
    trend: Tensor
    # `(*channels, 3)`: the bias is `a + b (mean - c)`.
    bias: Tensor
    # The log size at each step, `(*channels, steps)`.
    step_sizes: Tensor | None = None
    network: LawNetwork | None = None

    @classmethod
    def fit(
        cls, rows: ValidationRows, total: Tensor, censored: Tensor, start: NoiseLaw | None
    ) -> tuple[Self, Tensor | float]:
        output, features = rows.output.double(), None if rows.features is None else rows.features[:, None]
        conditions = Conditions(
            output, rows.raw.double(), total, rows.distance, None, features, rows.position
        )
        law = start if isinstance(start, cls) else cls._from(conditions, start, rows.output.dtype)
        values = _spread_out(rows, censored)

        def residuals(law: Self) -> Residuals:
            ranks, growth, change, bias = law._terms(conditions)
            log_slopes, lean = law.log_slopes[None], output.new_zeros(1, 1)
            if change is not None:
                log_slopes, lean = log_slopes + change[..., :KNOTS], change[..., KNOTS]
            on_bounds = censored if censored.any() else None
            return Residuals(values - bias, total.sqrt() * growth.exp(), log_slopes, lean, on_bounds, ranks)

        if law.step_sizes is not None and rows.position is not None:
            left = residuals(law)
            z = left.values / (left.scale * left.log_slopes[..., MIDDLE].exp())
            law = replace(law, step_sizes=law.step_sizes + fit_steps(z, rows.position, law.steps))
        centred = output - law.bias[:, 2]
        law = law._moved(*fit_channels(residuals(law), centred, TRIALS, first=start is None))
        left = residuals(law)
        if not (networks := fit_network(left, rows.features, rows.units)):
            return law, 1.0
        # A network is too sure of the rows that it was trained on, so others set the final size and shape.
        left, change = left.first(count := rows_to_fit(output.shape[1])), 0 * output[:count, :, None]
        for fold, network in enumerate(networks):
            outputs = network(left.ranks, None if features is None else features[:count])
            change = change + outputs * (fold_of(rows.units[:count]) == fold)[:, None, None]
        left = replace(
            left, log_slopes=left.log_slopes + change[..., :KNOTS], lean=left.lean + change[..., KNOTS]
        )
        law = law._moved(*fit_channels(left, centred, SHAPE_TRIAL))
        parts = [network / len(networks) for network in networks] + [law.network] * (law.network is not None)
        return replace(law, network=functools.reduce(operator.add, parts)), 1.0

    def _moved(self, log_slopes: Tensor, trend: Tensor, bias: Tensor) -> Self:
        bias = self.bias + torch.nn.functional.pad(bias, (0, 1))
        return replace(self, log_slopes=self.log_slopes + log_slopes, trend=self.trend + trend, bias=bias)

    @classmethod
    def _from(cls, conditions: Conditions, start: NoiseLaw | None, dtype: torch.dtype) -> Self:
        """A Gaussian, or the spline that is nearest to a law of another kind."""
        mean, position, knots = conditions.mean, conditions.position, tables().knots[:, None]
        inputs, log_slopes = _inputs(conditions, position), mean.new_zeros(mean.shape[1], KNOTS)
        if isinstance(start, Distribution):
            log_slopes += (GAUSSIAN.log_prob(knots) - start.log_prob(start.at(knots))).T
        steps = None if position is None else mean.new_zeros(mean.shape[1], int(position.max()) + 1)
        bias = torch.nn.functional.pad(mean.mean(0)[:, None], (2, 0))
        rounding = torch.full((inputs.shape[-1], 1), torch.finfo(torch.float32).eps, dtype=torch.float64)
        rounding[0] = torch.finfo(dtype).eps
        return cls(RankScale.fit(inputs, rounding), log_slopes, 0 * powers(0 * inputs[0]), bias, steps)

    def given(self, conditions: Conditions) -> tuple[Tensor, Tensor]:
        law = self if conditions.total.dtype is torch.float64 else self._single
        _, growth, change, bias = law._terms(conditions)
        log_slopes = law.log_slopes + growth[..., None]
        if change is None:
            return log_slopes.exp_(), bias
        if conditions.unfamiliar is not None:
            # The network has seen nothing far from the data.
            change = change * (1 - conditions.unfamiliar[..., None])
        slopes = log_slopes.add_(change[..., :KNOTS]).exp_()
        return slopes, bias.addcmul(change[..., KNOTS] * slopes[..., MIDDLE], conditions.total.sqrt())

    def _terms(self, conditions: Conditions) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """The ranks, the log size that they and the step give, the network's outputs, and the plain bias."""
        position = conditions.position if self.steps else None
        ranks = self.ranks(_inputs(conditions, position))
        growth = (powers(ranks) * self.trend).sum(-1)
        if self.step_sizes is not None and position is not None:
            first = torch.arange(0, self.step_sizes.numel(), self.steps, device=position.device)
            index = first.view(self.step_sizes.shape[:-1]) + position.clamp_max(self.steps - 1)
            growth = growth + self.step_sizes.flatten()[index]
        constant, tilt, centre = self.bias.unbind(-1)
        change = None if self.network is None else self.network(ranks, conditions.features)
        return ranks, growth, change, torch.addcmul(constant, tilt, conditions.mean - centre)

    @cached_property
    @torch.inference_mode(False)
    def _single(self) -> Self:
        return self._map(torch.Tensor.float)

    @property
    def steps(self) -> int:
        return 0 if self.step_sizes is None else self.step_sizes.shape[-1]

    @cached_property
    def steps_differ(self) -> bool:
        sizes = self.step_sizes
        return sizes is not None and bool((sizes.amax(-1) - sizes.amin(-1) > DIFFERENT_STEPS).any())

    def reshaped(self, channels: list[int]) -> Self:
        def shaped(values: Tensor) -> Tensor:
            return values.reshape(*channels, values.shape[-1])

        network = self.network and replace(self.network, channels=shaped(self.network.channels))
        steps = None if self.step_sizes is None else shaped(self.step_sizes)
        slopes, trend, bias = map(shaped, (self.log_slopes, self.trend, self.bias))
        return type(self)(self.ranks.reshaped(channels), slopes, trend, bias, steps, network)


def _inputs(conditions: Conditions, position: Tensor | None) -> Tensor:
    parts = [conditions.mean, conditions.raw, conditions.distance, position]
    dtype, shape = conditions.total.dtype, conditions.mean.shape
    return torch.stack([part.to(dtype).expand(shape) for part in parts if part is not None], -1)


def _spread_out(rows: ValidationRows, censored: Tensor) -> Tensor:
    """The residuals. Whole targets and repeated residuals are spread, or spikes on them would win the fit."""
    target = rows.target.double()
    values = target - rows.output
    whole = (target.nan_to_num(0).frac() == 0).all(0) & (values.square().nanmean(0) > LEAST_ROUNDED_ERROR**2)
    rounding, columns = 64 * rows.rounding, values.nan_to_num(math.inf).T.contiguous()
    ordered = columns.sort(1).values
    first, last = (torch.searchsorted(ordered, columns + side * rounding[:, None]) for side in (-1, 1))
    repeated = max(2, REPEATED_SHARE * len(values)) < (last - first).T
    widths = (repeated * (values.abs().nanmean(0) + rounding)).where(~whole, 1)
    uniform = scramble(torch.arange(target.numel())).view(target.shape) % 1024 / 1024 - 0.5
    return values + uniform * widths * (censored == 0)
