"""Lining up a causal language model's labels with its output, whose position `t` predicts token `t + 1`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.core.targets import IGNORED
from gapa_lightning.observe.tracing.call import BoundCall
from gapa_lightning.observe.tracing.padding import declared_mask


def token_input(inputs: Inputs, labels: Tensor, offset: int) -> Tensor | None:
    """The input whose tokens the labels repeat, `offset` places ahead."""
    if labels.ndim != 2 or labels.is_floating_point() or labels.shape[1] < 2:
        return None
    wanted = labels[:, : labels.shape[1] - offset]
    known = wanted != IGNORED
    if not known.any():
        return None
    tokens = [t for t in inputs.tensors() if t.shape == labels.shape and not t.is_floating_point()]
    # A mask would match labels that are all 1.
    tokens = [t for t in tokens if t.max() > 1 or len(wanted[known].unique()) > 1]
    return next((t for t in tokens if t[:, offset:][known].equal(wanted[known].to(t.dtype))), None)


def is_shifted(inputs: Inputs, labels: Tensor) -> bool:
    """`inputs` may hold the labels too."""
    inputs = Inputs(inputs.args, {name: value for name, value in inputs.kwargs.items() if name != "labels"})
    return token_input(inputs, labels, 1) is not None and token_input(inputs, labels, 0) is None


def needs_shift(network: BoundCall, batches: list[Rows]) -> bool:
    """Whether the labels are the model's own input, of which each position sees itself and nothing later.

    A masked model sees later tokens, and a model that shifts its own input does not see the current one.
    """
    batches = [batch for batch in batches if (batch.target != IGNORED).any()]
    found = [token_input(batch.inputs, batch.target, 0) for batch in batches]
    if not found or found[0] is None or any(tokens is None for tokens in found):
        return False
    batch, tokens = batches[0], found[0]
    # Another token that the model knows, at the middle of each row's labels.
    counts = (batch.target != IGNORED).cumsum(1)
    middle = (2 * counts <= counts[:, -1:]).sum(1, keepdim=True).clamp_max(tokens.shape[1] - 1)
    other = torch.where(tokens.gather(1, middle) == tokens.min(), tokens.max(), tokens.min())
    changed = batch.inputs.map(
        lambda t: t.scatter(1, middle, other) if t.shape == tokens.shape and t.equal(tokens) else t.clone()
    )
    first, second = (
        network.select(network.callee(*i.args, **i.kwargs)) for i in (batch.inputs.map(torch.clone), changed)
    )
    if first.ndim != 3 or tokens.shape not in (first.shape[:2], first.shape[::2]):
        return False
    axis = 2 if first.shape[:2] == tokens.shape else 1
    change, places = (
        (first - second).abs_().nan_to_num_(0).amax(axis),
        torch.arange(tokens.shape[1]).to(middle),
    )
    # What a model gives at padding is arbitrary, so it is read at labels, and just before the change.
    earlier = change * ((places < middle) & ((counts > 0) | (places == middle - 1)))
    return bool(earlier.amax(1).median() < 1e-5 * change.gather(1, middle).max())


def shifted(inputs: Inputs, labels: Tensor) -> Tensor:
    """At each position, the token that follows. There is none at the end, nor before or after padding."""
    mask = declared_mask(inputs)
    if mask is not None and mask.shape == labels.shape:
        labels = labels.masked_fill(~(mask & mask.roll(1, 1)), IGNORED)
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)
