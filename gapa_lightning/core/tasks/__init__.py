"""The tasks. Each knows its targets, its loss, how its weights θ are fitted, and its prediction.

A task turns the total `Σ θ·terms + offset` into a distribution: it is a regression's variance, and a
classifier's squared temperature. Tensors are `(rows, channels)`, and `terms` is `(terms, rows, channels)`.
"""

from typing import Literal

import torch
from torch import Tensor

from gapa_lightning.core.targets import IGNORED, UNLABELLED_PIXEL, aligned, is_one_hot
from gapa_lightning.core.tasks import regression  # noqa: F401
from gapa_lightning.core.tasks.base import TASKS as TASKS
from gapa_lightning.core.tasks.classes import class_axes
from gapa_lightning.errors import GAPAError

TaskName = Literal["regression", "classification", "binary"]


def infer_task(output: Tensor, target: Tensor) -> str:
    if class_axes(output, target) and not target.is_floating_point():
        return "classification"
    if class_axes(output, target) and (target.nan_to_num(0).frac() == 0).all():
        raise GAPAError(
            'The targets are whole floats, one for each row. For classes pass task="classification"; '
            "otherwise pick the output that predicts them with output=."
        )
    target = aligned(target, output.shape)
    labels = target if target.dtype is torch.bool else target[(target.double() != IGNORED) & ~target.isnan()]
    labels = labels[labels != UNLABELLED_PIXEL] if target.ndim > 2 else labels
    if (not len(labels) and target.is_floating_point()) or not ((labels == 0) | (labels == 1)).all():
        return "regression"
    one_hot = any(target.shape[axis] > 1 and is_one_hot(target, axis) for axis in range(1, target.ndim))
    if target.is_floating_point() or one_hot:
        raise GAPAError(
            'The targets are all 0 or 1, so the task is ambiguous. Pass task="binary" for one logit per '
            'label, task="classification" for one-hot classes, or task="regression".'
        )
    return "binary"
