"""torch's private names, and behaviour that differs between its versions."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch._C._autograd import CreationMeta, _set_creation_meta
from torch.utils import _pytree
from torchmetrics import Metric

pytree = _pytree
# The call that a `TorchFunctionMode` sees when gradients are turned on or off.
SET_GRAD_ENABLED = torch._C._set_grad_enabled


def uncompiled(model: nn.Module) -> nn.Module:
    # A failed `getattr` on a module is slow.
    return cast(nn.Module, model._modules.get("_orig_mod", model))


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    """Names as they would be without `torch.compile`'s wrappers."""
    return {
        module: name.replace("_orig_mod.", "").removesuffix("_orig_mod").rstrip(".")
        for name, module in model.named_modules()
    }


def write_count(tensor: Tensor) -> int:
    return tensor._version


def write_counts(modules: Iterable[nn.Module]) -> list[tuple[int, int]]:
    """Changes when a layer or a weight is replaced or written to. It costs far less than a fingerprint."""
    return [(id(child), 0) for module in modules for child in module._modules.values()] + [
        (id(tensor), tensor._version)
        for module in modules
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None
    ]


def own_weights(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Its parameters, and the buffers that are meant to be saved. The others are commonly caches."""
    buffers = [
        pair
        for pair in module.named_buffers(recurse=False)
        if pair[0] not in module._non_persistent_buffers_set
    ]
    return [*module.named_parameters(recurse=False), *buffers]


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def keep_writable(result: Any) -> None:
    """Autograd forbids writing to a view that was made without gradients, once they are on."""
    if isinstance(result, Tensor) and result._is_view() and not result.requires_grad:
        _set_creation_meta(result, CreationMeta.DEFAULT)


def exact_matmul(first: Tensor, second: Tensor) -> Tensor:
    """A product in the first's type that a setting such as TF32, with its ten bits, does not reach."""
    if first.dtype is torch.float32 and (not first.is_cpu or rounds_cpu_products()):
        return (first.double() @ second.double()).float()
    return first @ second.to(first.dtype)


def rounds_cpu_products() -> bool:
    if hasattr(torch._C, "_get_fp32_precision_getter"):
        return torch._C._get_fp32_precision_getter("mkldnn", "matmul") not in ("none", "ieee")
    return torch.get_float32_matmul_precision() != "highest"


class KeepsPrecision(Metric):
    """A metric's states follow a move, but no cast. torchmetrics guards `.half()`, and not `.to(dtype)`."""

    def _apply(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), *args, **kwargs)


class MoveHooks(nn.Module):
    """A module that is told of every move and cast, also of one that a parent module starts."""

    def _before_move(self) -> None:
        pass

    def _after_move(self) -> None:
        pass

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        self._before_move()
        super()._apply(fn, recurse)
        self._after_move()
        return self


def top_function_mode() -> Any:
    """The innermost `TorchFunctionMode` that is active in this thread, or None."""
    return torch.overrides._get_current_function_mode()


def function_name(func: Any) -> str:
    """The same for `torch.sin`, `Tensor.sin_` and `Tensor.__sin__`."""
    return getattr(func, "__name__", "").strip("_")


def is_in_place(func: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    operator = name in ("__setitem__", "__iand__", "__ior__", "__ipow__", "__imod__")
    return operator or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether torch's function of this name treats each entry by itself. Aliases carry no tag."""
    if name.startswith(("special_", "arc")) or name in ("rpow", "rdiv", "absolute", "multiply", "divide"):
        return "softmax" not in name
    return _has_tag(name, torch.Tag.pointwise)


@functools.cache
def is_random(name: str) -> bool:
    return _has_tag(name, torch.Tag.nondeterministic_seeded)


def _has_tag(name: str, tag: Any) -> bool:
    operator = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = operator.overloads() if hasattr(operator, "overloads") else ()  # type: ignore[union-attr]
    return any(tag in getattr(operator, overload).tags for overload in overloads)
