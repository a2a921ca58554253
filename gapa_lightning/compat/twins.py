"""`lightning.pytorch` and `pytorch_lightning` are two copies of one library, with different classes.

A Trainer accepts only instances of its own package's classes. The second package is never imported here,
since importing it changes how the first logs. Once the user has imported it, each new callback, module and
DataModule of ours is an instance of a subclass that derives from both.
"""

import functools
import sys
from operator import attrgetter, methodcaller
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


def written_class(value: object) -> type:
    """`type(value)` as the source has it, and not the subclass made for both packages."""
    return vars(type(value)).get("_written_class", type(value))


class _Either:
    def __new__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = PACKAGES[1] not in sys.modules or "_written_class" in vars(cls)
        return super().__new__(cls if is_plain else _for_both_packages(cls))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle names the written class, so it opens whichever packages are imported then."""
        written, recipe = written_class(self), super().__reduce_ex__(protocol)
        return (
            recipe if written is type(self) else (methodcaller("__new__", written), (written,), *recipe[2:])
        )


class EitherCallback(_Either, lightning.Callback):
    pass


class EitherModule(_Either, lightning.LightningModule):
    pass


class EitherDataModule(_Either, lightning.LightningDataModule):
    pass


@functools.cache
def _for_both_packages(written: type) -> Any:
    base = next(base for base in written.__mro__ if _Either in base.__bases__)
    names = {name: getattr(written, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(written.__name__, (written, _with_twin(base)), names | {"_written_class": written})


@functools.cache
def _with_twin(base: type) -> type:
    """One of the three bases above, together with the other package's class."""
    ours = base.__bases__[1]
    twin = getattr(sys.modules[PACKAGES[1]], ours.__name__)
    hooks = {}
    for name in dir(ours):
        pair = getattr(ours, name, None), getattr(twin, name, None)
        codes = {getattr(hook, "__code__", None) for hook in pair}
        if len(codes - {None}) == 2 and not name.startswith("_") and not hasattr(pair[0], "__self__"):
            hooks[name] = _Hook(*pair)
    return type(f"_{base.__name__}", (base, twin), hooks | {"__module__": __name__})
