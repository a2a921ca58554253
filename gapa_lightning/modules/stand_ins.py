"""Models like a run's own, each fitted without some of a table's rows, to see how it errs on those.

Both learners take inputs `(rows, inputs)`, targets `(rows, targets)`, and which rows each of `MEMBERS` models
trains on and may be scored on, `(rows, members)`. They return `(rows, members, outputs)`.
A feature that never varies in a model's training rows keeps that value for it, as if it had no such input.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gapa_lightning.core.ranks import Ranks
from gapa_lightning.methods.nngp.posterior import posterior_mean, solve
from gapa_lightning.methods.nngp.predictor import Predictor
from gapa_lightning.modules.best_epoch import BestEpoch
from gapa_lightning.modules.recipes import CLASS_SHRINKAGE, DEFAULT_EPOCHS, RECIPES, SHRINKAGE, WARM_UP
from gapa_lightning.modules.scaling import measure_scaling
from gapa_lightning.modules.table_network import MEMBERS, ColumnEmbedding, TableNetwork

Learner = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# Bounds on the work: the networks' steps and checks, and a GP's rows.
BATCH, MOST_STEPS, CHECKS, GP_ROWS = 256, 800, 20, 2500


@torch.inference_mode(False)
@torch.enable_grad()
def networks(x: Tensor, y: Tensor, trained: Tensor, scored: Tensor, steps: int = MOST_STEPS) -> Tensor:
    """The members of a table network, trained by its default recipe for at most so many `steps`."""
    scaling, classes = measure_scaling([(x, y)]), not y.is_floating_point()
    centre, scale = scaling.target_mean.float(), scaling.target_scale.float()
    x = ((x - scaling.input_mean) / scaling.input_scale).float()
    y = y if classes else (y - centre) / scale
    rows, held, recipe = trained.any(1).nonzero()[:, 0], scored.any(1), RECIPES["table"]

    def loss(outputs: Tensor, y: Tensor, mask: Tensor) -> Tensor:
        if classes:
            losses = F.cross_entropy(outputs.mT, y.expand(-1, MEMBERS), reduction="none")
        else:
            losses = (outputs - y[:, None]).square().mean(2)
        return (losses * mask).sum() / mask.sum().clamp_min(1)

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        embedding = ColumnEmbedding.from_sample(x[rows])
        sizes = dict(depth=3, width=recipe["width"], outputs=len(centre))
        network = TableNetwork.of(embedding, **sizes, activation=nn.SiLU, linear=nn.Linear).float()
        steps = min(max(steps, CHECKS), MOST_STEPS, DEFAULT_EPOCHS * math.ceil(len(rows) / BATCH))
        batches = [rows[torch.randperm(len(rows))[:BATCH]] for _ in range(steps)]
    optimiser = torch.optim.AdamW(
        network.parameters(), betas=(0.9, 0.95), weight_decay=recipe["weight_decay"], foreach=True
    )
    best = BestEpoch(network.parameters())
    for step, batch in enumerate(batches):
        decay = (1 + math.cos(math.pi * step / steps)) / 2 * min(1, (step + 1) / (WARM_UP * steps + 1))
        rate = optimiser.param_groups[0]["lr"] = recipe["learning_rate"] * decay
        optimiser.zero_grad()
        loss(network.members(x[batch]), y[batch], trained[batch]).backward()
        optimiser.step()
        network.shrink(rate * (CLASS_SHRINKAGE if classes else SHRINKAGE))
        best.after_step()
        if (step + 1) % (steps // CHECKS) == 0:
            with torch.no_grad():
                best.after_epoch(float(loss(network.members(x[held]), y[held], scored[held])))
    best.show()
    with torch.no_grad():
        _hold_constant_features(network, x, trained)
        return torch.addcmul(centre, network.members(x), scale)


def _hold_constant_features(network: TableNetwork, x: Tensor, trained: Tensor) -> None:
    features, layer = network.embedding(x), network.linear1
    for weight, bias, own in zip(
        layer.weight.chunk(MEMBERS), layer.bias.chunk(MEMBERS), trained.T, strict=True
    ):
        constant, value = _constant(features[own])
        bias += weight[:, constant] @ value[constant]
        weight[:, constant] = 0


def _constant(features: Tensor) -> tuple[Tensor, Tensor]:
    return (features == features[0]).all(0), features[0]


def gps(predictor: Predictor, x: Tensor, y: Tensor, trained: Tensor, scored: Tensor) -> Tensor:
    """GPs with the kernel, the noise and the scalers of a fitted one."""
    fitted, outputs = predictor.fitted, []
    x, y = fitted.scalers.pair(x, y)
    for own in trained.T:
        rows = own.nonzero()[:, 0]
        rows = rows[:: math.ceil(len(rows) / GP_ROWS)].to(x.device)
        gram = predictor.kernel.gram(x[rows], **fitted.settings.variances)
        solution, _ = solve(gram, y[rows], fitted.solution.noise_variance, Ranks(), False)
        constant, value = _constant(x[rows])
        mean = posterior_mean(gram, solution.weights, torch.where(constant, value, x), False)
        outputs.append(fitted.scalers.mean(mean).reshape(len(x), -1))
    return torch.stack(outputs, 1).cpu()
