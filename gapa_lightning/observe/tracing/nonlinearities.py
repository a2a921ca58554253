"""Telling when a function such as `sin`, `clamp` or `x * x` acts as an activation.

It does where it is the first nonlinear step after a layer and no usual activation follows. The same
functions also make up hand-written norms and attention, whose results do not go on to the next layer.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gapa_lightning.compat.torch import is_pointwise
from gapa_lightning.observe.tracing.sites import SiteKey

LINEAR = {"add", "sub", "rsub", "neg", "clone", "positive", "nan_to_num", "lerp", "addcmul", "addcdiv"}
# These are nonlinear only if two of their operands come from the same values.
PRODUCTS = {"mul", "multiply", "div", "divide", "true_divide", "where", "masked_fill"}


@dataclass(frozen=True)
class _Lineage:
    # The tensor is held so that its id stays its own.
    tensor: Tensor
    # The same for all tensors that are entry-by-entry functions of one.
    source: int
    activated: bool
    keys: frozenset[SiteKey]


class Nonlinearities:
    """Follows each layer's result. `reaching` gathers the candidate sites that a later layer reads."""

    def __init__(self) -> None:
        self.lineages: dict[int, _Lineage] = {}
        self.reaching: set[SiteKey] = set()
        self.numbers = itertools.count()

    def operand(self, name: str, args: Any) -> int | None:
        """Which argument this call would activate. None if it is no activation."""
        known = {i: self.lineages[id(arg)] for i, arg in enumerate(args) if id(arg) in self.lineages}
        floats = [i for i in known if args[i].is_floating_point() and args[i].ndim > 1]
        if not floats or name in LINEAR or any(lineage.activated for lineage in known.values()):
            return None
        sources = [lineage.source for lineage in known.values()]
        binary = len(args) > 1 and isinstance(args[1], Tensor)
        if (name in PRODUCTS and len(set(sources)) == len(sources)) or (
            name in ("max", "min") and not binary
        ):
            return None
        return floats[0]

    def after_layer(self, args: Any, result: Tensor) -> None:
        self.reaching.update(key for lineage in self._of(args) for key in lineage.keys)
        self.lineages[id(result)] = _Lineage(result, next(self.numbers), False, frozenset())

    def after(self, name: str, args: Any, result: Any, key: SiteKey | None, usual: bool) -> None:
        """Any other call, which was recorded as the candidate `key` or is a `usual` activation."""
        # As in `count.expand_as(h)`, which takes only a shape or a type from `h`.
        args = args[:1] if name.endswith("_as") or name == "to" else args
        if not isinstance(result, Tensor) or not (operands := self._of(args)):
            return
        if name.endswith("_like") or name.startswith("new_"):
            return
        # A mask such as `h > 0` activates nothing until it is applied.
        key = key if result.is_floating_point() else None
        if is_pointwise(name):
            operands = [lineage for lineage in operands if lineage.tensor.shape == result.shape]
        elif name not in ("cat", "concat", "stack"):
            operands = [lineage for lineage in operands[:1] if lineage.tensor.numel() == result.numel()]
        same = len({lineage.source for lineage in operands}) == 1
        keys = {key} if key else set() if usual else {key for lineage in operands for key in lineage.keys}
        activated = usual or key is not None or (same and any(lineage.activated for lineage in operands))
        source = operands[0].source if same else next(self.numbers)
        self.lineages[id(result)] = _Lineage(result, source, activated, frozenset(keys))

    def _of(self, args: Any) -> list[_Lineage]:
        flat = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]
        return [self.lineages[id(item)] for item in flat if id(item) in self.lineages]
