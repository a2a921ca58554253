"""Reading the rows of a user's loaders."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler
from tqdm.auto import tqdm

from gapa_lightning.compat.torch import pytree
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.rows import Rows
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.loading.sources import (
    FindRows,
    IndexedSource,
    RawBatch,
    StreamedSource,
    has_no_length,
    is_indexed,
)

EVALUATION_BATCH_SIZE = 4096
FIRST_BATCHES = 4

Pair = tuple[Tensor, Tensor]


def real_rows(loader: Any, batch_idx: int, rows: int) -> int:
    """How many leading rows of this rank's batch are not the repeats that `DistributedSampler` pads with."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or not loader.batch_size:
        return rows
    own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    left = own - batch_idx * loader.batch_size
    items = min(loader.batch_size, len(sampler) - batch_idx * loader.batch_size)
    # An item may give several rows, as a series gives windows.
    return rows if left >= items else rows * max(0, left) // items


def as_loaders(loaders: Any) -> list[Any]:
    """One loader or any nested collection of DataLoaders, as a list. A list of batches is one loader."""
    if loaders is None:
        return []
    leaves = pytree.tree_leaves(dict(loaders) if isinstance(loaders, Mapping) else loaders)
    return leaves if all(isinstance(leaf, DataLoader) for leaf in leaves) else [loaders]


def chosen_loaders(
    loaders: Any, found: list[Any], choice: int | str | Sequence[int | str] | None
) -> list[Any]:
    """The loaders `found` in `loaders`, with None for each that `choice` does not name by index or key."""
    if choice is None or not found:
        return found
    keys = list(loaders) if isinstance(loaders, Mapping) and len(loaders) == len(found) else []
    wanted = [choice] if isinstance(choice, int | str) else choice
    if not wanted or any(name not in [*range(len(found)), *keys] for name in wanted):
        known = ", ".join(map(repr, [*range(len(found)), *keys]))
        raise GAPAError(f"calibrate_on is {choice!r}. The validation loaders are {known}: name one or more.")
    indices = {keys.index(name) if name in keys else name for name in wanted}
    return [loader if index in indices else None for index, loader in enumerate(found)]


def in_own_order(loader: Any) -> Iterator[Any]:
    """Every row's batch. torch's own samplers give way to the data set's order, with nothing dropped."""
    plain = is_indexed(loader) and type(loader.batch_sampler) is data.BatchSampler
    if plain and type(loader.sampler) in (SequentialSampler, RandomSampler, DistributedSampler):
        return (raw.content for raw in IndexedSource(loader, 0, Ranks(), 1.0).raw())
    return iter(loader)


def is_in_memory(loader: Any) -> bool:
    """Whether reading the loader is certain to leave no trace on it."""
    if not is_indexed(loader) or type(loader.batch_sampler) is not data.BatchSampler:
        return isinstance(loader, list | tuple)
    dataset = loader.dataset
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    plain = type(dataset) in (data.TensorDataset, list) and loader.collate_fn is data.default_collate
    ours = type(dataset).__module__.startswith("gapa_lightning.")
    return (plain or ours) and type(loader.sampler) in (SequentialSampler, RandomSampler, DistributedSampler)


def check_rereadable(name: str, loader: Any) -> None:
    if isinstance(loader, Iterator | Tensor) or not isinstance(loader, Iterable):
        raise GAPAError(
            f"The {name} data is a {type(loader).__name__}, not batches that can be read more than once. "
            "Pass a DataLoader or a list of (inputs, target) batches."
        )


@dataclass(frozen=True)
class RowFinder:
    """Finds the rows in each batch of a pass, and is told when the pass has ended."""

    find: FindRows
    close: Callable[[], None]

    def __call__(self, raw: RawBatch) -> list[Rows]:
        return self.find(raw)


class Reader:
    """This rank's share of the rows. All ranks must create it together. `using` makes it ready to read.

    Args:
        name: What messages call this data.
        loaders: One that is None is left out, and the others keep their indices.
        transfer: Applies the batch hooks to a batch and its loader's index, and moves it to the device.
        limit: At most this many batches of each loader for each rank, or this share of them.
        endless: The limit for a loader that has no length, where `limit` sets none.
    """

    split: RowFinder
    # Whether it is known to read all the data that it was given.
    is_whole = True

    def __init__(
        self,
        name: str,
        loaders: list[Any],
        transfer: Callable[[Any, int], Any],
        ranks: Ranks,
        *,
        limit: int | float = 1.0,
        endless: int | None = None,
        progress: bool = False,
    ) -> None:
        self.name, self.transfer, self.ranks, self.progress = name, transfer, ranks, progress
        self.sources: list[IndexedSource | StreamedSource] = []
        for index, loader in enumerate(loaders):
            if is_indexed(loader):
                self.sources.append(IndexedSource(loader, index, ranks, limit))
            elif loader is not None:
                check_rereadable(name, loader)
                is_endless = isinstance(limit, float) and has_no_length(loader)
                self.sources.append(StreamedSource(loader, index, ranks, endless if is_endless else limit))
        # The first batches and, once a step has been followed on them, their rows. Copies share both lists.
        self._first_batches: list[RawBatch] = []
        self.first_rows: list[Rows] = []

    def using(self, split: RowFinder) -> "Reader":
        """The same batches, with `split` to find the inputs and targets in each."""
        reader = copy.copy(self)
        reader.split = split
        return reader

    def first(self, count: int) -> "Reader":
        """Only the first batches of each loader, this many for each rank."""
        reader = copy.copy(self)
        reader.sources = [source.first(count * self.ranks.size) for source in self.sources]
        reader.is_whole = all(source.size is not None and source.size <= count for source in self.sources)
        return reader

    def keep_usable(self, is_usable: Callable[[RawBatch], bool]) -> list[int]:
        """Leave out each loader whose first batch is not usable, unless none's is. Returns their indices."""
        if len(self.sources) < 2:
            return []

        def unusable() -> list[int]:
            firsts = (raw for source in self.sources for raw in itertools.islice(source.raw(), 1))
            return [raw.loader for raw in firsts if not is_usable(self._transferred(raw))]

        left_out = self.ranks.from_first(unusable)
        if len(left_out) == len(self.sources):
            return []
        self.sources = [source for source in self.sources if source.index not in left_out]
        return left_out

    def first_batches(self) -> list[RawBatch]:
        """A few batches to study a model on. They are read once, and each call gets its own copies."""
        if not self._first_batches:
            batches = itertools.chain.from_iterable(source.raw() for source in self.sources)
            self._first_batches += map(self._transferred, itertools.islice(batches, FIRST_BATCHES))
        return [raw.copied() for raw in self._first_batches]

    def first_examples(self) -> list[Rows]:
        """The rows of the first batches."""
        if self.first_rows:
            return [replace(rows, inputs=rows.inputs.map(torch.clone)) for rows in self.first_rows]
        try:
            return [rows for raw in self.first_batches() for rows in self.split(raw)]
        finally:
            self.split.close()

    def __iter__(self) -> Iterator[Rows]:
        return self.batches()

    def batches(self, rows: int | None = None) -> Iterator[Rows]:
        """One pass over all batches, or over enough of them for about `rows` rows of each loader."""
        try:
            for source in self.sources:
                yield from source.batches(lambda raw: self.split(self._transferred(raw)), rows)
        finally:
            self.split.close()

    def with_progress(self) -> Iterator[Rows]:
        sizes = [source.size for source in self.sources]
        total = None if None in sizes else sum(size or 0 for size in sizes)
        hidden = not self.progress or self.ranks.rank > 0
        yield from tqdm(self.batches(), f"GAPA: {self.name} data", total, leave=False, disable=hidden)

    def _transferred(self, raw: RawBatch) -> RawBatch:
        return replace(raw, content=self.transfer(raw.content, raw.loader))
