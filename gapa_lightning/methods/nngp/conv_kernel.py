"""The NNGP and NTK of a convolutional network as a gpytorch kernel."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.convolution import ConvNetwork, Convolutions
from gapa_lightning.methods.nngp.gram import ConvGram, Gram
from gapa_lightning.methods.nngp.table import Function

# Chosen on MNIST's validation images by `benchmarks.nngp_conv --tune`, like the variances' defaults.
KERNEL_SIZE, STRIDE, PADDING, POOL_SIZE = (7, 3, 3), (3, 1), ("valid", "same"), 2


class ConvNNGPKernel(NetworkKernel, name="convolutional"):
    """The covariance of the output of a convolutional network with infinitely many random channels.

    It is a gpytorch kernel on flat rows, `images.flatten(1)`: `(n, channels × height × width)` and `(m, ...)`
    give `(n, m)`. Each hidden layer is a convolution and an activation. A linear layer then reads them all.

    Args:
        image_shape: `(channels, height, width)`, or `(height, width)` for one channel.
        depth: Number of hidden layers. By default as many as the lists below have, or 3.
        kernel_size: The side of the square window: one number, or a list with one for each layer. Left
            out, it and the next three options have defaults made for about 28 × 28 pixels.
        stride: The window's step, likewise. By default 1 if `kernel_size` is given.
        padding: The zeros added on each side, likewise. "valid" adds none, and "same" as many as leave
            `size / stride` positions, rounded up. By default "same" if `kernel_size` is given.
        pool_size: After the first activation, average over squares of this side, as `AvgPool2d` does. It
            multiplies that layer's cost by the square's area. By default 1 if `kernel_size` is given.
        pooling: Average over all positions before the linear layer. It squares the positions' cost.
        activation: "relu", "erf", "tanh", "gelu", "sine", or in Python any function of each value.
        weight_variance: σ_w². The network's weights are N(0, σ_w² / inputs).
        bias_variance: σ_b². Its biases are N(0, σ_b²).
        ntk: Use the neural tangent kernel, which describes the network after training by gradient descent.
        table: Compute the activation's expectation by numerical integration even for ReLU and erf.
        **kwargs: gpytorch's `batch_shape` and `active_dims`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> images, labels = torch.rand(40, 3, 8, 8), torch.arange(40) % 2
        >>> kernel = gl.ConvNNGPKernel(image_shape=(3, 8, 8), kernel_size=[3, 3], stride=[2, 1])
        >>> kernel(images.flatten(1)).shape
        torch.Size([40, 40])
        >>> gl.NNGP(kernel, progress=False).fit(images, labels).mean(images[:5]).shape
        torch.Size([5, 2])
    """

    for_images = fixed_depth = True

    def __init__(
        self,
        image_shape: Sequence[int],
        *,
        depth: int | None = None,
        kernel_size: int | Sequence[int] | None = None,
        stride: int | Sequence[int] | None = None,
        padding: int | str | Sequence[int | str] | None = None,
        pool_size: int | None = None,
        pooling: bool = False,
        activation: str | Function = "relu",
        weight_variance: float = 2.0,
        bias_variance: float = 0.01,
        ntk: bool = False,
        table: bool = False,
        **kwargs: Any,
    ) -> None:
        shape = list(image_shape) if isinstance(image_shape, Sequence) else []
        if len(shape) not in (2, 3) or not all(_whole_number(size, 1) for size in shape):
            raise GAPAError(f"image_shape is {image_shape}. Pass (channels, height, width).")
        if depth is None:
            lists = [given for given in (kernel_size, stride, padding) if _is_list(given)]
            depth = max((len(given) for given in lists), default=len(KERNEL_SIZE))  # type: ignore[arg-type]
        if not _whole_number(depth, 1):
            raise GAPAError(f"depth is {depth}. Pass a whole number of convolutions, at least 1.")
        if stride is None:
            stride = _stretched(STRIDE, depth) if kernel_size is None else 1
        if padding is None:
            padding = _stretched(PADDING, depth) if kernel_size is None else "same"
        if pool_size is None:
            pool_size = POOL_SIZE if kernel_size is None else 1
        if kernel_size is None:
            kernel_size = _stretched(KERNEL_SIZE, depth)
        if not _whole_number(pool_size, 1):
            raise GAPAError(f"pool_size is {pool_size}. Pass one whole number, at least 1.")
        values: dict[str, Any] = {"weight_variance": weight_variance, "bias_variance": bias_variance}
        super().__init__(depth=int(depth), activation=activation, ntk=ntk, table=table, **values, **kwargs)
        self.convolutions = Convolutions(
            [1, *map(int, shape)][-3:],
            _for_each_layer("kernel_size", kernel_size, depth, 1),
            _for_each_layer("stride", stride, depth, 1),
            _for_each_layer("padding", padding, depth, 0, ("same", "valid")),
            int(pool_size),
            bool(pooling),
        )
        self.convolutions.sweeps()

    def _network(self, weight: Tensor | float, bias: Tensor | float) -> ConvNetwork:
        return ConvNetwork(self.depth, self.activation, weight, bias, self.ntk, self.convolutions)

    def evaluate(self, network: Any, x1: Tensor, x2: Tensor) -> Tensor:
        # The maps put their positions first, so the batch axes of all must already line up.
        weight = torch.as_tensor(network.weight_variance)
        batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2], weight.shape[:-2])
        x1, x2 = (x.expand(*batch, -1, -1) for x in (x1, x2))
        products = network.products(network.patches(x1), network.patches(x2))
        return network.covariance(products, network.own(x1)[..., None], network.own(x2)[..., None, :])

    def gram(self, x: Tensor, **values: Any) -> Gram:
        return ConvGram(self.network(**values), x)

    def options(self) -> dict[str, Any]:
        return self.convolutions.state()

    def check_shape(self, shape: Sequence[int]) -> None:
        self.convolutions.check(shape)


def _is_list(given: object) -> bool:
    return isinstance(given, Sequence) and not isinstance(given, str)


def _whole_number(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def _stretched(default: tuple, depth: int) -> list:
    return [default[min(layer, len(default) - 1)] for layer in range(depth)]


def _for_each_layer(name: str, given: Any, depth: int, least: int, words: tuple[str, ...] = ()) -> list:
    values = list(given) if _is_list(given) else [given] * depth
    if len(values) != depth or not all(_whole_number(v, least) or v in words for v in values):
        choices = " or ".join([f"a whole number from {least}", *map(repr, words)])
        raise GAPAError(f"{name} is {given!r}. Pass {choices}, or a list of {depth}, one for each layer.")
    return [value if value in words else int(value) for value in values]
