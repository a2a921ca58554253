"""The recursion of an infinitely wide convolutional network: a covariance for each position of two images.

Maps of covariances are shaped `(down, across, ...)`. Without pooling only the same position of two images is
ever compared. With it, each of the two axes runs over all pairs of positions, and the rest is the same.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.nngp.network import Diagonal, Network, deviation
from gapa_lightning.storage.records import Record

# The values in a map of covariances, for all the pairs of images that are worked on together.
CPU_VALUES, GPU_VALUES = 2**17, 2**24


@dataclass(frozen=True)
class Sweep:
    """How one layer's window moves along one axis of `size` positions, padded with zeros at either end."""

    size: int
    window: int
    stride: int
    before: int
    after: int

    @property
    def stops(self) -> int:
        return (self.size + self.before + self.after - self.window) // self.stride + 1


class Convolutions(Record, schema="convolutions"):
    """The layers' shapes. Lists other than `image_shape` have an entry for each hidden layer."""

    image_shape: list[int]
    kernel_size: list[int]
    stride: list[int]
    padding: list[int | str]
    pooling: bool

    def sweeps(self) -> list[tuple[Sweep, Sweep]]:
        """Down and across, for each layer."""
        sweeps: list[tuple[Sweep, Sweep]] = []
        sizes = self.image_shape[1:]
        for layer in zip(self.kernel_size, self.stride, self.padding, strict=True):
            down, across = (_sweep(size, *layer) for size in sizes)
            if min(down.stops, across.stops) < 1:
                raise GAPAError(
                    f"Layer {len(sweeps) + 1} has a window of {down.window}, but only {sizes[0]} × "
                    f"{sizes[1]} positions reach it. Use a smaller kernel_size or stride, or padding='same'."
                )
            sweeps.append((down, across))
            sizes = [down.stops, across.stops]
        return sweeps

    def check(self, shape: Sequence[int]) -> None:
        """`shape` is that of one row: flat, or an image."""
        axes, own = ([size for size in sizes if size > 1] for sizes in (shape, self.image_shape))
        if axes != own and (len(axes) > 1 or math.prod(axes) != math.prod(own)):
            raise GAPAError(
                f"The rows have shape {tuple(shape)}, but image_shape is {tuple(self.image_shape)}. Pass "
                "these images' (channels, height, width), and move their channels first if they are last."
            )


def _sweep(size: int, window: int, stride: int, padding: int | str) -> Sweep:
    if padding == "same":
        total = max((math.ceil(size / stride) - 1) * stride + window - size, 0)
        return Sweep(size, window, stride, total // 2, total - total // 2)
    return Sweep(size, window, stride, *[0 if padding == "valid" else int(padding)] * 2)


@dataclass(frozen=True)
class ConvNetwork(Network):
    """Its `Diagonal.stds` is `(positions of all layers, ...)`."""

    convolutions: Convolutions

    @cached_property
    def sweeps(self) -> list[tuple[Sweep, Sweep]]:
        return self.convolutions.sweeps()

    @cached_property
    def compared(self) -> list[int]:
        """The covariances that each layer holds for one pair of images."""
        return [
            (down.stops * across.stops) ** (1 + self.convolutions.pooling) for down, across in self.sweeps
        ]

    @property
    def cost(self) -> int:
        return sum(self.compared)

    def pairs_at_once(self, x: Tensor) -> int:
        return max(1, (CPU_VALUES if x.is_cpu else GPU_VALUES) // max(self.compared))

    def patches(self, x: Tensor) -> Tensor:
        """`(..., features)` to the first layer's windows `(down, across, ..., values)`, for `products`."""
        self.convolutions.check(x.shape[-1:])
        down, across = self.sweeps[0]
        padding = across.before, across.after, down.before, down.after
        images = F.pad(x.unflatten(-1, self.convolutions.image_shape), padding)
        windows = images.unfold(-2, down.window, down.stride).unfold(-2, across.window, across.stride)
        windows = windows.movedim((-4, -3), (0, 1)).flatten(-3)
        return windows.contiguous() * windows.shape[-1] ** -0.5

    def products(self, first: Tensor, second: Tensor) -> Tensor:
        """The map `(down, across, ..., n, m)` from the patches of `n` and of `m` images."""
        if not self.convolutions.pooling:
            return first @ second.mT
        return torch.einsum("hw...nk,ij...mk->hiwj...nm", first, second).flatten(2, 3).flatten(0, 1)

    def own(self, x: Tensor) -> Diagonal:
        """For images `(..., features)`."""
        patches = self.patches(x)[..., None, :]
        variance, stds = self._linear(patches.square().sum(-1)), []
        for layer in range(self.depth):
            std = deviation(variance)
            stds.append(std.flatten(0, 1))
            squares = self.activation.values(std, std, torch.ones_like(std))
            variance = self._linear(self._mixed(squares, layer, pairs=False))
        alone = Diagonal(torch.cat(stds)[..., 0], variance[..., 0])
        return Diagonal(alone.stds, self.matching(patches, patches, alone, alone))

    def matching(self, patches1: Tensor, patches2: Tensor, first: Diagonal, second: Diagonal) -> Tensor:
        """The kernel between each image and the one in its place, from patches `(..., 1, values)`."""
        products = self.products(patches1, patches2)[..., 0]
        return self.covariance(products, first[..., None], second[..., None])[..., 0]

    def covariance(self, products: Tensor, first: Diagonal, second: Diagonal) -> Tensor:
        """The kernel from a map of `products`, against whose last axes both diagonals broadcast."""
        covariance = tangent = self._linear(products)
        start, pooling = 0, self.convolutions.pooling
        for layer, (down, across) in enumerate(self.sweeps):
            shape = down.stops, across.stops
            own = slice(start, start := start + math.prod(shape))
            std1, std2 = (diagonal.stds[own].unflatten(0, shape) for diagonal in (first, second))
            if pooling:
                std1 = std1.repeat_interleave(shape[0], 0).repeat_interleave(shape[1], 1)
                std2 = std2.repeat(*shape, *[1] * (std2.ndim - 2))
            correlation = (covariance * std1.reciprocal() * std2.reciprocal()).clamp(-1, 1)
            mix = partial(self._mixed, layer=layer, pairs=pooling)
            covariance, tangent = self._layer(std1, std2, correlation, tangent, mix)
        return tangent

    def _mixed(self, values: Tensor, layer: int, pairs: bool) -> Tensor:
        """The mean over each window of the layer after `layer`. The output sees every position."""
        if layer + 1 == self.depth:
            return values.mean((0, 1))
        down, across = self.sweeps[layer + 1]
        if (down.window, down.stride, down.before) == (1, 1, 0):
            return values
        rest = values.shape[2:]
        values = _averaging(down, pairs, values.device) @ values.flatten(1)
        values = _averaging(across, pairs, values.device) @ values.unflatten(1, (-1, math.prod(rest)))
        return values.unflatten(2, rest)


@lru_cache(maxsize=64)
def _averaging(sweep: Sweep, pairs: bool, device: torch.device) -> Tensor:
    """The matrix that takes the mean over each window along one axis, of positions or of their pairs."""
    # What is kept here may later be saved for a backward pass.
    with torch.inference_mode(False):
        padded = F.pad(torch.eye(sweep.size, dtype=torch.float64), (sweep.before, sweep.after))
        taps = padded.unfold(1, sweep.window, sweep.stride)
        if pairs:
            # Both positions meet the same weight, so they move through their windows together.
            return (torch.einsum("pik,qjk->ijpq", taps, taps).flatten(2).flatten(0, 1) / sweep.window).to(
                device
            )
        return taps.mean(2).T.contiguous().to(device)
