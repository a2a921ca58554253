"""`lightning.pytorch` and `pytorch_lightning` are two copies of one library, with different classes.

The second is never imported here, since importing it changes how the first logs.
"""

import sys
from operator import attrgetter
from typing import Any

import lightning.pytorch as lightning

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def is_a(value: object, *paths: str) -> bool:
    """`isinstance` for classes such as "strategies.DDPStrategy", of either package."""
    packages = [sys.modules[name] for name in PACKAGES if name in sys.modules]
    return isinstance(value, tuple(attrgetter(path)(package) for package in packages for path in paths))


class _Hook:
    """A Trainer takes a hook for overridden unless it is its own package's, so each gets its own."""

    def __init__(self, ours: Any, twin: Any) -> None:
        self.ours, self.twin = ours, twin

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        state = getattr(instance, "__dict__", {})
        trainer = state.get("_trainer") or state.get("trainer")
        is_twin = trainer is not None and not isinstance(trainer, lightning.Trainer)
        return (self.twin if is_twin else self.ours).__get__(instance, owner)


def _adopt_twin(base: type) -> None:
    """Once the user has imported the other package, derive `base` from its class as well."""
    ours = base.__bases__[0]
    twin = getattr(sys.modules.get(PACKAGES[1]), ours.__name__, None)
    if twin is None or twin in base.__bases__:
        return
    base.__bases__ = (ours, twin)
    for name in dir(ours):
        hooks = getattr(ours, name, None), getattr(twin, name, None)
        codes = {getattr(hook, "__code__", None) for hook in hooks}
        if len(codes - {None}) == 2 and not name.startswith("_") and not hasattr(hooks[0], "__self__"):
            setattr(base, name, _Hook(*hooks))


class EitherCallback(lightning.Callback):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _adopt_twin(EitherCallback)
        return super().__new__(cls)


class EitherModule(lightning.LightningModule):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _adopt_twin(EitherModule)
        return super().__new__(cls)


class EitherDataModule(lightning.LightningDataModule):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _adopt_twin(EitherDataModule)
        return super().__new__(cls)
