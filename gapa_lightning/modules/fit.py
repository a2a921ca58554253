"""Error bars for any trained `torch.nn.Module`, in one call."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from gapa_lightning.compat.lightning import trainer_of, transferred_alone
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.errors import GAPAError, check_choice, check_device, check_positive
from gapa_lightning.methods.gapa.fitting import fit_free
from gapa_lightning.methods.gapa.model import GAPA
from gapa_lightning.methods.gapa.setup import FitSetup
from gapa_lightning.methods.gapa.training import STEPS, fit_variational
from gapa_lightning.methods.options import GAPAOptions, takes
from gapa_lightning.modules.trials import network_trials
from gapa_lightning.observe.inspection import no_validation_error
from gapa_lightning.observe.loading.reader import Reader, as_loaders, check_rereadable, chosen_loaders
from gapa_lightning.observe.tracing.borrowing import borrowed, device_of
from gapa_lightning.observe.tracing.copying import frozen_copy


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
            and can give slightly sharper error bars.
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
    check_positive(steps=steps)
    if not isinstance(model, nn.Module):
        raise GAPAError(f"The model is a {type(model).__name__}. Pass a trained torch.nn.Module.")
    check_device(device_of(model).type)
    if not as_loaders(val_loader):
        raise no_validation_error()
    data = {"training": as_loaders(train_loader), "validation": as_loaders(val_loader)}
    for name, loaders in data.items():
        for loader in loaders:
            check_rereadable(name, loader)
    if method == "variational" and len(data["training"]) != 1:
        raise GAPAError('method="variational" trains on one loader. Join the data sets with ConcatDataset.')
    with torch.inference_mode(False):
        # Training differentiates through the network, and must leave no gradient on the user's weights.
        network = model if method == "free" else frozen_copy(model)
        train = _reader("training", data["training"], network)
        val = _reader(
            "validation", chosen_loaders(val_loader, data["validation"], checked.calibrate_on), network
        )
        # A LightningModule's batch hooks see it in eval mode.
        with borrowed(network):
            setup = FitSetup.study(network, val, checked, trainer_of(model), checked.code, train=train)
            setup = replace(setup, trials=network_trials(train, setup.val))
            if method == "free":
                return GAPA(model, fit_free(setup, train), setup.network.code)
            fitted = fit_variational(setup, train, data["training"][0], steps or STEPS)
            return GAPA(model, fitted, setup.network.code)


def _reader(name: str, loaders: list[Any], model: nn.Module) -> Reader:
    transfer = partial(transferred_alone, model, device=device_of(model))
    return Reader(name, loaders, transfer, Ranks(), progress=sys.stderr.isatty())
