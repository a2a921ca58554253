"""Tensors as the named columns of a table."""

import numpy as np
import torch
from torch import Tensor

# Numbers, or text with the type `object`.
Columns = dict[str, np.ndarray]


def number_columns(fields: dict[str, Tensor], names: list[str] | None = None) -> Columns:
    """A column for each output of each field: `mean`, or `mean_0`, `mean_1`, or with the outputs' names."""
    columns = {}
    for field, values in fields.items():
        values = torch.atleast_1d(values).detach()
        if values.is_floating_point():
            values = values.to(torch.promote_types(values.dtype, torch.float32))
        parts = values.reshape(len(values), -1).T.contiguous().cpu().numpy()
        for name, part in zip(names or range(len(parts)), parts, strict=True):
            columns[field if len(parts) == 1 else f"{field}_{name}"] = part
    return columns


def class_column(codes: Tensor, classes: list[str]) -> Columns:
    return {"class": np.array(classes, object)[codes.cpu().numpy()]}
