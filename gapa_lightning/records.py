"""Fitted values as plain data.

A record is not a module, so `.half()`, autocast and DDP's buffer broadcast never touch it. Its field names
are keys of the stored formats: changing one needs a new format version.
"""

import dataclasses
import types
import typing
from typing import Any, Self

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """A frozen dataclass of tensors, plain values, other records and lists of these."""

    def state(self) -> dict[str, Any]:
        """The fields as values that `torch.load(weights_only=True)` accepts."""
        return {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        hints = typing.get_type_hints(cls)
        return cls(**{name: _restored(hints[name], value) for name, value in state.items()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle may come from another release, so what was cached is computed again.
        vars(self).update({field.name: state[field.name] for field in dataclasses.fields(self)})

    def to(self, device: torch.device | str) -> Self:
        fields = dataclasses.fields(self)
        return type(self)(**{field.name: _moved(getattr(self, field.name), device) for field in fields})


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Tensor):
        # The copy drops the rest of a view's storage, which torch.save would write.
        return value.detach().to("cpu", copy=True)
    return value.state() if isinstance(value, Record) else value


def _restored(hint: Any, value: Any) -> Any:
    if value is None:
        return None
    if typing.get_origin(hint) is types.UnionType:
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is list:
        return [_restored(typing.get_args(hint)[0], item) for item in value]
    return hint.from_state(value) if isinstance(value, dict) else value


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor | Record) else value
