"""Borrowing the user's model without changing it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from gapa_lightning.compat.torch import module_names, without_compilation, write_counts
from gapa_lightning.errors import GAPAError

# A model's mode and torch's compiler stance are shared by all threads, so threads take turns.
_TURN = threading.RLock()


@contextmanager
def borrowed(model: nn.Module, names: dict[nn.Module, str] | None = None) -> Iterator[dict[nn.Module, str]]:
    """Hold the model in eval mode, uncompiled and outside inference mode. Yields its modules' names."""
    with (
        _TURN,
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
        torch.set_grad_enabled(False),
        without_compilation(),
    ):
        names = names or module_names(model)
        training = [module for module in names if module.training]
        try:
            for module in training:
                module.training = False
            yield names
        finally:
            for module in training:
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
