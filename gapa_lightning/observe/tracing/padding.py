"""Which positions of a sequence are padding, read from the calls through which a model says so."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.core.rows import Inputs

# An additive attention mask hides a position with -inf or with a large negative number.
HIDDEN_BELOW = -1e3


def _argument(args: Any, kwargs: Any, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def _from_multi_head_attention(args: Any, kwargs: Any) -> Tensor | None:
    mask = _argument(args, kwargs, 14, "key_padding_mask")
    if mask is None or mask.ndim != 2 or args[0] is not args[1]:
        return None
    return ~mask if mask.dtype is torch.bool else mask > HIDDEN_BELOW


def _from_dot_product_attention(args: Any, kwargs: Any) -> Tensor | None:
    mask = _argument(args, kwargs, 3, "attn_mask")
    query, key = _argument(args, kwargs, 0, "query"), _argument(args, kwargs, 1, "key")
    if mask is None or mask.ndim != 4 or query.shape[-2] != key.shape[-2]:
        return None
    return (mask if mask.dtype is torch.bool else mask > HIDDEN_BELOW).any(2).any(1)


def _from_embedding(args: Any, kwargs: Any) -> Tensor | None:
    index = _argument(args, kwargs, 2, "padding_idx")
    return None if index is None or args[0].ndim != 2 else args[0] != index


# Each gives `(batch, positions)`, true where a position is real, or None where the call does not say.
MASKED_CALLS: dict[Any, Callable[[Any, Any], Tensor | None]] = {
    F.multi_head_attention_forward: _from_multi_head_attention,
    F.scaled_dot_product_attention: _from_dot_product_attention,
    F.embedding: _from_embedding,
}


def packed_places(batch_sizes: Tensor, order: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The example and the step of each row of a packed sequence, and the mask of those places."""
    present = torch.arange(len(order), device=order.device) < batch_sizes.to(order.device)[:, None]
    steps, ranks = present.nonzero(as_tuple=True)
    return (order[ranks], steps), present.T[order.argsort()]


def declared_mask(inputs: Inputs) -> Tensor | None:
    """`(batch, positions)`, by the argument through which Hugging Face models are told of padding."""
    mask = inputs.kwargs.get("attention_mask")
    return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None
