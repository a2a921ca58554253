"""The part of a model's result that is predicted, its layout, and the task that its targets imply."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gapa_lightning.errors import GAPAError
from gapa_lightning.records import Record
from gapa_lightning.targets import (
    IGNORED,
    UNLABELLED_PIXEL,
    aligned,
    checked_labels,
    class_labels,
    is_one_hot,
    same_but_for_ones,
    without_axis,
)

# Up to this many outputs an example, each gets its own backward pass.
EXACT_OUTPUTS = 32


def select_output(result: Any, output: str | int | None) -> Tensor:
    """`output` is a key, an attribute, an index into a tuple, or a column of a single tensor."""
    chosen: Any
    if output is None and isinstance(result, Tensor):
        chosen = result
    elif output is None:
        chosen = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
        leaves = [leaf for leaf in tree_leaves(result) if leaf is not None]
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


@dataclass(frozen=True, eq=False)
class OutputLayout(Record):
    """An output is `(batch, positions, channels)` in some order, and each channel is calibrated apart."""

    task: str
    ndim: int
    # The shape in which one value for each channel broadcasts against the output.
    channel_shape: list[int]
    # Whether there are tokens or pixels, whose number may change from batch to batch.
    positional: bool

    @property
    def channels(self) -> int:
        return math.prod(self.channel_shape)

    @property
    def wide(self) -> bool:
        return self.positional or self.channels > EXACT_OUTPUTS

    @property
    def class_axis(self) -> int | None:
        return -len(self.channel_shape) if self.task == "classification" else None

    def batched(self, output: Tensor) -> Tensor:
        """The output with its batch axis, which a model's own squeeze() takes from a batch of one."""
        if output.ndim < self.ndim:
            with torch.enable_grad():
                return output[None] if self.positional else output.reshape(-1, *self.channel_shape)
        return output

    def arrange(self, values: Tensor) -> Tensor:
        """A tensor like the output, or like its labels, as `(batch, positions, channels)`."""
        if not self.positional:
            return values.reshape(len(values), 1, -1)
        if not self.channel_shape:
            return values.reshape(len(values), -1, 1)
        return values.movedim(-len(self.channel_shape), -1).flatten(1, -2)

    def targets(self, target: Tensor, output: Tensor) -> Tensor:
        """Checked targets, with the axes of the output."""
        if self.task == "regression":
            return aligned(target, output.shape)
        return class_labels(target, output.shape, self.class_axis)

    def check_labels(self, target: Tensor) -> None:
        """What can be told from the targets alone."""
        if self.task != "regression":
            checked_labels(target, self.channels if self.task == "classification" else 2)


def find_layout(output: Tensor, target: Tensor, task: str | None, channel_axis: int | None) -> OutputLayout:
    """`channel_axis` is where the last layer put its channels: None if nowhere, 0 if it had no positions."""
    examples = len(target)
    if output.ndim == 0 or len(output) != examples:
        raise GAPAError(
            f"The model's output has shape {tuple(output.shape)}, but the targets have shape "
            f"{tuple(target.shape)}. Both must have one row for each example, along their first axis."
        )
    task = task or _infer_task(output, target)
    if task == "classification":
        channel_axis = _class_axis(output, target, channel_axis)
    if channel_axis is None:
        return OutputLayout(task, output.ndim, [], output.ndim > 1)
    if channel_axis == 0 or output.ndim <= 2:
        return OutputLayout(task, output.ndim, list(output.shape[1:]), False)
    ones = [1] * (output.ndim - 1 - channel_axis)
    return OutputLayout(task, output.ndim, [output.shape[channel_axis], *ones], True)


def _class_axes(output: Tensor, target: Tensor) -> list[int]:
    return [
        axis
        for axis in range(1, output.ndim)
        if output.shape[axis] > 1 and same_but_for_ones(without_axis(output.shape, axis), target.shape)
    ]


def _class_axis(output: Tensor, target: Tensor, channel_axis: int | None) -> int:
    one_hot = [channel_axis or 1] if target.shape == output.shape and output[0].numel() > 1 else []
    axes = _class_axes(output, target) or one_hot
    if not axes:
        raise GAPAError(
            f"The model's output has shape {tuple(output.shape)} and the targets {tuple(target.shape)}, "
            'which is not logits for several classes and their indices. For one logit, pass task="binary".'
        )
    return channel_axis if channel_axis in axes else axes[0]


def _infer_task(output: Tensor, target: Tensor) -> str:
    if _class_axes(output, target) and not target.is_floating_point():
        return "classification"
    if _class_axes(output, target) and (target == target.round()).all():
        raise GAPAError(
            'The targets are whole floats, one for each row. For classes pass task="classification"; '
            "otherwise pick the output that predicts them with output=."
        )
    target = aligned(target, output.shape)
    labels = target if target.dtype is torch.bool else target[target.double() != IGNORED]
    labels = labels[labels != UNLABELLED_PIXEL] if target.ndim > 2 else labels
    if not ((labels == 0) | (labels == 1)).all():
        return "regression"
    one_hot = any(target.shape[axis] > 1 and is_one_hot(target, axis) for axis in range(1, target.ndim))
    if target.is_floating_point() or one_hot:
        raise GAPAError(
            'The targets are all 0 or 1, so the task is ambiguous. Pass task="binary" for one logit per '
            'label, task="classification" for one-hot classes, or task="regression".'
        )
    return "binary"


def check_logits(output: Tensor, layout: OutputLayout) -> None:
    """Refuse probabilities where logits are due. `output` is `(rows, channels)`."""
    if layout.task == "regression" or not ((output >= 0) & (output <= 1)).all():
        return
    if layout.task == "binary" or ((output.float().sum(-1) - 1).abs() < 0.02).all():
        raise probabilities_error()


def probabilities_error() -> GAPAError:
    return GAPAError(
        "The model returns probabilities, but GAPA needs logits. Let forward return the scores from before "
        "the softmax or sigmoid, or return both and pick the logits with output=."
    )
