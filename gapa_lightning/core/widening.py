"""The variance that a table's rows gain where no validation row can vouch for them.

Those are rows after the last labelled time, and rows of an entity that the model has no input for.
"""

from dataclasses import field, replace

from torch import Tensor

from gapa_lightning.storage.records import Record

# Labels for so many later rows make up half of the time that has passed.
HALF_ROWS = 10
# An input is within its range up to this share of it.
MARGIN = 0.05


class Widening(Record, schema="widening"):
    """It reads the model's input, `(batch, inputs)`. A classifier counts as one target.

    Attributes:
        time_input: The input that holds the time. `last` and `span` are in its units.
        growth: `(2, targets)`. A row `h` spans after `last` gains `growth[0] h + growth[1] h²`.
        backtest: For each stretch of the backtest: its furthest horizon, its number of predictions, how many
            times larger its errors were than before the cut and, for a regression, the share that a 90%
            interval from before the cut held.
        limits: `(2, inputs)`, the lowest and highest inputs. None once later rows have been labelled.
        entity_inputs: A row in which all of these inputs are 0 gains `new_entity`, `(targets,)`.
    """

    time_input: int | None = None
    last: float = 0.0
    span: float = 1.0
    growth: Tensor | None = None
    backtest: list[list[float]] = field(default_factory=list)
    limits: Tensor | None = None
    entity_inputs: Tensor | None = None
    new_entity: Tensor | None = None

    def floor(self, x: Tensor, mean: Tensor, floor: Tensor) -> Tensor:
        """What a row's variance gains in all, given the `floor` that its distance gives it."""

        def shaped(gain: Tensor) -> Tensor:
            shape = mean.shape if gain.numel() == mean.numel() else [-1, *[1] * (mean.ndim - 1)]
            return gain.reshape(shape).to(floor.dtype)

        if self.growth is not None:
            horizon = self.ahead(x)[:, None] / self.span
            # Both stand for the error of a row beyond the data.
            floor = floor.maximum(shaped(horizon * (self.growth[0] + horizon * self.growth[1])))
        return floor if self.new_entity is None else floor + shaped(self.is_new(x)[:, None] * self.new_entity)

    def ahead(self, x: Tensor) -> Tensor:
        """`(batch,)`: how long after `last` each row is."""
        return (x[:, self.time_input].double() - self.last).clamp_min(0)

    def tried(self, x: Tensor) -> Tensor | None:
        """`(batch,)`: later rows and new entities whose inputs are no further out of range than their time.

        They are unfamiliar only as a trial's rows were, so its errors replace the guess from their distance.
        """
        if self.limits is None:
            return None
        low, high = self.limits
        horizon = x.new_zeros(x.shape[0]) if self.growth is None else self.ahead(x) / self.span
        margin = (horizon[:, None] + MARGIN) * (high - low)
        like_a_trial = horizon > 0 if self.new_entity is None else (horizon > 0) | self.is_new(x)
        return like_a_trial & ((x >= low - margin) & (x <= high + margin)).all(1)

    def is_new(self, x: Tensor) -> Tensor:
        return x[:, self.entity_inputs].sum(1) == 0

    def after(self, x: Tensor) -> "Widening":
        """Once the calibration has learnt from these rows' labels, and so knows the errors of their time."""
        if self.growth is None or not len(ahead := self.ahead(x)[self.ahead(x) > 0]):
            return self
        passed = float(ahead.median()) * len(ahead) / (len(ahead) + HALF_ROWS)
        return replace(self, last=self.last + passed, limits=None)
