"""Noise laws: the distribution of `z = residual / std`, with mean 0 and variance 1, for each output."""

import dataclasses
import math
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from gapa_lightning.calibration.mixture_fit import LOG_2PI, fit_mixture
from gapa_lightning.storage.records import Record
from gapa_lightning.storage.schemas import FIRST_LAW

BISECTIONS = 60


class NoiseLaw(Record):
    """A law defines `name` and the first five methods, and gets its CDF, quantiles and intervals from them.

    Its fields are float64 tensors `(*outputs, parameters)`, where `outputs` broadcasts against a prediction.
    """

    # The value of the option `noise`.
    name: ClassVar[str]
    # Whether the variances that the law will scale are trained by a loss for heavy tails.
    heavy_tailed: ClassVar[bool] = True

    @classmethod
    def fit(cls, z: Tensor) -> tuple[Self, Tensor]:
        """The law for `z` of shape `(rows, *outputs)`, and the factor `(*outputs)` for the variance."""
        raise NotImplementedError

    def log_prob(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def log_beyond(self, z: Tensor, side: Tensor | int) -> Tensor:
        """The log probability above `z` where `side` is 1, and below it where `side` is -1."""
        raise NotImplementedError

    def reach(self, log_tail: Tensor) -> Tensor:
        """A distance from zero beyond which each tail has less than this log probability."""
        raise NotImplementedError

    def crps(self, z: Tensor) -> Tensor:
        """`E|Z - z| - E|Z - Z'| / 2`."""
        raise NotImplementedError

    @property
    def is_gaussian(self) -> bool:
        return False

    def cdf(self, z: Tensor) -> Tensor:
        return self.log_beyond(z, -1).exp()

    def log_tail(self, z: Tensor) -> Tensor:
        """The log probability of the smaller of the two tails that `z` cuts off."""
        return torch.minimum(self.log_beyond(z, -1), self.log_beyond(z, 1))

    def quantile(self, q: Tensor) -> Tensor:
        side = torch.where(q > 0.5, 1.0, -1.0).double()
        return self._cut(torch.minimum(q, 1 - q).log(), side)

    def tails(self, log_tail: Tensor) -> tuple[Tensor, Tensor]:
        """The lower and upper points that each cut off a tail of this log probability."""
        return self._cut(log_tail, -1), self._cut(log_tail, 1)

    def central(self, level: float) -> tuple[Tensor, Tensor]:
        """The central interval of this probability, solved once for each level."""
        if level not in self._central:
            with torch.inference_mode(False):
                log_tail = torch.tensor(math.log((1 - level) / 2), dtype=torch.float64, device="cpu")
                self._central[level] = self.tails(log_tail)
        return self._central[level]

    def reshaped(self, outputs: list[int]) -> Self:
        return type(self)(*(getattr(self, f.name).reshape(*outputs, -1) for f in dataclasses.fields(self)))

    def state(self) -> dict[str, Any]:
        return super().state() | {"law": self.name}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "NoiseLaw":
        return super(NoiseLaw, LAWS[state.get("law", FIRST_LAW)]).from_state(state)

    @cached_property
    def _central(self) -> dict[float, tuple[Tensor, Tensor]]:
        return {}

    def _cut(self, log_tail: Tensor, side: Tensor | int) -> Tensor:
        # Bisection on the log tail stays accurate where the CDF has rounded to 1.
        reach = self.reach(log_tail)
        point, step = torch.zeros_like(reach), reach
        for _ in range(BISECTIONS):
            step = step / 2
            point = point + side * torch.where(self.log_beyond(point, side) > log_tail, step, -step)
        return torch.where(reach.isinf(), side * reach, point)


class Gaussian(NoiseLaw, schema="gaussian"):
    """The paper's law. It learns nothing, and leaves the variance as it is."""

    name, heavy_tailed, is_gaussian = "gaussian", False, True

    @classmethod
    def fit(cls, z: Tensor) -> tuple[Self, Tensor]:
        return cls(), torch.ones_like(z[0])

    def log_prob(self, z: Tensor) -> Tensor:
        return -0.5 * (z.square() + LOG_2PI)

    def log_beyond(self, z: Tensor, side: Tensor | int) -> Tensor:
        return torch.special.log_ndtr(-side * z)

    def reach(self, log_tail: Tensor) -> Tensor:
        return 1 + (-2 * log_tail).sqrt()

    def crps(self, z: Tensor) -> Tensor:
        return _mean_absolute(z, 1.0) - 1 / math.sqrt(math.pi)


class GaussianMixture(NoiseLaw, schema="gaussian mixture"):
    """Up to five Gaussians, for residuals that are skewed or heavy-tailed."""

    name = "learned"
    weights: Tensor
    means: Tensor
    scales: Tensor

    @classmethod
    def fit(cls, z: Tensor) -> tuple[Self, Tensor]:
        weights, means, variances = fit_mixture(z)
        variance = (weights * (variances + means.square())).sum(-1, keepdim=True)
        return cls(weights, means / variance.sqrt(), (variances / variance).sqrt()), variance[..., 0]

    def log_prob(self, z: Tensor) -> Tensor:
        log_densities = GAUSSIAN.log_prob((z[..., None] - self.means) / self.scales) - self.scales.log()
        return (self.weights.log() + log_densities).logsumexp(-1)

    def log_beyond(self, z: Tensor, side: Tensor | int) -> Tensor:
        mirrored = (side * (self.means - z[..., None]).movedim(-1, 0)).movedim(0, -1)
        return (self.weights.log() + torch.special.log_ndtr(mirrored / self.scales)).logsumexp(-1)

    def reach(self, log_tail: Tensor) -> Tensor:
        return self.means.abs().amax(-1) + self.scales.amax(-1) * GAUSSIAN.reach(log_tail)

    def crps(self, z: Tensor) -> Tensor:
        distance = (self.weights * _mean_absolute(z[..., None] - self.means, self.scales)).sum(-1)
        pairs = _mean_absolute(
            self.means[..., None] - self.means[..., None, :],
            torch.hypot(self.scales[..., None], self.scales[..., None, :]),
        )
        return distance - 0.5 * (self.weights[..., None] * self.weights[..., None, :] * pairs).sum((-1, -2))

    @property
    def is_gaussian(self) -> bool:
        return self.weights.shape[-1] == 1


GAUSSIAN = Gaussian()
LAWS: dict[str, type[NoiseLaw]] = {law.name: law for law in (GaussianMixture, Gaussian)}
LawName = Literal["learned", "gaussian"]


def _mean_absolute(mean: Tensor, scale: Tensor | float) -> Tensor:
    """`E|X|` for `X ~ N(mean, scale²)`."""
    z = mean / (scale * math.sqrt(2))
    return mean * z.erf() + scale * math.sqrt(2 / math.pi) * (-z.square()).exp()
