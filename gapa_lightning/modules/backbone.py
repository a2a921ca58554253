"""A network to train when the user has no network of their own."""

import math
from collections import OrderedDict
from itertools import islice
from typing import Any, Literal

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F

from gapa_lightning.compat.lightning import training_data
from gapa_lightning.compat.twins import EitherModule
from gapa_lightning.errors import GAPAError, check_choice, check_positive
from gapa_lightning.modules.best_epoch import BestEpoch
from gapa_lightning.modules.folds import Folds, TrainingRows
from gapa_lightning.modules.recipes import (
    CLASS_SHRINKAGE,
    COOL_DOWN,
    DEFAULT_EPOCHS,
    DEFAULT_STEPS,
    PATIENCE,
    RECIPES,
    SHRINKAGE,
    WARM_UP,
)
from gapa_lightning.modules.scaling import flat_pair, measure_scaling
from gapa_lightning.modules.table_network import ColumnEmbedding, TableNetwork
from gapa_lightning.modules.trainer_data import flattened
from gapa_lightning.modules.trials import Members
from gapa_lightning.observe.loading.reader import real_rows
from gapa_lightning.storage.formats import stamp, upgraded

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU}


class BackboneModule(EitherModule):
    """A network from raw inputs to the target's own units, or to logits where the targets are integers.

    Its sizes and scalers come from the training data, or from the weights that it loads. The layers of
    `network` include `linear1`, `activation1`, ..., `output`.

    Args:
        recipe: "table" is the mean of five small MLPs on embedded columns, at their best epoch. "plain" is
            one MLP on standardised inputs, as in the GAPA paper. By default "table", but "plain" for
            images, and with `weight_variance` or `bias_variance`. Loaded weights bring theirs.
        depth: Number of hidden layers.
        width: Number of neurons in each hidden layer of each MLP. By default 64, or 200 for "plain".
        activation: The activation function of the hidden layers. By default "silu", or "tanh" for "plain".
        learning_rate: The highest learning rate. By default 0.03, or 0.003 for "plain".
        weight_decay: AdamW's weight decay, by default 0.02. For "plain", Adam's L2 penalty, by default 0.
        schedule: "cosine" decays the learning rate to zero over the run, and "constant" keeps it.
        steps: Number of optimiser steps, where the Trainer has neither `max_steps` nor `max_epochs`. By
            default 200 epochs, but at most 10,000 steps, or 20,000 for "plain". "table" stops sooner if
            it gets no better.
        weight_variance: σ_w². Weights start as N(0, σ_w² / inputs), as in the network whose limit is the
            NNGP. By default they start as torch's do.
        bias_variance: σ_b². Biases start as N(0, σ_b²). By default they start as torch's do.
        class_loss: The loss for integer targets. "mse" regresses on `one_hot - 1 / classes`, as the NNGP
            does, and its outputs are scores rather than logits.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> from lightning.pytorch import Trainer
        >>> quiet = dict(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
        >>> model = gl.BackboneModule(depth=2, width=16, steps=20)
        >>> Trainer(**quiet).fit(model, ToyDataModule())
        >>> model(torch.zeros(5, 1)).shape
        torch.Size([5, 1])
    """

    input_mean: Tensor
    input_scale: Tensor
    target_mean: Tensor
    target_scale: Tensor
    width: int
    activation: str
    learning_rate: float
    weight_decay: float
    # A pickle from before there were recipes has none of these.
    recipe = "plain"
    _best: BestEpoch | None = None
    _folds: Folds | None = None
    _cooling = range(0)
    _shrinkage = SHRINKAGE

    def __init__(
        self,
        *,
        recipe: Literal["table", "plain"] | None = None,
        depth: int = 3,
        width: int | None = None,
        activation: Literal["tanh", "relu", "gelu", "silu"] | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        schedule: Literal["cosine", "constant"] = "cosine",
        steps: int | None = None,
        weight_variance: float | None = None,
        bias_variance: float | None = None,
        class_loss: Literal["cross_entropy", "mse"] = "cross_entropy",
    ) -> None:
        super().__init__()
        if recipe is not None:
            check_choice("recipe", recipe, RECIPES)
        if activation is not None:
            check_choice("activation", activation, ACTIVATIONS)
        check_choice("schedule", schedule, ("cosine", "constant"))
        check_choice("class_loss", class_loss, ("cross_entropy", "mse"))
        check_positive(depth=depth, width=width, steps=steps)
        check_positive(learning_rate=learning_rate, weight_variance=weight_variance)
        for name, value in dict(weight_decay=weight_decay, bias_variance=bias_variance).items():
            if value is not None and not value >= 0:
                raise GAPAError(f"{name} is {value}. Pass zero or a positive number.")
        self.save_hyperparameters()
        # Not read from hparams: the CLI fills those with the outer module's when this one is an argument.
        given = dict(
            width=width, activation=activation, learning_rate=learning_rate, weight_decay=weight_decay
        )
        self._given = {name: value for name, value in given.items() if value is not None}
        self._recipe_given = recipe is not None
        self.depth, self.schedule, self.steps = depth, schedule, steps
        self.weight_variance, self.bias_variance, self.class_loss = weight_variance, bias_variance, class_loss
        plain = weight_variance is not None or bias_variance is not None
        self._follow(recipe or ("plain" if plain else "table"))
        self.network = nn.Sequential()
        self._sums: dict[str, float] = {}
        for name in ("input_mean", "input_scale", "target_mean", "target_scale"):
            self.register_buffer(name, torch.empty(0))
        # Unlike load_state_dict, the hook also runs when the backbone is part of a larger module.
        self.register_load_state_dict_pre_hook(BackboneModule._build_for)

    def forward(self, x: Tensor) -> Tensor:
        """`(batch, ...)` to `(batch, outputs)`."""
        return torch.addcmul(self.target_mean, self.network(self._standardised(x)), self.target_scale)

    def _standardised(self, x: Tensor) -> Tensor:
        mean = self.input_mean
        return ((x if x.shape[1:] == mean.shape else self._flatten(x)) - mean) / self.input_scale

    def _flatten(self, x: Tensor) -> Tensor:
        if not self.network:
            raise GAPAError("This BackboneModule has no weights yet. Fit it, or load a checkpoint.")
        inputs = len(self.input_mean)
        if math.prod(x.shape[1:]) != inputs:
            raise GAPAError(
                f"The input has shape {tuple(x.shape)}, but the network was trained on rows of {inputs} "
                f"values. Pass a batch shaped (batch, {inputs})."
            )
        return x.reshape(-1, inputs)

    # The recipe and the sizes, which only data or weights can tell.

    def _follow(self, recipe: str) -> None:
        """Fill in the arguments that were not given. Checkpoints keep them, should a default change."""
        arguments = RECIPES[recipe] | self._given | {"recipe": recipe}
        vars(self).update(arguments)
        self.hparams.update(arguments)

    def _layers(self, inputs: int, outputs: int, embedding: ColumnEmbedding | None) -> nn.Sequential:
        activation = ACTIVATIONS[self.activation]
        if embedding is not None:
            sizes = dict(depth=self.depth, width=self.width, outputs=outputs)
            return TableNetwork.of(embedding, **sizes, activation=activation, linear=self._linear)
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for number in range(1, self.depth + 1):
            layers[f"linear{number}"] = self._linear(inputs if number == 1 else self.width, self.width)
            layers[f"activation{number}"] = activation()
        layers["output"] = self._linear(self.width, outputs)
        return nn.Sequential(layers)

    def _build(self, inputs: int, outputs: int, embedding: ColumnEmbedding | None) -> None:
        if (recipe := "plain" if embedding is None else "table") != self.recipe:
            self._follow(recipe)
        # The empty buffers have followed every move and cast of the module.
        like = self.input_mean
        self.network = self._layers(inputs, outputs, embedding).to(like).train(self.training)
        self.input_mean, self.input_scale = like.new_zeros(inputs), like.new_ones(inputs)
        self.target_mean, self.target_scale = like.new_zeros(outputs), like.new_ones(outputs)

    def _linear(self, inputs: int, outputs: int) -> nn.Linear:
        layer = nn.Linear(inputs, outputs)
        if self.weight_variance is not None:
            nn.init.normal_(layer.weight, std=math.sqrt(self.weight_variance / inputs))
        if self.bias_variance is not None:
            nn.init.normal_(layer.bias, std=math.sqrt(self.bias_variance))
        return layer

    def _build_for(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        inputs, outputs = (len(state_dict.get(prefix + name, ())) for name in ("input_mean", "target_mean"))
        ramps, own = state_dict.get(prefix + "network.embedding.start"), self._ramps()
        count = None if ramps is None else len(ramps)
        # A resumed fit has built its network before the weights come, perhaps by another recipe.
        differs = count != own and (inputs, outputs) == (len(self.input_mean), len(self.target_mean))
        if inputs and outputs and (differs or not self.network):
            self._build(inputs, outputs, None if count is None else ColumnEmbedding(inputs, count))

    def _ramps(self) -> int | None:
        return len(self.network.embedding.start) if isinstance(self.network, TableNetwork) else None

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        # The Trainer's public loader does not exist yet, and would hold only this rank's rows.
        loader = training_data(self.trainer, fresh=True)
        # Images get the table network only if it was asked for, or was loaded.
        rows = TrainingRows(images=self._recipe_given or bool(self.network))
        # A stream with no length may never end.
        batches = islice(loader, sized_len(loader) or max(DEFAULT_STEPS.values()))
        cast = self.trainer.precision_plugin.convert_input
        scaling = measure_scaling(rows.recording(batches, cast) if self.recipe == "table" else batches)
        embedding = None
        if rows.count and not self.network:
            sample = (rows.sample() - scaling.input_mean.float()) / scaling.input_scale.float()
            embedding = ColumnEmbedding.from_sample(sample)
        scaling, embedding, self._folds = self.trainer.strategy.broadcast(
            (scaling, embedding, rows.folds(loader, cast))
        )
        # Weights that were trained before only make sense with the scalers that they had then.
        if not self.network:
            self._build(len(scaling.input_mean), len(scaling.target_mean), embedding)
            for name, buffer in self.named_buffers(recurse=False):
                buffer.copy_(getattr(scaling, name))
        self._plan_steps(scaling.batches)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(stamp("backbone"))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        otherwise = "was not written by BackboneModule. Load it with the class that wrote it."
        upgraded(checkpoint, "backbone", "This checkpoint", otherwise)

    # The length of training, and the learning rate along it.

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is None or trainer.lightning_module is not self:
            return
        # Before any hook runs, Lightning replaces "no limit" by 1,000 epochs, as if the user had asked.
        if trainer.state.fn == "fit" and trainer.max_epochs is None:
            trainer.fit_loop.max_epochs = -1

    def _plan_steps(self, batches: int) -> None:
        trainer = self.trainer
        self._epoch_steps = math.ceil(batches / trainer.accumulate_grad_batches)
        unlimited = trainer.max_steps == -1 and trainer.max_epochs == -1
        self._may_stop = unlimited and self.steps is None
        if unlimited:
            epochs = DEFAULT_EPOCHS * math.ceil(self._epoch_steps / trainer.world_size)
            trainer.fit_loop.epoch_loop.max_steps = self.steps or min(DEFAULT_STEPS[self.recipe], epochs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        rate, decay = self.learning_rate, self.weight_decay
        if self.recipe == "plain":
            return torch.optim.Adam(self.parameters(), lr=rate, weight_decay=decay)
        return torch.optim.AdamW(
            self.parameters(), lr=rate, betas=(0.9, 0.95), weight_decay=decay, foreach=True
        )

    def on_train_start(self) -> None:
        trainer = self.trainer
        limits = [trainer.estimated_stepping_batches]
        if math.isinf(trainer.num_training_batches):
            # Lightning cannot count the batches of a stream, but setup has.
            limits.append(self._epoch_steps * (trainer.max_epochs or 0))
        self._total_steps = min(limit for limit in limits if limit > 0)
        self._first_step, self._left_out = self.global_step, torch.zeros(2, device=self.device)
        self._best = BestEpoch(self.parameters()) if self.recipe == "table" else None
        self._cooling = range(0)

    def on_train_batch_start(self, *_: Any) -> None:
        if self._best is not None:
            self._best.resume()

    def on_train_end(self) -> None:
        self._best = None

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # A scheduler would restore the old run's rate on resuming: zero, if a finished run is extended.
        if self.schedule == "cosine":
            decay = (1 + math.cos(math.pi * min(1, self.global_step / self._total_steps))) / 2
            if self.recipe == "table":
                decay *= min(1, (self.global_step + 1) / (WARM_UP * self._total_steps + 1))
            if self._cooling:
                decay *= max(0, self._cooling.stop - self.global_step) / len(self._cooling)
            optimizer.param_groups[0]["lr"] = self.learning_rate * decay

    def on_train_batch_end(self, *_: Any) -> None:
        # Lightning skips validation when max_steps falls inside an epoch, but not when asked to stop.
        if self.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True
        if self._best is not None and isinstance(self.network, TableNetwork):
            if self.global_step > self._first_step + self._best.steps:
                self.network.shrink(self._shrinkage * self.trainer.optimizers[0].param_groups[0]["lr"])
                self._best.after_step()
            self._choose_weights(self._best)

    def _choose_weights(self, best: BestEpoch) -> None:
        """Here, since Lightning validates and saves before it calls `on_train_epoch_end`."""
        trainer = self.trainer
        if ended := trainer.is_last_batch or trainer.fit_loop.batch_idx + 1 == trainer.num_training_batches:
            total, rows = trainer.strategy.reduce(self._left_out, reduce_op="sum").tolist()
            self._left_out = torch.zeros(2, device=self.device)
            # A subclass's own training_step or forward scores no rows, and its last epoch is kept.
            best.after_epoch(total / max(rows, 1))
            if self._may_stop and not self._cooling and best.has_stalled(PATIENCE * self._total_steps):
                steps = 1 if best.is_overfitting else math.ceil(COOL_DOWN * best.steps)
                self._cooling = range(self.global_step, self.global_step + steps)
        if self._cooling and self.global_step >= self._cooling[-1]:
            trainer.should_stop = True
        if ended or trainer.should_stop:
            best.show()

    # Losses and scores.

    def _row_scores(self, batch: Any) -> dict[str, Tensor]:
        x, y = flat_pair(batch)
        return self._scores(self(x), y)

    def _scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Each score is `(batch,)`. The regression loss is the squared error of the standardised target."""
        if not y.is_floating_point():
            classes = y.squeeze(1).long()
            if self.class_loss == "mse":
                loss = (output - F.one_hot(classes, output.shape[1]) + 1 / output.shape[1]).square().mean(1)
            else:
                loss = F.cross_entropy(output, classes, reduction="none")
            return {"loss": loss, "accuracy": output.argmax(1) == classes}
        if y.shape != output.shape:
            raise GAPAError(
                f"The batch has {y.shape[1]} targets a row, but the network has {output.shape[1]} outputs. "
                "Use data like that which it was trained on."
            )
        error = output - y
        return {"loss": (error / self.target_scale).square().mean(1), "mse": error.detach().square().mean(1)}

    def _member_loss(self, network: TableNetwork, batch: Any) -> Tensor:
        """Each member learns on its own, and is scored on the training rows that it leaves out."""
        x, y = flat_pair(batch)
        self._shrinkage = SHRINKAGE if y.is_floating_point() else CLASS_SHRINKAGE
        outputs = self._member_outputs(network, x)
        losses = self._scores(outputs.flatten(0, 1), y.repeat_interleave(outputs.shape[1], 0))["loss"]
        assert self._folds is not None
        trained, scored = (mask.flatten() for mask in self._folds.masks(x, y))
        self._left_out += torch.stack([(losses.detach().float() * scored).sum(), scored.float().sum()])
        return (losses * trained).sum() / trained.sum()

    def _member_outputs(self, network: TableNetwork, x: Tensor) -> Tensor:
        return torch.addcmul(self.target_mean, network.members(self._standardised(x)), self.target_scale)

    @property
    def _members(self) -> Members | None:
        """For `table_trials`, if this fit's members have each left out a fold."""
        network, folds, like = self.network, self._folds, self.input_mean
        ours = all(
            getattr(type(self), name) is getattr(BackboneModule, name)
            for name in ("forward", "training_step")
        )
        if not (ours and isinstance(network, TableNetwork) and folds and like.dtype is torch.float32):
            return None
        return torch.no_grad()(
            lambda x, y, *_: (self._member_outputs(network, x.to(like)).cpu(), folds.of(x, y))
        )

    def training_step(self, batch: Any) -> Tensor:
        # The members' own outputs would pass a subclass's forward by.
        by_member = self._best is not None and self.training and type(self).forward is BackboneModule.forward
        if by_member and isinstance(self.network, TableNetwork):
            loss = self._member_loss(self.network, batch)
        else:
            loss = self._row_scores(batch)["loss"].mean()
        self.log("train_loss", loss, prog_bar=True)
        return loss

    # Validation and test scores are means over the rows, each counted once on any number of ranks.

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._add_scores(batch, batch_idx, self.trainer.val_dataloaders, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._add_scores(batch, batch_idx, self.trainer.test_dataloaders, dataloader_idx)

    def on_validation_epoch_start(self) -> None:
        self._sums = {}

    on_test_epoch_start = on_validation_epoch_start

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _add_scores(self, batch: Any, batch_idx: int, loaders: Any, dataloader_idx: int) -> None:
        scores = self._row_scores(batch)
        rows = len(scores["loss"])
        if self.trainer.world_size > 1:
            rows = real_rows(flattened(loaders)[dataloader_idx], batch_idx, rows)
        sums = {name: score[:rows].float().sum().item() for name, score in scores.items()}
        for name, value in {"rows": rows, **sums}.items():
            self._sums[name] = self._sums.get(name, 0) + value

    def _log_scores(self, stage: str) -> None:
        local = torch.tensor(list(self._sums.values()), device=self.device)
        sums = dict(zip(self._sums, self.trainer.strategy.reduce(local, reduce_op="sum"), strict=True))
        rows = sums.pop("rows")
        means = {name: total / rows for name, total in sums.items()}
        if "mse" in means:
            means["rmse"] = means.pop("mse").sqrt()
        # The ranks already agree; sync_dist only spares the user Lightning's warning.
        self.log_dict({f"{stage}_{name}": means[name] for name in means}, prog_bar=True, sync_dist=True)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])
