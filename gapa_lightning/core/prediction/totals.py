"""Sums over groups of rows whose errors are partly shared. No matrix of rows by rows is ever built."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.core.noise.spline import KNOTS, variance_of
from gapa_lightning.errors import GAPAError

# A row's law is read at these levels: whole normal scores, as far out as validation rows say much of it.
LEVELS = [statistics.NormalDist().cdf(score) for score in range(-3, 4)]
# Rows are taken so many entries at a time.
ENTRIES_AT_ONCE = 2**13
# A stretch that a bound has flattened keeps this share of the mean slope.
LEAST_SLOPE = 0.02


def numbered(name: str, labels: Any, rows: int) -> Tensor:
    """`(rows,)`: the place of each row's label among the distinct ones, in sorted order."""
    values = _one_for_each_row(name, labels, rows)
    try:
        if not (values != values).any():
            return torch.from_numpy(np.unique(values, return_inverse=True)[1])
    except TypeError:
        pass
    raise GAPAError(
        f"{name} has missing values, or mixes numbers and text. Give every row one kind of label."
    )


def row_weights(weights: Any, rows: int) -> Tensor:
    if weights is None:
        return torch.ones(rows, dtype=torch.float64, device="cpu")
    values = _one_for_each_row("weights", weights, rows)
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise GAPAError("weights must be finite numbers. Give a row that should not count the weight 0.")
    return torch.from_numpy(values.astype(np.float64))


def _one_for_each_row(name: str, values: Any, rows: int) -> np.ndarray:
    if isinstance(values, Tensor):
        values = (values.double() if values.is_floating_point() else values).numpy(force=True)
    values = np.asarray(values)
    if values.shape not in ((rows,), (rows, 1)):
        raise GAPAError(
            f"{name} has shape {values.shape}, and the prediction has {rows} rows. Pass one value for each "
            "row, in the prediction's order."
        )
    return values.reshape(rows)


@dataclass
class GroupSums:
    """Running sums for each group and channel, in float64."""

    mean: Tensor
    bias: Tensor
    # The variance of the rows' own noise, and the loadings of their shared error, in the target's units.
    own: Tensor
    shared: Tensor
    # How the rows' laws differ from a Gaussian, weighted like a third and a fourth cumulant.
    skew: Tensor
    tails: Tensor

    @classmethod
    def zeros(cls, groups: int, channels: int, rank: int, device: torch.device) -> "GroupSums":
        ends = (), (), (), (rank,), (len(LEVELS) - 1,), (len(LEVELS) - 1,)
        return cls(*(torch.zeros(groups, channels, *e, dtype=torch.float64, device=device) for e in ends))

    def add(self, group: Tensor, weight: Tensor, rows: Any, loadings: Tensor) -> Tensor:
        """Add a regression prediction. Returns the weighted size of each row's own noise."""

        def flat(values: Tensor) -> Tensor:
            return values.reshape(len(group), -1).double()

        std = flat(rows.std)
        size = weight[:, None] * std
        own = size * (1 + loadings.square().sum(2)).rsqrt()
        slopes = torch.stack([flat(rows.quantile(level)) for level in LEVELS], 2).diff()
        slopes = (slopes / std[..., None]).nan_to_num(1, 1, 1)
        self.mean.index_add_(0, group, weight[:, None] * flat(rows.mean))
        self.bias.index_add_(0, group, weight[:, None] * flat(rows.bias))
        self.own.index_add_(0, group, own.square())
        self.shared.index_add_(0, group, own[..., None] * loadings)
        self.skew.index_add_(0, group, size[..., None] ** 3 * (slopes - slopes.flip(2)) / 2)
        self.tails.index_add_(0, group, size[..., None] ** 4 * ((slopes + slopes.flip(2)) / 2 - 1))
        return own

    def add_entities(self, group: Tensor, entity: Tensor, own: Tensor, share: Tensor) -> None:
        """The covariance of each two rows of one entity in one group."""
        entities = int(entity.max()) + 1
        pairs, pair = (group * entities + entity).unique(return_inverse=True)
        summed = own.new_zeros(len(pairs), own.shape[1]).index_add_(0, pair, own)
        self.own.mul_(1 - share).index_add_(0, pairs // entities, share * summed.square())

    def fields(self, shape: torch.Size, dtype: torch.dtype) -> dict[str, Any]:
        """Those of the sums' `RegressionPrediction`, each of whose rows has this shape."""
        own, epistemic = self.own.clamp_min(torch.finfo(dtype).tiny), self.shared.square().sum(2)
        variance = own + epistemic
        parts = {"mean": self.mean, "variance": variance, "epistemic": epistemic, "_bias": self.bias}
        parts |= {"_shift": self.bias * variance.rsqrt(), "_slopes": self._slopes(variance)}
        fields = {name: part.view(len(part), *shape, *part.shape[2:]) for name, part in parts.items()}
        fields["_factors"] = (self.shared * own.rsqrt()[..., None]).flatten(1)
        return {name: part.to(dtype) for name, part in fields.items()}

    def _slopes(self, variance: Tensor) -> Tensor:
        """The spline of each sum: a row's own for one row, and more and more Gaussian for many."""
        variance = variance[..., None]
        between = 1 + (self.skew / variance**1.5).nan_to_num(0) + (self.tails / variance**2).nan_to_num(0)
        # Knots lie half a score apart.
        inner = 2 * between.shape[2] - 1
        slopes = F.interpolate(between.clamp_min(LEAST_SLOPE), inner, mode="linear", align_corners=True)
        slopes = F.pad(slopes, [(KNOTS - inner) // 2] * 2, mode="replicate")
        return slopes * variance_of(slopes).rsqrt()[..., None]
