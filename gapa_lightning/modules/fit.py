"""Error bars for any trained `torch.nn.Module`, in one call."""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader

from gapa_lightning.compat.lightning import info_logger, trainer_of, transferred_alone
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.errors import GAPAError, check_choice, check_device
from gapa_lightning.methods.gapa.fitting import fit_free
from gapa_lightning.methods.gapa.model import GAPA
from gapa_lightning.methods.gapa.posterior import FittedGAPA
from gapa_lightning.methods.gapa.setup import FitSetup
from gapa_lightning.methods.options import GAPAOptions, takes
from gapa_lightning.modules.gapa import GAPAModule
from gapa_lightning.observe.inspection import no_validation_error
from gapa_lightning.observe.loading.reader import Reader, as_loaders, check_rereadable, chosen_loaders
from gapa_lightning.observe.tracing.borrowing import borrowed, device_of


@takes(GAPAOptions)
def fit(
    model: nn.Module,
    train_loader: Any,
    val_loader: Any = None,
    *,
    method: Literal["free", "variational"] = "free",
    steps: int | None = None,
    **options: Any,
) -> GAPA:
    """Fit error bars to a trained model, in this process and on the model's device.

    Each loader is a DataLoader, a list of DataLoaders, or any iterable of batches that can be read more than
    once.

    Args:
        model: The trained network. It is not changed.
        train_loader: The rows that the model was trained on. They place the GPs' inducing points.
        val_loader: At least 10 rows that it was not trained on, and better some hundreds. They set the size
            and shape of the error bars.
        method: "free" needs one pass over the data. "variational" also trains the GPs, which takes longer
            and gives sharper error bars.
        steps: Largest number of optimiser steps for `method="variational"`, which may stop earlier. By
            default 1,000.
        **options: Those of `GAPAOptions`.

    Returns:
        A `GAPA` that holds `model` itself. Call it as you would call the model.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> data = ToyDataModule()
        >>> model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        >>> gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader())
        >>> lower, upper = gapa(torch.zeros(5, 1)).interval(0.9)
        >>> lower.shape
        torch.Size([5, 1])
    """
    check_choice("method", method, ("free", "variational"))
    checked = GAPAOptions(**options)
    if steps is not None and method == "free":
        raise GAPAError('method="free" trains nothing. Leave out steps, or pass method="variational".')
    if not isinstance(model, nn.Module):
        raise GAPAError(f"The model is a {type(model).__name__}. Pass a trained torch.nn.Module.")
    check_device(device_of(model).type)
    if not as_loaders(val_loader):
        raise no_validation_error()
    data = {"training": as_loaders(train_loader), "validation": as_loaders(val_loader)}
    for name, loaders in data.items():
        for loader in loaders:
            check_rereadable(name, loader)
    with torch.inference_mode(False):
        if method == "variational":
            arguments = options if steps is None else options | {"steps": steps}
            return GAPA(model, _train_module(model, data["training"], val_loader, arguments), checked.code)
        train = _reader("training", data["training"], model)
        val = _reader("validation", chosen_loaders(val_loader, checked.calibrate_on), model)
        # A LightningModule's batch hooks see it in eval mode.
        with borrowed(model):
            setup = FitSetup.study(model, val, checked, trainer_of(model), checked.code, train=train)
            return GAPA(model, fit_free(setup, train), setup.network.code)


def _reader(name: str, loaders: list[Any], model: nn.Module) -> Reader:
    transfer = partial(transferred_alone, model, device=device_of(model))
    return Reader(name, loaders, transfer, Ranks(), progress=sys.stderr.isatty())


def _train_module(model: nn.Module, train: list[Any], val: Any, arguments: Any) -> FittedGAPA:
    module, device = GAPAModule(model, **arguments), device_of(model)
    val = val if isinstance(val, Mapping) else _for_trainer(as_loaders(val))
    with _quiet():
        Trainer(
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            # One process of a cluster job must not take itself for a rank.
            plugins=LightningEnvironment(),
            max_epochs=-1,
            # The module looks at the validation data by itself, so Lightning's own loop never has to.
            check_val_every_n_epoch=sys.maxsize,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=sys.stderr.isatty(),
        ).fit(module, _for_trainer(train), val)
    return module.gapa._fitted


def _for_trainer(loaders: list[Any]) -> Any:
    """Lightning would take a list of batches for a list of loaders."""
    if isinstance(loaders[0], list | tuple):
        return DataLoader(loaders[0], batch_size=None)  # type: ignore[arg-type]
    return loaders[0] if len(loaders) == 1 else loaders


@contextmanager
def _quiet() -> Iterator[None]:
    """Lightning's advice is about a Trainer that the caller never sees."""
    parent, shared = logging.getLogger("lightning.pytorch"), info_logger()
    levels = parent.level, shared.level

    def is_ours(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING or record.getMessage().startswith("GAPA")

    shared.setLevel(shared.getEffectiveLevel())
    shared.addFilter(is_ours)
    parent.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            yield
    finally:
        shared.removeFilter(is_ours)
        parent.setLevel(levels[0])
        shared.setLevel(levels[1])
