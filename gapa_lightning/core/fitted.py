"""The one calibration: from any method's raw variance, and its distance if it has one, to a prediction."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gapa_lightning.core.bounds import Bounds
from gapa_lightning.core.conformal import ClassScores, Conformal
from gapa_lightning.core.copula import Copula
from gapa_lightning.core.familiarity import Familiarity
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.noise.law import Conditions, NoiseLaw
from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.errors import GAPAWarning
from gapa_lightning.storage.records import Record

# Far from the data the variance gains this many times the baseline's: four times the width in all.
FLOOR = 15


class Measurement(NamedTuple):
    """What a method has measured of a batch. Only GAPA gives more than `raw` and a distance.

    Attributes:
        raw: The variance `V`, shaped like the output. A classifier may give only its mean over the classes.
        distance: From the training data: `(batch,)`, or `(batch, positions)`.
        features: What else the noise may depend on, with one more axis than `distance`.
        unpadded: A distance for each position again, with NaN at padding.
    """

    raw: Tensor
    distance: Tensor | None = None
    features: Tensor | None = None
    unpadded: Tensor | None = None


class Calibration(Record, schema="calibration"):
    """The total `θ₂ + θ₁ V + θ₃ J + FLOOR · baseline · F`: a variance, or a squared temperature.

    `V` is the raw variance. `J` and `F` grow with the distance. A noise law may rescale all but the floor for
    each row. Tensors broadcast against the output.
    """

    constant: Tensor
    raw_weight: Tensor
    distance_weight: Tensor
    # The total of the baseline, which is the same for every row.
    baseline: Tensor
    familiarity: Familiarity | None
    noise: NoiseLaw | None = None
    conformal: Conformal | None = None
    bounds: Bounds | None = None
    copula: Copula | None = None
    # A classifier's.
    offsets: Tensor | None = None
    class_scores: ClassScores | None = None
    # Where `familiarity` is of positions: that of the examples' mean distances.
    examples: Familiarity | None = None

    @property
    def weights(self) -> Tensor:
        return torch.stack([self.constant, self.raw_weight, self.distance_weight])

    def predict(
        self, layout: OutputLayout, mean: Tensor, measured: Measurement, position: Tensor | None = None
    ) -> AnyPrediction:
        """`mean` is the model's output. `position` gives each row's step, where the rows are positions."""
        raw, distance, features, unpadded = measured
        dtype, familiarity, floor, unfamiliar = raw.dtype, self.familiarity, None, None
        shared: dict[str, Any] = {"mean": mean, "_conformal": self.conformal, "_axes": max(1, layout.ndim)}
        constant, raw_weight, distance_weight, highest_floor = self._cast(dtype)
        added = raw_weight * raw
        if familiarity is not None and distance is not None:
            shape = [-1, *[1] * (mean.ndim - 1)] if mean.ndim else []
            if unpadded is None or self.examples is None:
                shared |= {"_novelty": familiarity.novelty(distance), "_distance": distance}
            else:
                whole, places = unpadded.nanmean(1), layout.positions(mean).shape
                shape = [-1, *places][-mean.ndim :]
                novelty = familiarity.novelty(unpadded).view(-1, *layout.without_channels(places))
                shared |= {
                    "_novelty": self.examples.novelty(whole),
                    "_distance": whole,
                    "_position_novelty": novelty,
                }
            distance = distance.reshape(shape)
            features = None if features is None else features.reshape(*distance.shape, features.shape[-1])
            if familiarity.lengthscale:
                added = added.addcmul(distance_weight, familiarity.variance(distance))
                unfamiliar = familiarity.floor(distance)
                floor = highest_floor * unfamiliar
        elif features is not None:
            features = features.view(-1, *[1] * (mean.ndim - 1), features.shape[-1])
        if position is None and self.noise is not None and self.noise.steps:
            position = self._positions(layout, mean, self.noise.steps)
        total = added if layout.task.has_classes else added + constant
        seen = Conditions(mean, raw, total, distance, unfamiliar, features, position)
        return layout.task.predict(self, layout, seen, added, floor, **shared)

    @cached_property
    def _cast(self) -> Callable[[torch.dtype], list[Tensor]]:
        """A small network's prediction costs as much in calls as in arithmetic, so this is done once."""
        parts = (self.constant, self.raw_weight, self.distance_weight, FLOOR * self.baseline)
        return cache(torch.inference_mode(False)(lambda dtype: [part.to(dtype) for part in parts]))

    def _positions(self, layout: OutputLayout, mean: Tensor, steps: int) -> Tensor:
        """An output of another length goes on counting. An image of another size has no known pixels."""
        position = layout.positions(mean)
        if position.numel() != steps and sum(size != 1 for size in position.shape) > 1:
            return torch.full_like(position, steps // 2)
        if position.numel() > steps and self.noise is not None and self.noise.steps_differ:
            warnings.warn(
                f"The prediction has {position.numel()} steps and the validation examples had {steps}. "
                "Later steps get the noise of the last of those. Fit again with examples of this length.",
                GAPAWarning,
                stacklevel=2,
            )
        return position

    def reshaped(self, channels: list[int], per_channel: bool) -> "Calibration":
        """With this shape for the channels. A classifier's θ is not `per_channel`."""
        names = ["offsets", *["constant", "raw_weight", "distance_weight", "baseline"] * per_channel]
        parts = {
            name: getattr(self, name).reshape(channels) for name in names if getattr(self, name) is not None
        }
        bounds = self.bounds and self.bounds._map(lambda end: end.reshape(channels))
        return replace(self, **parts, bounds=bounds, noise=self.noise and self.noise.reshaped(channels))
