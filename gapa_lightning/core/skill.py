"""How much better a model's output is than a constant. Tensors are `(rows, channels)`.

A network may have been trained for any of several losses, so it is given the best of several measures.
"""

import math

import torch
from torch import Tensor

from gapa_lightning.core.targets import IGNORED
from gapa_lightning.core.weights import finite_logits


def of_amounts(output: Tensor, target: Tensor) -> tuple[float, str]:
    target = target.double()
    errors, centred = target - output, target - target.nanmean(0)
    squares, spread = errors.square().nanmean(0), centred.square().nanmean(0)
    deviation = (target - target.nanquantile(0.5, dim=0)).abs().nanmean(0)
    ratios = torch.minimum((squares / spread).sqrt(), errors.abs().nanmean(0) / deviation)[spread > 0]
    text = f"RMSE {squares.nanmean().sqrt():.4g} against {spread.nanmean().sqrt():.4g} for a constant"
    return 1 - float(ratios.mean()) if len(ratios) else 0.0, text


def of_labels(logits: Tensor, labels: Tensor, binary: bool) -> tuple[float, str]:
    """A constant gives each column's classes their frequencies."""
    logits = finite_logits(logits.float())
    if binary:
        # Column c has the outcomes 2c and 2c + 1.
        columns = torch.arange(labels.shape[1]).expand_as(labels)[labels != IGNORED]
        logits, labels = logits[labels != IGNORED], labels[labels != IGNORED]
        logits, groups, size = torch.stack([0 * logits, logits], 1), 2 * columns + labels, 2
    else:
        known = labels[:, 0] != IGNORED
        logits, labels, size = logits[known], labels[known, 0], logits.shape[1]
        groups = labels
    return _of_classes(
        logits.argmax(1) == labels, float(torch.nn.functional.cross_entropy(logits, labels)), groups, size
    )


def of_bins(logits: Tensor, log_counts: Tensor, classes: Tensor) -> tuple[float, str]:
    """For rows that are `binned`, whose largest logit is 0."""
    nll = -float((logits + log_counts).log_softmax(1)[:, 0].mean())
    return _of_classes(logits[:, 0] == 0, nll, classes, int(classes.max()) + 1)


def _of_classes(right: Tensor, nll: float, labels: Tensor, size: int) -> tuple[float, str]:
    right, groups = right.double(), labels
    counts = groups.bincount(minlength=size * (int(groups.max()) // size + 1)).view(-1, size).double()
    entropy = float(-torch.xlogy(counts, counts / counts.sum(1, keepdim=True).clamp_min(1)).sum()) / len(
        labels
    )
    likelihood = 1 - nll / max(entropy, 1e-9)
    # Accuracy, and the mean over the classes that class weights aim at, count only beyond chance.
    majority, seen = float(counts.amax(1).sum()) / len(labels), counts.flatten() > 0
    accuracy = float(right.mean()) - majority - 2 * math.sqrt(majority * (1 - majority) / len(labels))
    sizes, chance = counts.flatten()[seen], len(counts) / int(seen.sum())
    recall = float((groups.bincount(right, counts.numel())[seen] / sizes).mean())
    balanced = (
        recall - chance - 2 * math.sqrt(max(0, chance * (1 - chance)) * float((1 / sizes).sum())) / len(sizes)
    )
    text = f"accuracy {right.mean():.1%} against {majority:.1%} for a constant"
    return max(likelihood, accuracy / max(1 - majority, 1e-9), balanced / max(1 - chance, 1e-9)), text
