"""The sizes and scalers of a data set, from one pass over its batches."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError


@dataclass(frozen=True)
class Scaling:
    """Means and scales, shaped `(inputs,)` and `(outputs,)`. For classes the outputs are left unscaled."""

    input_mean: Tensor
    input_scale: Tensor
    target_mean: Tensor
    target_scale: Tensor
    batches: int


class _Moments:
    """Running column means and deviations in float64."""

    def __init__(self, first: Tensor) -> None:
        # Sums about a row of the data do not cancel, and are exactly zero for a constant column.
        self.origin = first[0].double()
        self.sum = torch.zeros_like(self.origin)
        self.squares = torch.zeros_like(self.origin)
        self.rows = 0

    def update(self, values: Tensor) -> None:
        centred = values - self.origin
        self.sum += centred.sum(0)
        self.squares += centred.square().sum(0)
        self.rows += len(values)

    def mean_and_scale(self, what: str, *, pooled: bool = False) -> tuple[Tensor, Tensor]:
        """For each column, or with `pooled` the same two numbers for all of them."""
        if bad := (~self.squares.isfinite()).nonzero().flatten().tolist():
            raise GAPAError(
                f"The training {what} hold NaN or infinity in column {bad[0]}, counting from 0. "
                "Remove or fill those values."
            )
        offset = self.sum / self.rows
        mean, variance = self.origin + offset, (self.squares / self.rows - offset.square()).clamp_min(0)
        if pooled:
            variance = (variance.mean() + mean.var(correction=0)).expand_as(mean)
            mean = mean.mean().expand_as(mean)
        return mean, torch.where(variance > 0, variance.sqrt(), 1)


def flat_pair(batch: Any) -> tuple[Tensor, Tensor]:
    """A batch as inputs `(batch, inputs)` and targets `(batch, targets)`."""
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and all(map(torch.is_tensor, batch))):
        raise GAPAError("The batch is not a pair of tensors. Make the loader yield (inputs, target).")
    x, y = batch
    if len(x) != len(y):
        raise GAPAError(f"The batch has {len(x)} inputs but {len(y)} targets. Give one target for each row.")
    return x.reshape(len(x), -1), y.reshape(len(y), -1)


def are_images(x: Tensor) -> bool:
    return sum(size > 1 for size in x.shape[1:]) > 1


def measure_scaling(loader: Iterable[Any]) -> Scaling:
    """Stream the training batches. Integer targets are classes, with one output each.

    Inputs with several axes, such as images, share one mean and scale: a pixel that is nearly always
    blank would otherwise be magnified hundreds of times.
    """
    batches, lowest, highest = 0, 0, 0
    for batch in loader:
        x, y = (part.cpu() for part in flat_pair(batch))
        if batches == 0:
            inputs, targets = _Moments(x), _Moments(y)
        inputs.update(x)
        targets.update(y)
        if not y.is_floating_point():
            lowest, highest = min(lowest, int(y.min())), max(highest, int(y.max()))
        batches += 1
    if batches == 0:
        raise GAPAError("The training loader yields no batches. Give it data.")
    input_scaling = inputs.mean_and_scale("inputs", pooled=are_images(batch[0]))
    if y.is_floating_point():
        return Scaling(*input_scaling, *targets.mean_and_scale("targets"), batches)
    if y.shape[1] != 1 or lowest < 0 or not 0 < highest < targets.rows:
        raise GAPAError(
            f"Integer targets mean classes, but these are {y.shape[1]} a row and run from {lowest} to "
            f"{highest} in {targets.rows} rows. Give each row one class, numbered from 0, or convert the "
            "targets to floats for regression."
        )
    classes = highest + 1
    return Scaling(*input_scaling, torch.zeros(classes), torch.ones(classes), batches)
