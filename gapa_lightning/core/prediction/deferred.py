"""Fields of a prediction that are computed when they are first read."""

from collections.abc import Callable
from typing import Any


class Deferred:
    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute: Callable[[], Any] | None = compute

    def get(self) -> Any:
        if (compute := self._compute) is not None:
            # What it was computed from is let go.
            self._value, self._compute = compute(), None
        return self._value


def later(function: Callable[..., Any], *values: Any) -> Any:
    """`function(*values)`, which is put off if any of them is."""
    if not any(isinstance(value, Deferred) for value in values):
        return function(*values)
    return Deferred(lambda: function(*(v.get() if isinstance(v, Deferred) else v for v in values)))


class DeferredField:
    """An attribute that may be given a `Deferred`, and then reads as its value."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        if owner is None:
            return self
        value = vars(owner)[self.name]
        return value.get() if isinstance(value, Deferred) else value

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self.name] = value
