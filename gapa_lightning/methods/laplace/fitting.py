"""Fitting a Laplace approximation to a frozen network, and calibrating its variance."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gapa_lightning.compat.torch import pytree
from gapa_lightning.core.bounds import extent_of
from gapa_lightning.core.checks import check_result
from gapa_lightning.core.conformal import is_reserved
from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.fitting import fit_calibration
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.overlap import check_overlap, row_hashes, smallest
from gapa_lightning.core.sampling import scramble
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.laplace.approximation import ELLA_ROWS, Approximation, InUnits, Units
from gapa_lightning.methods.laplace.weights import choose_weights
from gapa_lightning.methods.options import CalibrationOptions
from gapa_lightning.observe.inspection import MIN_VALIDATION_ROWS, check_rows, checked_targets, inspect_model
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.tracing.call import BoundCall, Call
from gapa_lightning.observe.tracing.outputs import select_output
from gapa_lightning.storage.records import Record

PROBE_ROWS = 64


class FittedLaplace(Record, schema="laplace"):
    layout: OutputLayout
    units: Units
    calibration: Calibration
    method: str
    points: int
    # The parameters with a posterior. None leaves the choice to laplace-torch.
    weights: list[str] | None
    estimator: dict[str, Any]

    def approximation(self, network: nn.Module, output: Any) -> Approximation:
        """In the precision that the network has now."""
        # The prior has the precision that the weights had, which the inputs need not share.
        prior = self.estimator["log_prior_precision" if self.method == "valla" else "prior_precision"]
        stored, dtype = prior.dtype, next(network.parameters()).dtype
        if dtype != stored and self.method in ("ella", "valla"):
            raise GAPAError(f"ELLA and VaLLA run only as fitted, in {stored}. Cast the module back.")
        units, estimator = pytree.tree_map_only(
            Tensor,
            lambda t: t.to(dtype if t.dtype == stored else t.dtype, copy=True),
            (vars(self.units), self.estimator),
        )
        arguments = self.method, self.layout.task_name, Units(**units), output, self.points, self.weights
        approximation = Approximation(network, *arguments)
        approximation.estimator.load_state_dict(estimator)
        return approximation


def fit_laplace(
    network: nn.Module,
    data: tuple[Reader, Reader],
    limits: tuple[int | None, int | None],
    options: CalibrationOptions,
    method: str,
    points: int,
    seconds: float | None,
) -> FittedLaplace:
    """`data` is the training and the validation data, and `limits` about how many rows of each to use."""
    call = BoundCall(network, Call(needs=list(options.code)), options.stored_output, options.code)
    layout, key = inspect_model(call, data[1], options.task).layout, options.output
    if layout.task_name not in ("regression", "classification") or layout.positional:
        raise GAPAError("LaplaceModule takes flat regression outputs or classes. Use GAPAModule.")
    if layout.link is not None:
        raise GAPAError("The network returns probabilities, and laplace-torch needs logits. Use GAPAModule.")
    val_x, output, target, places = _gather(network, data[1], layout, key, limits[1])
    check_rows(len(val_x), min(MIN_VALIDATION_ROWS, limits[1] or MIN_VALIDATION_ROWS), data[1].name)
    layout.task.check_request(request := options.request, layout.channels)
    x, fitted, y, _ = _gather(network, data[0], layout, key, limits[0])
    check_overlap(
        smallest([row_hashes(torch.cat([x.flatten(1), y], 1))]),
        row_hashes(torch.cat([val_x.flatten(1), target], 1)),
    )
    output, target, reserved = output.cpu(), target.cpu(), is_reserved(places)
    rows = layout.task.screened(ValidationRows(output, target, 0 * output, places))
    noise = torch.ones_like(output[0])
    if not layout.task.has_classes:
        noise = (rows.target - output)[~reserved].square().nanmean(0).sqrt().clamp_min(1e-12)
        request = replace(request, extent=None if request.bounds else extent_of(y))
        # laplace-torch takes no missing targets, and its curvature does not depend on them.
        y = y.where(~y.isnan(), fitted)
    spread = x.std(0)
    units = Units(x.mean(0), torch.where(spread > 0, spread, 1), noise.to(x))
    points = min(len(x), ELLA_ROWS if method == "ella" else points)
    probe = units.scaled(val_x[:PROBE_ROWS])
    weights = choose_weights(InUnits(network, units, key), probe, method, layout.task_name)
    approximation = Approximation(network, method, layout.task_name, units, key, points, weights)
    approximation.robust = options.robust
    try:
        approximation.fit(x, y, val_x[~reserved], rows[~reserved], seconds)
    except (KeyError, RuntimeError, ValueError) as error:
        raise GAPAError(
            f'laplace-torch could not fit method="{method}" to this network: {error}\n'
            "Try another method, or GAPAModule."
        ) from error
    rows = ValidationRows(output, target, approximation.variance(val_x).cpu(), places)
    calibration = fit_calibration(layout, rows, request)
    estimator = approximation.estimator.state_dict()
    check_result(layout.task, rows, "the output of forward predicts the batch's target")
    return FittedLaplace(layout, units, calibration, method, points, weights, estimator)


@torch.no_grad()
def _gather(
    network: nn.Module, reader: Reader, layout: OutputLayout, key: Any, rows: int | None
) -> list[Tensor]:
    """Inputs, outputs, targets and row numbers, in random order."""
    parts = []
    for batch in reader.batches(rows):
        x = [*batch.inputs.args, *batch.inputs.kwargs.values()]
        if len(x) != 1 or not isinstance(x[0], Tensor) or not x[0].is_floating_point():
            raise GAPAError("LaplaceModule needs a network of one float tensor. Use GAPAModule.")
        output = layout.batched(select_output(network(x[0]), key))
        checked_targets(output, layout, batch, reader.name)
        flat = [layout.arrange(part)[:, 0] for part in (output, layout.targets(batch.target, output))]
        parts.append((x[0], *flat, batch.place))
    columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    order = scramble(columns[-1]).argsort()
    order = order[layout.task.labelled(columns[2], False).cpu()[order]]
    return [column[order] for column in columns]
