"""How a model's output is laid out: its task, its channels, and whether it runs along positions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gapa_lightning.core.links import logits_behind
from gapa_lightning.core.targets import without_axis
from gapa_lightning.core.tasks import TASKS, infer_task
from gapa_lightning.core.tasks.base import Task
from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.records import Record

# Up to this many outputs an example, each gets its own backward pass.
EXACT_OUTPUTS = 32


class OutputLayout(Record, schema="layout"):
    """An output is `(batch, positions, channels)` in some order, and each channel is calibrated apart."""

    task_name: str
    ndim: int
    # The shape in which one value for each channel broadcasts against the output.
    channel_shape: list[int]
    # Whether there are tokens or pixels, whose number may change from batch to batch.
    positional: bool
    # How a classifier's output comes from its logits, where it is not those themselves.
    link: str | None = None

    @property
    def task(self) -> Task:
        return TASKS[self.task_name]

    @property
    def channels(self) -> int:
        return math.prod(self.channel_shape)

    @property
    def wide(self) -> bool:
        return self.positional or self.channels > EXACT_OUTPUTS

    @property
    def class_axis(self) -> int | None:
        return -len(self.channel_shape) if self.task.exclusive else None

    def batched(self, output: Tensor) -> Tensor:
        """The output or its logits, with the batch axis that squeeze() takes from a batch of one."""
        if self.link is not None:
            with torch.enable_grad():
                output = logits_behind(output, self.link)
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

    def positions(self, output: Tensor) -> Tensor:
        """Each entry's index along `arrange`'s positions. It broadcasts against the output."""
        shape = [*output.shape[1:]] if output.ndim == self.ndim else [*output.shape]
        if self.channel_shape:
            shape[-len(self.channel_shape)] = 1
        return torch.arange(math.prod(shape), device=output.device).view(shape)

    def without_channels(self, shape: Sequence[int]) -> list[int]:
        return without_axis(shape, -len(self.channel_shape)) if self.channel_shape else [*shape]

    def targets(self, target: Tensor, output: Tensor) -> Tensor:
        """Checked targets, with the axes of the output."""
        return self.task.targets(target, output.shape, self.class_axis)


def find_layout(output: Tensor, target: Tensor, task: str | None, channel_axis: int | None) -> OutputLayout:
    """`channel_axis` is where the last layer put its channels: None if nowhere, 0 if it had no positions."""
    examples = len(target)
    if output.ndim == 0 or len(output) != examples:
        raise GAPAError(
            f"The model's output has shape {tuple(output.shape)}, but the targets have shape "
            f"{tuple(target.shape)}. Both must have one row for each example, along their first axis."
        )
    task = task or infer_task(output, target)
    channel_axis = TASKS[task].channel_axis(output, target, channel_axis)
    if channel_axis is None:
        return OutputLayout(task, output.ndim, [], output.ndim > 1)
    if channel_axis == 0 or output.ndim <= 2:
        return OutputLayout(task, output.ndim, list(output.shape[1:]), False)
    ones = [1] * (output.ndim - 1 - channel_axis)
    return OutputLayout(task, output.ndim, [output.shape[channel_axis], *ones], True)
