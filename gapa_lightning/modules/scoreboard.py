"""The metrics of a validation or test run, beside those of the constant baseline."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from gapa_lightning.compat.lightning import log_score
from gapa_lightning.core.prediction import Prediction
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.metrics import metrics_for
from gapa_lightning.modules.trainer_data import flattened, ranks_of
from gapa_lightning.observe.loading.reader import real_rows


def predict_all(predictor: Callable[..., Prediction], calls: list[Inputs]) -> Prediction:
    """One prediction for the calls that a step makes on one batch."""
    parts = [predictor(*inputs.args, **inputs.kwargs) for inputs in calls]
    return parts[0] if len(parts) == 1 else Prediction._joined(parts)


def weights_of(parts: list[Rows]) -> Tensor | None:
    if all(part.weight is None for part in parts):
        return None
    return torch.cat([torch.ones(len(p.target)) if p.weight is None else p.weight.cpu() for p in parts])


def without_repeats(
    loaders: Any, dataloader_idx: int, batch_idx: int, prediction: Prediction, target: Tensor
) -> tuple[Prediction, Tensor] | None:
    """The batch without the rows that `DistributedSampler` repeated. None if no row is left."""
    rows = real_rows(flattened(loaders)[dataloader_idx], batch_idx, len(target))
    if rows == len(target):
        return prediction, target
    return (prediction[:rows], target[:rows]) if rows else None


class Scoreboard:
    """Metrics for each loader. It is not a module, so it adds nothing to any state dict."""

    def __init__(self) -> None:
        self.metrics: dict[int, dict[str, Metric]] = {}

    def update(
        self,
        loaders: Any,
        dataloader_idx: int,
        batch_idx: int,
        prediction: Prediction,
        target: Tensor,
        weight: Tensor | None = None,
    ) -> None:
        if dataloader_idx not in self.metrics:
            self.metrics[dataloader_idx] = metrics_for(prediction)
        if scored := without_repeats(loaders, dataloader_idx, batch_idx, prediction, target):
            for name, metric in self.metrics[dataloader_idx].items():
                own = scored[0].baseline if name.endswith("_constant") else scored[0]  # type: ignore[attr-defined]
                metric.update(own, scored[1], None if weight is None else weight[: len(scored[1])])

    def compute(self, module: LightningModule) -> dict[int, dict[str, float]]:
        """The scores over all ranks, which must call it together. It empties the board."""
        # A rank may have had no batch at all, so the ranks exchange whole metrics.
        own = {index: {n: m.cpu() for n, m in metrics.items()} for index, metrics in self.metrics.items()}
        merged: dict[int, dict[str, Metric]] = {}
        for share in ranks_of(module.trainer).gather(lambda: own):
            for index, metrics in share.items():
                for name, metric in metrics.items():
                    if (total := merged.setdefault(index, {}).setdefault(name, metric)) is not metric:
                        total.merge_state(metric)
        self.metrics = {}
        return {index: {n: float(m.compute()) for n, m in merged[index].items()} for index in merged}

    def log(self, module: LightningModule, prefix: str) -> None:
        scores = self.compute(module)
        for index, values in sorted(scores.items()):
            suffix = f"/dataloader_idx_{index}" if len(scores) > 1 else ""
            for name, value in values.items():
                log_score(module, f"{prefix}_{name}{suffix}", value, prog_bar=name == "nll")
