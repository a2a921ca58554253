"""Lightning's private names, and behaviour that differs between its versions."""

import dataclasses
import inspect
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer, utilities
from lightning.pytorch.core.mixins import hparams_mixin
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import parsing, seed
from lightning_utilities.core import rank_zero
from torch import nn

from gapa_lightning.compat.twins import PACKAGES, is_a

BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

rank_zero_info, rank_zero_warn = utilities.rank_zero_info, utilities.rank_zero_warn
isolate_rng = seed.isolate_rng


class class_only(classmethod):
    """Overrides a classmethod of Lightning's. An instance gets Lightning's own, which refuses the call."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return super().__get__(None, owner)
        return vars(LightningModule)[self.__name__].__get__(instance, owner)


def info_logger() -> logging.Logger:
    """Where `rank_zero_info` writes, which depends on the package that was imported last."""
    return rank_zero.log


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def is_dev_run(trainer: Trainer) -> bool:
    return bool(getattr(trainer, "fast_dev_run", False))


def returns_predictions(trainer: Trainer) -> bool:
    return trainer.predict_loop.return_predictions


def has_validation(trainer: Trainer) -> bool:
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.is_defined() and trainer.limit_val_batches != 0


def training_data(trainer: Trainer, *, fresh: bool = False) -> Any:
    """The Trainer holds no loaders before its loops start, or when a finished run is resumed."""
    loaders = None if fresh else trainer.train_dataloader
    return trainer.fit_loop._data_source.dataloader() if loaders is None else loaders


def validation_data(trainer: Trainer) -> Any:
    loaders, source = trainer.val_dataloaders, trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.dataloader() if loaders is None and source.is_defined() else loaders


def transferred(trainer: Trainer, batch: Any, loader: int) -> Any:
    """The batch as the Trainer would hand it to a validation step."""
    with validating(trainer):
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, loader)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=loader)


@contextmanager
def validating(trainer: Trainer) -> Iterator[None]:
    """Batch hooks commonly ask the Trainer whether to augment."""
    stage, trainer.state.stage = trainer.state.stage, RunningStage.VALIDATING
    try:
        yield
    finally:
        trainer.state.stage = stage


def transferred_alone(model: Any, batch: Any, loader: int, device: Any, datamodule: Any = None) -> Any:
    """`transferred` where no Trainer runs. As in a Trainer, a DataModule's hook overrules the model's."""
    owners = [owner for owner in (datamodule, model) if is_a(owner, "LightningModule", "LightningDataModule")]
    if not owners:
        return move_data_to_device(batch, device)
    stages = dict.fromkeys(("training", "testing", "predicting", "sanity_checking"), False)
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(attached(owner, _Overlay(trainer_of(owner), validating=True, **stages)))
        for hook in BATCH_HOOKS:
            owner = next((owner for owner in owners if overrides(owner, hook)), owners[0])
            batch = getattr(owner, hook)(batch, *([device] if hook == BATCH_HOOKS[1] else []), loader)
    return batch


class _Overlay:
    def __init__(self, trainer: Any, **values: Any) -> None:
        vars(self).update(values, _trainer=trainer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def overrides(owner: Any, hook: str) -> bool:
    """Whether the object has this hook, and it is not the default of either Lightning package."""
    home = getattr(getattr(owner, hook, None), "__module__", None)
    return hasattr(owner, hook) and not str(home).startswith(tuple(f"{name}.core." for name in PACKAGES))


def trainer_of(owner: Any) -> Any:
    return vars(owner).get("_trainer", vars(owner).get("trainer"))


def attach(owner: Any, trainer: Any) -> Any:
    """Give a module or a DataModule a Trainer, without telling its children. Returns the one that it had."""
    own = trainer_of(owner)
    vars(owner)["_trainer" if isinstance(owner, nn.Module) else "trainer"] = trainer
    return own


@contextmanager
def attached(module: Any, trainer: Any) -> Iterator[None]:
    own = attach(module, trainer)
    try:
        yield
    finally:
        attach(module, own)


def has_forward(model: nn.Module) -> bool:
    placeholders = ("LightningModule.forward", "_forward_unimplemented")
    return getattr(model.forward, "__qualname__", "") not in placeholders


def drop_compiled_methods(duplicate: nn.Module) -> None:
    """Lightning compiles a module by overriding its methods with closures over the original."""
    if getattr(duplicate, "_compiler_ctx", None):
        for name in ("forward", "training_step", "validation_step", "test_step", "predict_step"):
            vars(duplicate).pop(name, None)


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """All ranks call it together, since the hooks that fill a checkpoint may need them."""
    return trainer._checkpoint_connector.dump_checkpoint()


def checkpoint_io(trainer: Trainer) -> Any:
    """The plugin that reads and writes checkpoints, without the thread of `AsyncCheckpointIO` around it."""
    plugin: Any = trainer.strategy.checkpoint_io
    while is_a(plugin, "plugins.AsyncCheckpointIO"):
        plugin = plugin.checkpoint_io
    return plugin


def read_checkpoint(trainer: Trainer, path: str, *, trusted: bool) -> dict[str, Any]:
    """Only a trusted file may hold objects. Before Lightning 2.6 there is no choice, for its users either."""
    load = checkpoint_io(trainer).load_checkpoint
    parameters = inspect.signature(load).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "weights_only" in parameters or (
        passes_on and "weights_only" in inspect.signature(Trainer.fit).parameters
    ):
        return load(path, weights_only=not trusted)
    return load(path)


def trusts_checkpoints(trainer: Trainer) -> bool:
    """Whether the running `fit` was given `weights_only=False`. Lightning keeps that only as an argument."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is inspect.unwrap(type(trainer)._run).__code__:
            return frame.f_locals.get("weights_only") is False
    return False


def parts_of_batch(trainer: Trainer, batch: Any) -> list[Any]:
    """Each loader's own batch, where the running loop's `CombinedLoader` reads several side by side."""
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    if combined is None or combined._mode == "sequential":
        return [batch]
    return [part for part in combined._spec.flatten_up_to(batch) if part is not None]


def own_sampler(sampler: Any) -> Any:
    """The user's sampler, which Lightning may have wrapped to deal its draws out to the ranks."""
    is_wrapped = type(sampler).__name__ == "DistributedSamplerWrapper"
    return getattr(sampler.dataset, "_sampler", sampler) if is_wrapped else sampler


def log_score(module: Any, name: str, value: float, prog_bar: bool) -> None:
    """At the end of an epoch. The ranks already agree: `sync_dist` only spares the user a warning."""
    options = {"prog_bar": prog_bar, "sync_dist": True, "add_dataloader_idx": False}
    try:
        module.log(name, value, **options)
    except MisconfigurationException:
        if "/dataloader_idx_" not in name:
            raise
        # Lightning 2.4 refuses such a name, also where it would add none itself.
        module.trainer._results.log(
            module._current_fx_name, name, torch.tensor(value), logger=True, batch_size=1, **options
        )


def save_hyperparameters(module: LightningModule, options: Any) -> None:
    """For an `__init__` whose signature spells out its `**options`. Lightning would look for each by name."""
    # Under the command line, Lightning stores the parsed configuration.
    values = hparams_mixin._given_hyperparameters.get()
    if values is None:
        caller: Any = sys._getframe(1)
        signature = inspect.getargvalues(caller)
        values = {name: signature.locals[name] for name in signature.args[1:]}
        # Code is never stored.
        given = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
        values |= {name: None if callable(value) else value for name, value in given.items()}
        for of_subclass in parsing.collect_init_args(caller.f_back, [], True, (LightningModule,)):
            values |= of_subclass
    parsing.save_hyperparameters(module, given_hparams=values)


def subcommand_parser(cli: Any, name: str) -> Any:
    return cli._parser(name)


def follow_parameters(model: nn.Module) -> None:
    """A LightningModule's `device` and `dtype` follow its own moves, but not those of a parent module."""
    for module in model.modules():
        weight = (
            next((p for p in module.parameters() if p.is_floating_point()), None)
            if is_a(module, "LightningModule")
            else None
        )
        if weight is not None:
            vars(module).update(_device=weight.device, _dtype=weight.dtype)
