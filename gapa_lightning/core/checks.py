"""What the validation rows say about the model itself, whichever method gives it error bars."""

import itertools
import math
import warnings

from gapa_lightning.compat.lightning import rank_zero_info
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.rows import LOADER_STRIDE
from gapa_lightning.core.tasks.base import Task
from gapa_lightning.errors import GAPAError, GAPAWarning

# Below this skill a model is a constant, but for chance.
LEAST_SKILL = 0.005
# Loaders differ clearly if their mean losses do by this many nats, and by this many standard errors.
LOADER_GAP, LOADER_ERRORS = 0.25, 4
LEAST_CHANNEL_LABELS = 5


def check_result(task: Task, rows: ValidationRows, found: str, pooled_unasked: bool) -> None:
    """Say what was `found`, with its score. Loaders that differ are pooled only on request."""
    rows, loaders = task.screened(rows), rows.place // LOADER_STRIDE
    skill, score = task.skill(rows)
    rank_zero_info(f"GAPA: {found}. Validation {score}.")
    if not skill > LEAST_SKILL:
        warnings.warn(
            f"The prediction does no better than a constant: validation {score}. GAPA took it that {found}. "
            "If the model is trained, check that its inputs and targets are in the units that it was trained "
            "on, and say what it predicts with predict= and target=.",
            GAPAWarning,
            stacklevel=2,
        )
    if pooled_unasked and len(indices := loaders.unique().tolist()) > 1:
        losses = task.row_nll(rows, task.fit_baseline(rows).expand_as(rows.raw), True)
        parts = {index: losses[loaders == index].mean(1) for index in indices}
        for better, worse in itertools.permutations(indices, 2):
            gap = parts[worse].mean() - parts[better].mean()
            error = math.sqrt(sum(float(parts[i].var()) / len(parts[i]) for i in (better, worse)))
            if gap > LOADER_GAP and gap > LOADER_ERRORS * error:
                scores = [task.skill(rows[loaders == i])[1] for i in (better, worse)]
                raise GAPAError(
                    f"The validation loaders have clearly different errors: loader {better} has {scores[0]}, "
                    f"and loader {worse} has {scores[1]}. Pooled, the error bars suit neither. Name the one "
                    f"that is like your new data, as with calibrate_on={better}. For a mix, list them all."
                )


def check_channels(rows: ValidationRows) -> None:
    counts = (~rows.target.isnan()).sum(0)
    if counts.min() < min(LEAST_CHANNEL_LABELS, len(rows.target)):
        raise GAPAError(
            f"Output {int(counts.argmin())}, counting from 0, has {int(counts.min())} labelled validation "
            "rows, too few to calibrate it. Add labels, or leave it out with output=."
        )
