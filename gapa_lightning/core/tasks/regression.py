"""The task whose outputs are amounts."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.compat.lightning import rank_zero_info
from gapa_lightning.core import skill, weights
from gapa_lightning.core.bounds import Bounds, given_bounds, settled_bounds, yielding
from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.noise import LAWS
from gapa_lightning.core.noise.spline import KNOTS, Spline, variance_of
from gapa_lightning.core.prediction import RegressionPrediction
from gapa_lightning.core.screening import without_wild
from gapa_lightning.core.tasks.base import OutputBatch, Request, Task
from gapa_lightning.errors import GAPAError

# A law that lies wholly beyond a bound keeps this share of its variance, so that `std` stays positive.
LEAST_VARIANCE = 1e-6


class Regression(Task, name="regression"):
    """Each output is an amount, with a variance and a noise law of its own."""

    prediction_type = RegressionPrediction
    metrics = ("nll", "crps", "cqm", "coverage90", "width90")
    correlated = True

    def nll(self, output: Tensor, target: Tensor, total: Tensor, robust: bool = False) -> Tensor:
        loss = weights.student_nll if robust else weights.gaussian_nll
        return loss((target - output).nan_to_num(0).square(), total) * ~target.isnan()

    def skill(self, rows: ValidationRows) -> tuple[float, str]:
        return skill.of_amounts(rows.output, rows.target)

    def fit_baseline(self, rows: ValidationRows) -> Tensor:
        return rows.squared_residuals().nanmean(0)

    def fit_weights(self, rows: ValidationRows, terms: Tensor, offset: Tensor, robust: bool) -> Tensor:
        if rows.own_noise is not None:
            return torch.stack([rows.own_noise, torch.ones_like(rows.own_noise)])
        return weights.fit_variance_weights(terms, rows.squared_residuals(), offset, robust)

    def check_request(self, request: Request, channels: int) -> None:
        if request.class_offsets:
            raise GAPAError("class_offsets is for classifiers, and this is a regression. Leave it out.")
        if request.bounds is not None:
            given_bounds(request.bounds, channels, torch.float64)

    def screened(self, rows: ValidationRows, *, warn: bool = False) -> ValidationRows:
        return without_wild(rows, warn=warn)

    def fit(
        self, rows: ValidationRows, terms: Tensor, offset: Tensor, request: Request
    ) -> tuple[Tensor, dict[str, Any]]:
        law, earlier, bounds = LAWS[request.noise], request.earlier, _bounds(rows, request)
        theta = (
            self.fit_weights(rows, terms, offset, law.heavy_tailed)
            if earlier is None
            else earlier.weights[: len(terms)]
        )
        censored = torch.zeros_like(rows.target) if bounds is None else bounds.side(rows.target)
        start = None if earlier is None else earlier.noise or LAWS["gaussian"]()
        noise, factor = law.fit(rows, (theta[:, None] * terms).sum(0), censored, start)
        return theta * factor, {"noise": noise, "bounds": bounds}

    def predict(self, fitted: Calibration, batch: OutputBatch, **shared: Any) -> Any:
        seen, added, floor = batch.seen, batch.added, batch.floor
        shared |= {"_constant": fitted.baseline, "_positional": batch.positional, "_step": seen.position}
        shared |= {"_bounds": fitted.bounds, "_copula": fitted.copula, "_missing": fitted.missing}
        mean, variance = seen.mean, seen.total
        given = None if fitted.noise is None else fitted.noise.given(seen)
        if given is not None:
            slopes, bias = given
            factor = variance_of(slopes)
            slopes, variance, added = slopes * factor.rsqrt()[..., None], variance * factor, added * factor
        usual, common = variance, batch.common
        covariance, factors, moved = fitted.covariance, batch.factors, None
        if covariance is not None and factors is not None and covariance.edge is not None:
            factor = covariance.widening(factors)
            factor = factor if batch.tried is None else factor.masked_fill(batch.tried, 1)
            variance = variance * factor.view([-1, *[1] * (mean.ndim - 1)][: mean.ndim])
        if floor is not None:
            variance = variance + floor
        beyond = None if variance is usual else variance - usual
        if fitted.drift is not None:
            growth, caution = fitted.drift.scale.square().to(variance), fitted.drift.caution.to(variance)
            beyond, common = (None if part is None else part * caution for part in (beyond, common))
            variance, added = usual * growth + (0 if beyond is None else beyond), added * growth
        added = added if beyond is None else added + beyond
        if covariance is not None and factors is not None:
            shared |= {"_covariance": covariance, "_factors": factors}
            if common is not None:
                shared["_common"] = common / variance
            if covariance.updates is not None:
                left, moved = (part.view(mean.shape).to(variance) for part in covariance.learnt(factors))
                variance, added, moved = variance * left, added * left, moved * variance.sqrt()
        if given is None:
            if fitted.bounds is None and fitted.drift is None and moved is None:
                return RegressionPrediction(mean, variance, added, _noise=fitted.noise, **shared)
            slopes, bias = variance.new_ones(()).expand(*variance.shape, KNOTS), torch.zeros_like(variance)
        if fitted.drift is not None:
            bias = bias + fitted.drift.shift.to(bias.dtype)
        std, bias = variance.sqrt(), bias if moved is None else bias + moved
        shift = bias / std
        if fitted.bounds is not None:
            low, high = ((end.to(std.dtype) - seen.mean) / std for end in fitted.bounds.at(mean).ends)
            centre, share = Spline(slopes, shift).moments_within(low, high)
            share = share.clamp_min(LEAST_VARIANCE)
            slopes, shift = slopes * share.rsqrt()[..., None], shift * share.rsqrt()
            variance, added, bias = variance * share, added * share, centre * std
        return RegressionPrediction(mean, variance, added, _slopes=slopes, _shift=shift, _bias=bias, **shared)


def _bounds(rows: ValidationRows, request: Request) -> Bounds | None:
    """A repair keeps the bounds that the new rows respect. A Gaussian, which is the paper's, infers none."""
    start = None if request.earlier is None else request.earlier.bounds
    if request.bounds is not None:
        start = given_bounds(request.bounds, rows.target.shape[1], rows.target.dtype)
    if start is None and (request.earlier is not None or request.noise == "gaussian"):
        return None
    assert request.extent is not None
    bounds = settled_bounds(start, rows.target.double(), request.extent)
    if not request.quiet and start is None and bounds is not None:
        rank_zero_info(
            f"GAPA: all targets are {bounds}, so the error bars stop there, unless bounds=(None, None)."
        )
    known = rows.target[~rows.target.isnan()]
    was_whole = start.whole if request.earlier is not None and start else request.linked or known.min() == 0
    if (
        was_whole
        and (bounds or start is None)
        and (known % 1 == 0).all()
        and known.min() >= 0
        and known.max() > 1
    ):
        zeros = torch.zeros(rows.target.shape[1], dtype=torch.float64)
        bounds = replace(bounds or Bounds(zeros, zeros + math.inf, True), whole=True)
    if bounds is None or not bounds.inferred:
        return bounds
    return yielding(bounds, rows.target.double(), rows.output.double())
