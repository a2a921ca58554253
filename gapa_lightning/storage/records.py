"""Fitted values as plain data.

A record is not a module, so `.half()`, autocast and DDP's buffer broadcast never touch it.
"""

import dataclasses
import types
import typing
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from gapa_lightning.compat.torch import pytree
from gapa_lightning.storage.schemas import SCHEMAS, Schema


@typing.dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
class Record:
    """A frozen dataclass of tensors, plain values, other records, and lists or dicts of these.

    A subclass becomes one by naming its entry in `SCHEMAS`: `class Site(Record, schema="site")`.
    """

    _schema: ClassVar[Schema]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, schema: str | None = None) -> None:
        if schema is not None:
            cls._schema = SCHEMAS[schema]
            dataclasses.dataclass(frozen=True, eq=False)(cls)

    def state(self) -> dict[str, Any]:
        """The stored form, which `torch.load(weights_only=True)` accepts. `from_state` reads it."""
        state = {key: getattr(self, field) for key, field in self._schema.fields.items()}
        return pytree.tree_map_only((Tensor, Record), _plain, state)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """The record that `state` gave this dictionary, in this or an earlier release."""
        hints, state = typing.get_type_hints(cls), cls._schema.added | state
        return cls(**{name: _restored(hints[name], state[key]) for key, name in cls._schema.fields.items()})

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A release's pickle has the stored keys for its fields. What it had cached is computed again.
        state = {self._schema.fields.get(key, key): v for key, v in (self._schema.added | state).items()}
        vars(self).update({field.name: state[field.name] for field in dataclasses.fields(self)})

    def to(self, device: torch.device | str) -> Self:
        """A copy whose tensors are on `device`."""
        return self._map(lambda tensor: tensor.to(device))

    def _shared_on(self, device: torch.device | str) -> Self:
        """`to`, done once for each device, for a record that never changes and that many others hold."""
        copies, device = vars(self).setdefault("_copies", {}), torch.empty(0, device=device).device
        if device not in copies:
            with torch.inference_mode(False):
                copies[device] = self.to(device)
        return copies[device]

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `change` applied to each of its tensors."""

        def changed(value: Any) -> Any:
            return value._map(change) if isinstance(value, Record) else change(value)

        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return type(self)(**pytree.tree_map_only((Tensor, Record), changed, values))


def _plain(value: Tensor | Record) -> Any:
    # The copy drops the rest of a view's storage, which torch.save would write.
    return value.state() if isinstance(value, Record) else value.detach().to("cpu", copy=True)


def _restored(hint: Any, value: Any) -> Any:
    if typing.get_origin(hint) is types.UnionType:
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is list and value is not None:
        return [_restored(typing.get_args(hint)[0], item) for item in value]
    return hint.from_state(value) if isinstance(value, dict) and hasattr(hint, "from_state") else value
