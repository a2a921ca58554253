"""Recognising a model's weights, also those that its `state_dict` leaves out."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gapa_lightning.compat.torch import module_names, own_weights, pytree
from gapa_lightning.core.containers import children
from gapa_lightning.errors import GAPAError


def fingerprint(model: nn.Module) -> str:
    """A hash of the state dict that survives a move, a cast to float64 and compilation."""
    return _hash(model.state_dict().values())


def _hash(tensors: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            values = tensor.detach().to_dense().cpu()
            values = values.float() if values.is_floating_point() else values
            digest.update(repr(tuple(values.shape)).encode())
            digest.update(values.contiguous().numpy().data.cast("B") if values.numel() else b"")
    return digest.hexdigest()


def same_weights(state: Mapping[str, Any], model: nn.Module) -> bool:
    """Whether every weight of a checkpoint's that the model has is equal there, in the coarser precision."""
    own = model.state_dict()
    pairs = [(value, own[key]) for key, value in state.items() if isinstance(value, Tensor) and key in own]
    pairs = [(a.to_dense().cpu(), b.to_dense().cpu()) for a, b in pairs]
    return bool(pairs) and all(torch.equal(a.to(b), b) or torch.equal(a, b.to(a)) for a, b in pairs)


def all_modules(model: nn.Module) -> dict[nn.Module, str]:
    """With those that are kept out of sight in a list, a dict or a plain attribute."""
    names = module_names(model)
    queue = list(names)
    for module in queue:
        for attribute, value in vars(module).items():
            inside = children(value) if type(value) in (list, tuple, dict) else []
            for key, child in [("", value), *inside]:
                if isinstance(child, nn.Module) and child not in names:
                    found = {
                        m: f"{names[module]}.{attribute}[{key}].{n}" for m, n in module_names(child).items()
                    }
                    queue += [m for m in found if m not in names]
                    names = found | names
    return {module: names[module] for module in queue}


def _all_weights(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}": t
        for module, prefix in all_modules(model).items()
        for name, t in own_weights(module)
    }


class _Uses(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, pytree.tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


def unsaved_weights(model: nn.Module, predict: Callable[[], object]) -> dict[str, str]:
    """A hash of each weight that `predict` uses and the state dict leaves out, such as a frozen encoder's."""
    saved = {_address(value) for value in model.state_dict().values() if isinstance(value, Tensor)}
    missing = {name: weight for name, weight in _all_weights(model).items() if _address(weight) not in saved}
    if not missing:
        return {}
    with _Uses() as uses:
        predict()
    return hashes_of(model, [name for name, weight in missing.items() if id(weight) in uses.ids])


def _address(tensor: Tensor) -> tuple[int, torch.Size]:
    return tensor.data_ptr() if tensor.layout is torch.strided else 0, tensor.shape


def hashes_of(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    weights = _all_weights(model) if names else {}
    return {name: _hash([weights.get(name)]) for name in names}


def check_unsaved(model: nn.Module, expected: Mapping[str, str], source: str) -> None:
    found = hashes_of(model, expected)
    if changed := [name.strip(".") for name in expected if found[name] != expected[name]]:
        raise GAPAError(
            f"{source} is a calibration for other weights: {changed[0]}, which the model's state dict leaves "
            "out, differs. Give that part the weights that it had in the fit, or fit GAPA again."
        )
