"""The recursion that carries a covariance through the layers of an infinitely wide network."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.activations import Activation

# Variances outside these bounds cannot be multiplied in float64. An all-zero row is given the lower one.
SMALLEST, LARGEST = 1e-290, 1e290
# The rounding of an inner product: rows that agree this closely are the same row.
SAME = 2e-14


@dataclass(frozen=True)
class Diagonal:
    """What each row has by itself: its deviation at each layer's input, and its kernel with itself."""

    stds: Tensor  # (depth + 1, ...)
    value: Tensor

    def __getitem__(self, index: tuple) -> "Diagonal":
        """`index` starts with an ellipsis."""
        return Diagonal(self.stds[index], self.value[index])


@dataclass(frozen=True)
class Network:
    """Variances that are tensors broadcast against the kernel's values."""

    depth: int
    activation: Activation
    weight_variance: Tensor | float
    bias_variance: Tensor | float
    ntk: bool

    @property
    def cost(self) -> int:
        """The work for one pair of rows, in that of a fully connected kernel."""
        return 1

    def diagonal(self, mean_squares: Tensor) -> Diagonal:
        """For rows with these values of `x·x / d`."""
        variance = tangent = self._linear(mean_squares)
        stds, one = [deviation(variance)], torch.ones_like(variance)
        for _ in range(self.depth):
            variance, tangent = self._layer(stds[-1], stds[-1], one, tangent)
            stds.append(deviation(variance))
        return Diagonal(torch.stack(stds), tangent)

    def covariance(self, products: Tensor, first: Diagonal, second: Diagonal) -> Tensor:
        """The kernel from `x·x′ / d`, against which both diagonals broadcast."""
        covariance = tangent = self._linear(products)
        same = None
        for layer, (std1, std2) in enumerate(zip(first.stds[:-1], second.stds[:-1], strict=True)):
            correlation = (covariance / (std1 * std2)).clamp_(-1, 1)
            if layer == 0 and correlation.numel() and correlation.max() > 1 - SAME:
                same = (correlation > 1 - SAME) & ((std1 - std2).abs() <= SAME * std1)
            covariance, tangent = self._layer(std1, std2, correlation, tangent)
        # A deep network, and the NTK's square root, would magnify the rounding between a row and itself.
        return tangent if same is None else torch.where(same, (first.value + second.value) / 2, tangent)

    def _linear(self, products: Tensor) -> Tensor:
        return (products * self.weight_variance).add_(self.bias_variance)

    def _layer(
        self,
        std1: Tensor,
        std2: Tensor,
        correlation: Tensor,
        tangent: Tensor,
        mix: Callable[[Tensor], Tensor] = lambda values: values,
    ) -> tuple[Tensor, Tensor]:
        """`Kˡ` and `Θˡ`. Without `ntk` the second is `Kˡ` too. A convolution's `mix` averages windows."""
        covariance = self._linear(mix(self.activation.values(std1, std2, correlation)))
        if not self.ntk:
            return covariance, covariance
        slopes = self.activation.slopes(std1, std2, correlation)
        return covariance, covariance + self.weight_variance * mix(slopes * tangent)


def deviation(variance: Tensor) -> Tensor:
    if not (variance < LARGEST).all():
        raise GAPAError(
            "The kernel is not finite: the inputs hold NaN or huge values, or their variance grows with each "
            "layer until float64 overflows. Check the inputs, or lower weight_variance or depth. ReLU keeps "
            "the variance at weight_variance=2."
        )
    return variance.clamp_min(SMALLEST).sqrt()
