"""Borrowing the user's model without changing it."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from weakref import WeakKeyDictionary

import torch
from torch import nn

from gapa_lightning.compat.switches import without_compilation
from gapa_lightning.compat.torch import module_names, uncompiled, write_counts
from gapa_lightning.errors import GAPAError

# A model's `forward` may keep state, so the threads that use one model take turns.
_TURNS: WeakKeyDictionary[nn.Module, AbstractContextManager[bool]] = WeakKeyDictionary()
# How many borrowers keep each module out of train mode. Separate models may share a layer.
_HELD: Counter[nn.Module] = Counter()
# It guards these two records, and is never held while a model runs.
_RECORDS = threading.Lock()


@contextmanager
def borrowed(model: nn.Module, names: dict[nn.Module, str] | None = None) -> Iterator[dict[nn.Module, str]]:
    """Hold the model in eval mode, uncompiled and outside inference mode. Yields its modules' names."""
    names, own = names or module_names(model), uncompiled(model)
    with _RECORDS:
        turn = _TURNS.get(own) or _TURNS.setdefault(own, threading.RLock())
    with (
        turn,
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
        torch.set_grad_enabled(False),
        without_compilation(),
    ):
        held = _hold_in_eval_mode(names)
        try:
            yield names
        finally:
            if held:
                _let_go(held)


def _hold_in_eval_mode(modules: Iterable[nn.Module]) -> list[nn.Module]:
    with _RECORDS:
        held = [module for module in modules if module.training or module in _HELD]
        for module in held:
            _HELD[module] += 1
            module.training = False
    return held


def _let_go(held: list[nn.Module]) -> None:
    with _RECORDS:
        _HELD.subtract(held)
        for module in held:
            if _HELD[module] == 0:
                del _HELD[module]
                module.training = True


def device_of(model: nn.Module) -> torch.device:
    return next((p.device for p in model.parameters()), torch.device("cpu"))


def weight_writes(modules: dict[nn.Module, str]) -> list[tuple[int, int]]:
    try:
        return write_counts(modules)
    except RuntimeError as error:
        raise GAPAError(
            "The model's weights were made under torch.inference_mode, where autograd cannot use them. "
            "Create, load and move the model outside that mode."
        ) from error
