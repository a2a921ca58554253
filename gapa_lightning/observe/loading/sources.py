"""One loader's batches, each read once, in a fixed order and shared out between ranks."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from gapa_lightning.compat.lightning import own_sampler
from gapa_lightning.core.containers import map_tensors, tensors_in
from gapa_lightning.core.ranks import Ranks, digest
from gapa_lightning.core.rows import LOADER_STRIDE, Rows


@dataclass(frozen=True)
class RawBatch:
    """A batch as its loader gives it.

    Attributes:
        loader: Lightning's `dataloader_idx`.
        number: Lightning's `batch_idx`, which each rank counts by itself.
        overall: Its number among all ranks' batches, where they are shared out.
    """

    content: Any
    loader: int = 0
    number: int = 0
    overall: int | None = None

    @property
    def seed(self) -> int:
        """For a step that draws at random. It is the same for any number of ranks."""
        return self.number if self.overall is None else self.overall

    @property
    def rows(self) -> int | None:
        """The length of its first tensor."""
        return next((len(tensor) for tensor in tensors_in(self.content)[:1] if tensor.ndim), None)

    def copied(self) -> "RawBatch":
        """A step may write into its batch, or pop its labels."""
        return replace(self, content=map_tensors(copy.copy(self.content), torch.clone))


FindRows = Callable[[RawBatch], list[Rows]]


def _placed(parts: list[Rows], loader: int, places: Tensor) -> Iterator[Rows]:
    for part, own in zip(parts, places.split([len(part.target) for part in parts]), strict=True):
        yield replace(part, place=loader * LOADER_STRIDE + own)


def is_indexed(loader: Any) -> bool:
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, data.IterableDataset)
        and loader.batch_sampler is not None
        and not has_no_length(loader)
    )


def has_no_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return True
    return False


def _batch_count(limit: int | float, available: int, ranks: Ranks) -> int:
    return min(available, limit * ranks.size if isinstance(limit, int) else math.ceil(limit * available))


class IndexedSource:
    """A DataLoader over indexed data, rebuilt without shuffling, padding or a dropped last batch."""

    def __init__(self, loader: DataLoader, index: int, ranks: Ranks, limit: int | float) -> None:
        self.loader, self.index, self.ranks = loader, index, ranks
        self.order, self.starts = _order(loader, ranks)
        self.numbers: Sequence[int] = range(len(self.starts))
        count = _batch_count(limit, len(self.numbers), ranks)
        # A limited loader that shuffles still draws on all of its rows.
        shuffled = isinstance(loader.sampler, RandomSampler) or getattr(loader.sampler, "shuffle", False)
        self.numbers = _spread(self.numbers, count) if shuffled else self.numbers[:count]
        self.size: int | None = len(self.numbers[ranks.rank :: ranks.size])

    def first(self, count: int) -> Self:
        source = copy.copy(self)
        source.numbers = self.numbers[:count]
        return source

    def raw(self, rows: int | None = None) -> Iterator[RawBatch]:
        numbers, ranks, loader = self.numbers, self.ranks, self.loader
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
        for number, content in zip(numbers, rebuilt, strict=True):
            yield RawBatch(content, self.index, number // ranks.size, number)

    def batches(self, find: FindRows, rows: int | None) -> Iterator[Rows]:
        for raw in self.raw(rows):
            parts, number = find(raw), raw.seed
            # An item of the data set may give many rows, as a series gives windows.
            count = sum(len(part.target) for part in parts)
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
    sampler = own_sampler(batcher.sampler)
    if type(sampler) in (SequentialSampler, RandomSampler):
        order = range(len(sampler.data_source))
    elif type(sampler) is data.WeightedRandomSampler:
        order = sampler.weights.nonzero()[:, 0].tolist()
    elif type(sampler) is DistributedSampler:
        order = range(len(loader.dataset))  # type: ignore[arg-type]
    else:
        shares = ranks.gather(lambda: [i.item() if isinstance(i, Tensor) else i for i in sampler])
        order = sorted(set(itertools.chain(*shares)))
    return order, range(0, len(order), batcher.batch_size)


class StreamedSource:
    """Any other iterable of batches. The ranks take turns unless each already has a stream of its own."""

    size: int | None = None

    def __init__(self, loader: Iterable[Any], index: int, ranks: Ranks, limit: int | float | None) -> None:
        self.loader, self.index, self.ranks = loader, index, ranks
        self.shared = ranks.size == 1 or len(set(ranks.gather(self._digest))) == 1
        readers = ranks if self.shared else Ranks()
        self.stop: int | None = limit * readers.size if isinstance(limit, int) else None
        if isinstance(limit, float) and limit < 1:
            self.stop = _batch_count(limit, len(loader), readers)  # type: ignore[arg-type]

    def _digest(self) -> str:
        return digest(tensors_in(list(itertools.islice(self.loader, 1))))

    def first(self, count: int) -> Self:
        source = copy.copy(self)
        source.stop = min(count, self.stop or count)
        return source

    def raw(self) -> Iterator[RawBatch]:
        """Also the other ranks' turns: only by counting their rows does a rank know the places of its own."""
        for number, content in enumerate(itertools.islice(self.loader, self.stop)):
            yield RawBatch(content, self.index, number)

    def batches(self, find: FindRows, rows: int | None) -> Iterator[Rows]:
        ranks, seen = self.ranks, 0
        for raw in self.raw():
            parts = find(raw)
            places = seen + torch.arange(sum(len(part.target) for part in parts))
            seen += len(places)
            if not self.shared:
                yield from _placed(parts, self.index, places * ranks.size + ranks.rank)
            elif raw.number % ranks.size == ranks.rank:
                yield from _placed(parts, self.index, places)
            if rows is not None and seen * (1 if self.shared else ranks.size) >= rows:
                return
