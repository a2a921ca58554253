"""Lining targets up with a model's output, so that `(N,)` never broadcasts against `(N, 1)`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError

# torch's losses skip -100, and segmentation masks mark unlabelled pixels with 255.
IGNORED = -100
UNLABELLED_PIXEL = 255


def same_but_for_ones(first: Sequence[int], second: Sequence[int]) -> bool:
    return [size for size in first if size != 1] == [size for size in second if size != 1]


def without_axis(shape: Sequence[int], axis: int) -> list[int]:
    return [size for index, size in enumerate(shape) if index != axis % len(shape)]


def aligned(target: Tensor, shape: Sequence[int]) -> Tensor:
    """`target` in `shape`, from which it may differ by axes of size 1 alone."""
    if not same_but_for_ones(target.shape, shape):
        raise GAPAError(
            f"The targets have shape {tuple(target.shape)}, but the model's output calls for {tuple(shape)}. "
            "Reshape the targets, or pick the part of the output that predicts them with output=."
        )
    return target.reshape(tuple(shape))


def class_labels(target: Tensor, shape: Sequence[int], class_axis: int | None) -> Tensor:
    """Integer labels for logits of this shape, `IGNORED` where there is none.

    `class_axis=None` means one logit per label. Otherwise the labels have that axis with size 1.
    """
    if class_axis is None:
        return checked_labels(aligned(target, shape), 2)
    if tuple(target.shape) == tuple(shape):
        if not is_one_hot(target, class_axis):
            raise GAPAError(
                "The targets have the shape of the logits but are not one-hot. Pass class indices, "
                'or task="binary" if an example can have several labels.'
            )
        return target.long().argmax(class_axis, keepdim=True)
    labels = aligned(target, without_axis(shape, class_axis)).unsqueeze(class_axis)
    return checked_labels(labels, shape[class_axis])


def is_one_hot(target: Tensor, axis: int) -> bool:
    return bool(((target == 0) | (target == 1)).all() and (target.sum(axis) == 1).all())


def checked_labels(target: Tensor, classes: int) -> Tensor:
    target = target.nan_to_num(IGNORED) if target.is_floating_point() else target
    labels = target.long()
    known = (labels >= 0) & (labels < classes)
    wrong = (labels != target) | ~(known | (labels == IGNORED) | (labels == UNLABELLED_PIXEL))
    if wrong.any():
        raise GAPAError(
            f"The targets hold the label {target[wrong][0].item()}, but the model has {classes} classes. "
            f"Number the classes from 0 to {classes - 1}, and mark a label to ignore with {IGNORED}. "
            'If these are counts, pass task="regression".'
        )
    return torch.where(known, labels, IGNORED)
