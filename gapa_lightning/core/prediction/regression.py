"""A distribution for each output of a regression."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any, ClassVar

import torch
from torch import Tensor

from gapa_lightning.core.bounds import Bounds
from gapa_lightning.core.conformal import check_level
from gapa_lightning.core.copula import INDEPENDENT, Copula
from gapa_lightning.core.covariance import Covariance, no_covariance_error
from gapa_lightning.core.missing import Missing
from gapa_lightning.core.noise.law import GAUSSIAN, Distribution, NoiseLaw, score_of_tail
from gapa_lightning.core.noise.spline import KNOTS, Spline
from gapa_lightning.core.prediction.base import NEEDS_REPAIR, Prediction
from gapa_lightning.core.prediction.columns import Columns, number_columns
from gapa_lightning.core.prediction.deferred import DeferredField
from gapa_lightning.core.prediction.totals import ENTRIES_AT_ONCE, GroupSums, numbered, row_weights
from gapa_lightning.core.targets import IGNORED, aligned, same_but_for_ones
from gapa_lightning.errors import GAPAError


class RegressionPrediction(Prediction, schema="regression prediction"):
    """A distribution for each output, in the model's units and with the shape of the fitted noise law.

    Built by hand, it is Gaussian. Every result has the shape of `mean`. A target `y` is one number, or has
    that shape, give or take axes of size 1.

    Args:
        mean: The model's output, `(batch, ...)`.
        variance: The variance of a new observation, shaped like `mean`.
        epistemic: The part of `variance` that comes from the GPs.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> prediction = gl.RegressionPrediction(torch.tensor([10.0]), torch.tensor([4.0]), torch.zeros(1))
        >>> prediction.interval(0.95)
        (tensor([6.0801]), tensor([13.9199]))
        >>> prediction.cdf(10), prediction.quantile(0.5), prediction.std
        (tensor([0.5000]), tensor([10.]), tensor([2.]))
        >>> prediction.log_prob(12), prediction.crps(12)
        (tensor([-2.1121]), tensor([1.2049]))
        >>> prediction.bias, prediction.sample(100).shape
        (tensor([0.]), torch.Size([100, 1]))
    """

    # The law is a spline for each output or, without one, the same for all rows.
    _slopes: Tensor | None = field(default=None, repr=False, kw_only=True)
    _shift: Tensor | None = field(default=None, repr=False, kw_only=True)
    _noise: NoiseLaw | None = field(default=None, repr=False, kw_only=True)
    _bias: Tensor | None = field(default=None, repr=False, kw_only=True)
    _bounds: Bounds | None = field(default=None, repr=False, kw_only=True)
    _copula: Copula | None = field(default=None, repr=False, kw_only=True)
    _missing: Missing | None = field(default=None, repr=False, kw_only=True)
    # Whether the output runs along tokens or pixels.
    _positional: bool = field(default=False, repr=False, kw_only=True)
    # Each output's step, where the calibration tells steps apart. It broadcasts against `mean`.
    _step: Tensor | None = field(default=None, repr=False, kw_only=True)

    # Set by the subclass that `map` returns.
    _map_with: ClassVar[
        Any
    ]  # A method's `(batch, rank)` or, without a covariance, a total's loadings `(batch, outputs * rank)`.
    _factors: Tensor | None = field(default=None, repr=False, kw_only=True)
    _covariance: Covariance | None = field(default=None, repr=False, kw_only=True)
    # The share of each variance that is one further error for all rows.
    _common: Tensor | None = field(default=None, repr=False, kw_only=True)
    # `(batch,)`. Rows with the same number are of one entity.
    _entities: Tensor | None = field(default=None, repr=False, kw_only=True)

    _per_example: ClassVar[tuple[str, ...]] = (
        *Prediction._per_example,
        *("_slopes", "_shift", "_bias", "_factors", "_common", "_entities"),
    )

    @property
    def bias(self) -> Tensor:
        """The expected target minus `mean`. It is zero unless validation rows or bounds show otherwise."""
        return torch.zeros_like(self.variance) if self._bias is None else self._bias

    @property
    def std(self) -> Tensor:
        """The standard deviation of a new observation: the root of `variance`."""
        return self.variance.sqrt()

    @property
    def baseline(self) -> "RegressionPrediction":
        """The same mean with a constant Gaussian variance, fitted on validation rows, and the same bounds."""
        variance = self._fitted_constant().expand_as(self.variance)
        zero = torch.zeros_like(variance)
        baseline = RegressionPrediction(
            self.mean, variance, zero, _positional=self._positional, _missing=self._missing
        )
        if self._bounds is None:
            return baseline
        return baseline._with(
            _bounds=self._bounds, _slopes=zero.new_ones(()).expand(*zero.shape, KNOTS), _shift=zero
        )

    def log_prob(self, y: Tensor | float) -> Tensor:
        """The log density of the targets `y`, in nats. On a bound it is the log probability of that bound."""
        y = self._like_mean(y)
        z = self._standardised(y)
        density = self._law.log_prob(z) - self.std.log()
        if self._bounds is not None:
            self._bounds.warn_beyond(
                y.where(self._labelled(y.where(y.isfinite(), math.nan)), math.nan), self.mean
            )
            side = self._bounds.at(self.mean).side(y)
            density = density.where(side == 0, torch.special.log_ndtr(-side * self._law.score(z)))
        return density.to(self.variance.dtype)

    def cdf(self, y: Tensor | float) -> Tensor:
        """The probability that a new observation is at most `y`."""
        y = self._like_mean(y)
        below = torch.special.log_ndtr(self._law.score(self._standardised(y))).exp()
        if self._bounds is not None:
            low, high = self._bounds.at(self.mean).ends
            below = below.masked_fill(y < low, 0).masked_fill(y >= high, 1)
        return below.to(self.variance.dtype)

    def crps(self, y: Tensor | float) -> Tensor:
        """The continuous ranked probability score of the targets `y`, in their units. Lower is better."""
        y, law = self._like_mean(y), self._law
        inside = self._cut(y)
        score = law.crps(self._standardised(inside))
        if self._bounds is not None and isinstance(law, Spline):
            for side, end in zip((-1, 1), self._bounds.at(self.mean).ends, strict=True):
                beyond = law.squared_tail(self._standardised(end.nan_to_num(0, 0, 0).expand_as(score)), side)
                score = score - beyond.where(end.isfinite(), 0)
        return (score.clamp_min(0) * self.std + (y - inside).nan_to_num(0).abs()).to(self.variance.dtype)

    def quantile(self, q: Tensor | float | Sequence[float]) -> Tensor:
        """The value with probability `q` below it.

        `q` is a number, or a tensor shaped like `mean`. A list of levels gives `(levels, *mean.shape)`, as
        does any other tensor with one axis.
        """
        levels = torch.as_tensor(q, dtype=torch.float64)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise GAPAError("A quantile's level lies between 0 and 1. For the median, pass 0.5.")
        own = not isinstance(q, list | tuple) and same_but_for_ones(levels.shape, self.mean.shape)
        if levels.ndim == 1 and not own:
            return torch.stack([self._quantile(level) for level in levels])
        return self._quantile(levels)

    def _quantile(self, levels: Tensor) -> Tensor:
        scores = torch.special.ndtri(self._like_mean(levels))
        return self._rounded(self._cut(self._in_units(self._law.at(scores))))

    def map(self, function: Callable[[Tensor], Any]) -> "RegressionPrediction":
        """The prediction for `function(target)`, as in `prediction.map(torch.expm1)`.

        `mean`, quantiles, intervals and samples go through the function. `bias`, `variance` and `log_prob`
        are those of the new distribution, so `mean + bias` is its expected value.

        Args:
            function: Increasing, and for each entry by itself. It gets tensors shaped like `mean`, some in
                float64, and may return a numpy array.
        """
        return self._map_with(self, function)

    def interval(
        self, level: float, conformal: bool = False, *, simultaneous: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The central interval that holds a new observation with probability `level`.

        Args:
            level: Between 0 and 1, such as 0.9.
            conformal: Size it on the reserved validation rows. It then covers with probability at least
                `level` even if the noise law is wrong, on average over examples like those rows.
            simultaneous: Let `level` be the probability that all of an example's outputs are inside at once,
                as for a whole forecast.

        Returns:
            `(lower, upper)`, each shaped like `mean`.
        """
        check_level(level)
        lower, upper = self._interval(level, conformal, simultaneous)
        return self._rounded(lower), self._rounded(upper)

    def _interval(self, level: float, conformal: bool, simultaneous: bool) -> tuple[Tensor, Tensor]:
        joint = self._joint if simultaneous and self._outputs > 1 else None
        if not conformal:
            tail = (1 - level) / 2 if joint is None else joint.tail(float(level), self._shape)
            lower, upper = self._law.central(-statistics.NormalDist().inv_cdf(tail))
            std = self.std
            return self._cut(self._in_units(lower, std)), self._cut(self._in_units(upper, std))
        threshold = self._threshold(level) if joint is None else joint.threshold(level, self._shape)
        score = score_of_tail(-threshold)
        lower, upper = (self._in_units(self._law.at(end)) for end in (-score, score))
        rounding = 2 * torch.finfo(lower.dtype).eps * (self.mean.abs() + self.bias.abs())
        lower, upper = lower - rounding, upper + rounding
        if self._bounds is None or not self._bounds.inferred:
            return self._cut(lower), self._cut(upper)
        # An inferred bound may be wrong, so it only stretches an interval that lies wholly beyond it.
        return lower.minimum(self._cut(lower)), upper.maximum(self._cut(upper))

    def sample(self, count: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Draw new observations. Rows share the network's error, and each keeps its own distribution.

        An example's outputs are correlated as the validation errors were.

        Args:
            count: Number of draws.
            generator: A source of random numbers on the CPU. By default torch's own.

        Returns:
            `(count, *mean.shape)`. Where `total` is not available, rows are drawn independently.
        """
        if not isinstance(count, int) or count < 1:
            raise GAPAError(f"The number of draws is {count!r}. Pass a whole number of at least 1.")
        joint, examples = (
            self._joint if self._outputs > 1 else INDEPENDENT,
            self.mean.numel() // self._outputs,
        )
        scores = joint.scores(count * examples, self._shape, generator).to(self.mean.device)
        if self._factors is not None and examples:
            scores = self._sharing(scores.view(count, examples, -1), joint, generator)
        # A few draws at a time keep the spline's axis of knots from multiplying the memory.
        parts = scores.reshape(count, *self.mean.shape).split(max(1, 2**18 // max(1, self.mean.numel())))
        return self._rounded(self._cut(self._in_units(torch.cat([self._law.at(part) for part in parts]))))

    def _sharing(self, scores: Tensor, joint: Copula, generator: torch.Generator | None) -> Tensor:
        """Normal scores `(count, rows, outputs)` of independent rows, with the errors that they share."""
        count, rows, outputs = scores.shape
        loadings = self._loadings().reshape(-1, rows, outputs).to(scores)

        def draws(size: int) -> Tensor:
            return joint.scores(count * size, self._shape, generator).view(count, size, outputs).to(scores)

        if self._entities is not None:
            entities, entity = self._entities.flatten().unique(return_inverse=True)
            share = self._entity_share().reshape(rows, outputs).to(scores)
            scores = (1 - share).sqrt() * scores + share.sqrt() * draws(len(entities))[:, entity]
        shared = torch.einsum("nwc,wrc->nrc", draws(len(loadings)), loadings)
        return (scores + shared) * (1 + loadings.square().sum(0)).rsqrt()

    def total(self, by: Any = None, weights: Any = None, *, entities: Any = None) -> "RegressionPrediction":
        """The prediction for a sum over rows. It allows for the error that they share.

        Args:
            by: A label for each row: numbers or text, as a tensor, an array, a list or a pandas column.
            weights: A number for each row, by which it is multiplied. So averages and differences are totals.
            entities: A label for each row's customer, patient or the like, whose rows share a further error.
                Its size is known where the fit had groups, as a table's has.

        Returns:
            One row for each distinct value of `by`, in sorted order, or one row in all. Each output is summed
            by itself.

        Example:
            >>> import torch
            >>> import gapa_lightning as gl
            >>> from gapa_lightning.datamodules import ToyDataModule
            >>> data = ToyDataModule()
            >>> model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
            >>> gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader())
            >>> gapa(torch.randn(4, 1)).total(by=["north", "south", "north", "south"]).std.shape
            torch.Size([2, 1])
        """
        # A model's own squeeze(), or an index that is one number, takes the batch axis from one row.
        single = self.mean.ndim < self._axes
        rows, shape = (1, self.mean.shape) if single else (len(self.mean), self.mean.shape[1:])
        if not rows:
            raise GAPAError("The prediction has no rows to sum. Select some.")
        device, step = self.mean.device, max(1, ENTRIES_AT_ONCE // math.prod(shape))
        group = numbered("by", torch.zeros(rows) if by is None else by, rows).to(device)
        weight, sums, sizes = row_weights(weights, rows).to(device), None, []
        for start in range(0, rows, step):
            some = slice(start, start + step)
            part = self if rows <= step else self[some]
            loadings = part._loadings().reshape(-1, len(group[some]), math.prod(shape)).movedim(0, 2)
            sums = sums or GroupSums.zeros(int(group.max()) + 1, loadings.shape[1], loadings.shape[2], device)
            sizes.append(sums.add(group[some], weight[some], part, loadings))
        assert sums is not None
        if (entities := self._entities if entities is None else entities) is not None:
            entity, share = numbered("entities", entities, rows).to(device), self._entity_share()
            sums.add_entities(group, entity, torch.cat(sizes), share.reshape(rows, -1)[0])
        bounds = None
        if self._bounds is not None and (weight >= 0).all() and (self.quantile(0.0) >= 0).all():
            zero = torch.zeros(shape, dtype=torch.float64, device=device)
            bounds = Bounds(zero, zero + math.inf, False)
        return RegressionPrediction(
            **sums.fields(shape, self.variance.dtype),
            _bounds=bounds,
            _copula=self._copula and Copula(self._copula.shape, self._copula.loadings),
            _axes=1 + len(shape),
        )

    def _loadings(self) -> Tensor:
        """`(rank, *mean.shape)`: of the shared error, in units of each row's own noise."""
        if self._factors is None:
            raise no_covariance_error("total")
        factors = self._factors.reshape(-1, self._factors.shape[-1])
        loadings = factors if self._covariance is None else self._covariance.loadings(factors)
        if self._covariance is not None:
            loadings = loadings.expand(-1, self.mean.numel() // len(factors), -1)
        loadings = loadings.reshape(*self.mean.shape, -1).movedim(-1, 0)
        if self._common is None:
            return loadings
        common = (1 + loadings.square().sum(0)) * self._common / (1 - self._common).clamp_min(1e-6)
        return torch.cat([loadings, common.sqrt()[None].to(loadings)])

    def _entity_share(self) -> Tensor:
        """Shaped like `mean`."""
        share = self.mean.new_zeros(1) if self._covariance is None else self._covariance.entity_share
        return share.repeat(self.mean.numel() // len(share)).view(self.mean.shape)

    @property
    def _metrics(self) -> list[str]:
        return self._and_baseline(["nll", "crps", "cqm", "coverage90", "width90"])

    def _columns(
        self, level: float, conformal: bool, targets: list[str] | None, classes: list[str] | None
    ) -> Columns:
        lower, upper = self.interval(level, conformal)
        centres = {"mean": self.mean, "expected": self.mean + self.bias}
        return number_columns(centres | {"std": self.std, "lower": lower, "upper": upper}, targets)

    def _outcomes(self, y: Tensor, level: float, levels: Sequence[float]) -> dict[str, Tensor]:
        y = aligned(y, self.mean.shape)
        lower, upper = self.interval(level)
        columns = {"target": y, "mean": self.mean, "std": self.std, "doubt": self.std}
        columns |= {"lower": lower, "upper": upper, "needed": self._needed(y)}
        if self._bounds is not None:
            columns["on_bound"] = self._bounds.at(self.mean).side(y) != 0
        if self._step is not None:
            columns["step"] = self._step.expand_as(y)
        if self._constant is not None:
            columns["needed_constant"] = self.baseline._needed(y)
        return columns

    def _exported(self, level: float) -> dict[str, Tensor]:
        return super()._exported(level) | dict(zip(("lower", "upper"), self.interval(level), strict=True))

    def _labelled(self, y: Tensor) -> Tensor:
        """Which targets count. NaN never does, nor a marker, nor -100 for a token or a pixel."""
        y = self._like_mean(y)
        if y.isinf().any():
            raise GAPAError("The targets hold infinity. Correct it, or mark it as missing with NaN.")
        known = ~y.isnan() if self._missing is None else ~y.isnan() & ~self._missing.mask(y)
        return known & (y != IGNORED) if self._positional else known

    def _score(self, y: Tensor) -> Tensor:
        """The targets' normal scores. A bound is a range of scores, and takes the one nearest to zero."""
        y = self._like_mean(y)
        score = self._law.score(self._standardised(y))
        if self._bounds is None:
            return score
        return score.masked_fill(self._bounds.at(self.mean).side(y) * score < 0, 0)

    def _needed(self, y: Tensor) -> Tensor:
        """The lowest level whose interval holds each target."""
        level, y = (self._score(y).abs() / math.sqrt(2)).erf(), self._like_mean(y)
        return level if self._bounds is None else level.masked_fill(self._bounds.at(self.mean).beyond(y), 1)

    def _nonconformity(self, y: Tensor) -> Tensor:
        return -torch.special.log_ndtr(-self._score(y).abs())

    @property
    def _law(self) -> Distribution:
        if self._slopes is not None and self._shift is not None:
            return Spline(self._slopes, self._shift)
        return self._noise if isinstance(self._noise, Distribution) else GAUSSIAN

    @property
    def _shape(self) -> list[int]:
        """That of one example. A model's own squeeze() takes the batch axis from a batch of one."""
        fitted = [] if self._copula is None else [size for size in self._copula.shape if size > 1]
        squeezed = fitted and [*self.mean.shape] == fitted
        return fitted if squeezed else [size for size in self.mean.shape[1:] if size != 1]

    @property
    def _outputs(self) -> int:
        return math.prod(self._shape)

    @property
    def _joint(self) -> Copula:
        # Without validation data, as when built by hand, the outputs are independent.
        if self._copula is None and self._conformal is not None:
            raise GAPAError(f"How an example's outputs vary together was not fitted. {NEEDS_REPAIR}")
        return self._copula or INDEPENDENT

    def _cut(self, values: Tensor) -> Tensor:
        return values if self._bounds is None else self._bounds.at(self.mean).cut(values)

    def _rounded(self, values: Tensor) -> Tensor:
        """Counts were spread over their unit to fit the law, so the nearest whole number is the right one."""
        return values.round() + 0 if self._bounds is not None and self._bounds.whole else values

    def _like_mean(self, values: Tensor | float) -> Tensor:
        if isinstance(values, float) and self._bounds is not None:
            # The number 0.1 means the bound 0.1, which has the targets' precision.
            rounded = float(torch.tensor(values, dtype=torch.float32))
            values = rounded if any((end == rounded).any() for end in self._bounds.ends) else values
        values = torch.as_tensor(values, dtype=torch.float64, device=self.mean.device)
        return aligned(values, self.mean.shape) if values.ndim else values

    def _standardised(self, y: Tensor | float) -> Tensor:
        return (self._like_mean(y) - self.mean.double()) / self.std

    def _in_units(self, z: Tensor, std: Tensor | None = None) -> Tensor:
        std = self.std if std is None else std
        return self.mean + z.to(std.dtype) * std


RegressionPrediction._factors = DeferredField("_factors")  # type: ignore[assignment]
