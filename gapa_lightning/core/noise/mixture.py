"""The law that version 1 files hold. It is read and evaluated, and no longer fitted."""

from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from gapa_lightning.core.noise.law import (
    GAUSSIAN,
    Distribution,
    NoiseLaw,
    mean_absolute,
    score_of_tail,
)

BISECTIONS = 60


class GaussianMixture(NoiseLaw, Distribution, schema="gaussian mixture"):
    """Up to five Gaussians, with mean 0 and variance 1 in all. Fields are `(*channels, components)`."""

    name = "learned"
    weights: Tensor
    means: Tensor
    scales: Tensor

    def log_prob(self, z: Tensor) -> Tensor:
        log_densities = GAUSSIAN.log_prob((z[..., None] - self.means) / self.scales) - self.scales.log()
        return (self.weights.log() + log_densities).logsumexp(-1)

    def score(self, z: Tensor) -> Tensor:
        # The smaller tail stays accurate where the CDF has rounded to 1.
        scores = (z[..., None] - self.means) / self.scales
        below, above = (
            (self.weights.log() + torch.special.log_ndtr(side)).logsumexp(-1) for side in (scores, -scores)
        )
        return score_of_tail(below.minimum(above)).copysign(below - above)

    def at(self, score: Tensor) -> Tensor:
        reach = self.means.abs().amax(-1) + self.scales.amax(-1) * (1 + score.abs())
        point, step = torch.zeros_like(reach), reach
        for _ in range(BISECTIONS):
            step = step / 2
            point = point + torch.where(self.score(point) < score, step, -step)
        return torch.where(reach.isinf(), score, point)

    def crps(self, z: Tensor) -> Tensor:
        distance = (self.weights * mean_absolute(z[..., None] - self.means, self.scales)).sum(-1)
        pairs = mean_absolute(
            self.means[..., None] - self.means[..., None, :],
            torch.hypot(self.scales[..., None], self.scales[..., None, :]),
        )
        return distance - 0.5 * (self.weights[..., None] * self.weights[..., None, :] * pairs).sum((-1, -2))

    def central(self, score: float) -> tuple[Tensor, Tensor]:
        if score not in self._central:
            with torch.inference_mode(False):
                self._central[score] = super().central(score)
        return self._central[score]

    @cached_property
    def _central(self) -> dict[float, tuple[Tensor, Tensor]]:
        return {}

    def reshaped(self, channels: list[int]) -> Self:
        return type(self)(*(part.reshape(*channels, -1) for part in (self.weights, self.means, self.scales)))
