"""The NNGP as a LightningModule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from gapa_lightning.compat.lightning import callbacks_of, has_validation, rank_zero_info, trainer_of
from gapa_lightning.compat.switches import never_compiled
from gapa_lightning.compat.twins import EitherCallback
from gapa_lightning.core.bounds import BoundsOption, plain_bounds
from gapa_lightning.core.missing import plain_missing
from gapa_lightning.core.noise import LawName
from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.conv_kernel import ConvNNGPKernel
from gapa_lightning.methods.nngp.kernel import NNGPKernel
from gapa_lightning.methods.nngp.model import NNGP
from gapa_lightning.methods.nngp.relevance import describe
from gapa_lightning.methods.nngp.sources import read_pair
from gapa_lightning.methods.nngp.streams import Stream
from gapa_lightning.methods.pipeline import read_calls
from gapa_lightning.methods.tables import is_table
from gapa_lightning.modules.predictor import PredictorModule
from gapa_lightning.modules.stored_table import missing_for
from gapa_lightning.modules.trainer_data import (
    check_strategy,
    ranks_of,
    training_loaders,
    training_reader,
    validation_reader,
)
from gapa_lightning.modules.trials import gp_trials, loaders_of
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.tracing.call import BoundCall, UserCode

# A stream is read to its end. For an exact fit the check of memory ends one that has none.
STREAM_BATCHES = 10**9


class NNGPModule(PredictorModule):
    """The GP of an infinitely wide network. `fit` takes one step, and `module.nngp` holds the result.

    Float targets mean regression, and integer targets classes. Calling the module on `(batch, ...)` gives a
    `Prediction`. Inside the Trainer's loops the work is shared between the ranks. Outside them a process
    works alone.

    Args:
        depth: Number of hidden layers. With 0 the kernel is linear. By default chosen from the data.
        activation: "relu", "erf", "tanh", "gelu", "sine", or in Python any function of each value. By
            default ReLU, or a sine for a table whose targets change too quickly for ReLU.
        weight_variance: σ_w². The network's weights are N(0, σ_w² / inputs). By default chosen from the data.
        bias_variance: σ_b². Its biases are N(0, σ_b²). By default chosen from the data.
        ntk: Use the neural tangent kernel, which describes the network after training by gradient descent.
        table: Compute the activation's expectation by numerical integration even for ReLU and erf, which
            have closed forms. It serves to check one against the other.
        noise_variance: Variance of the noise on the targets, after any scaling. By default chosen.
        criterion: How values that were left out are chosen: by the marginal "likelihood" of the training
            rows, or by the loss on "validation" rows.
        noise: With validation data, "learned" fits the size and shape of a regression's residuals.
            "gaussian" keeps the GP's own distribution.
        bounds: `(low, high)` for regression targets, as in `gl.fit`. It needs validation data.
        class_offsets: Whether each class gets an offset, as in `gl.fit`. It needs validation data.
        missing: The regression targets that stand for no label, as in `gl.fit`.
        scaling: Standardise the "columns" of the inputs, each of their "rows", or "none". Regression
            targets are standardised with either. "auto" takes rows for images and otherwise columns,
            which also get a weight each if both variances are chosen.
        inducing_points: Summarise the training rows by this many cluster centres, so that memory does not
            grow with the rows. 1,000 is a good start. By default the fit is exact.
        image_shape: `(channels, height, width)` makes the network convolutional. The next five options are
            then those of `ConvNNGPKernel`, and `depth` follows from them.
        kernel_size: The side of each layer's window.
        stride: The step of each layer's window.
        padding: "same", "valid", or the zeros added on each side.
        pool_size: The side of the squares that are averaged after the first layer.
        pooling: Average over all positions before the linear layer. It squares the positions' cost.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> from lightning.pytorch import Trainer
        >>> quiet = dict(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
        >>> module = gl.NNGPModule(depth=2, weight_variance=2.0, bias_variance=1.0)
        >>> Trainer(max_epochs=1, **quiet).fit(module, ToyDataModule())
        >>> module(torch.zeros(5, 1)).std.shape
        torch.Size([5, 1])
    """

    kind = "nngp"

    def __init__(
        self,
        *,
        depth: int | None = None,
        activation: str | Callable[[Tensor], Tensor] | None = None,
        weight_variance: float | None = None,
        bias_variance: float | None = None,
        noise_variance: float | None = None,
        ntk: bool = False,
        table: bool = False,
        criterion: Literal["likelihood", "validation"] = "likelihood",
        noise: LawName = "learned",
        bounds: BoundsOption = None,
        class_offsets: bool | None = None,
        missing: list[float] | None = None,
        scaling: Literal["auto", "columns", "rows", "none"] = "auto",
        inducing_points: int | None = None,
        image_shape: Sequence[int] | None = None,
        kernel_size: int | Sequence[int] | None = None,
        stride: int | Sequence[int] | None = None,
        padding: int | Literal["same", "valid"] | Sequence[int | Literal["same", "valid"]] | None = None,
        pool_size: int | None = None,
        pooling: bool = False,
    ) -> None:
        super().__init__()
        bounds, missing = plain_bounds(bounds), plain_missing(missing)
        values: dict[str, Any] = {
            "depth": depth,
            "weight_variance": weight_variance,
            "bias_variance": bias_variance,
        }
        values["activation"] = activation
        given: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
        choose = [name for name in values if name not in given]
        given |= {"ntk": ntk, "table": table}
        layers: dict[str, Any] = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        layers["pool_size"] = pool_size
        if image_shape is not None:
            kernel: NetworkKernel = ConvNNGPKernel(image_shape, pooling=pooling, **layers, **given)
            choose = [name for name in choose if name != "depth"]
        elif pooling or any(value is not None for value in layers.values()):
            raise GAPAError(f"{', '.join(layers)} and pooling are for images. Also pass image_shape.")
        else:
            kernel = NNGPKernel(**given)
        # It is not a module, so `.half()` and DDP's broadcast of buffers never reach its tensors.
        self.nngp = NNGP(
            kernel,
            noise_variance=noise_variance,
            choose=choose,
            criterion=criterion,
            noise=noise,
            bounds=bounds,
            class_offsets=class_offsets,
            missing=missing,
            scaling=scaling,
            inducing_points=inducing_points,
        )
        # Code is never stored.
        self.save_hyperparameters(ignore=["activation"] if callable(activation) else None)

    @never_compiled
    def forward(self, x: Tensor) -> AnyPrediction:
        return self._calibrated(x)

    def recalibrate(
        self, loader: Any, *, class_offsets: bool | None = None, missing: list[float] | None = None
    ) -> Self:
        """As `NNGP.recalibrate`, for a loader or a pair `(x, y)`. It returns a new module."""
        return super().recalibrate(self._labelled(loader), class_offsets=class_offsets, missing=missing)

    def update(self, loader: Any, *, missing: list[float] | None = None) -> Self:
        """As `NNGP.update`, for a loader or a pair `(x, y)`. It returns a new module."""
        return super().update(self._labelled(loader), missing=missing)

    def select(self, pool: Any, count: int, *, labelled: Any = None) -> Tensor:
        """As `NNGP.select`: the positions of the `count` rows to label next, in a tensor or a loader."""
        return super().select(self._inputs(pool), count, labelled=self._inputs(labelled))

    def _inputs(self, rows: Any) -> Any:
        if rows is None or is_table(rows) or hasattr(rows, "shape"):
            return rows
        return (inputs.tensors()[0] for inputs in read_calls(self._with_hooks, "regression", rows))

    def _labelled(self, loader: Any) -> Any:
        return loader if is_table(loader) else read_pair(loader, self._with_hooks)

    @property
    def _with_hooks(self) -> BoundCall:
        """The GP knows nothing of the hooks by which this module or its DataModule changes batches."""
        return BoundCall(self, code=UserCode(datamodule=getattr(trainer_of(self), "datamodule", None)))

    def setup(self, stage: str) -> None:
        check_strategy(self.trainer)
        callbacks = callbacks_of(self.trainer)
        if not any(isinstance(callback, _Lockstep) for callback in callbacks):
            # It must come first, since another callback may wait for all ranks when a loop ends.
            callbacks.insert(0, _Lockstep())
        self.nngp.missing = missing_for(self.trainer, self.nngp.missing)
        self.nngp.progress = self.trainer.progress_bar_callback is not None

    def on_train_start(self) -> None:
        trainer = self.trainer
        training = self._stream(training_reader(trainer, STREAM_BATCHES))
        validation, validation_loaders = None, []
        if has_validation(trainer):
            reader = validation_reader(trainer)
            validation, validation_loaders = self._stream(reader), loaders_of(reader)
        trials = partial(gp_trials, training_loaders(trainer), validation_loaders, ranks_of(trainer))
        self.nngp.sharded = trainer.world_size > 1
        try:
            copies = self.nngp._fit(training, validation, trials)
        finally:
            self.nngp.sharded = False
        kernel = self.nngp.kernel
        figures = {
            "depth": kernel.depth,
            "weight_variance": kernel.weight_variance.item(),
            "bias_variance": kernel.bias_variance.item(),
            "noise_variance": self.nngp.noise_variance,
            "added_noise": self.nngp.added_noise,
            "log_marginal_likelihood": self.nngp.log_marginal_likelihood,
        }
        for logger in trainer.loggers:
            logger.log_metrics(figures, step=trainer.global_step)
        if not self.nngp.progress:
            return
        fitted = self.nngp._fitted.fitted
        rows = f"{fitted.rows:,} rows" + f" ({copies:,} copies of them were left out)" * (copies > 0)
        rows += "" if fitted.inducing is None else f", through {len(fitted.inputs):,} inducing points"
        values = ", ".join(f"{name}={value:.6g}" for name, value in figures.items())
        self.print(f"NNGP on {rows}: activation={kernel.activation.name or 'your own'}, {values}")
        if (relevance := self.nngp.relevance) is not None:
            self.print(describe(relevance, getattr(trainer.datamodule, "feature_names", None)))  # type: ignore[attr-defined]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.nngp._predictor is not None:
            rank_zero_info(f"Saving the NNGP in a checkpoint. {self.nngp._fitted.fitted.disclosure}")

    def _stream(self, reader: Reader) -> Stream:
        return Stream.of_reader(reader.using(self._splitter.validation), self.device)

    @property
    def _calibrated(self) -> NNGP:
        return self.nngp.to(self.device)._reading(self._table)

    def _adopt(self, calibrated: NNGP) -> None:
        self.nngp = calibrated

    def _state(self) -> dict[str, Any]:
        return {"fitted": None} if self.nngp._predictor is None else self.nngp._stored()

    def _restore(self, state: dict[str, Any]) -> None:
        self.nngp._restore(state)


class _Lockstep(EitherCallback):
    """Shards the GP during each evaluation loop, and keeps a rank that runs out of batches helping."""

    def _start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, NNGPModule) and not trainer.sanity_checking:
            pl_module.nngp.to(pl_module.device).sharded = trainer.world_size > 1

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, NNGPModule):
            return
        while pl_module.nngp.sharded and pl_module.nngp.serve():
            # After each batch the busy ranks hand their rows to the writers, which wait for all ranks too.
            for callback in callbacks_of(trainer):
                if trainer.predicting and hasattr(callback, "_on_idle_batch"):
                    callback._on_idle_batch(trainer)
        pl_module.nngp.sharded = False

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _start
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _finish

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(pl_module, NNGPModule):
            pl_module.nngp.sharded = False
