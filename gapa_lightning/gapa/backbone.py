"""Borrowing the user's model without changing it, and recognising its weights."""

import copy
import hashlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gapa_lightning.errors import GAPAError
from gapa_lightning.gapa.outputs import select_output
from gapa_lightning.unpacking import Inputs

M = TypeVar("M", bound=nn.Module)

# A model's mode and torch's compiler stance are shared by all threads, so threads take turns.
_TURN = threading.RLock()


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    """Names as they would be without `torch.compile`'s wrappers."""
    return {
        module: name.replace("_orig_mod.", "").removesuffix("_orig_mod").rstrip(".")
        for name, module in model.named_modules()
    }


@contextmanager
def borrowed(model: nn.Module, names: dict[nn.Module, str] | None = None) -> Iterator[dict[nn.Module, str]]:
    """Hold the model in eval mode, uncompiled and outside inference mode. Yields its modules' names."""
    with (
        _TURN,
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
        torch.set_grad_enabled(False),
        torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext(),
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


def fingerprint(model: nn.Module) -> str:
    """A hash of the weights and buffers that survives a move, a cast to float64 and compilation."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        if isinstance(tensor, Tensor):
            values = tensor.detach().to_dense().cpu()
            values = values.float() if values.is_floating_point() else values
            digest.update(repr(tuple(values.shape)).encode())
            digest.update(values.contiguous().numpy().data.cast("B") if values.numel() else b"")
    return digest.hexdigest()


def write_counts(modules: dict[nn.Module, str]) -> list[tuple[int, int]]:
    """Changes when a layer or a weight is replaced or written to. It costs far less than a fingerprint."""
    try:
        return [(id(child), 0) for module in modules for child in module._modules.values()] + [
            (id(tensor), tensor._version)
            for module in modules
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        ]
    except RuntimeError as error:
        raise GAPAError(
            "The model's weights were made under torch.inference_mode, where autograd cannot use them. "
            "Create, load and move the model outside that mode."
        ) from error


def frozen_copy(model: M) -> M:
    """A copy in eval mode whose weights take no gradients."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise GAPAError(
            "The model has lazy layers that have no weights yet. Call it once on a batch first, as "
            "Lightning's sanity check does."
        )
    # deepcopy refuses the results of a forward pass that a module has kept as attributes.
    memo: dict[int, Any] = {
        id(leaf): leaf.detach()
        for module in model.modules()
        for leaf in tree_leaves(vars(module))
        if isinstance(leaf, Tensor) and not leaf.is_leaf
    }
    try:
        duplicate = copy.deepcopy(model, memo)
    except Exception as error:
        raise GAPAError(
            f"GAPA keeps a copy of the model, but copy.deepcopy failed: {error}. Drop the offending "
            "attribute in the model's __getstate__, or use gl.fit, which copies nothing for GAPA-Free."
        ) from error
    # Lightning compiles a module by overriding its methods with closures over the original.
    for name in ("forward", "training_step", "validation_step", "test_step", "predict_step"):
        if getattr(duplicate, "_compiler_ctx", None):
            vars(duplicate).pop(name, None)
    for module in duplicate.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, FunctionType) and value.__closure__:
                vars(module)[name] = _rebound(value, memo)
    duplicate.zero_grad()
    # A model's own train() need not return it.
    duplicate.requires_grad_(False).eval()
    return duplicate


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """deepcopy shares functions, so a lambda over `self` would go on using the original's weights."""
    cells = function.__closure__ or ()
    modules = [copies.get(id(cell.cell_contents)) if cell != CellType() else None for cell in cells]
    if not any(isinstance(module, nn.Module) for module in modules):
        return function
    closure = tuple(
        CellType(m) if isinstance(m, nn.Module) else c for m, c in zip(modules, cells, strict=True)
    )
    rebound = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def check_copy(model: nn.Module, duplicate: nn.Module, inputs: Inputs, output: str | int | None) -> None:
    """The copy must predict as the model does, and from its own weights."""
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def run(network: nn.Module) -> Tensor:
        fresh = inputs.map(torch.clone)
        return select_output(network(*fresh.args, **fresh.kwargs), output)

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
