"""A function that calls autograd, as a graph of forward operators that torch.export and ONNX accept."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten


def export_with_gradients(
    function: Callable[..., Any], example: list[Tensor], names: list[str] | None
) -> torch.export.ExportedProgram:
    """With `names` the program takes keyword arguments."""
    # torch.export cannot follow autograd.grad, but make_fx records the operators that it runs.
    graph = make_fx(function, _decompositions(), "symbolic", _allow_non_fake_inputs=True)(*example)
    graph.graph.eliminate_dead_code()
    graph.delete_all_unused_submodules()
    graph.recompile()
    module = _Exported(graph, names or ["x", *(f"x{number}" for number in range(1, len(example)))]).eval()
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in module.names}
    args, kwargs = (tuple(example), None) if names is None else ((), dict(zip(names, example, strict=True)))
    # Torch 2.6 is strict by default, and then cannot follow a forward with a signature of its own.
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)


class _Exported(nn.Module):
    """Its `forward` has arguments of these names, which torch.export and ONNX give to the inputs."""

    def __init__(self, traced: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.traced, self.names = traced, names
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])

        def forward(*args: Tensor, **kwargs: Tensor) -> dict[str, Tensor]:
            return self.traced(*signature.bind(*args, **kwargs).args)

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """ONNX has no backward operators, so each is spelt in forward ones."""
    names = (
        *("tanh", "sigmoid", "threshold", "gelu", "silu", "elu", "leaky_relu", "softplus", "mish"),
        *("hardtanh", "hardswish", "hardsigmoid", "glu", "select", "slice"),
        *("native_layer_norm", "native_group_norm", "native_batch_norm"),
    )
    return get_decompositions([getattr(aten, f"{name}_backward") for name in names]) | {
        aten.convolution_backward.default: _convolution_backward,
        aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
        aten.avg_pool2d_backward.default: _average_pool_backward,
        aten.adaptive_max_pool2d_backward.default: _max_pool_backward,
        aten._adaptive_avg_pool2d_backward.default: _adaptive_average_pool_backward,
        aten.mean.dim: _mean,
    }


def _mean(x: Tensor, axes: list[int], keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    """ONNX names a value after its operator, and "mean" is taken by an output."""
    return x.sum(axes, keepdim, dtype=dtype) / math.prod(x.shape[axis] for axis in axes)


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Any:
    _, stride, padding, dilation, transposed, _, groups, _ = settings
    axes = x.ndim - 2
    stride, padding, dilation = (list(v) * (axes // len(v)) for v in (stride, padding, dilation))
    # A stride drops the rows that do not fill a window, and the transpose has to put them back.
    spare = [
        0
        if transposed
        else int(x.shape[2 + i] + 2 * padding[i] - dilation[i] * (weight.shape[2 + i] - 1) - 1) % stride[i]
        for i in range(axes)
    ]
    return (
        aten.convolution(gradient, weight, None, stride, padding, dilation, not transposed, spare, groups),
        None,
        None,
    )


def _max_pool_backward(gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    indices = settings[-1].flatten(2)
    return torch.zeros_like(x).flatten(2).scatter_add(2, indices, gradient.flatten(2)).view(x.shape)


def _adaptive_average_pool_backward(gradient: Tensor, x: Tensor) -> Tensor:
    def windows(axis: int) -> Tensor:
        size, count = int(x.shape[axis]), int(gradient.shape[axis])
        spans = [range(i * size // count, math.ceil((i + 1) * size / count)) for i in range(count)]
        return gradient.new_tensor([[(j in span) / len(span) for j in range(size)] for span in spans])

    return windows(-2).T @ gradient @ windows(-1)


def _average_pool_backward(gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    kernel, stride, padding, ceil_mode, count_padding, divisor = settings
    if ceil_mode or (any(padding) and not count_padding):
        raise NotImplementedError("its average pooling has windows of different sizes.")
    channels, kernel = int(x.shape[1]), list(kernel) * (2 // len(kernel))
    weight = gradient.new_full((channels, 1, *kernel), 1 / (divisor or kernel[0] * kernel[1]))
    settings = None, stride or kernel, padding, [1], False, None, channels, None
    return _convolution_backward(gradient, x, weight, *settings)[0]
