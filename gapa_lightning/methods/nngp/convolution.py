"""The recursion of an infinitely wide convolutional network: a covariance for each position of two images.

Maps of covariances are shaped `(down, across, ...)`. Two positions are compared only if they are later pooled
together, so each axis runs over the pairs within groups of `span` positions. Without pooling the span is 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.network import Diagonal, Network, deviation
from gapa_lightning.storage.records import Record

# The values in a map of covariances, for all the pairs of images that are worked on together.
CPU_VALUES, GPU_VALUES = 2**17, 2**24


@dataclass(frozen=True)
class Sweep:
    """How one layer's window moves along one axis of `size` positions, padded with zeros at either end.

    Each `pool` of its stops are then averaged, and any left over are dropped.
    """

    size: int
    window: int
    stride: int
    before: int
    after: int
    pool: int

    @property
    def stops(self) -> int:
        stops = (self.size + self.before + self.after - self.window) // self.stride + 1
        return stops - stops % self.pool


class Convolutions(Record, schema="convolutions"):
    """The layers' shapes. Lists other than `image_shape` have an entry for each hidden layer."""

    image_shape: list[int]
    kernel_size: list[int]
    stride: list[int]
    padding: list[int | str]
    pool_size: int
    pooling: bool

    def sweeps(self) -> list[tuple[Sweep, Sweep]]:
        """Down and across, for each layer."""
        sweeps: list[tuple[Sweep, Sweep]] = []
        sizes = self.image_shape[1:]
        for layer in zip(self.kernel_size, self.stride, self.padding, strict=True):
            pool = 1 if sweeps else self.pool_size
            down, across = (_sweep(size, *layer, pool) for size in sizes)
            if min(down.stops, across.stops) < 1:
                pools = f" and pools {pool}" * (pool > 1)
                raise GAPAError(
                    f"Layer {len(sweeps) + 1} has a window of {down.window}{pools}, but only {sizes[0]} × "
                    f"{sizes[1]} positions reach it. Use a smaller kernel_size, stride or pool_size, or "
                    "padding='same'."
                )
            sweeps.append((down, across))
            sizes = [down.stops // pool, across.stops // pool]
        return sweeps

    def check(self, shape: Sequence[int]) -> None:
        """`shape` is that of one row: flat, or an image."""
        axes, own = ([size for size in sizes if size > 1] for sizes in (shape, self.image_shape))
        if axes != own and (len(axes) > 1 or math.prod(axes) != math.prod(own)):
            raise GAPAError(
                f"The rows have shape {tuple(shape)}, but image_shape is {tuple(self.image_shape)}. Pass "
                "these images' (channels, height, width), and move their channels first if they are last."
            )


def _sweep(size: int, window: int, stride: int, padding: int | str, pool: int) -> Sweep:
    if padding == "same":
        total = max((math.ceil(size / stride) - 1) * stride + window - size, 0)
        return Sweep(size, window, stride, total // 2, total - total // 2, pool)
    zeros = 0 if padding == "valid" else int(padding)
    return Sweep(size, window, stride, zeros, zeros, pool)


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
        pooling = self.convolutions.pooling
        return [math.prod(axis.stops * _span(axis, pooling) for axis in axes) for axes in self.sweeps]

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
        windows = windows.movedim((-4, -3), (0, 1))[: down.stops, : across.stops].flatten(-3)
        return windows.contiguous() * windows.shape[-1] ** -0.5

    def products(self, first: Tensor, second: Tensor) -> Tensor:
        """The map `(down, across, ..., n, m)` from the patches of `n` and of `m` images."""
        return self._products(first, second, self.convolutions.pooling)

    def _products(self, first: Tensor, second: Tensor, pooling: bool) -> Tensor:
        down, across = (_span(axis, pooling) for axis in self.sweeps[0])
        if down == across == 1:
            return first @ second.mT
        groups = (part.unflatten(1, (-1, across)).unflatten(0, (-1, down)) for part in (first, second))
        return torch.einsum("ahbw...nk,aibj...mk->ahibwj...nm", *groups).flatten(3, 5).flatten(0, 2)

    def own(self, x: Tensor) -> Diagonal:
        """For images `(..., features)`."""
        patches = self.patches(x)[..., None, :]
        variance, stds = self._linear(patches.square().sum(-1)), []
        covariance = self._linear(self._products(patches, patches, pooling=False)[..., 0])
        for layer in range(self.depth):
            std = deviation(variance)
            stds.append(std.flatten(0, 1))
            squares = self.activation.values(*self._paired(covariance, std, std, layer, pooling=False))
            covariance = variance = self._linear(self._mixed(squares, layer, pooling=False))
        alone = Diagonal(torch.cat(stds)[..., 0], variance[..., 0])
        value = self.covariance(self.products(patches, patches)[..., 0], alone[..., None], alone[..., None])
        return Diagonal(alone.stds, value[..., 0])

    def covariance(self, products: Tensor, first: Diagonal, second: Diagonal) -> Tensor:
        """The kernel from a map of `products`, against whose last axes both diagonals broadcast."""
        covariance = tangent = self._linear(products)
        start, pooling = 0, self.convolutions.pooling
        for layer, (down, across) in enumerate(self.sweeps):
            shape = down.stops, across.stops
            own = slice(start, start := start + math.prod(shape))
            std1, std2 = (diagonal.stds[own].unflatten(0, shape) for diagonal in (first, second))
            mix = partial(self._mixed, layer=layer, pooling=pooling)
            paired = self._paired(covariance, std1, std2, layer, pooling)
            covariance, tangent = self._layer(*paired, tangent, mix)
        return tangent

    def _paired(
        self, covariance: Tensor, std1: Tensor, std2: Tensor, layer: int, pooling: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Both deviations and the correlation, for each pair of positions in the map."""
        for axis, sweep in enumerate(self.sweeps[layer]):
            if _span(sweep, pooling) > 1:
                first, second = _pairs(sweep, pooling, covariance.device)
                std1, std2 = std1.index_select(axis, first), std2.index_select(axis, second)
        return std1, std2, (covariance * std1.reciprocal() * std2.reciprocal()).clamp_(-1, 1)

    def _mixed(self, values: Tensor, layer: int, pooling: bool) -> Tensor:
        """The mean over each window of the layer after `layer`. The output sees every position."""
        if layer + 1 == self.depth:
            return values.mean((0, 1))
        axes, rest = zip(*self.sweeps[layer : layer + 2], strict=True), values.shape[2:]
        down, across = (_averaging(*sweeps, pooling, values.device) for sweeps in axes)
        values = across @ (down @ values.flatten(1)).unflatten(1, (-1, math.prod(rest)))
        return values.unflatten(2, rest)


def _span(sweep: Sweep, pooling: bool) -> int:
    return sweep.stops if pooling else sweep.pool


# What these two keep may later be saved for a backward pass.
@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _pairs(sweep: Sweep, pooling: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """The position in the first image and in the second, for each place along an axis of a map."""
    span = _span(sweep, pooling)
    groups = torch.arange(sweep.stops).view(-1, span)
    return groups.repeat_interleave(span).to(device), groups.repeat(1, span).flatten().to(device)


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _averaging(earlier: Sweep, sweep: Sweep, pooling: bool, device: torch.device) -> Tensor:
    """The matrix that pools a map along one axis, and then takes the mean over each of the next windows."""
    pooled = torch.eye(sweep.size, dtype=torch.float64).repeat_interleave(earlier.pool, 0) / earlier.pool
    taps = F.pad(pooled, (sweep.before, sweep.after)).unfold(1, sweep.window, sweep.stride)
    places = (_pairs(axis, pooling, taps.device) for axis in (earlier, sweep))
    # Both positions meet the same weight, so they move through their windows together.
    first, second = (taps[old][:, new] for old, new in zip(*places, strict=True))
    return (first * second).mean(2).T.contiguous().to(device)
