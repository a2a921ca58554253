"""What a method measures, and the one calibration that `predicting.py` applies to it."""

from collections.abc import Callable
from dataclasses import field, replace
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gapa_lightning.core.acceptance import Acceptance
from gapa_lightning.core.alarm import Alarm
from gapa_lightning.core.bounds import Bounds
from gapa_lightning.core.conformal import ClassScores, Conformal
from gapa_lightning.core.copula import Copula
from gapa_lightning.core.covariance import Covariance
from gapa_lightning.core.drift import Drift
from gapa_lightning.core.familiarity import Familiarity
from gapa_lightning.core.missing import Missing
from gapa_lightning.core.noise.law import NoiseLaw
from gapa_lightning.core.widening import Widening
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
        factors: `(batch, rank)`. Their inner products are the posterior covariances between rows, in units
            of the noise variance. All outputs share them.
        blind: Like `raw`: a variance for the rows that the model knows nothing of, such as a new user's. It
            counts unless the validation rows held enough of them.
        first: The number of the output's first position, where the model has left out earlier ones.
    """

    raw: Tensor
    distance: Tensor | None = None
    features: Tensor | None = None
    unpadded: Tensor | None = None
    factors: Tensor | None = None
    blind: Tensor | None = None
    first: int = 0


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
    covariance: Covariance | None = field(default=None, kw_only=True)
    # A classifier's.
    offsets: Tensor | None = None
    class_scores: ClassScores | None = None
    # Where `familiarity` is of positions: that of the examples' mean distances.
    examples: Familiarity | None = None
    # A regression's.
    missing: Missing | None = None
    # The option as it was given, which a repair keeps.
    class_offsets: bool | None = None
    # A table's.
    widening: Widening | None = None
    # For `accept`, and for following drift.
    acceptance: Acceptance | None = None
    alarm: Alarm | None = None
    drift: Drift | None = None

    @property
    def weights(self) -> Tensor:
        return torch.stack([self.constant, self.raw_weight, self.distance_weight])

    @cached_property
    def weights_as(self) -> Callable[[torch.dtype], list[Tensor]]:
        """θ₂, θ₁, θ₃ and the highest floor, cast once: for a small network each call of torch counts."""
        parts = (self.constant, self.raw_weight, self.distance_weight, FLOOR * self.baseline)
        return cache(torch.inference_mode(False)(lambda dtype: [part.to(dtype) for part in parts]))

    def reshaped(self, channels: list[int], per_channel: bool) -> "Calibration":
        """With this shape for the channels. A classifier's θ is not `per_channel`."""
        names = ["offsets", *["constant", "raw_weight", "distance_weight", "baseline"] * per_channel]
        parts = {
            name: getattr(self, name).reshape(channels) for name in names if getattr(self, name) is not None
        }
        for name in ("bounds", "missing", "drift"):
            if (record := getattr(self, name)) is not None:
                parts[name] = record._map(lambda part: part.reshape(channels))
        return replace(self, **parts, noise=self.noise and self.noise.reshaped(channels))
