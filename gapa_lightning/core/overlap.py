"""Finding validation rows that are also training rows, by hashes of what identifies each row."""

import math
import warnings

import torch
from torch import Tensor

from gapa_lightning.core.sampling import hash_rows
from gapa_lightning.errors import GAPAWarning

# Of the training rows, those with the smallest hashes are kept. A row and its copy are kept or not together.
KEPT_HASHES = 2**20
# A calibration stores fewer, for `recalibrate`.
STORED_HASHES = 2**13
# The share of shared rows that matters, beyond what the training data's own repeats explain.
LEAST_SHARE, STANDARD_ERRORS = 0.02, 4
# Standard errors say little of a handful of rows, so this many shared ones may always be chance.
CHANCE_ROWS = 2


def row_hashes(values: Tensor) -> Tensor:
    """`(rows,)` for `(rows, width)`. The last 12 bits of a float32 are left out, since batches round them."""
    parts = (
        ((part.float().cpu() + 0.0).contiguous().view(torch.int32) + 2**11) >> 12
        for part in values.split(4096)
    )
    return torch.cat([hash_rows(part) for part in parts])


def smallest(hashes: list[Tensor]) -> Tensor:
    return torch.cat(hashes).sort().values[:KEPT_HASHES]


def check_overlap(training: Tensor, validation: Tensor, repair: bool = True) -> None:
    """`training` is the start of `smallest`. Data of few distinct rows fairly repeats across any split."""
    if len(training) in (STORED_HASHES, KEPT_HASHES):
        validation = validation[validation < training[-1]]
    if not len(validation) or not len(training):
        return
    counts = training.unique(return_counts=True)[1]
    usual = 1 - float((counts == 1).sum()) / len(training)
    shared = float(torch.isin(validation, training).double().mean())
    error = math.sqrt(usual * (1 - usual) * (1 / len(validation) + 2 / len(training)))
    if shared - usual > max(LEAST_SHARE, STANDARD_ERRORS * error, CHANCE_ROWS / len(validation)):
        warnings.warn(
            f"{shared:.0%} of the validation rows are also training rows, so the error bars may be too "
            "narrow and novelty too high. Validate on rows that the model was not trained on."
            + " To repair a calibration from new rows alone, call gapa.recalibrate(loader)."
            * repair,
            GAPAWarning,
            stacklevel=2,
        )
