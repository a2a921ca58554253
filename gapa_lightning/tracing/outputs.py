"""The part of a model's result that is the prediction."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.compat.torch import pytree
from gapa_lightning.errors import GAPAError


def select_output(result: Any, output: str | int | None) -> Tensor:
    """`output` is a key, an attribute, an index into a tuple, or a column of a single tensor."""
    chosen: Any
    if output is None and isinstance(result, Tensor):
        chosen = result
    elif output is None:
        chosen = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
        leaves = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
        chosen = leaves[0] if chosen is None and len(leaves) == 1 else chosen
    else:
        try:
            if isinstance(result, Tensor) and isinstance(output, int):
                with torch.enable_grad():
                    chosen = result[:, output]
            elif isinstance(output, str) and not isinstance(result, Mapping):
                chosen = getattr(result, output)
            else:
                chosen = result[output]
        except (LookupError, AttributeError, TypeError):
            chosen = None
    if not isinstance(chosen, Tensor):
        parts = f" with the keys {', '.join(map(str, result))}" if isinstance(result, Mapping) else ""
        raise GAPAError(
            f"The model returns a {type(result).__name__}{parts}, and output={output!r} does not pick one "
            "tensor from it. Pass output= with the key or index of the prediction."
        )
    if not chosen.is_floating_point():
        raise GAPAError(f"The model's output has type {chosen.dtype}. Let forward return scores or logits.")
    return chosen
