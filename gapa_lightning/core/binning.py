"""A row of very many logits as a few hundred bins, which give its likelihood at any temperature."""

import torch
from torch import Tensor

# With more classes than this, a value for each costs too much: logits are binned, and their variances pooled.
MANY_CLASSES = 1024
# A logit's bin goes by the root of its distance below the largest, so the bins that matter are narrow.
BINS, BINS_PER_ROOT = 320, 40
ROWS_AT_ONCE = 16


def binned(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Mean logits and log counts `(rows, 1 + BINS)`. The first bin is the class in `labels`, `(rows, 1)`."""
    sums, counts = [logits.new_zeros(0, BINS + 1)], [logits.new_zeros(0, BINS + 1)]
    for rows, own in zip(logits.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True):
        gaps = (rows.amax(1, keepdim=True) - rows).clamp_max_(1e9)
        bins = gaps.sqrt().mul_(BINS_PER_ROOT).add_(1).clamp_max_(BINS).long().scatter_(1, own, 0)
        zeros = gaps.new_zeros(len(rows), BINS + 1)
        sums.append(zeros.scatter_add(1, bins, gaps))
        counts.append(zeros.scatter_add(1, bins, gaps.new_ones(()).expand_as(gaps)))
    count = torch.cat(counts)
    return -torch.cat(sums) / count.clamp_min(1), count.log()
