"""Labelled rows that are read batch by batch, each rank its own share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gapa_lightning.core.missing import Missing
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.core.sampling import Sample, sample_keys
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.cuts import cuts
from gapa_lightning.methods.nngp.inducing import BATCH
from gapa_lightning.methods.nngp.memory import budget, check_memory
from gapa_lightning.methods.nngp.scaling import Pair, labelled
from gapa_lightning.observe.loading.reader import Reader


class Drawn(NamedTuple):
    """A sample of all ranks' rows, in random order on the CPU.

    Attributes:
        rows: The number that it was drawn from.
        labels: The distinct classes among those. It is empty for regression.
    """

    x: Tensor
    y: Tensor
    rows: int
    labels: Tensor


@dataclass(frozen=True)
class Stream:
    """`source` can be read again. `batches` is its length where known, and `missing` finds markers."""

    name: str
    source: Iterable[Rows]
    ranks: Ranks
    device: torch.device
    batches: int = 0
    missing: Missing | None = None

    @classmethod
    def of_pair(cls, name: str, x: Tensor, y: Tensor, ranks: Ranks) -> "Stream":
        """Every rank has all of the rows."""
        parts = cuts(len(x), min(BATCH, -(-len(x) // ranks.size)))[ranks.rank :: ranks.size]
        source = [
            Rows(Inputs((x[part],)), y[part], place=torch.arange(part.start, part.stop)) for part in parts
        ]
        return cls(name, source, ranks, x.device, len(source))

    @classmethod
    def of_reader(cls, reader: Reader, device: torch.device) -> "Stream":
        # Only the last batch of a loader may be short.
        full = sum(source.size - 1 for source in reader.sources if source.size)
        return cls(reader.name, reader, reader.ranks, device, full)

    def __iter__(self) -> Iterator[Rows]:
        """The rows that have a target, on the device, in batches of a size that suits matrix products."""
        for parts in _grouped(self.source):
            x, y, place = (torch.cat(column) for column in zip(*map(_columns, parts), strict=True))
            y = y if self.missing is None else self.missing.blanked(y)
            x, y, place = labelled(x.to(self.device), y, self.name, place)
            for part in cuts(len(x), 2 * BATCH):
                yield Rows(Inputs((x[part],)), y[part], place=place[part])

    def whole(self, as_matrix: bool = False) -> Pair:
        """All ranks' rows, in the data's own order. With `as_matrix` their kernel must fit in memory."""
        ranks, free = self.ranks, budget(self.ranks, self.device)

        def own() -> list[tuple[Tensor, Tensor, Tensor]]:
            batches, rows = [], 0
            for x, y, place in map(_columns, self.source):
                batches.append((x.cpu(), y.cpu(), place))
                rows += len(x)
                if as_matrix:
                    least = max(rows, self.batches * rows // len(batches)) * ranks.size
                    check_memory(least, x.shape[1:].numel(), ranks.size, free, about="at least ")
            return batches

        batches = [batch for share in ranks.gather(own) for batch in share]
        if not batches:
            raise GAPAError(f"The {self.name} loader yields no batches. Give it data.")
        x, y, place = (torch.cat(column) for column in zip(*batches, strict=True))
        order = place.argsort()
        return x[order].to(self.device), y[order].to(self.device)

    def sample(self, size: int, wanted: Callable[[Tensor], Tensor] | None = None) -> Drawn:
        """The same for any batch size and number of ranks. `wanted` gives a mask for the rows' places."""

        def own() -> tuple[Sample, int, set[int], set[tuple[torch.Size, torch.Size]]]:
            sample, count, shapes = Sample(size), 0, set()
            labels: set[int] = set()
            for x, y, place in map(_columns, self):
                keys = sample_keys(place, 1, wanted and wanted(place))
                sample.add(keys, x.reshape(len(x), -1), y.reshape(len(y), -1))
                count += len(x)
                labels.update(() if y.is_floating_point() else y.long().unique().tolist())
                shapes.add((x.shape[1:], y.shape[1:]))
            return sample, count, labels, shapes

        samples, counts, labels, shapes = zip(*self.ranks.gather(own), strict=True)
        if not (columns := Sample.merged(list(samples))):
            raise GAPAError(f"The {self.name} loader yields no rows with a target. Give it data.")
        (x, y), (x_shape, y_shape) = columns, min(set().union(*shapes))
        classes = torch.tensor(sorted(set().union(*labels)))
        return Drawn(x.view(-1, *x_shape), y.view(-1, *y_shape), sum(counts), classes)


def _columns(rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    (x,) = rows.inputs.tensors()
    return x, rows.target, rows.place


def _grouped(batches: Iterable[Rows]) -> Iterator[list[Rows]]:
    group, rows = [], 0
    for batch in batches:
        group.append(batch)
        if (rows := rows + len(batch.target)) >= BATCH:
            yield group
            group, rows = [], 0
    if group:
        yield group
