"""A frozen copy of the user's model, and the check that it stands by itself."""

import copy
from dataclasses import replace
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gapa_lightning.compat.lightning import drop_compiled_methods
from gapa_lightning.compat.torch import pytree
from gapa_lightning.compat.twins import is_a
from gapa_lightning.core.containers import attributes_of
from gapa_lightning.core.rows import Inputs
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.call import BoundCall

M = TypeVar("M", bound=nn.Module)


def has_lazy_layers(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def frozen_copy(model: M) -> M:
    """A copy in eval mode whose weights take no gradients."""
    if has_lazy_layers(model):
        raise GAPAError(
            "The model has lazy layers that have no weights yet. Call it once on a batch first, as "
            "Lightning's sanity check does."
        )
    # deepcopy refuses the results of a forward pass that a module has kept as attributes.
    memo: dict[int, Any] = {
        id(leaf): leaf.detach()
        for module in model.modules()
        for leaf in pytree.tree_leaves(vars(module))
        if isinstance(leaf, Tensor) and not leaf.is_leaf
    }
    # Some libraries keep their Trainer or its callbacks on the module.
    memo |= {id(item): item for item in attributes_of(model) if is_a(item, "Trainer", "Callback")}
    try:
        duplicate = copy.deepcopy(model, copies := dict(memo))
    except Exception:
        duplicate = copy.deepcopy(model, copies := memo | _uncopyable(model, memo))
    drop_compiled_methods(duplicate)
    for module in duplicate.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, FunctionType) and value.__closure__:
                vars(module)[name] = _rebound(value, copies)
    duplicate.zero_grad()
    # A model's own train() need not return it.
    duplicate.requires_grad_(False).eval()
    return duplicate


def _uncopyable(model: nn.Module, memo: dict[int, Any]) -> dict[int, Any]:
    """Attributes such as a lock or an open file, which the copy shares with the model."""
    found, memo = {}, memo | {id(module): module for module in model.modules()}
    for item in attributes_of(model):
        if not isinstance(item, dict | list | tuple | Tensor):
            try:
                copy.deepcopy(item, dict(memo))
            except Exception:
                found[id(item)] = item
    return found


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """deepcopy shares functions, so a lambda over `self` would go on using the original's weights."""
    cells = function.__closure__ or ()
    modules = [copies.get(id(cell.cell_contents)) if cell != CellType() else None for cell in cells]
    if not any(isinstance(module, nn.Module) for module in modules):
        return function
    pairs = zip(modules, cells, strict=True)
    closure = tuple(CellType(module) if isinstance(module, nn.Module) else cell for module, cell in pairs)
    rebound = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def check_copy(model: nn.Module, copied: BoundCall, inputs: Inputs) -> None:
    """The copy must predict as the model does, and from its own weights."""
    duplicate = copied.model
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def run(network: nn.Module) -> Tensor:
        fresh = inputs.map(torch.clone)
        return copied.select(replace(copied, model=network).callee(*fresh.args, **fresh.kwargs))

    with borrowed(duplicate), borrowed(model):
        expected = run(model)
        if (run(duplicate) - expected).abs().max() > 1e-3 * expected.abs().max():
            raise GAPAError(
                "The model's forward depends on its Trainer, as through current_epoch, so a copy or a loaded "
                "checkpoint predicts differently. Keep that state in a buffer, or call gl.fit on the module."
            )
        with torch.enable_grad():
            result = run(duplicate).sum()
            shared = (
                weights and result.requires_grad and torch.autograd.grad(result, weights, allow_unused=True)
            )
    if shared and any(gradient is not None for gradient in shared):
        raise GAPAError(
            "GAPA keeps a copy of the model, but the copy still calls the original's layers, most likely "
            "through a hook or a list of lambdas. Make that a method, or call gl.fit on the trained model."
        )
