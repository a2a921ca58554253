"""The labelled rows that a calibration is fitted on."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gapa_lightning.core.conformal import is_reserved

# A quarter of fewer entities would be one or none.
LEAST_GROUPS = 8


@dataclass(frozen=True)
class ValidationRows:
    """Labelled validation rows, or positions, in random order.

    Attributes:
        output: The model's, `(rows, channels)`.
        target: `(rows, channels)`, or `(rows, 1)` for class indices.
        raw: The method's variance `V` before calibration, `(rows, channels)`.
        place: The number of each row's example in the data, `(rows,)`.
        distance: From the training data, `(rows, 1)`, where the method measures one.
        features: What else the noise may depend on, `(rows, features)`.
        leverage: The squared length of the method's factors, `(rows, 1)`.
        factors: Those themselves, `(rows, rank)`, which only a smaller sample has.
        position: The step, `(rows, 1)`, where all examples have the same steps.
        own_noise: The noise variance `(channels,)` of a method that has fitted one itself, as a GP has.
        example_distance: `(rows, 1)`. Where each position has its own distance, the mean over its example.
        log_counts: For very many classes, `output` holds the true class's logit and then those of bins,
            and `target` is 0. These are the logs of the bins' sizes, shaped like `output`.
        classes: The true classes then, `(rows, 1)`.
        weight: That of each row's example, `(rows,)`.
        hashes: By which each row's example is recognised in the training data, `(rows, 1)`.
        group: `(rows,)`. Rows of one entity share a number, and these count up from 0.
    """

    output: Tensor
    target: Tensor
    raw: Tensor
    place: Tensor
    distance: Tensor | None = None
    features: Tensor | None = None
    leverage: Tensor | None = None
    factors: Tensor | None = None
    position: Tensor | None = None
    own_noise: Tensor | None = None
    example_distance: Tensor | None = None
    log_counts: Tensor | None = None
    classes: Tensor | None = None
    hashes: Tensor | None = None
    group: Tensor | None = None
    weight: Tensor | None = None

    def __getitem__(self, rows: Tensor | slice) -> "ValidationRows":
        parts = {name: part for name, part in vars(self).items() if part is not None and name != "own_noise"}
        return replace(self, **{name: part[rows] for name, part in parts.items()})

    @property
    def distinct(self) -> "ValidationRows":
        """Without the copies that stand for a row's weight. The rows must be whole examples."""
        return self[self.place.diff(prepend=self.place[:1] - 1) != 0]

    @property
    def reserved(self) -> Tensor:
        return is_reserved(self.units)

    @property
    def units(self) -> Tensor:
        """`(rows,)`: numbers for the examples or entities that are held out together."""
        return self.place if self.group is None or self.group.max() + 1 < LEAST_GROUPS else self.group

    def joined(self, other: "ValidationRows") -> "ValidationRows":
        """These rows, and then the other's."""
        names = [name for name, part in vars(self).items() if part is not None and name != "own_noise"]
        return replace(
            self, **{name: torch.cat([getattr(self, name), getattr(other, name)]) for name in names}
        )

    @property
    def rounding(self) -> Tensor:
        """`(channels,)`. A perfect fit is still only as exact as the output's type."""
        return torch.finfo(self.output.dtype).eps / 8 * self.output.double().abs().mean(0).clamp_min(1e-6)

    def squared_residuals(self) -> Tensor:
        return (self.target - self.output.double()).square() + self.rounding.square()
