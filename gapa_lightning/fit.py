"""Error bars for any trained `torch.nn.Module`, in one call."""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Literal

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from gapa_lightning.batches import Reader, as_loaders, check_rereadable
from gapa_lightning.errors import GAPAError, check_choice
from gapa_lightning.gapa.backbone import borrowed, device_of
from gapa_lightning.gapa.calibration import Calibration
from gapa_lightning.gapa.fitting import fit_free, no_validation_error
from gapa_lightning.gapa.model import GAPA
from gapa_lightning.gapa.options import Options
from gapa_lightning.modules.gapa import GAPAModule
from gapa_lightning.ranks import Ranks
from gapa_lightning.trainer.data import attached, check_device, validating
from gapa_lightning.unpacking import Inputs, Unpack, Unpacker, check_forward

# What batch hooks see in place of a Trainer, when they ask it whether to augment.
_VALIDATING = SimpleNamespace(
    training=False, validating=True, testing=False, predicting=False, sanity_checking=False
)


def fit(
    model: nn.Module,
    train_loader: Any,
    val_loader: Any = None,
    *,
    method: Literal["free", "variational"] = "free",
    layers: str | Sequence[str] | None = None,
    inducing_points: int = 20,
    noise: Literal["learned", "gaussian"] = "learned",
    joint: bool = True,
    stored_vectors: int = 1000,
    task: Literal["regression", "classification", "binary"] | None = None,
    unpack: Unpack | None = None,
    output: int | str | None = None,
) -> GAPA:
    """Fit error bars to a trained model, in this process and on the model's device.

    The result holds `model` itself, unchanged. Each loader is a DataLoader, a list of DataLoaders or any
    iterable of batches that can be read more than once.

    Args:
        train_loader: The rows that the model was trained on. They place the inducing points.
        val_loader: Rows that it was not trained on. They set the size and shape of the error bars.
        method: "free" needs one pass over the data; "variational" trains a `GAPAModule`, and is sharper.
        layers: "first", "all" or module names. By default all, or the last one for wide outputs.
        inducing_points: For each neuron.
        noise: "learned" fits the shape of the residuals; "gaussian" is the paper's.
        joint: Add the joint variance and `novelty`.
        stored_vectors: At most this many vectors stand for the training data in the joint variance.
        task: Needed only where the targets leave a doubt.
        unpack: `batch -> (inputs, target)`, for batches of an unusual form.
        output: The key or index to take, where the model returns several things.
    """
    check_choice("method", method, ("free", "variational"))
    options = Options(
        layers=layers,
        inducing_points=inducing_points,
        noise=noise,
        joint=joint,
        stored_vectors=stored_vectors,
        task=task,
        unpack=unpack,
        output=output,
    )
    if not isinstance(model, nn.Module):
        raise GAPAError(f"The model is a {type(model).__name__}. Pass a trained torch.nn.Module.")
    check_forward(model)
    check_device(device_of(model))
    if not as_loaders(val_loader):
        raise no_validation_error()
    data = {"training": as_loaders(train_loader), "validation": as_loaders(val_loader)}
    for name, loaders in data.items():
        for loader in loaders:
            check_rereadable(name, loader)
    with torch.inference_mode(False):
        if method == "variational":
            return GAPA(model, _train_module(model, data["training"], data["validation"], options))
        train, val = (_reader(name, loaders, model, options) for name, loaders in data.items())
        # A LightningModule's batch hooks see it in eval mode.
        with borrowed(model):
            return GAPA(model, fit_free(model, train, val, options))


def _reader(name: str, loaders: list[Any], model: nn.Module, options: Options) -> Reader:
    device, unpacker = device_of(model), Unpacker(model, options.unpack)

    def prepare(batch: Any, loader: int) -> tuple[Inputs, Tensor]:
        if not isinstance(model, LightningModule):
            return unpacker(move_data_to_device(batch, device))
        with validating(model._trainer) if model._trainer else attached(model, _VALIDATING):
            batch = model.transfer_batch_to_device(
                model.on_before_batch_transfer(batch, loader), device, loader
            )
            return unpacker(model.on_after_batch_transfer(batch, loader))

    return Reader(name, loaders, prepare, Ranks(), progress=sys.stderr.isatty())


def _train_module(model: nn.Module, train: list[Any], val: list[Any], options: Options) -> Calibration:
    module, device = GAPAModule(model, **vars(options)), device_of(model)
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
        ).fit(module, _for_trainer(train), _for_trainer(val))
    return module.gapa._calibration


def _for_trainer(loaders: list[Any]) -> Any:
    """Lightning would take a list of batches for a list of loaders."""
    if isinstance(loaders[0], list | tuple):
        return DataLoader(loaders[0], batch_size=None)  # type: ignore[arg-type]
    return loaders[0] if len(loaders) == 1 else loaders


@contextmanager
def _quiet() -> Iterator[None]:
    """Lightning's advice is about a Trainer that the caller never sees."""
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            yield
    finally:
        logger.setLevel(level)
