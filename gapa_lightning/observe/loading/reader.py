"""Reading every row of a user's loaders once, in a fixed order, shared out between ranks."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler
from tqdm.auto import tqdm

from gapa_lightning.core.containers import map_tensors, tensors_in
from gapa_lightning.core.ranks import Ranks, digest
from gapa_lightning.core.rows import LOADER_STRIDE, Inputs, Rows
from gapa_lightning.errors import GAPAError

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
    """One loader or a collection of DataLoaders, as a list. A list of batches is one loader."""
    if loaders is None:
        return []
    items = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    if isinstance(items, list | tuple) and all(isinstance(item, DataLoader) for item in items):
        return list(items)
    return [loaders]


def chosen_loaders(loaders: Any, choice: int | str | Sequence[int | str] | None) -> list[Any]:
    """`as_loaders`, with None for each that `choice` does not name by its index or its key."""
    found = as_loaders(loaders)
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
    plain = _is_indexed(loader) and type(loader.batch_sampler) is data.BatchSampler
    if plain and type(loader.sampler) in (SequentialSampler, RandomSampler, DistributedSampler):
        return (raw.content for raw in Reader("new", [loader], lambda batch, _: batch, Ranks()).raw())
    return iter(loader)


def is_in_memory(loader: Any) -> bool:
    """Whether reading the loader is certain to leave no trace on it."""
    if not _is_indexed(loader) or type(loader.batch_sampler) is not data.BatchSampler:
        return isinstance(loader, list | tuple)
    dataset = loader.dataset
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    plain = type(dataset) in (data.TensorDataset, list) and loader.collate_fn is data.default_collate
    ours = type(dataset).__module__.startswith("gapa_lightning.")
    return (plain or ours) and type(loader.sampler) in (SequentialSampler, RandomSampler, DistributedSampler)


@dataclass(frozen=True)
class RawBatch:
    """A batch as its loader gives it, with the index of that loader and its own number there."""

    content: Any
    loader: int = 0
    number: int = 0


class Reader:
    """This rank's share of the rows. All ranks must create it together. `using` makes it ready to read.

    Args:
        name: What messages call this data.
        loaders: One that is None is left out, and the others keep their indices.
        transfer: Applies the batch hooks to a batch and its loader's index, and moves it to the device.
        limit: At most this many batches of each loader for each rank, or this share of them.
        endless: The limit for a loader that has no length, where `limit` sets none.
    """

    split: Callable[[RawBatch], list[Rows]]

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
        self._first: list[RawBatch] = []
        unlimited = isinstance(limit, float)
        self.sources = [
            _Indexed(self, loader, index, limit)
            if _is_indexed(loader)
            else _Streamed(self, loader, index, endless if unlimited and _has_no_length(loader) else limit)
            for index, loader in enumerate(loaders)
            if loader is not None
        ]

    def using(self, split: Callable[[RawBatch], list[Rows]]) -> "Reader":
        """The same rows, with `split` to find the inputs and targets in each batch."""
        reader = copy.copy(self)
        reader.split = split
        return reader

    def first_batches(self) -> list[RawBatch]:
        """A few batches to study a model on. They are read once, and each call gets its own copies."""
        self._first += [] if self._first else itertools.islice(self.raw(), FIRST_BATCHES)
        return [replace(raw, content=map_tensors(copy.copy(raw.content), torch.clone)) for raw in self._first]

    def first_examples(self) -> list[Rows]:
        return [examples for raw in self.first_batches() for examples in self.split(raw)]

    def raw(self) -> Iterator[RawBatch]:
        for batch in self.using(lambda raw: [Rows(Inputs((raw,)), torch.zeros(1))]):
            yield batch.inputs.args[0]

    def __iter__(self) -> Iterator[Rows]:
        return self.batches()

    def batches(self, rows: int | None = None) -> Iterator[Rows]:
        """All batches, or enough of them for about `rows` rows of each loader over all ranks."""
        for source in self.sources:
            yield from source.batches(self, rows)

    def with_progress(self) -> Iterator[Rows]:
        sizes = [source.size for source in self.sources]
        total = None if None in sizes else sum(size or 0 for size in sizes)
        hidden = not self.progress or self.ranks.rank > 0
        yield from tqdm(self.batches(), f"GAPA: {self.name} data", total, leave=False, disable=hidden)

    def examples(self, content: Any, loader: int, number: int) -> tuple[list[Rows], int]:
        """What one of a loader's batches holds, and the number of rows in it."""
        parts = self.split(RawBatch(self.transfer(content, loader), loader, number))
        return parts, sum(len(part.target) for part in parts)


def _placed(parts: list[Rows], loader: int, places: Tensor) -> Iterator[Rows]:
    for part, rows in zip(parts, places.split([len(part.target) for part in parts]), strict=True):
        yield replace(part, place=loader * LOADER_STRIDE + rows)


def _is_indexed(loader: Any) -> bool:
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, data.IterableDataset)
        and loader.batch_sampler is not None
        and not _has_no_length(loader)
    )


def _has_no_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return True
    return False


def check_rereadable(name: str, loader: Any) -> None:
    if isinstance(loader, Iterator | Tensor) or not isinstance(loader, Iterable):
        raise GAPAError(
            f"The {name} data is a {type(loader).__name__}, not batches that can be read more than once. "
            "Pass a DataLoader or a list of (inputs, target) batches."
        )


def _batch_count(limit: int | float, available: int, ranks: Ranks) -> int:
    return min(available, limit * ranks.size if isinstance(limit, int) else math.ceil(limit * available))


class _Indexed:
    """A DataLoader over indexed data, rebuilt without shuffling, padding or a dropped last batch."""

    def __init__(self, reader: Reader, loader: DataLoader, index: int, limit: int | float) -> None:
        self.loader, self.index = loader, index
        self.order, self.starts = _order(loader, reader.ranks)
        self.numbers: Sequence[int] = range(len(self.starts))
        count = _batch_count(limit, len(self.numbers), reader.ranks)
        # A limited loader that shuffles still draws on all of its rows.
        shuffled = isinstance(loader.sampler, RandomSampler) or getattr(loader.sampler, "shuffle", False)
        self.numbers = _spread(self.numbers, count) if shuffled else self.numbers[:count]
        self.size: int | None = len(self.numbers[reader.ranks.rank :: reader.ranks.size])

    def batches(self, reader: Reader, rows: int | None) -> Iterator[Rows]:
        numbers, ranks, loader = self.numbers, reader.ranks, self.loader
        if rows is not None and self.order:
            numbers = _spread(numbers, math.ceil(rows * len(self.starts) / len(self.order)))
        numbers = numbers[ranks.rank :: ranks.size]
        rebuilt = DataLoader(
            loader.dataset,
            batch_sampler=(self._indices(number) for number in numbers),
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            # Without its own generator a DataLoader draws from the global one.
            generator=torch.Generator().manual_seed(0),
        )
        for number, raw in zip(numbers, rebuilt, strict=True):
            parts, count = reader.examples(raw, self.index, number)
            # An item of the data set may give many rows, as a series gives windows.
            first = self.starts[number] * math.ceil(count / len(self._indices(number)))
            yield from _placed(parts, self.index, torch.arange(first, first + count))

    def _indices(self, number: int) -> list[Any]:
        end = self.starts[number + 1] if number + 1 < len(self.starts) else len(self.order)
        return list(self.order[self.starts[number] : end])


def _spread(numbers: Sequence[int], count: int) -> Sequence[int]:
    return numbers if count >= len(numbers) else [numbers[i * len(numbers) // count] for i in range(count)]


def _order(loader: DataLoader, ranks: Ranks) -> tuple[Sequence[Any], Sequence[int]]:
    """The distinct indices that the loader draws on any rank, and where each batch of them starts."""
    batcher: Any = loader.batch_sampler
    order: Sequence[Any]
    if type(batcher) is not data.BatchSampler:
        # Its own grouping may matter, as when rows are bucketed by length.
        groups = ranks.gather(lambda: [tuple(group) for group in batcher])
        distinct = sorted(set(itertools.chain(*groups)))
        return list(itertools.chain(*distinct)), [0, *itertools.accumulate(map(len, distinct))][:-1]
    sampler: Any = batcher.sampler
    if type(sampler) in (SequentialSampler, RandomSampler):
        order = range(len(sampler.data_source))
    elif type(sampler) in (DistributedSampler, data.WeightedRandomSampler):
        order = range(len(loader.dataset))  # type: ignore[arg-type]
    else:
        shares = ranks.gather(lambda: [i.item() if isinstance(i, Tensor) else i for i in sampler])
        order = sorted(set(itertools.chain(*shares)))
    return order, range(0, len(order), batcher.batch_size)


class _Streamed:
    """Any other iterable of batches. The ranks take turns unless each already has a stream of its own."""

    size: int | None = None

    def __init__(self, reader: Reader, loader: Iterable[Any], index: int, limit: int | float | None) -> None:
        check_rereadable(reader.name, loader)
        self.loader, self.index = loader, index
        self.shared = reader.ranks.size == 1 or len(set(reader.ranks.gather(self._digest))) == 1
        ranks = reader.ranks if self.shared else Ranks()
        self.stop: int | None = limit * ranks.size if isinstance(limit, int) else None
        if isinstance(limit, float) and limit < 1:
            self.stop = _batch_count(limit, len(loader), ranks)  # type: ignore[arg-type]

    def _digest(self) -> str:
        return digest(tensors_in(list(itertools.islice(self.loader, 1))))

    def batches(self, reader: Reader, rows: int | None) -> Iterator[Rows]:
        ranks, seen = reader.ranks, 0
        for number, raw in enumerate(itertools.islice(self.loader, self.stop)):
            parts, count = reader.examples(raw, self.index, number)
            places, seen = torch.arange(seen, seen + count), seen + count
            if not self.shared:
                yield from _placed(parts, self.index, places * ranks.size + ranks.rank)
            elif number % ranks.size == ranks.rank:
                yield from _placed(parts, self.index, places)
            if rows is not None and seen * (1 if self.shared else ranks.size) >= rows:
                return
