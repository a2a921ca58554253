"""A module around a frozen copy of a trained network, whose checkpoints stand without the network's own."""

import inspect
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from gapa_lightning.compat.eval_mode import allow_eval_mode
from gapa_lightning.compat.lightning import attach, follow_parameters, has_validation, trainer_of
from gapa_lightning.compat.torch import MoveHooks
from gapa_lightning.compat.twins import is_a, written_class
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.gapa.model import GAPA
from gapa_lightning.methods.laplace.model import Laplace
from gapa_lightning.methods.options import CalibrationOptions
from gapa_lightning.methods.study import user_code
from gapa_lightning.modules.backbone import BackboneModule
from gapa_lightning.modules.predictor import PredictorModule
from gapa_lightning.modules.stored_table import missing_for
from gapa_lightning.modules.trainer_data import check_strategy
from gapa_lightning.observe.inspection import no_validation_error
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.call import UserCode
from gapa_lightning.observe.tracing.copying import frozen_copy
from gapa_lightning.storage.files import StrPath, read_torch_file
from gapa_lightning.storage.formats import kind_of, upgraded

CACHED = ("_calibrated", "_following")


class FrozenBackboneModule(MoveHooks, PredictorModule):
    """Subclasses keep what they fit in `fitted_state`."""

    options: CalibrationOptions

    def __init__(self, backbone: nn.Module | None, backbone_checkpoint: StrPath | None) -> None:
        super().__init__()
        if isinstance(backbone, str):
            raise GAPAError(f"backbone is the text {backbone!r}. Pass a file as backbone_checkpoint=.")
        self.backbone: Any = None if backbone is None else frozen_copy(backbone)
        self._unread_checkpoint = backbone_checkpoint

    @property
    def network(self) -> nn.Module:
        if self.backbone is None:
            raise GAPAError(
                f"{type(self).__name__} has no backbone. Pass backbone_checkpoint= with a BackboneModule "
                "checkpoint, or backbone= with your network; to test or predict, pass ckpt_path."
            )
        return self.backbone

    def _bind(self, code: UserCode) -> GAPA | Laplace:
        """What was fitted, around the backbone. Before a fit it raises."""
        raise NotImplementedError

    # These two are made again from what was fitted. Being cached, neither becomes a submodule.

    @cached_property
    def _calibrated(self) -> GAPA | Laplace:
        with torch.inference_mode(False):
            return self._bind(self._code)._reading(self._table)

    @cached_property
    def _following(self) -> Splitter:
        task = self._calibrated._method().layout.task_name
        return Splitter(self._calibrated._network, task, trainer_of(self), self.network)

    def _forget(self) -> None:
        for name in CACHED:
            vars(self).pop(name, None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in CACHED}

    @property
    def _splitter(self) -> Splitter:
        return self._following

    @property
    def _code(self) -> UserCode:
        return user_code(self.options, trainer_of(self))

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._forget()

    def _before_move(self) -> None:
        self._forget()

    def _after_move(self) -> None:
        follow_parameters(self)

    def train(self, mode: bool = True) -> Self:
        """Lightning calls this on the whole module, which would wake the backbone's dropout and BatchNorm."""
        self.training = mode
        return self

    def on_fit_start(self) -> None:
        allow_eval_mode(self.trainer)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            check_strategy(self.trainer)
            self.options = replace(self.options, missing=missing_for(self.trainer, self.options.missing))
            if not has_validation(self.trainer):
                raise no_validation_error()

    def read_backbone(self) -> nn.Module:
        """The trained network, on the device. Call it once Lightning has restored any checkpoint of ours.

        Until then nothing tells a fresh run, which needs the backbone's file, from a resumed one.
        """
        if (path := self._unread_checkpoint) is not None:
            self.backbone = frozen_copy(filled_backbone(self.backbone, read_torch_file(path), path))
            self._unread_checkpoint = None
            self.trainer.precision_plugin.convert_module(self.backbone.to(self.device))
        if is_a(self.backbone, "LightningModule"):
            attach(self.backbone, self.trainer)
        return self.network

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if is_a(self.backbone, "LightningModule"):
            return self.backbone.on_before_batch_transfer(batch, dataloader_idx)
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if is_a(self.backbone, "LightningModule"):
            return self.backbone.transfer_batch_to_device(batch, device, dataloader_idx)
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if is_a(self.backbone, "LightningModule"):
            return self.backbone.on_after_batch_transfer(batch, dataloader_idx)
        return batch

    def fitted_state(self) -> dict[str, Any] | None:
        raise NotImplementedError

    def restore_fitted_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _state(self) -> dict[str, Any]:
        arguments = None
        if written_class(self.backbone) is BackboneModule:
            arguments = {name: getattr(self.backbone, name) for name in _backbone_arguments()}
        return {"backbone": arguments, "fitted": self.fitted_state()}

    def _restore(self, state: dict[str, Any]) -> None:
        # torch calls this before it loads the weights of the children.
        if self.backbone is None and state["backbone"] is not None:
            self.backbone = BackboneModule(**state["backbone"]).to(self.device)
        if state["fitted"] is not None:
            self._unread_checkpoint = None
            self.restore_fitted_state(state["fitted"])
            self._forget()

    def _upgraded(self, state: Any) -> dict[str, Any]:
        remedy = "If it holds the trained network, pass it as backbone_checkpoint instead."
        otherwise = f"was not written by {type(self).__name__}. {remedy}"
        return upgraded(state, self.kind, "This checkpoint", otherwise)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._upgraded(state_dict.get("_extra_state"))
        if self.backbone is None and state["backbone"] is None:
            raise GAPAError(
                "This checkpoint holds the backbone's weights but not its code. Pass the network again, "
                "as in load_from_checkpoint(path, backbone=YourNetwork())."
            )
        try:
            keys = super().load_state_dict(state_dict, *args, **kwargs)
        except RuntimeError as error:
            raise _misfit_error("This checkpoint", self.network, error) from error
        self.network.requires_grad_(False).eval()
        return keys


def _backbone_arguments() -> list[str]:
    return list(inspect.signature(BackboneModule).parameters)


def filled_backbone(backbone: Any, content: dict[str, Any], path: StrPath) -> nn.Module:
    """Fill the user's class from a Lightning checkpoint or a state dict, or rebuild a `BackboneModule`."""
    if backbone is None:
        if kind_of(content) != "backbone":
            raise GAPAError(
                f"{path} is not a BackboneModule checkpoint, so its network's class is unknown. Pass the "
                "network too, as backbone=YourNetwork() or --model.backbone your_package.YourNetwork."
            )
        saved = content["hyper_parameters"]
        backbone = BackboneModule(**{name: saved[name] for name in _backbone_arguments() if name in saved})
    if is_a(backbone, "LightningModule") and "state_dict" in content:
        backbone.configure_model()
        backbone.on_load_checkpoint(content)
    weights = content.get("state_dict", content)
    if not any(isinstance(value, Tensor) for value in weights.values()):
        raise GAPAError(f"{path} holds no weights. Pass a Lightning checkpoint or a saved state dict.")
    try:
        backbone.load_state_dict(weights)
    except RuntimeError as error:
        raise _misfit_error(str(path), backbone, error) from error
    return backbone


def _misfit_error(source: str, backbone: nn.Module, error: Exception) -> GAPAError:
    detail = " ".join(str(error).split("\n", 1)[-1].split())[:400]
    return GAPAError(
        f"{source} does not fit {type(backbone).__name__}: {detail} Pass the class that wrote it, with the "
        "arguments that it was trained with."
    )
