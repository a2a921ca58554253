"""From an input's distance to the training data to its novelty, and to the variance that it adds."""

import torch
from torch import Tensor

from gapa_lightning.storage.records import Record

# Distances above this share of the validation rows count as unfamiliar.
FAMILIAR = 0.99
RANKED_DISTANCES = 4096


class Familiarity(Record, schema="familiarity"):
    """What a distance means, learned from the validation rows."""

    # Evenly ranked validation distances, ascending.
    ranked: Tensor
    # Zero where the distance adds no variance, because the raw variance grows with it already.
    lengthscale: float
    # Where unfamiliar distances begin, and the lengthscale over which the floor then comes in.
    edge: float
    reach: float

    @classmethod
    def from_distances(cls, distances: Tensor, spread: float | None) -> "Familiarity":
        """`spread` is the size of the training data in the same units. Without it no variance is added."""
        ordered = distances.sort().values
        count = min(len(ordered), RANKED_DISTANCES)
        ranked = ordered[((torch.arange(count) + 0.5) * len(ordered) / count).long()]
        if spread is None:
            return cls(ranked, 0.0, 0.0, 0.0)
        edge = float(ordered[int(FAMILIAR * len(ordered))])
        return cls(ranked, 3 * float(ordered.median()), edge, max(edge, spread / 2))

    @property
    def usual(self) -> Tensor:
        return self.ranked[self.ranked.shape[0] // 2]

    def novelty(self, distance: Tensor) -> Tensor:
        share = torch.searchsorted(self.ranked, distance).to(distance.dtype) / self.ranked.shape[0]
        return torch.where(distance.isnan(), distance, share)

    def variance(self, distance: Tensor) -> Tensor:
        """`1 - exp(-r² / ℓ²)`: an RBF GP's variance given the nearest stored vector."""
        return -(distance.square() * -(self.lengthscale**-2)).expm1()

    def floor(self, distance: Tensor) -> Tensor:
        """The same curve from the edge of the familiar distances on. Its weight is fixed, not fitted."""
        return -((distance - self.edge).clamp_min(0).square() * -(self.reach**-2)).expm1()
