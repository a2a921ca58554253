"""From a user's batch to a call of their model and a target."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gapa_lightning.compat.lightning import has_forward
from gapa_lightning.compat.stand_ins import Absorber
from gapa_lightning.compat.torch import pytree, uncompiled
from gapa_lightning.core.rows import Inputs
from gapa_lightning.errors import GAPAError

Unpack = Callable[[Any], tuple[Any, Any]]

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_REMEDY = "Pass unpack=lambda batch: (inputs, target)."


class NoTargetInBatch(GAPAError):
    pass


class Unpacker:
    """Splits batches by `unpack`, or by their form where that is plain."""

    def __init__(self, model: nn.Module, unpack: Unpack | None) -> None:
        self.signature = inspect.signature(uncompiled(model).forward)
        self.unpack = unpack

    def __call__(self, batch: Any) -> tuple[Inputs, Tensor]:
        inputs, target = self._split(batch)
        target = checked_target(target)
        return self.as_call(inputs), target

    def target(self, batch: Any) -> Tensor:
        """The target alone, for a model whose inputs are found in another way."""
        named = _named_targets(batch)
        return checked_target(named[0] if len(named) == 1 else self._split(batch)[1])

    def inputs(self, batch: Any) -> Inputs:
        """The inputs of a batch that may have no target."""
        if self.unpack is None:
            return self.as_call(self._split(batch)[0])
        failures = []
        for candidate in with_blank_targets(batch):
            try:
                inputs = self.as_call(self._split(candidate)[0])
            except (LookupError, AttributeError, TypeError, ValueError) as error:
                failures.append(error)
            else:
                if not has_blanks(inputs):
                    return inputs
        cause = repr(failures[0]) if failures else "an input is missing"
        raise GAPAError(f"unpack fails on a batch to predict: {cause}. Give the batch all of its inputs.")

    def by_name(self, batch: Any) -> Inputs:
        """The batch's keys or attributes that have the names of the model's arguments."""
        names = [name for name in self.signature.parameters if name not in TARGET_KEYS]
        found = {n: batch.get(n) if isinstance(batch, Mapping) else getattr(batch, n, None) for n in names}
        return Inputs((), {name: value for name, value in found.items() if value is not None})

    def _split(self, batch: Any) -> tuple[Any, Any]:
        if self.unpack is not None:
            pair = self.unpack(batch)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise GAPAError(f"unpack did not return a pair. {_REMEDY}")
            return pair[0], pair[1]
        if isinstance(batch, Mapping):
            return self._split_mapping(batch)
        if not isinstance(batch, tuple | list):
            targets, named = _named_targets(batch), self.by_name(batch).kwargs
            # A model of one argument takes the object itself, whatever that argument is called.
            inputs = named if named and not self._accepts(batch) else batch
            return inputs, targets[0] if len(targets) == 1 else None
        # Items with no tensor in them, such as file names, cannot be the target.
        rest = [item for item in batch[1:] if any(map(torch.is_tensor, pytree.tree_leaves(item)))]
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

    def as_call(self, inputs: Any) -> Inputs:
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


def for_model(inputs: Inputs, model: nn.Module) -> Inputs | None:
    """With arrays as tensors beside the model, and floats in its precision. None if that changes nothing."""
    like, changed = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0)), []

    def converted(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) or not hasattr(leaf, "__array__") or np.ndim(leaf) == 0:
            return leaf
        changed.append(leaf)
        return torch.tensor(np.ascontiguousarray(leaf), device=like.device)

    def cast(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.dtype == like.dtype:
            return tensor
        changed.append(tensor)
        return tensor.to(like.dtype)

    result = Inputs(*pytree.tree_map(converted, (inputs.args, inputs.kwargs))).map(cast)
    return result if changed else None


def _named_targets(batch: Any) -> list[Tensor]:
    found = (
        batch.get(key) if isinstance(batch, Mapping) else getattr(batch, key, None) for key in TARGET_KEYS
    )
    return [target for target in found if isinstance(target, Tensor)]


def checked_target(target: Any) -> Tensor:
    if not isinstance(target, Tensor) or target.ndim == 0:
        found = "no target" if target is None else "a target that is not a tensor with a row per example"
        error = NoTargetInBatch if target is None else GAPAError
        raise error(f"The batch has {found}. Let the loader yield (inputs, target). Or: {_REMEDY}")
    return target


def with_blank_targets(batch: Any) -> Iterator[Any]:
    """The batch, and then ways to fill it out, so that code written for labelled batches gets its inputs."""
    bare = isinstance(batch, Tensor)
    if not bare:
        yield batch
    if isinstance(batch, Mapping):
        yield defaultdict(Absorber, batch)
    elif bare or isinstance(batch, tuple | list):
        yield from ([*([batch] if bare else batch), *[Absorber()] * count] for count in (1, 2, 3))
    if bare:
        yield batch


def has_blanks(inputs: Inputs) -> bool:
    """Whether a blank is an argument. One inside a batch that is passed whole may never be read."""
    return any(isinstance(value, Absorber) for value in (*inputs.args, *inputs.kwargs.values()))


def check_forward(model: nn.Module) -> None:
    if not has_forward(model):
        raise GAPAError(
            f"{type(model).__name__} has no forward method, so GAPA cannot call it. Add a forward that "
            "returns the prediction, or pass the network inside it to "
            "gl.fit(module.network, train_loader, val_loader)."
        )
