"""What a calibration learns from a table besides its validation rows: errors on rows that a model lacked."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.growth import Errors
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.core.widening import Widening
from gapa_lightning.methods.method import Method
from gapa_lightning.methods.validation import read_validation

# What a method measures as smaller on the rows that it was fitted to.
IN_SAMPLE = ("raw", "distance", "leverage")
# Out-of-fold errors that are this many standard errors smaller than on validation rows were not held out.
LEAK = 3.0


@dataclass(frozen=True)
class OutOfFold:
    """Training rows of a regression, each with the output of a member that did not train on it.

    Attributes:
        groups: Numbers for the rows' entities, which no validation row has.
        members: All members' outputs for the validation rows, `(rows, members, targets)`.
    """

    x: Tensor
    y: Tensor
    output: Tensor
    groups: Tensor
    members: Tensor

    def measured(self, method: Method, val: ValidationRows, request: Request) -> ValidationRows | None:
        """The rows as the method would have seen them, had its model not trained on them."""
        x, y = self.x.to(method.device), self.y.to(method.device)
        # It would take them for leaked validation rows.
        method = copy.copy(method)
        method.hashes = None
        batch = Rows(Inputs((x,)), y, place=torch.arange(len(x)))
        rows = read_validation(method, [batch], Ranks(), request).rows
        if val.weight is not None:
            if (val.weight != val.weight[0]).any():
                return None
            rows = replace(rows, weight=val.weight[:1].expand(len(rows.place)))
        errors = rows.target - self.output[rows.place]
        of_members = (val.target[:, None] - self.members[val.place]).abs().mean(1)
        usual, error = of_members.nanmean(0), of_members.nan_to_num(0).std(0) / math.sqrt(len(of_members))
        if (errors.abs().nanmean(0) < usual - LEAK * error).any():
            return None
        # The whole model errs less than one member. The same validation rows show by how much.
        errors = errors * (val.target - val.output).abs().nanmean(0) / usual.clamp_min(1e-30)
        parts = {name: getattr(rows, name, None) for name in IN_SAMPLE}
        ranked = {
            name: _ranked_like(part, getattr(val, name)) for name, part in parts.items() if part is not None
        }
        output = (rows.target - errors.nan_to_num(0)).to(rows.output.dtype)
        group = None if val.group is None else self.groups[rows.place]
        return replace(rows, **ranked, output=output, place=rows.place + len(self.members), group=group)


@dataclass(frozen=True)
class Trials:
    """What was found by training without some rows.

    Attributes:
        groups: Numbers for the validation rows' entities.
        widening: In squared sizes of `Errors` or, for classes, in multiples of the usual one. Its
            `new_entity` is that of a new entity's whole error.
        x: Some validation inputs.
    """

    groups: Tensor | None = None
    widening: Widening | None = None
    out_of_fold: OutOfFold | None = None
    x: Tensor | None = None

    def widened(self, calibration: Calibration, method: Method, val: ValidationRows) -> Calibration:
        """With the widening in its own units."""
        if (widening := self.widening) is None or self.x is None:
            return calibration
        unit, has_classes = calibration.baseline.flatten().double().cpu(), method.layout.task.has_classes
        if not has_classes:
            unit = (
                unit / unit.new_tensor([errors.size() for errors in Errors.of(val.output, val.target)]) ** 2
            )
        if widening.growth is not None:
            growth = unit * widening.growth
            if not has_classes:
                growth[1] += _trend(widening, calibration, method, self.x.to(method.device))
            widening = replace(widening, growth=growth)
        if widening.new_entity is not None and widening.entity_inputs is not None:
            # The method may see by itself that these rows are unfamiliar.
            x = self.x.index_fill(1, widening.entity_inputs, 0).to(method.device)
            unwidened = replace(widening, new_entity=0 * widening.new_entity).to(method.device)
            own: Any = method.predict(replace(calibration, widening=unwidened), Inputs((x,)))
            spread = (own._temperature if has_classes else own.std).reshape(len(x), -1)[:, : len(unit)]
            lacking = unit * widening.new_entity - spread.mean(0).square().cpu()
            widening = replace(widening, new_entity=lacking.clamp_min(0))
        return replace(calibration, widening=widening.to(method.device))


NO_TRIALS = Trials()


def _trend(widening: Widening, calibration: Calibration, method: Method, x: Tensor) -> Tensor:
    """The squared change that the model predicts over one more span of time. Such a trend may stop."""
    column = torch.tensor(widening.time_input, device=x.device)
    now, later = (
        method.predict(calibration, Inputs((x.index_fill(1, column, widening.last + ahead),))).mean
        for ahead in (0, widening.span / 2)
    )
    return (2 * (later - now)).double().reshape(len(x), -1).square().mean(0).cpu()


def _ranked_like(values: Tensor, others: Tensor) -> Tensor:
    """Each column of `(rows, columns)` keeps its order, and takes the distribution of the others' column."""
    columns = values.T.contiguous()
    ranks = torch.searchsorted(columns.sort(1).values, columns).T
    return others.sort(0).values.gather(0, ranks * len(others) // len(values))
