"""Keeping the error bars of a `predict` run, in the loader's order, without ever stopping that run."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from gapa_lightning.callbacks.units import UNRELATED, joined
from gapa_lightning.compat.lightning import callbacks_of, returns_predictions
from gapa_lightning.compat.twins import is_a
from gapa_lightning.core.prediction import Prediction
from gapa_lightning.errors import GAPAError, GAPAWarning
from gapa_lightning.modules.trainer_data import flattened, ranks_of
from gapa_lightning.observe.steps.returned import Returned

# The place in the loader of each item in each of a rank's batches, where ranks share it out.
Items = list[list[int]] | None


class PredictionCollector:
    """What goes wrong is kept, and raised only to someone who asks for the error bars."""

    # Whether a step returned what the error bars could not be related to.
    is_unrelated = False

    def __init__(self, trainer: Trainer | None = None) -> None:
        self.parts: dict[int, list[Returned]] = {}
        self.joined: list[Prediction] | None = None
        self.failure: str | None = None
        callbacks = [] if trainer is None else callbacks_of(trainer)
        writes = any(hasattr(callback, "_on_idle_batch") for callback in callbacks)
        # A run that writes its results as they come may have more of them than memory holds.
        streams = writes or any(is_a(c, "callbacks.BasePredictionWriter") for c in callbacks)
        if trainer is not None and streams and not returns_predictions(trainer):
            self.failure = (
                "This run wrote its predictions as they came, and kept none. Call gapa.predict(loader)."
            )

    def add(self, loader: int, predict: Callable[[], Returned]) -> None:
        if self.failure is not None:
            return
        try:
            self.parts.setdefault(loader, []).append(predict().to("cpu"))
        except Exception as error:
            kind = "" if isinstance(error, GAPAError) else f"{type(error).__name__}: "
            self.failure = f"The batches got no error bars. {kind}{error}"

    def finish(self, trainer: Trainer) -> None:
        """All ranks call it together, and all get every row."""
        loaders, parts = flattened(trainer.predict_dataloaders), self.parts
        self.parts = {}
        own = [(parts.get(index, []), _items(loader, trainer)) for index, loader in enumerate(loaders)]
        shares = ranks_of(trainer).gather(lambda: (self.failure, [] if self.failure else own))
        self.failure = next((failure for failure, _ in shares if failure), None)
        try:
            self.joined = [
                self._whole([share[i] for _, share in shares])
                for i in range(len(loaders) * (not self.failure))
            ]
        except GAPAError as error:
            self.failure = str(error)

    def _whole(self, shares: list[tuple[list[Returned], Items]]) -> Prediction:
        """One loader's rows, from each rank's batches and their items."""
        if not (parts := [part for batches, _ in shares for part in batches]):
            raise GAPAError("A loader to predict had no batches. Give it data.")
        if (whole := joined(parts)) is None:
            whole, self.is_unrelated = Prediction._joined([part.base for part in parts]), True
        if len(shares) == 1:
            return whole
        described = not self.is_unrelated and all(part.described for part in parts)

        def size(part: Returned) -> int:
            return len((part.described if described and part.described else part.base).mean)

        sizes = [([*map(size, batches)], items) for batches, items in shares]
        return whole[_order(sizes)]

    def result(self) -> Any:
        if self.failure is not None or self.joined is None:
            raise GAPAError(
                self.failure or "GAPACallback has no predictions yet. Call trainer.predict first."
            )
        if self.is_unrelated:
            warnings.warn(UNRELATED, GAPAWarning, stacklevel=3)
        return self.joined[0] if len(self.joined) == 1 else self.joined


def _items(loader: Any, trainer: Trainer) -> Items:
    batcher = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batcher is None else batcher, "sampler", None)
    if trainer.world_size == 1 or not isinstance(sampler, DistributedSampler):
        return None
    order = list(sampler)
    batches = [[index] for index in order] if batcher is None else getattr(batcher, "seen_batch_indices", [])
    if [index for batch in batches for index in batch] != order:
        return None
    # Lightning's own sampler deals out the places of the loader's sampler in turn, and repeats none.
    dealt = range(sampler.rank, len(sampler.dataset), sampler.num_replicas)  # type: ignore[arg-type]
    places = iter(order if type(sampler) is DistributedSampler else dealt)
    return [[next(places) for _ in batch] for batch in batches]


def _order(shares: list[tuple[list[int], Items]]) -> Tensor:
    """The ranks' rows in the loader's order, given the size of each batch."""
    places = []
    for batches, items in shares:
        for number, rows in enumerate(batches):
            if items is None or (len(items[number]) not in (1, rows)):
                raise GAPAError(
                    "The ranks' rows cannot be put in order, since the loader is a stream, shuffles, has a "
                    "sampler of its own, or gives several rows for an item. Call gapa.predict(loader)."
                )
            places.append(torch.tensor(items[number]).expand(rows))
    # A sampler that pads repeats an item on a later rank. Only its first batch counts.
    place = torch.cat(places)
    batch_of = torch.arange(len(places)).repeat_interleave(torch.tensor([len(part) for part in places]))
    first = torch.full((int(place.max()) + 1,), len(places)).scatter_reduce(0, place, batch_of, "amin")
    rows_kept = (batch_of == first[place]).nonzero()[:, 0]
    return rows_kept[place[rows_kept].argsort(stable=True)]
