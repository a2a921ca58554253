"""Finding validation rows that are also training rows, by hashes of what identifies each row."""

import math

import torch
from torch import Tensor

from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.rows import Rows
from gapa_lightning.core.sampling import hash_rows
from gapa_lightning.core.tasks.base import Task
from gapa_lightning.errors import GAPAError

# Of the training rows, those with the smallest hashes are kept. A row and its copy are kept or not together.
KEPT_HASHES = 2**20
# A calibration stores fewer, for `recalibrate`.
STORED_HASHES = 2**13
# The share of shared rows that matters, beyond what chance explains.
LEAST_SHARE, STANDARD_ERRORS = 0.02, 4
# Standard errors say little of a handful of rows, so this many shared ones may always be chance.
CHANCE_ROWS = 2
# A row with this many copies, and this share of the training data, recurs by nature, as a blank image does.
COMMON_COPIES, COMMON_SHARE = 10, 0.02
# Whether data is discrete is judged on this many rows, by so many of their inputs and targets.
JUDGED_ROWS, JUDGED_INPUTS, JUDGED_TARGETS = 1024, 250, 6
# Columns that vary together agree more often than independent ones. They are allowed this factor.
CORRELATION = 10
# A sample holds few pairs of rows that one hash confuses, so their count is allowed this one.
CONFUSION = 4
# A class of at least this many rows must keep this share of them. Oversampling leaves a rare one none.
CLASS_ROWS, CLASS_SHARE = 10, 0.1


def row_hashes(values: Tensor) -> Tensor:
    """`(rows,)` for `(rows, width)`."""
    return torch.cat([hash_rows(_rounded(part)) for part in values.split(4096)])


def _rounded(values: Tensor) -> Tensor:
    """The last 12 bits of a float32 are left out, since batches round them."""
    return ((values.float().cpu() + 0.0).contiguous().view(torch.int32) + 2**11) >> 12


def smallest(hashes: list[Tensor]) -> Tensor:
    return torch.cat(hashes).sort().values[:KEPT_HASHES]


def judged_values(batch: Rows) -> Tensor:
    """`(batch, JUDGED_INPUTS + JUDGED_TARGETS)`: evenly spaced inputs and the first targets, on the CPU."""
    count = len(batch.target)

    def entries(tensors: list[Tensor], width: int) -> Tensor:
        dense = [t for t in tensors if t.layout is torch.strided and not t.is_nested]
        flat = [t.detach().reshape(count, -1) for t in dense if t.shape[:1] == (count,) and t.numel()]
        step = math.ceil(sum(part.shape[1] for part in flat) / width)
        parts = [part[:, ::step].real.cpu().float() for part in flat]
        return torch.cat([*parts, torch.zeros(count, width, dtype=torch.float32, device="cpu")], 1)[:, :width]

    first = batch.target.reshape(count, batch.target.shape[1:].numel())[:, :JUDGED_TARGETS]
    inputs, target = entries(batch.inputs.tensors(), JUDGED_INPUTS), entries([first], JUDGED_TARGETS)
    return torch.cat([inputs, target], 1).nan_to_num(0)


def chance_of_a_match(values: Tensor, hashes: Tensor) -> float:
    """That two independent rows have one hash, from some rows' `judged_values` and `hashes`, `(rows, 1)`."""

    def pairs(rows: Tensor) -> int:
        return int(rows.unique(dim=0, return_counts=True)[1].square().sum())

    # Rows with one hash that begin differently are no copies. Later entries may differ by padding alone.
    firsts = torch.cat([values[:, :1], values[:, -JUDGED_TARGETS:]], 1).view(torch.int32)
    confused = (pairs(hashes) - pairs(torch.cat([hashes, firsts], 1))) / len(values) ** 2
    return CORRELATION * _chance_of_agreeing(values) + CONFUSION * confused


def find_copies(training: Tensor, validation: Tensor, match: float) -> tuple[Tensor, Tensor]:
    """Masks of the validation examples that copy a training row, and of those that are known not to.

    Args:
        training: The start of `smallest`.
        validation: A hash for each example.
        match: Their `chance_of_a_match`.
    """
    known = torch.ones_like(validation, dtype=torch.bool)
    if len(training) in (STORED_HASHES, KEPT_HASHES):
        known = validation < training[-1]
    distinct, counts = training.unique(return_counts=True)
    rare = counts < max(COMMON_COPIES, COMMON_SHARE * len(training))
    copies = torch.isin(validation, distinct[rare]) & known
    if not copies.any():
        return copies, ~copies
    shared, count = float(copies[known].double().mean()), int(known.sum())
    rows = len(training) * len(validation) / count
    chance = 0.0
    if rows * match >= shared:
        # New rows of discrete data repeat old ones as often as the old ones repeat one another.
        chance = float(counts[rare & (counts > 1)].sum()) / len(training)
    error = math.sqrt(chance * (1 - chance) * (1 / count + 2 / len(training)))
    if shared - chance > max(LEAST_SHARE, STANDARD_ERRORS * error, CHANCE_ROWS / count):
        return copies, known & ~copies
    return copies & (chance == 0), ~copies | (chance > 0)


def _chance_of_agreeing(values: Tensor) -> float:
    """That two rows which were drawn independently are the same, if their columns are independent."""
    values = values.unique(dim=0)
    rows, columns = len(values), _rounded(values).T.contiguous().sort(1).values
    equals = torch.searchsorted(columns, columns, right=True) - torch.searchsorted(columns, columns)
    # A whole number may be drawn again even if it has not been yet.
    pairs = equals.sum(1) - rows * (values.frac() != 0).any(0)
    # Columns that describe one category agree in the same pairs of rows, and count once.
    return float((pairs.unique().double() / rows**2).prod())


def check_enough(copies: Tensor, others: Tensor, least: int) -> None:
    """`others` holds the hashes of the examples that are known to be no `copies`."""
    if copies.any() and (left := len(others.unique())) < least:
        raise _too_few(f"{int(copies.sum())} of {len(copies)}", f"{left} distinct new ones")


def _too_few(shared: str, left: str) -> GAPAError:
    return GAPAError(
        f"At least {shared} validation rows are also training rows, which leaves {left} to size the error "
        "bars on. Validate on rows that the model was not trained on: split the data before any row is "
        "repeated or oversampled."
    )


def new_places(task: Task, rows: ValidationRows, training: Tensor, match: float, least: int) -> Tensor | None:
    """The places of the examples to calibrate on, or None for all. `least` of them must remain."""
    assert rows.hashes is not None
    places, example = rows.place.unique(return_inverse=True)
    hashes = torch.zeros_like(places).index_put((example,), rows.hashes[:, 0])
    copies, new = find_copies(training, hashes, match)
    check_enough(copies, hashes[new], least)
    if not copies.any():
        return None
    if task.has_classes and rows.target.shape[1] == 1:
        _check_classes((rows.target if rows.classes is None else rows.classes)[:, 0], copies[example])
    rows = task.screened(rows)
    losses = task.row_nll(rows, task.fit_baseline(rows).expand_as(rows.raw), True).mean(1)
    if losses[copies[example]].mean() >= losses[new[example]].mean():
        return None
    # Where rows were repeated, the new ones are too, and each counts once.
    distinct, group = hashes[new].unique(return_inverse=True)
    return torch.zeros_like(distinct).scatter_reduce(0, group, places[new], "amin", include_self=False)


def _check_classes(labels: Tensor, copies: Tensor) -> None:
    counts, copied = labels.bincount(), labels.bincount(copies.double())
    if (lost := (counts >= CLASS_ROWS) & (counts - copied < CLASS_SHARE * counts)).any() and not lost.all():
        label = int(lost.nonzero()[0])
        raise _too_few(f"{int(copies.sum())} of {len(copies)}", f"hardly any of class {label}")
