"""The part of a model's result that is the prediction."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.compat.torch import pytree
from gapa_lightning.errors import GAPAError


def select_output(result: Any, output: Any) -> Tensor:
    """`output` is the option. A list may also hold `[axis, index]` or `[axis, start, stop]`."""
    chosen: Any = result
    if output is None and not isinstance(result, Tensor):
        chosen = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
        leaves = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
        chosen = leaves[0] if chosen is None and len(leaves) == 1 else chosen
    elif output is not None:
        with torch.enable_grad():
            chosen = output(result) if callable(output) else _picked(result, output)
    if not isinstance(chosen, Tensor):
        parts = f" with the keys {', '.join(map(str, result))}" if isinstance(result, Mapping) else ""
        raise GAPAError(
            f"The model returns a {type(result).__name__}{parts}, and output={output!r} does not pick one "
            "tensor from it. Pass output= with the key or index of the prediction."
        )
    if not chosen.is_floating_point():
        raise GAPAError(f"The model's output has type {chosen.dtype}. Let forward return scores or logits.")
    return chosen


def plain_output(output: Any) -> Any:
    """The option as plain values. A slice of the columns becomes `[axis, start, stop]`."""
    if not isinstance(output, list | tuple | slice):
        return output
    keys = [output] if isinstance(output, slice) else output
    if any(isinstance(key, slice) and key.step not in (None, 1) for key in keys):
        raise GAPAError("output takes a slice of neighbouring columns. For any others, pass a function.")
    return [[-1, key.start or 0, key.stop] if isinstance(key, slice) else key for key in keys]


def is_within(output: Any, asked: Any) -> bool:
    """Whether a fit's `output` is the one that was asked for, or a part of it such as its median."""
    own, keys = (value if isinstance(value, list) else [value] for value in (output, asked))
    return asked is None or own[: len(keys)] == keys


def _picked(value: Any, output: Any) -> Any:
    if isinstance(output, int) and isinstance(value, Tensor):
        output = [[1, output]]
    try:
        for key in output if isinstance(output, list | tuple) else [output]:
            if isinstance(value, Tensor):
                axis, start, *stop = [-1, key] if isinstance(key, int) else key
                value = value[(*[slice(None)] * (axis % value.ndim), slice(start, *stop) if stop else start)]
            else:
                value = (
                    getattr(value, key)
                    if isinstance(key, str) and not isinstance(value, Mapping)
                    else value[key]
                )
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
        return None
    return value
