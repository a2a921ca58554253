"""Faults of the validation data that can be seen before training, without running the model."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.missing import find_missing
from gapa_lightning.core.overlap import (
    JUDGED_ROWS,
    chance_of_a_match,
    check_enough,
    find_copies,
    judged_values,
    smallest,
)
from gapa_lightning.core.rows import Rows
from gapa_lightning.core.sampling import hash_rows
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.inspection import MIN_VALIDATION_ROWS
from gapa_lightning.observe.loading.reader import Reader, is_in_memory
from gapa_lightning.observe.loading.sources import is_indexed

# Of each split, at most this many values are read.
SCANNED_VALUES = 2**24


def check_other_data(training: list[Any], validation: list[Any]) -> None:
    """For loaders whose rows all count, which those of a graph with masks do not."""
    whole = (SequentialSampler, RandomSampler, DistributedSampler)
    trained_on = [each.dataset for each in training if is_indexed(each) and type(each.sampler) in whole]
    datasets = [getattr(each, "dataset", None) for each in validation]
    if all(any(dataset is other for other in trained_on) for dataset in datasets):
        raise GAPAError(
            "The validation rows are also training rows: both loaders read one data set. Hold some rows out, "
            "as with torch.utils.data.random_split, and validate on those."
        )


def check_splits(
    layout: OutputLayout, missing: list[float] | None, val: Reader, train: Reader | None
) -> None:
    """Raise what `read_validation` would, if all validation rows are in memory. `train` must be, or None."""
    if not all(is_in_memory(source.loader) for source in val.sources):
        return
    shares = val.ranks.gather(lambda: _scanned(val))
    if not all(is_whole for is_whole, _ in shares) or not (parts := [p for _, part in shares for p in part]):
        return
    hashes, values, targets = zip(*parts, strict=True)
    if not layout.task.has_classes and not layout.positional:
        find_missing(torch.cat(targets), missing, "validation")
    if train is None:
        return
    training = val.ranks.gather(lambda: [part[0] for part in _scanned(train)[1]])
    if known := [part for share in training for part in share]:
        own = torch.cat(hashes)
        copies, new = find_copies(
            smallest(known), own, chance_of_a_match(torch.cat(values)[:JUDGED_ROWS], own[:JUDGED_ROWS, None])
        )
        check_enough(copies, own[new], MIN_VALIDATION_ROWS)


def _scanned(reader: Reader) -> tuple[bool, list[tuple[Tensor, Tensor, Tensor]]]:
    """Whether all of it was read, and each batch's hashes, `judged_values` and flat targets."""
    parts: list[tuple[Tensor, Tensor, Tensor]] = []
    rows = values = 0
    for batch in reader:
        if values > SCANNED_VALUES or batch.masked:
            return False, parts
        if flat := _flat(batch):
            hashes = hash_rows((torch.cat(flat, 1) + 0.0).view(torch.int64))
            parts.append((hashes, judged_values(batch)[: max(0, JUDGED_ROWS - rows)].clone(), flat[-1]))
            rows, values = rows + len(hashes), values + sum(part.numel() for part in flat)
    return True, parts


def _flat(batch: Rows) -> list[Tensor]:
    """The inputs and then the targets, each `(batch, width)`. Empty unless all have the batch axis."""
    tensors, count = [*batch.inputs.tensors(), batch.target], len(batch.target)
    if not count or any(
        t.layout is not torch.strided or t.is_nested or t.shape[:1] != (count,) for t in tensors
    ):
        return []
    return [tensor.detach().real.cpu().double().reshape(count, -1) for tensor in tensors]
