"""Validation and test scores that are means over the rows, each counted once on any number of ranks."""

from typing import Any

import torch
from torch import Tensor

from gapa_lightning.compat.twins import EitherModule
from gapa_lightning.modules.trainer_data import flattened
from gapa_lightning.observe.loading.reader import real_rows


class ScoredModule(EitherModule):
    """Logs the mean of each of `_row_scores`, and "mse" as its root."""

    def __init__(self) -> None:
        super().__init__()
        self._sums: dict[str, float] = {}

    def _row_scores(self, batch: Any) -> dict[str, Tensor]:
        """Each score is `(batch,)`, and one of them is "loss"."""
        raise NotImplementedError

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
        rows = real_rows(flattened(loaders)[dataloader_idx], batch_idx, len(scores["loss"]))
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
