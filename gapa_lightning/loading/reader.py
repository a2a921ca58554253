"""Reading every row of a user's loaders once, in a fixed order, shared out between ranks."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler
from tqdm.auto import tqdm

from gapa_lightning.errors import GAPAError
from gapa_lightning.loading.ranks import Ranks, digest
from gapa_lightning.loading.unpacking import Inputs

# Row numbers of different loaders start this far apart.
LOADER_STRIDE = 2**32
EVALUATION_BATCH_SIZE = 4096

Pair = tuple[Tensor, Tensor]
Prepare = Callable[[Any, int], tuple[Inputs, Tensor]]


def real_rows(loader: Any, batch_idx: int, rows: int) -> int:
    """How many leading rows of this rank's batch are not the repeats that `DistributedSampler` pads with."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or not loader.batch_size:
        return rows
    own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return max(0, min(rows, own - batch_idx * loader.batch_size))


def as_loaders(loaders: Any) -> list[Any]:
    """One loader or a collection of DataLoaders, as a list. A list of batches is one loader."""
    if loaders is None:
        return []
    items = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    if isinstance(items, list | tuple) and all(isinstance(item, DataLoader) for item in items):
        return list(items)
    return [loaders]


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
class Batch:
    inputs: Inputs
    target: Tensor
    # The place of each row in the data, which is the same for any batch size and number of ranks.
    rows: Tensor


class Reader:
    """This rank's share of the rows. All ranks must create it together.

    Args:
        name: What messages call this data.
        prepare: Turns a raw batch and its loader's index into inputs and a target on the model's device.
        limit: At most this many batches of each loader for each rank, or this share of them.
        endless: The limit for a loader that has no length, where `limit` sets none.
    """

    def __init__(
        self,
        name: str,
        loaders: list[Any],
        prepare: Prepare,
        ranks: Ranks,
        *,
        limit: int | float = 1.0,
        endless: int | None = None,
        progress: bool = False,
    ) -> None:
        self.name, self.prepare, self.ranks, self.progress = name, prepare, ranks, progress
        unlimited = isinstance(limit, float)
        self.sources = [
            _Indexed(self, loader, index, limit)
            if _is_indexed(loader)
            else _Streamed(self, loader, index, endless if unlimited and _has_no_length(loader) else limit)
            for index, loader in enumerate(loaders)
        ]

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        """All batches, or enough of them for about `rows` rows of each loader over all ranks."""
        for source in self.sources:
            yield from source.batches(rows)

    def with_progress(self) -> Iterator[Batch]:
        sizes = [source.size for source in self.sources]
        total = None if None in sizes else sum(size or 0 for size in sizes)
        hidden = not self.progress or self.ranks.rank > 0
        yield from tqdm(self.batches(), f"GAPA: {self.name} data", total, leave=False, disable=hidden)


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
        self.reader, self.loader, self.index = reader, loader, index
        self.order, self.starts = _order(loader, reader.ranks)
        self.numbers: Sequence[int] = range(len(self.starts))
        count = _batch_count(limit, len(self.numbers), reader.ranks)
        # A limited loader that shuffles still draws on all of its rows.
        shuffled = isinstance(loader.sampler, RandomSampler) or getattr(loader.sampler, "shuffle", False)
        self.numbers = _spread(self.numbers, count) if shuffled else self.numbers[:count]
        self.size: int | None = len(self.numbers[reader.ranks.rank :: reader.ranks.size])

    def batches(self, rows: int | None) -> Iterator[Batch]:
        numbers, ranks, loader = self.numbers, self.reader.ranks, self.loader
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
            inputs, target = self.reader.prepare(raw, self.index)
            first = self.index * LOADER_STRIDE + self.starts[number]
            yield Batch(inputs, target, torch.arange(first, first + len(target)))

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
        self.reader, self.loader, self.index = reader, loader, index
        self.shared = reader.ranks.size == 1 or len(set(reader.ranks.gather(self._digest))) == 1
        ranks = reader.ranks if self.shared else Ranks()
        self.stop: int | None = limit * ranks.size if isinstance(limit, int) else None
        if isinstance(limit, float) and limit < 1:
            self.stop = _batch_count(limit, len(loader), ranks)  # type: ignore[arg-type]

    def _digest(self) -> str:
        first = [self.reader.prepare(raw, self.index) for raw in itertools.islice(self.loader, 1)]
        return digest(tensor for inputs, target in first for tensor in (*inputs.tensors(), target))

    def batches(self, rows: int | None) -> Iterator[Batch]:
        ranks, seen = self.reader.ranks, 0
        for number, raw in enumerate(itertools.islice(self.loader, self.stop)):
            inputs, target = self.reader.prepare(raw, self.index)
            places = torch.arange(seen, seen + len(target))
            seen += len(target)
            if not self.shared:
                yield Batch(inputs, target, self.index * LOADER_STRIDE + places * ranks.size + ranks.rank)
            elif number % ranks.size == ranks.rank:
                yield Batch(inputs, target, self.index * LOADER_STRIDE + places)
            if rows is not None and seen * (1 if self.shared else ranks.size) >= rows:
                return
