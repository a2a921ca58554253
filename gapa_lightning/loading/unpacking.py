"""From a user's batch to a call of their model and a target."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gapa_lightning.compat.lightning import has_forward
from gapa_lightning.compat.torch import pytree, uncompiled
from gapa_lightning.errors import GAPAError

Unpack = Callable[[Any], tuple[Any, Any]]

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_REMEDY = "Pass unpack=lambda batch: (inputs, target)."


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call of the model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        leaves = [*self.args, *self.kwargs.values()]
        if all(isinstance(leaf, Tensor) for leaf in leaves):
            return leaves
        return [leaf for leaf in pytree.tree_leaves(leaves) if isinstance(leaf, Tensor)]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*pytree.tree_map_only(Tensor, change, (self.args, self.kwargs)))


class Unpacker:
    """Splits batches by `unpack`, or by their form where that is plain."""

    def __init__(self, model: nn.Module, unpack: Unpack | None) -> None:
        self.signature = inspect.signature(uncompiled(model).forward)
        self.unpack = unpack

    def __call__(self, batch: Any) -> tuple[Inputs, Tensor]:
        inputs, target = self._split(batch)
        if not isinstance(target, Tensor) or target.ndim == 0:
            found = "no target" if target is None else "a target that is not a tensor with a row per example"
            raise GAPAError(f"The batch has {found}. Let the loader yield (inputs, target). Or: {_REMEDY}")
        return self._as_call(inputs), target

    def inputs(self, batch: Any) -> Inputs:
        """The inputs of a batch that may have no target."""
        return self._as_call(self._split(batch)[0])

    def _split(self, batch: Any) -> tuple[Any, Any]:
        if self.unpack is not None:
            pair = self.unpack(batch)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise GAPAError(f"unpack did not return a pair. {_REMEDY}")
            return pair[0], pair[1]
        if isinstance(batch, Mapping):
            return self._split_mapping(batch)
        if not isinstance(batch, tuple | list):
            return batch, None
        # Items with no tensor in them, such as file names, cannot be the target.
        rest = [item for item in batch[1:] if Inputs((item,)).tensors()]
        if len(rest) > 1:
            raise GAPAError(f"The batch has {len(rest) + 1} tensors, so the target is ambiguous. {_REMEDY}")
        return batch[0], rest[0] if rest else None

    def _split_mapping(self, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        targets = [key for key in TARGET_KEYS if key in batch]
        rest = {key: value for key, value in batch.items() if key not in targets}
        named = {key: value for key, value in rest.items() if key in self.signature.parameters}
        tensors = [value for value in rest.values() if isinstance(value, Tensor)]
        if any(p.kind is p.VAR_KEYWORD for p in self.signature.parameters.values()):
            named |= {key: value for key, value in rest.items() if isinstance(value, Tensor)}
        target = batch[targets[0]] if targets else None
        if len(targets) <= 1 and named and self._accepts(**named):
            return named, target
        if len(targets) <= 1 and len(tensors) == 1:
            return tensors[0], target
        raise GAPAError(
            f"The batch has the keys {', '.join(map(str, batch))}, so it is not clear which are the inputs "
            f"of forward{self.signature} and which is the target. {_REMEDY}"
        )

    def _as_call(self, inputs: Any) -> Inputs:
        several = isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)
        if several and self._accepts(*inputs):
            return Inputs(tuple(inputs))
        if isinstance(inputs, Mapping) and self._accepts(**inputs):
            return Inputs((), dict(inputs))
        if not self._accepts(inputs):
            raise GAPAError(f"The batch's inputs do not fit forward{self.signature}. {_REMEDY}")
        return Inputs((inputs,))

    def _accepts(self, /, *args: Any, **kwargs: Any) -> bool:
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True


def check_forward(model: nn.Module) -> None:
    if not has_forward(model):
        raise GAPAError(
            f"{type(model).__name__} has no forward method, so GAPA cannot call it. Add a forward that "
            "returns the prediction, or pass the network inside it to "
            "gl.fit(module.network, train_loader, val_loader)."
        )
