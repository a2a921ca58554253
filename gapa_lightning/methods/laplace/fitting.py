"""Fitting a Laplace approximation to a frozen network, and calibrating its variance."""

import inspect
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gapa_lightning.core.checks import check_result
from gapa_lightning.core.conformal import is_reserved
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.missing import may_be_missing
from gapa_lightning.core.overlap import STORED_HASHES
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.rows import Rows
from gapa_lightning.core.sampling import scramble
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.laplace.approximation import ELLA_ROWS, Approximation, InUnits, Units
from gapa_lightning.methods.laplace.measuring import LaplaceMethod, only_input
from gapa_lightning.methods.laplace.model import FittedLaplace, selected
from gapa_lightning.methods.laplace.weights import choose_weights
from gapa_lightning.methods.pipeline import calibrate
from gapa_lightning.methods.study import Study
from gapa_lightning.methods.tally import Tally
from gapa_lightning.methods.trials import Trials
from gapa_lightning.methods.validation import read_validation
from gapa_lightning.observe.inspection import check_rows, checked_targets
from gapa_lightning.observe.loading.reader import Reader

PROBE_ROWS = 64


@dataclass(frozen=True)
class LaplaceOptions:
    """As in `LaplaceModule`."""

    method: str
    inducing_points: int
    train_rows: int | None
    val_rows: int | None
    seconds: float | None


def fit_laplace(setup: Study, train: Reader, options: LaplaceOptions, trials: Trials) -> FittedLaplace:
    """It reads each loader once, and holds the rows in memory."""
    network, layout, request = setup.network, setup.seen.layout, setup.options.request
    _check_network(setup)
    alone, tally = LaplaceMethod(network, layout), Tally(layout, request.missing)
    with alone.running():
        val = list(setup.val.batches(options.val_rows))
    training = _training_rows(alone, train.using(setup.splitter.training), options.train_rows, tally)
    hashes, extent = Tally.merged([tally])
    tuning = _tuning_rows(LaplaceMethod(network, layout, hashes=hashes), val, request)
    approximation, points, weights = _approximated(setup, options, training, tuning)
    method = LaplaceMethod(network, layout, approximation, hashes, extent)
    method.all_factors = not layout.task.has_classes
    found = read_validation(method, val, Ranks(), request)
    check_result(layout.task, found.rows, setup.found, setup.options.calibrate_on is None)
    fitted = FittedLaplace(
        layout,
        approximation.units,
        calibrate(method, found, request, trials),
        options.method,
        points,
        weights,
        approximation.estimator.state_dict(),
        setup.splitter.checked_call(setup.val.ranks),
        network.output,
        hashes[:STORED_HASHES].clone(),
        approximation.landmarks,
    )
    return fitted._map(Tensor.detach)


def _check_network(setup: Study) -> None:
    layout, inputs = setup.seen.layout, setup.val.first_examples()[0].inputs
    if layout.task_name not in ("regression", "classification") or layout.positional:
        raise GAPAError("LaplaceModule takes flat regression outputs or classes. Use GAPAModule.")
    if setup.network.call.link is not None:
        raise GAPAError(
            "The step transforms the output before its loss, which Laplace cannot. Use GAPAModule."
        )
    if layout.link is not None:
        raise GAPAError("The network returns probabilities, and laplace-torch needs logits. Use GAPAModule.")
    only_input(inputs)
    if {*inputs.kwargs} - {*[*inspect.signature(setup.network.module.forward).parameters][:1]}:
        raise GAPAError("laplace-torch passes the input as the first argument of forward. Use GAPAModule.")


def _tuning_rows(alone: LaplaceMethod, val: list[Rows], request: Request) -> tuple[Tensor, ValidationRows]:
    """The validation rows that are not reserved, in random order, and their inputs."""
    x, places = torch.cat([only_input(rows.inputs) for rows in val]), torch.cat([rows.place for rows in val])
    # Numbered through, each row's place is its index among the inputs.
    numbers = torch.arange(len(x)).split([len(rows.place) for rows in val])
    numbered = [replace(rows, place=place) for rows, place in zip(val, numbers, strict=True)]
    rows = alone.layout.task.screened(read_validation(alone, numbered, Ranks(), request).rows)
    rows = rows[~is_reserved(places[rows.place])]
    return x[rows.place], rows


def _training_rows(
    alone: LaplaceMethod, train: Reader, limit: int | None, tally: Tally
) -> tuple[Tensor, Tensor]:
    """The labelled rows' inputs and flat targets, in random order."""
    layout, parts = alone.layout, []
    with alone.running():
        for batch in train.batches(limit):
            measured = alone.measure(batch.inputs)
            target = checked_targets(measured.output, layout, batch, train.name)
            y = layout.arrange(layout.targets(target, measured.output))[:, 0]
            kept = layout.task.labelled(y, False)
            tally.add(target, measured.marks, kept=kept)
            if not layout.task.has_classes:
                # laplace-torch takes no missing targets, and its curvature does not depend on them.
                gaps = y.isnan() | may_be_missing(y, tally.missing)
                y = y.where(~gaps, layout.arrange(measured.output)[:, 0])
            parts.append((only_input(batch.inputs)[kept], y[kept], batch.place[kept.cpu()]))
    check_rows(sum(len(part[0]) for part in parts), 2, train.name)
    x, y, places = (torch.cat(column) for column in zip(*parts, strict=True))
    order = scramble(places).argsort()
    return x[order], y[order]


def _approximated(
    setup: Study,
    options: LaplaceOptions,
    training: tuple[Tensor, Tensor],
    tuning: tuple[Tensor, ValidationRows],
) -> tuple[Approximation, int, list[str] | None]:
    """With its number of points, and the weights that have a posterior."""
    (x, y), (val_x, val), layout, method = training, tuning, setup.seen.layout, options.method
    noise, spread = torch.ones(layout.channels), x.std(0)
    if not layout.task.has_classes:
        noise = (val.target - val.output).square().nanmean(0).sqrt().clamp_min(1e-12)
    units = Units(x.mean(0), torch.where(spread > 0, spread, 1), noise.to(x))
    points = min(len(x), ELLA_ROWS if method == "ella" else options.inducing_points)
    module, output, probe = setup.network.module, selected(setup.network), units.scaled(val_x[:PROBE_ROWS])
    weights = choose_weights(InUnits(module, units, output), probe, method, layout.task_name)
    approximation = Approximation(module, method, layout.task_name, units, output, points, weights)
    approximation.robust = setup.options.robust
    try:
        approximation.fit(x, y, val_x, val, options.seconds)
    except (KeyError, RuntimeError, ValueError) as error:
        raise GAPAError(
            f'laplace-torch could not fit method="{method}" to this network: {error}\n'
            "Try another method, or GAPAModule."
        ) from error
    return approximation, points, weights
