"""Laplace approximations behind the same interface as `GAPAModule`, for comparison."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gapa_lightning.batches import Reader
from gapa_lightning.conformal import is_reserved
from gapa_lightning.errors import GAPAError, check_choice
from gapa_lightning.gapa.backbone import borrowed
from gapa_lightning.gapa.fitting import MIN_VALIDATION_ROWS, check_data, check_finite, make_plan
from gapa_lightning.gapa.hashing import scramble
from gapa_lightning.gapa.head import Head, Rows, fit_head
from gapa_lightning.gapa.options import Options
from gapa_lightning.gapa.outputs import OutputLayout, select_output
from gapa_lightning.modules.frozen import FrozenBackboneModule
from gapa_lightning.modules.laplace_fit import (
    ELLA_ROWS,
    METHODS,
    Approximation,
    InUnits,
    Units,
    import_laplace,
)
from gapa_lightning.modules.laplace_weights import choose_weights
from gapa_lightning.prediction import Prediction
from gapa_lightning.storage import StrPath
from gapa_lightning.trainer.data import training_reader, validation_reader

PROBE_ROWS = 64


class LaplaceModule(FrozenBackboneModule):
    """Fits one of laplace-torch's approximations around a frozen network, on one device.

    The variance of the linearised network takes the place of GAPA's, and is calibrated the same way. The
    network takes one float tensor. The rows that are used are held in memory.

    Args:
        backbone: The network. Leave it out where `backbone_checkpoint` was written by `BackboneModule`.
        backbone_checkpoint: A Lightning checkpoint or a state dict, read when a fresh fit starts.
        method: "diag" and "kfac" cover all weights; "last_layer" has the full Hessian of that layer.
        noise: "learned" fits the shape of the residuals.
        task: Needed only where the targets leave a doubt.
        unpack: `batch -> (inputs, target)`, for batches of an unusual form.
        output: The key or index to take, where the backbone returns several things.
        inducing_points: VaLLA's.
        train_rows: About this many training rows are used. By default all.
        val_rows: About this many validation rows are used. By default all.
        seconds: A cap on VaLLA's training.
    """

    kind, format_version = "laplace", 2

    def __init__(
        self,
        backbone: nn.Module | None = None,
        backbone_checkpoint: StrPath | None = None,
        *,
        method: Literal["diag", "kfac", "last_layer", "last_layer_kfac", "ella", "valla"] = "last_layer_kfac",
        noise: Literal["learned", "gaussian"] = "learned",
        task: Literal["regression", "classification"] | None = None,
        unpack: Callable[[Any], Any] | None = None,
        output: int | str | None = None,
        inducing_points: int = 100,
        train_rows: int | None = None,
        val_rows: int | None = None,
        seconds: float | None = None,
    ) -> None:
        super().__init__(backbone, backbone_checkpoint, unpack)
        import_laplace()
        check_choice("method", method, list(METHODS))
        check_choice("task", task, ["regression", "classification", None])
        for name, rows in (("train_rows", train_rows), ("val_rows", val_rows)):
            if rows is not None and rows < 1:
                raise GAPAError(f"{name} is {rows}. Pass a positive number, or None for all rows.")
        self.options = Options(
            noise=noise, joint=False, task=task, output=output, unpack=unpack, inducing_points=inducing_points
        )
        self.method, self.train_rows, self.val_rows, self.seconds = method, train_rows, val_rows, seconds
        # As in GAPAModule, what Lightning stores must be plain values.
        backbone, unpack = None, None
        backbone_checkpoint = None if backbone_checkpoint is None else str(backbone_checkpoint)
        self.save_hyperparameters()
        self._fitted: dict[str, Any] | None = None
        self._built: tuple[Approximation, OutputLayout, Head] | None = None

    def forward(self, x: Tensor) -> Prediction:
        with borrowed(self.network):
            approximation, layout, head = self._built = self._built or self._build()
            mean = self._output(x)
            return head.predict(layout, mean, approximation.variance(x.clone()).view(mean.shape), None)

    def _output(self, x: Tensor) -> Tensor:
        return select_output(self.network(x), self.options.output)

    def _build(self) -> tuple[Approximation, OutputLayout, Head]:
        if self._fitted is None:
            raise GAPAError(
                "This LaplaceModule is not fitted. Fit it, or pass ckpt_path with its checkpoint."
            )
        state = tree_map_only(Tensor, lambda tensor: tensor.to(self.device, copy=True), self._fitted)
        # The prior has the precision that the weights had, which the inputs need not share.
        prior = state["estimator"]["log_prior_precision" if state["method"] == "valla" else "prior_precision"]
        stored, dtype = prior.dtype, next(self.network.parameters()).dtype
        if dtype != stored and state["method"] in ("ella", "valla"):
            raise GAPAError(
                f"ELLA and VaLLA run only as they were fitted, here in {stored}. Cast the module back."
            )
        for part in ("units", "estimator"):
            state[part] = tree_map_only(
                Tensor, lambda t: t.to(dtype) if t.dtype == stored else t, state[part]
            )
        layout, units = OutputLayout.from_state(state["layout"]), Units.from_state(state["units"])
        # Version 1 always left the choice of weights to laplace-torch.
        weights = state.get("weights")
        approximation = Approximation(
            self.network, state["method"], layout.task, units, self.options.output, state["points"], weights
        )
        approximation.estimator.load_state_dict(state["estimator"])
        return approximation, layout, Head.from_state(state["head"])

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> "LaplaceModule":
        self._built = None
        return super()._apply(fn, recurse)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.trainer.world_size > 1:
            raise GAPAError("laplace-torch fits in one process. Pass devices=1.")
        self.read_backbone()
        return torch.optim.SGD([self.anchor], lr=0)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self.trainer.should_stop = True
        return 0 * self.anchor

    def on_train_start(self) -> None:
        # A run that is resumed from its own checkpoint has nothing left to do.
        if self._fitted is None or self.trainer.ckpt_path is None:
            train = training_reader(self.trainer, self.unpacker, self.train_rows or 1000)
            self.restore_fitted_state(self._fit(train, validation_reader(self.trainer, self.unpacker)))

    def _fit(self, train: Reader, val: Reader) -> dict[str, Any]:
        plan = make_plan(self.network, val, self.options)
        check_data(self.network, plan, val, MIN_VALIDATION_ROWS)
        layout = plan.layout
        if layout.task == "binary" or layout.positional:
            raise GAPAError("LaplaceModule takes flat regression outputs or classes. Use GAPAModule.")
        x, _, y, _ = self._gather(train, layout, self.train_rows)
        val_x, output, target, places = self._gather(val, layout, self.val_rows)
        output, target, reserved = output.cpu(), target.cpu(), is_reserved(places)
        rows = Rows(output, target, torch.zeros_like(output), torch.zeros(len(output), 1))
        noise = torch.ones_like(output[0])
        if layout.task == "regression":
            noise = (target - output)[~reserved].square().mean(0).sqrt().clamp_min(1e-12)
        spread = x.std(0)
        units = Units(x.mean(0), torch.where(spread > 0, spread, 1), noise.to(x))
        points = min(len(x), ELLA_ROWS if self.method == "ella" else self.options.inducing_points)
        probe = units.scaled(val_x[:PROBE_ROWS])
        weights = choose_weights(InUnits(self.network, units, plan.output), probe, self.method, layout.task)
        approximation = Approximation(
            self.network, self.method, layout.task, units, plan.output, points, weights
        )
        approximation.robust = self.options.robust
        try:
            approximation.fit(x, y, val_x[~reserved], rows[~reserved], self.seconds)
        except (KeyError, RuntimeError, ValueError) as error:
            raise GAPAError(
                f'laplace-torch could not fit method="{self.method}" to this network: {error}\n'
                "Try another method, or GAPAModule."
            ) from error
        rows = Rows(output, target, approximation.variance(val_x).cpu(), rows.distance)
        head = fit_head(layout, rows[~reserved], rows[reserved], None, self.options.noise)
        records = {"layout": layout.state(), "units": units.state(), "head": head.state()}
        estimator = tree_map_only(Tensor, lambda t: t.detach().cpu(), approximation.estimator.state_dict())
        return records | {"method": self.method, "points": points, "weights": weights, "estimator": estimator}

    @torch.no_grad()
    def _gather(self, reader: Reader, layout: OutputLayout, rows: int | None) -> list[Tensor]:
        """Inputs, outputs, targets and row numbers, in random order."""
        parts = []
        for batch in reader.batches(rows):
            x = [*batch.inputs.args, *batch.inputs.kwargs.values()]
            if len(x) != 1 or not isinstance(x[0], Tensor) or not x[0].is_floating_point():
                raise GAPAError("LaplaceModule needs a network of one float tensor. Use GAPAModule.")
            output = layout.batched(self._output(x[0]))
            check_finite(output, batch, reader)
            flat = [layout.arrange(part)[:, 0] for part in (output, layout.targets(batch.target, output))]
            parts.append((x[0], *flat, batch.rows))
        columns = [torch.cat(column) for column in zip(*parts, strict=True)]
        order = scramble(columns[-1]).argsort()
        return [column[order] for column in columns]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_built": None}

    def fitted_state(self) -> dict[str, Any] | None:
        return self._fitted

    def restore_fitted_state(self, state: dict[str, Any]) -> None:
        self._fitted, self._built = state, None
