"""What a task has to know."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from gapa_lightning.core.bounds import BoundsOption
from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.noise.law import Conditions
from gapa_lightning.core.prediction import Prediction
from gapa_lightning.core.targets import IGNORED, aligned

# By the value of the option `task`, which is also the task's name in files.
TASKS: dict[str, "Task"] = {}


@dataclass(frozen=True)
class Request:
    """The user's options for a calibration, and what else its fit should know.

    Attributes:
        extent: The lowest and highest of other known targets, such as the training ones, `(2, channels)`.
        earlier: A calibration to repair, with flat channels.
        quiet: Whether the rows have been reported on before.
        linked: Whether the prediction comes through a link, as that of counts does.
    """

    noise: str = "learned"
    bounds: BoundsOption = None
    class_offsets: bool | None = None
    missing: list[float] | None = None
    extent: Tensor | None = None
    earlier: Calibration | None = None
    quiet: bool = False
    linked: bool = False


class OutputBatch(NamedTuple):
    """What a task makes a prediction from.

    Attributes:
        seen: The model's output, and the `pooled` total without its floor.
        added: What the variance and the distance add to the total, for each output.
        floor: What the total gains far from the data.
        positional, class_axis, link: As in `OutputLayout`.
        factors: As in `Measurement`.
        tried: The rows `(batch,)` whose floor takes the place of a widening by their leverage.
        common: The part of `floor` that is one error for all rows, as a drift in time is.
    """

    seen: Conditions
    added: Tensor
    floor: Tensor | None
    positional: bool
    class_axis: int | None
    link: str | None
    factors: Tensor | None = None
    common: Tensor | None = None
    tried: Tensor | None = None


class Task:
    """`class Counts(Task, name="counts")` makes `task="counts"` an option.

    How its predictions are scored, written and checked is up to its `prediction_type`.
    """

    prediction_type: ClassVar[type[Prediction]]
    metrics: tuple[str, ...]
    # Whether targets are labels. All channels then share one θ, and the output may be probabilities.
    has_classes = False
    # Whether an example's outputs compete for one label.
    exclusive = False
    # Whether errors are fitted together: those of an example's outputs, and those of different rows.
    correlated = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            TASKS[name] = cls()

    def channel_axis(self, output: Tensor, target: Tensor, last_layer: int | None) -> int | None:
        return last_layer

    def targets(self, target: Tensor, shape: torch.Size, class_axis: int | None) -> Tensor:
        """Checked targets, with the axes of an output of this shape."""
        return aligned(target, shape)

    def check_labels(self, target: Tensor, channels: int) -> None:
        """What can be told from the targets alone."""

    def labelled(self, target: Tensor, positional: bool) -> Tensor:
        """Which rows of `(..., channels)` targets have a label. NaN marks an entry that has none."""
        known = ~target.isnan().all(-1)
        return known & (target != IGNORED).all(-1) if positional else known

    def pooled(self, variance: Tensor, class_axis: int | None = -1) -> Tensor:
        """The variance that each output's distribution takes."""
        return variance

    def nll(self, output: Tensor, target: Tensor, total: Tensor, robust: bool = False) -> Tensor:
        """The loss that θ and the variational parameters are fitted by. `robust` suits heavy tails."""
        raise NotImplementedError

    def fit_weights(self, rows: ValidationRows, terms: Tensor, offset: Tensor, robust: bool) -> Tensor:
        """θ, with one entry on its first axis for each term."""
        raise NotImplementedError

    def skill(self, rows: ValidationRows) -> tuple[float, str]:
        """How much better the output is than a constant, from 0 (not at all) to 1, and the score in words."""
        raise NotImplementedError

    def row_nll(self, rows: ValidationRows, total: Tensor, robust: bool) -> Tensor:
        return self.nll(rows.output.double(), rows.target, total, robust)

    def fit_baseline(self, rows: ValidationRows) -> Tensor:
        """The total of the baseline, which is the same for every row."""
        ones = torch.ones_like(self.pooled(rows.raw.double()))
        return self.fit_weights(rows, ones[None], 0 * ones, False)[0]

    def check_request(self, request: Request, channels: int) -> None:
        """What can be told from the options alone."""

    def screened(self, rows: ValidationRows, *, warn: bool = False) -> ValidationRows:
        """Without the labels that would throw a fit off."""
        return rows

    def fit(
        self, rows: ValidationRows, terms: Tensor, offset: Tensor, request: Request
    ) -> tuple[Tensor, dict[str, Any]]:
        """θ, and the fields of the calibration that are this task's own."""
        return self.fit_weights(rows, terms, offset, False), {}

    def from_reserved(self, prediction: Any, rows: ValidationRows, shape: list[int]) -> dict[str, Any]:
        """Further such fields, from the reserved rows. `shape` is that of the channels."""
        return {}

    def predict(self, fitted: Calibration, batch: OutputBatch, **shared: Any) -> Any:
        """A `prediction_type`. `shared` holds the fields that every prediction has."""
        raise NotImplementedError
