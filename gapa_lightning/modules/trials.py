"""Trying a table's model on rows that it lacked: later ones, those of other entities, and each fold."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gapa_lightning.core.growth import Errors
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.sampling import scramble
from gapa_lightning.core.widening import Widening
from gapa_lightning.errors import GAPAWarning
from gapa_lightning.methods.nngp.predictor import Predictor
from gapa_lightning.methods.trials import NO_TRIALS, OutOfFold, Trials
from gapa_lightning.modules.stand_ins import MOST_STEPS, Learner, gps, networks
from gapa_lightning.modules.table_data import table_rows
from gapa_lightning.modules.table_network import MEMBERS
from gapa_lightning.observe.loading.reader import Reader

if TYPE_CHECKING:
    from gapa_lightning.datamodules.tables.datasets import TableRows

# For inputs, targets and the training rows among them: all members' outputs, and which one left each row out.
Members = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

# Bounds on the rows of a trial, from training and from validation.
TRAINING_ROWS, VALIDATION_ROWS = 4000, 2000
# With fewer validation rows or entities than this, out-of-fold errors join theirs.
FEW_ROWS = 600
# Each member of a backtest stops at one of these shares of the rows, in the order of time.
CUTS = torch.linspace(0.4, 0.88, MEMBERS)
STRETCHES = 5
# The future may drift faster than the past. GAPA's own variance grows enough to allow for that, and a GP's
# backtest is multiplied by this.
GP_CAUTION = 1.5


def network_trials(
    train: Reader, val: Reader, steps: int = MOST_STEPS, members: Members | None = None
) -> Trials:
    """For any network. `val` is ready to read. All ranks call it together."""
    if (rows := table_rows(loaders_of(val))) is None:
        return NO_TRIALS

    def trials() -> Trials:
        first = val.first_examples()[0]
        seen = [part[0].flatten() for part in (*first.inputs.tensors(), first.target)]
        if len(seen) == 2 and all(part.equal(own.to(part)) for part, own in zip(seen, rows[0], strict=True)):
            found = _table_trials(loaders_of(train), loaders_of(val), partial(networks, steps=steps), members)
            return found if found.x is None else replace(found, x=found.x.to(seen[0].dtype))
        if rows.time_input is not None or rows.entity_inputs:
            warnings.warn(
                "The model's inputs or targets are not the table's own, so its error bars cannot widen for "
                "later rows or new entities. Convert them inside the model's forward instead.",
                GAPAWarning,
                stacklevel=2,
            )
        return Trials(_groups(rows))

    return val.ranks.from_first(trials)


def gp_trials(
    training: Sequence[Any], validation: Sequence[Any], ranks: Ranks, predictor: Predictor
) -> Trials:
    learner = partial(gps, predictor)
    trials = ranks.from_first(lambda: _table_trials(training, validation, learner, _by_folds(learner)))
    if (widening := trials.widening) is None or widening.growth is None:
        return trials
    return replace(trials, widening=replace(widening, growth=GP_CAUTION * widening.growth))


def loaders_of(reader: Reader) -> list[Any]:
    """Only in the first loader is a row's place its index."""
    return [None if source.index else source.loader for source in reader.sources]


def _groups(rows: "TableRows") -> Tensor | None:
    return None if rows.entities is None else torch.from_numpy(rows.entities)


def _table_trials(
    training: Sequence[Any], validation: Sequence[Any], learner: Learner, members: Members | None
) -> Trials:
    train, val = table_rows(training), table_rows(validation)
    if train is None or val is None or val.encoding is None:
        return NO_TRIALS
    groups = _groups(val)
    time, entity_inputs = val.time_input, val.entity_inputs
    few = (len(val) if groups is None or entity_inputs else int(groups.max()) + 1) < FEW_ROWS
    few = few and len(val) <= VALIDATION_ROWS and val.encoding.classes is None and members is not None
    if time is None and not entity_inputs and not few:
        return Trials(groups)
    (x, y, entities), (x_val, y_val, val_entities) = (
        _sample(train, TRAINING_ROWS),
        _sample(val, VALIDATION_ROWS),
    )
    entities, count = entities + len(val), len(x)
    both = torch.cat([x, x_val]), torch.cat([y, y_val])
    # Known entities are on both sides of a split.
    units = torch.arange(len(both[0])) if entity_inputs else torch.cat([entities, val_entities])
    widening, held = Widening(limits=torch.stack(both[0].aminmax(dim=0))), scramble(units) % 4 == 0
    if time is not None:
        last = max(float(rows.features.dense[:, time].max()) for rows in (train, val))
        whole = val.structure.group is not None and not entity_inputs
        widening = _backtest(replace(widening, time_input=time, last=last), learner, *both, held, whole)
    if entity_inputs:
        widening = _new_entities(
            replace(widening, entity_inputs=torch.tensor(entity_inputs)), learner, *both, held
        )
    out_of_fold = None
    if few and members is not None:
        outputs, folds = members(*both, torch.arange(len(units)) < count, units)
        out_of_fold = OutOfFold(x, y, outputs[torch.arange(count), folds[:count]], entities, outputs[count:])
    measured = widening.growth is not None or widening.new_entity is not None
    return Trials(groups, widening if measured else None, out_of_fold, x_val[:FEW_ROWS])


def _by_folds(learner: Learner) -> Members:
    """Members for a model that has none of its own."""

    def members(x: Tensor, y: Tensor, training: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        folds = units.unique(return_inverse=True)[1] % MEMBERS
        left_out = folds[:, None] == torch.arange(MEMBERS)
        return learner(x, y, training[:, None] & ~left_out, training[:, None] & left_out), folds

    return members


def _sample(rows: "TableRows", most: int) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets and entities, in the file's order."""
    chosen = scramble(torch.arange(len(rows))).argsort()[:most].sort().values
    entities = chosen if rows.entities is None else torch.from_numpy(rows.entities)[chosen]
    return *rows.__getitems__(chosen.tolist()), entities


def _backtest(
    widening: Widening, learner: Learner, x: Tensor, y: Tensor, held: Tensor, whole: bool
) -> Widening:
    """Rows that are `held` give the usual errors. If they are `whole` entities, no others count later."""
    time = x[:, widening.time_input].double()
    span, earlier = float(time.max() - time.min()), time[time < time.max()]
    if not len(earlier):
        return widening
    ahead = time[:, None] - time.quantile(CUTS.double(), interpolation="lower").clamp_max(earlier.max())
    trained, usual = (ahead <= 0) & ~held[:, None], (ahead <= 0) & held[:, None]
    later = (ahead > 0) & (held[:, None] | (not whole))
    if not _can_try(y, trained, usual, later):
        return widening
    outputs, horizons = learner(x, y, trained, usual), ahead[later] / span
    sizes = [errors.size() for errors in _errors(outputs, y, usual)]
    terms = torch.stack([horizons, horizons.square()], 1)
    growth = [
        errors.growth(size, terms) * (size**2 if y.is_floating_point() else 1)
        for errors, size in zip(_errors(outputs, y, later), sizes, strict=True)
    ]
    stretches, backtest = (ahead / ahead.max() * STRETCHES).ceil(), []
    for stretch in stretches[later].unique():
        within = later & (stretches == stretch)
        pairs = list(zip(_errors(outputs, y, within), sizes, strict=True))
        figures = [[e.size() / size, float((e.values <= size).double().mean())] for e, size in pairs]
        means = torch.tensor(figures).mean(0)[: 1 + y.is_floating_point()].tolist()
        backtest.append([float(ahead[within].max()), float(within.sum()), *means])
    return replace(widening, span=span, backtest=backtest, growth=torch.stack(growth, 1))


def _new_entities(widening: Widening, learner: Learner, x: Tensor, y: Tensor, held: Tensor) -> Widening:
    """Each member lacks a fifth of the entities that have an input."""
    entity = x[:, widening.entity_inputs].argmax(1)
    new = (entity[:, None] % MEMBERS == torch.arange(MEMBERS)) & ~widening.is_new(x)[:, None]
    trained, usual = ~new & ~held[:, None], ~new & held[:, None]
    if not _can_try(y, trained, usual, new):
        return widening
    outputs = learner(x, y, trained, usual)
    sizes, known = (
        torch.tensor([e.size() for e in _errors(outputs, y, rows)]).double() for rows in (new, usual)
    )
    return replace(widening, new_entity=(sizes if y.is_floating_point() else sizes / known).square())


def _can_try(y: Tensor, trained: Tensor, usual: Tensor, others: Tensor) -> bool:
    return bool(trained.any(0).all() and usual.any() and others.any() and (y != y[0]).any())


def _errors(outputs: Tensor, y: Tensor, chosen: Tensor) -> list[Errors]:
    """Of the chosen pairs of a row and a member."""
    return Errors.of(outputs[chosen], y[chosen.nonzero()[:, 0]])
