"""A fitted GAPA as a program that runs without this package."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.compat.export import export_with_gradients
from gapa_lightning.core.prediction import Prediction
from gapa_lightning.errors import GAPAError


def export_program(
    predict: Callable[..., Prediction], example: Any, level: float
) -> torch.export.ExportedProgram:
    names = list(example) if isinstance(example, Mapping) else None
    tensors = (
        [*example.values()]
        if names is not None
        else [*example]
        if isinstance(example, tuple | list)
        else [example]
    )
    if not tensors or not all(
        isinstance(t, Tensor) and t.ndim and 0 < len(t) == len(tensors[0]) for t in tensors
    ):
        raise GAPAError(
            "Export takes a model whose inputs are tensors with a row for each example. Pass a batch of "
            "them, as one tensor, a tuple or a dict."
        )
    # The tracer ties sizes that are equal, so the batch gets one that no other axis has.
    rows = next(size for size in itertools.count(7, 2) if all(size not in t.shape[1:] for t in tensors))
    tensors = [tensor[torch.arange(rows) % len(tensor)] for tensor in tensors]

    def outputs(*inputs: Tensor) -> dict[str, Tensor]:
        prediction = predict(*inputs) if names is None else predict(**dict(zip(names, inputs, strict=True)))
        return prediction._exported(level)

    # Tables and interval ends are solved on first use, which must not happen under the tracer.
    outputs(*tensors)
    try:
        return export_with_gradients(outputs, tensors, names)
    except Exception as error:
        raise GAPAError(
            f"The model cannot be exported: {str(error).splitlines()[0]} Export is for MLPs and CNNs whose "
            "forward has no branch on the data and no len(x); write x.shape[0] instead."
        ) from error
