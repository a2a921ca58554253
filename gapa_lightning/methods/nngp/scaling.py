"""From the user's inputs and targets to the float64 matrices that the GP sees, and back."""

from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.rows import LOADER_STRIDE
from gapa_lightning.core.targets import aligned, class_labels
from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.records import Record

Mode = Literal["auto", "columns", "rows", "none"]
Pair = tuple[Tensor, Tensor]


class Scalers(Record, schema="scalers"):
    """Means and scales are `(features,)` and `(outputs,)`. `classes` is None for regression.

    `input_weights`, where they were chosen, multiply the standardised columns.
    """

    by_row: bool
    input_mean: Tensor
    input_scale: Tensor
    target_mean: Tensor
    target_scale: Tensor
    target_shape: list[int]
    classes: int | None
    input_weights: Tensor | None = None

    @classmethod
    def measure(cls, x: Tensor, y: Tensor, mode: Mode, labels: Tensor | None = None) -> "Scalers":
        """Where the rows are a sample, `labels` has the classes of all rows."""
        inputs = _moments(x.reshape(len(x), -1), mode == "columns")
        if y.is_floating_point():
            targets = _moments(y.reshape(len(y), -1), mode != "none")
            return cls(mode == "rows", *inputs, *targets, list(y.shape[1:]), None)
        lowest, highest = map(int, (y if labels is None else labels).long().aminmax())
        if y.numel() != len(y) or lowest < 0 or not 0 < highest < len(y) or lowest == highest:
            raise GAPAError(
                f"Integer targets mean classes, but these have shape {tuple(y.shape)} and run from {lowest} "
                f"to {highest}. Give each row one of two or more classes, numbered from 0, or convert the "
                "targets to floats for regression."
            )
        return cls(mode == "rows", *inputs, *_moments(y.new_zeros(1, highest + 1), False), [], highest + 1)

    @property
    def mode(self) -> Mode:
        by_column = self.input_mean.any() or (self.input_scale != 1).any()
        return "rows" if self.by_row else "columns" if by_column else "none"

    @property
    def layout(self) -> OutputLayout:
        shape = [self.classes] if self.classes else self.target_shape
        return OutputLayout("classification" if self.classes else "regression", 1 + len(shape), shape, False)

    def inputs(self, x: Tensor) -> Tensor:
        """`(rows, features)`."""
        features = len(self.input_mean)
        if x.shape[1:].numel() != features:
            raise GAPAError(
                f"The input has shape {tuple(x.shape)}, but the GP was fitted on rows of {features} values. "
                f"Pass a batch shaped (batch, {features})."
            )
        x = x.reshape(len(x), features).to(self.input_mean, copy=True)
        if not self.by_row or not len(x):
            x = x.sub_(self.input_mean).div_(self.input_scale)
            return x if self.input_weights is None else x.mul_(self.input_weights)
        for part in x.split(1024):
            # Starting from one of its own values leaves a constant row exactly zero.
            part.sub_(part[:, :1].clone()).sub_(part.mean(1, keepdim=True))
            scale = part.square().mean(1, keepdim=True).sqrt()
            part.div_(scale.where(scale > 0, 1))
        return x

    def targets(self, y: Tensor) -> Tensor:
        """`(rows, outputs)`. Classes become `one_hot - 1 / classes`."""
        y = y.to(self.target_mean.device)
        if self.classes is not None:
            labels = class_labels(y, (len(y), self.classes), -1)[:, 0]
            if (labels < 0).any():
                raise GAPAError("Some rows have a label that means 'ignore'. Leave those rows out.")
            return F.one_hot(labels, self.classes).double() - 1 / self.classes
        y = aligned(y, (len(y), *self.target_shape)).reshape(len(y), -1)
        return (y.double() - self.target_mean) / self.target_scale

    def pair(self, x: Tensor, y: Tensor) -> Pair:
        return self.inputs(x), self.targets(y)

    def mean(self, mean: Tensor) -> Tensor:
        """`(rows, outputs)` in the shape and units of the targets."""
        return self._shaped(mean * self.target_scale + self.target_mean)

    def variance(self, variance: Tensor) -> Tensor:
        """`(rows,)` in the shape and units of the targets."""
        return self._shaped(variance[:, None] * self.target_scale.square())

    def _shaped(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), *self.layout.channel_shape)


def _moments(columns: Tensor, measured: bool) -> tuple[Tensor, Tensor]:
    if not measured:
        zeros = torch.zeros(columns.shape[1], dtype=torch.float64, device=columns.device)
        return zeros, zeros + 1
    std, mean = torch.std_mean(columns.double(), 0, correction=0)
    return mean, std.where((columns != columns[0]).any(0), 1)


def finite_rows(values: Any, what: str, gaps: bool = False, place: Tensor | None = None) -> Tensor:
    """A tensor or array with a row for each example, at its `place` in the data. `gaps` allows NaN."""
    try:
        values = values if torch.is_tensor(values) else torch.from_numpy(np.require(values, None, ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise GAPAError(f"The {what} are not an array of numbers. Pass a tensor or a numpy array.") from error
    if values.ndim == 0:
        raise GAPAError(f"The {what} are a single number. Pass an array with a row for each example.")
    if not (finite := ~values.isinf() if gaps else values.isfinite()).all():
        row = int((~finite).reshape(len(values), -1).any(1).nonzero()[0])
        row = row if place is None else int(place[row]) % LOADER_STRIDE
        raise GAPAError(
            f"The {what} hold {'' if gaps else 'NaN or '}infinity in row {row}, counting from 0. "
            "Remove or fill those values."
        )
    return values.detach()


def labelled(x: Any, y: Any, what: str, place: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs, targets and places of the rows that have a target. NaN marks a missing one."""
    x, y = finite_rows(x, f"{what} inputs", False, place), finite_rows(y, f"{what} targets", True, place)
    if len(x) != len(y):
        raise GAPAError(f"There are {len(x)} {what} inputs but {len(y)} targets. Give one for each row.")
    y, place = y.to(x.device), torch.arange(len(x)) if place is None else place
    if (gaps := y.isnan().reshape(len(y), y.shape[1:].numel())).any():
        kept = ~gaps.all(1)
        x, y, place = x[kept], y[kept], place[kept.cpu()]
    if what == "training" and y.isnan().any():
        raise GAPAError(
            "Some training rows have NaN for only some of their targets, and the outputs of an NNGP share "
            "one kernel matrix. Fit a GP for each output, or leave those rows out."
        )
    return x, y, place


def finite_pair(x: Any, y: Any, what: str, fewest: int) -> Pair:
    x, y, _ = labelled(x, y, what)
    check_count(len(x), what, fewest)
    return x, y


def check_count(rows: int, what: str, fewest: int) -> None:
    if rows < fewest:
        raise GAPAError(f"There are {rows} {what} rows. Supply at least {fewest}.")
