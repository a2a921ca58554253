"""What a noise law is, and the Gaussian."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.storage.records import Record
from gapa_lightning.storage.schemas import FIRST_LAW

LOG_2PI = math.log(2 * math.pi)


class Distribution:
    """That of `z = (target - mean) / std`. Its parameters broadcast against a prediction."""

    def log_prob(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def score(self, z: Tensor) -> Tensor:
        """The standard normal value that has the same probability below it as `z`."""
        raise NotImplementedError

    def at(self, score: Tensor) -> Tensor:
        """The inverse of `score`."""
        raise NotImplementedError

    def crps(self, z: Tensor) -> Tensor:
        """`E|Z - z| - E|Z - Z'| / 2`."""
        raise NotImplementedError

    def central(self, score: float) -> tuple[Tensor, Tensor]:
        """The points of the scores `-score` and `score`."""
        end = torch.full((), score, dtype=torch.float64, device="cpu")
        return self.at(-end), self.at(end)


@dataclass(frozen=True)
class Conditions:
    """What a law may depend on. All broadcast against `mean`, and `features` has one more axis.

    Attributes:
        total: The variance that the weights θ give.
        unfamiliar: From 0 among the validation rows to 1 far from them.
        features: Any further numbers about each example or position.
        position: The index of the step, where the output runs along steps.
    """

    mean: Tensor
    raw: Tensor
    total: Tensor
    distance: Tensor | None = None
    unfamiliar: Tensor | None = None
    features: Tensor | None = None
    position: Tensor | None = None


class NoiseLaw(Record):
    """A law that is the same for all rows is also a `Distribution`. Any other defines `given`."""

    # Its name in files.
    name: ClassVar[str]
    # Whether the variances that the law will scale are fitted by a loss for heavy tails.
    heavy_tailed: ClassVar[bool] = True

    @classmethod
    def fit(
        cls, rows: ValidationRows, total: Tensor, censored: Tensor, start: "NoiseLaw | None"
    ) -> tuple[Self, Tensor | float]:
        """The law, and a factor `(channels,)` for `total`.

        Args:
            total: The variance so far, `(rows, channels)`.
            censored: -1 for a target on its lower bound, 1 for one on its upper bound, and otherwise 0.
            start: An earlier law for the same `total`, which is to be repaired.
        """
        raise NotImplementedError

    def given(self, conditions: Conditions) -> tuple[Tensor, Tensor] | None:
        """A `Spline`'s slopes in units of `√total`, and the bias in the target's units."""
        return None

    @property
    def steps(self) -> int:
        """How many steps the law tells apart."""
        return 0

    @property
    def steps_differ(self) -> bool:
        """Whether the noise changes much from step to step."""
        return False

    def reshaped(self, channels: list[int]) -> Self:
        """With this shape for its axis or axes of channels."""
        return self

    def state(self) -> dict[str, Any]:
        return super().state() | {"law": self.name}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "NoiseLaw":
        laws = {law.name: law for law in NoiseLaw.__subclasses__()}
        return super(NoiseLaw, laws[state.get("law", FIRST_LAW)]).from_state(state)


class Gaussian(NoiseLaw, Distribution, schema="gaussian"):
    """The paper's law. A first fit learns nothing, and a repair only rescales the variance."""

    name, heavy_tailed = "gaussian", False

    @classmethod
    def fit(
        cls, rows: ValidationRows, total: Tensor, censored: Tensor, start: NoiseLaw | None
    ) -> tuple[Self, Tensor | float]:
        return cls(), 1.0 if start is None else (rows.squared_residuals() / total).nanmean(0)

    def log_prob(self, z: Tensor) -> Tensor:
        return -0.5 * (z.square() + LOG_2PI)

    def score(self, z: Tensor) -> Tensor:
        return z

    def at(self, score: Tensor) -> Tensor:
        return score

    def crps(self, z: Tensor) -> Tensor:
        return mean_absolute(z, 1.0) - 1 / math.sqrt(math.pi)


GAUSSIAN = Gaussian()


def mean_absolute(mean: Tensor, scale: Tensor | float) -> Tensor:
    """`E|X|` for `X ~ N(mean, scale²)`."""
    z = mean / (scale * math.sqrt(2))
    return mean * z.erf() + scale * math.sqrt(2 / math.pi) * (-z.square()).exp()


def score_of_tail(log_tail: Tensor) -> Tensor:
    """The normal score with this log probability above it, also where that probability underflows."""
    far = (-2 * log_tail - (-4 * math.pi * log_tail).log()).sqrt()
    return torch.where((log_tail > -700) | log_tail.isinf(), -torch.special.ndtri(log_tail.exp()), far)
