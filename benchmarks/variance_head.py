"""The usual alternative: a small network that predicts the variance from the last features."""

import copy
import functools

import torch
from torch import nn

from gapa_lightning.core.conformal import is_reserved
from gapa_lightning.core.fitting import validation_nll
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.tasks import TASKS

STEPS, BATCH, CHECK_EVERY = 3000, 512, 200


@torch.no_grad()
def with_last_features(model, x):
    features = []
    with model.network.output.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        return model(x), features[0]


def fit_variance_head(model, data, task, robust):
    """A function from inputs to an uncalibrated variance, stopped early on the unreserved validation rows."""

    run = functools.partial(with_last_features, model)
    (x, y), (val_x, val_y) = data.splits["train"], data.splits["val"]
    kept = (~is_reserved(torch.arange(len(val_x)))).nonzero()[:, 0]
    kept = kept[torch.randperm(len(kept))[:25_000]]
    (val_output, val_features), val_y = run(val_x[kept]), val_y[kept].reshape(len(kept), -1)
    unit = (val_y - val_output).square().mean(0) if task == "regression" else 1
    head = nn.Sequential(nn.Linear(val_features.shape[1], 64), nn.ReLU(), nn.Linear(64, val_output.shape[1]))

    def variance(head, hidden):
        return unit * head(hidden).clamp(-12, 12).exp()

    optimiser = torch.optim.Adam(head.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    best, lowest = None, torch.inf
    for step in range(1, STEPS + 1):
        rows = torch.randint(len(x), (BATCH,))
        output, hidden = run(x[rows])
        optimiser.zero_grad()
        TASKS[task].nll(output, y[rows].reshape(BATCH, -1), variance(head, hidden), robust).mean().backward()
        optimiser.step()
        schedule.step()
        if step % CHECK_EVERY == 0:
            checked = ValidationRows(val_output, val_y, variance(head, val_features).detach(), kept)
            if (score := float(validation_nll(TASKS[task], checked, robust).mean())) < lowest:
                best, lowest = copy.deepcopy(head), score

    @torch.no_grad()
    def predict(x):
        output, hidden = run(x)
        return output, variance(best, hidden)

    return predict
