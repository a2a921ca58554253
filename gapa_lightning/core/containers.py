"""The tensors inside any batch or result: tuples, dicts, dataclasses and a library's own objects alike."""

import copy
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn

from gapa_lightning.compat.torch import pytree

T = TypeVar("T")
# Keys, indices and attribute names, from the outside in.
Place = tuple[Any, ...]

MAX_DEPTH, MAX_ATTRIBUTES = 8, 10**6
_NOT_CONTAINERS = (Tensor, nn.Module, str, bytes, int, float, type, FunctionType, MethodType, ModuleType)


def children(value: Any) -> list[tuple[Any, Any]]:
    if value is None or isinstance(value, _NOT_CONTAINERS):
        return []
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    # This gives a dict of attributes or, where the class has slots, a pair of such dicts.
    state: Any = (
        object.__getstate__(value) if hasattr(value, "__dict__") or hasattr(value, "__slots__") else None
    )
    return [
        item for part in (state if isinstance(state, tuple) else [state]) for item in (part or {}).items()
    ]


def walk(value: Any, place: Place = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Place, Any]]:
    """The value and everything inside it."""
    yield place, value
    if len(place) < MAX_DEPTH and id(value) not in above:
        for key, child in children(value):
            yield from walk(child, (*place, key), (*above, id(value)))


def attributes_of(model: nn.Module) -> list[Any]:
    """What the model's modules hold as attributes, or in lists and dicts among those."""
    found = [vars(module) for module in model.modules()]
    for value in found:
        if isinstance(value, dict | list | tuple) and len(found) < MAX_ATTRIBUTES:
            found += [
                child for _, child in children(value) if not isinstance(child, int | float | str | None)
            ]
    return found


def located_tensors(value: Any) -> list[tuple[Place, Tensor]]:
    return [(place, item) for place, item in walk(value) if isinstance(item, Tensor)]


def tensors_in(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in located_tensors(value)]


def map_tensors(value: T, change: Callable[[Tensor], Any]) -> T:
    """A copy with each tensor changed. What holds no tensor is shared with the original."""

    def mapped(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        inside = list(walk(leaf))
        tensors = [(place, item) for place, item in inside if isinstance(item, Tensor)]
        if not tensors:
            return leaf
        holders = {place[:depth] for place, _ in tensors for depth in range(len(place))}
        # Only an object's own class knows how to rebuild it, so deepcopy does that, told what to put inside.
        memo = {id(item): item for _, item in inside}
        for place, item in inside:
            if place in holders:
                memo.pop(id(item), None)
        return copy.deepcopy(leaf, memo | {id(tensor): change(tensor) for _, tensor in tensors})

    return pytree.tree_map(mapped, value)


def expression(name: str, value: Any, place: Place) -> str:
    """Python for the item at `place` in a variable `name` that holds `value`."""
    for key in place:
        if isinstance(key, str) and key.startswith("_") and hasattr(value, str(place[-1])):
            # The object hands out what its private store holds.
            return f"{name}.{place[-1]}"
        indexed = isinstance(value, Mapping) or isinstance(key, int)
        name, value = (f"{name}[{key!r}]", value[key]) if indexed else (f"{name}.{key}", getattr(value, key))
    return name
