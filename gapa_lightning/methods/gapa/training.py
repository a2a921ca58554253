"""The optimiser steps of GAPA-Variational, and a loop over them that needs no Trainer."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from gapa_lightning.core.missing import Missing
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.gapa.plan import trace
from gapa_lightning.methods.gapa.posterior import FittedGAPA
from gapa_lightning.methods.gapa.setup import FitSetup
from gapa_lightning.methods.gapa.variational_search import VariationalSearch
from gapa_lightning.observe.loading.reader import RawBatch, Reader
from gapa_lightning.observe.tracing.borrowing import borrowed

STEPS, LEARNING_RATE, PATIENCE = 1000, 0.03, 5
# Optimiser steps between two looks at the validation data, if an epoch is not shorter.
CHECK_STEPS = range(10, 101)


def check_interval(epoch_steps: float) -> int:
    """Optimiser steps between two looks at the validation data."""
    return max(math.ceil(min(epoch_steps, CHECK_STEPS[-1])), CHECK_STEPS[0])


def set_learning_rate(optimizer: torch.optim.Optimizer, first: float, progress: float) -> None:
    """It decays along a cosine, from `first` to zero as `progress` goes from 0 to 1."""
    decay = (1 + math.cos(math.pi * min(1, progress))) / 2
    for group in optimizer.param_groups:
        group["lr"] = first * group["pace"] * decay


def batch_losses(search: VariationalSearch, setup: FitSetup, batch: RawBatch, step: int) -> list[Tensor]:
    """The loss of each row of a training batch, in one tensor for each call of the network."""
    losses, extent, missing = [], search.best.extent, None
    if extent is not None:
        missing = Missing(setup.options.missing, *extent).reshaped(search.plan.layout.channel_shape)
    with borrowed(setup.network.model) as names:
        for examples in setup.splitter.training(batch):
            seen = trace(setup.network, names, search.plan, examples.inputs)
            target = examples.target
            if missing is not None:
                target = missing.blanked(search.plan.layout.targets(target, seen.output))
            losses.append(search.current.loss(seen, target, step, setup.options.robust))
    return losses


def fit_variational(setup: FitSetup, train: Reader, loader: Any, steps: int) -> FittedGAPA:
    """Train in one process, on the batches of `train`'s one loader in the order that it gives them."""
    search = VariationalSearch.start(setup, train)
    optimizer = torch.optim.Adam(search.parameter_groups(), lr=LEARNING_RATE)
    interval = check_interval(_length(loader))
    batches = itertools.islice(_epochs(loader), steps)
    shown = tqdm(batches, "GAPA: training", steps, False, disable=not train.progress)
    for step, (number, batch) in enumerate(shown):
        optimizer.zero_grad()
        # The backward pass may run checkpointed blocks of the model again.
        with borrowed(setup.network.model), torch.enable_grad():
            if losses := batch_losses(search, setup, RawBatch(train.transfer(batch, 0), 0, number), step):
                torch.cat(losses).mean().backward()
        set_learning_rate(optimizer, LEARNING_RATE, step / steps)
        optimizer.step()
        if (step + 1) % interval == 0 or step + 1 == steps:
            search.check(setup)
        if search.misses >= PATIENCE:
            break
    search.calibrate(setup)
    assert search.calibration is not None
    return search.calibration


def _length(loader: Any) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return math.inf


def _epochs(loader: Any) -> Iterator[tuple[int, Any]]:
    """Each batch with its number in its epoch."""
    while True:
        empty = True
        for numbered in enumerate(loader):
            empty = False
            yield numbered
        if empty:
            raise GAPAError(
                "The training loader gives no batch. Pass drop_last=False or a smaller batch_size."
            )
