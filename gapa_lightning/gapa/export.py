"""A fitted GAPA as a program that runs without this package."""

from collections.abc import Callable

import torch
from torch import Tensor

from gapa_lightning.calibration.prediction import Prediction
from gapa_lightning.compat.export import export_with_gradients
from gapa_lightning.errors import GAPAError


def export_program(
    predict: Callable[[Tensor], Prediction], example: Tensor, level: float
) -> torch.export.ExportedProgram:
    if not isinstance(example, Tensor) or example.ndim == 0 or len(example) == 0:
        raise GAPAError("Export takes a model of one input. Pass a batch of that input as a tensor.")
    # The tracer ties sizes that are equal, so the batch gets one that no other axis has.
    rows = next(size for size in (7, 11, 13, 17, 19, 23) if size not in example.shape[1:])
    example = example[torch.arange(rows) % len(example)]
    # Tables and interval ends are solved on first use, which must not happen under the tracer.
    predict(example)._exported(level)
    try:
        return export_with_gradients(lambda x: predict(x)._exported(level), example)
    except Exception as error:
        raise GAPAError(
            f"The model cannot be exported: {str(error).splitlines()[0]} Export is for MLPs and CNNs whose "
            "forward has no branch on the data and no len(x); write x.shape[0] instead."
        ) from error
