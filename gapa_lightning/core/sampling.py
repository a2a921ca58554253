"""A bounded sample of streamed rows that is the same for any batch size and number of ranks."""

import torch
from torch import Tensor

POSITION_BITS = 26
LAST_KEY = 2**63 - 1


def scramble(places: Tensor) -> Tensor:
    """A one-to-one map of int64 values in which neighbours land far apart (SplitMix64's finaliser).

    It stands in for random numbers, so that no result rests on a draw.
    """
    x = places + 0x1E3779B97F4A7C15
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ _shifted(x, shift)) * (multiplier - 2**64)
    return x ^ _shifted(x, 31)


def uniform(numbers: Tensor) -> Tensor:
    """What stands in for a uniform draw between 0 and 1, for each int64."""
    return (_shifted(scramble(numbers), 12).double() + 0.5) / 2**52


def hash_rows(integers: Tensor) -> Tensor:
    """`(rows,)` for `(rows, width)`."""
    weights = scramble(torch.arange(integers.shape[1], device=integers.device)) | 1
    return scramble((integers * weights).sum(1))


def _shifted(x: Tensor, bits: int) -> Tensor:
    # torch's right shift copies the sign bit.
    return (x >> bits) & (2 ** (64 - bits) - 1)


def sample_keys(rows: Tensor, positions: int, kept: Tensor | None = None) -> Tensor:
    """A key for each `(row, position)`, flattened. Those outside the mask `kept` are never sampled."""
    keys = scramble((rows[:, None] << POSITION_BITS) + torch.arange(positions)).flatten()
    return keys if kept is None else keys.masked_fill(~kept.flatten().cpu(), LAST_KEY)


class Sample:
    """The `size` entries with the smallest keys, held on the CPU."""

    def __init__(self, size: int) -> None:
        self.size, self.bound, self.count = size, LAST_KEY, 0
        self.parts: list[list[Tensor]] = []

    def add(self, keys: Tensor, *columns: Tensor) -> None:
        """Each column has shape `(batch, *positions, width)`, with one key for each of its vectors."""
        chosen = (keys < self.bound).nonzero()[:, 0]
        if len(chosen) == 0:
            return
        if len(chosen) > self.size:
            chosen = chosen[keys[chosen].topk(self.size, largest=False).indices]
        index = chosen.to(columns[0].device)
        picked = [column.flatten(0, -2).index_select(0, index).cpu() for column in columns]
        self.parts.append([keys[chosen], *picked])
        self.count += len(chosen)
        if self.count >= 2 * self.size:
            self._trim()

    def _trim(self) -> None:
        columns = [torch.cat(column) for column in zip(*self.parts, strict=True)]
        order = columns[0].argsort()[: self.size]
        self.parts, self.count = [[column[order] for column in columns]], len(order)
        if self.count == self.size:
            self.bound = int(self.parts[0][0][-1])

    @staticmethod
    def merged(samples: list["Sample"]) -> list[Tensor]:
        """The columns of the sample over all ranks, ordered by key. Empty if nothing was added."""
        whole = Sample(samples[0].size)
        whole.parts = [part for sample in samples for part in sample.parts]
        if not whole.parts:
            return []
        whole._trim()
        return whole.parts[0][1:]


class NamedSample(Sample):
    """One whose columns have names."""

    names: list[str]

    def add_named(self, keys: Tensor, columns: dict[str, Tensor]) -> None:
        self.names = list(columns)
        self.add(keys, *columns.values())

    @staticmethod
    def columns(samples: list["NamedSample"]) -> dict[str, Tensor]:
        merged = Sample.merged([*samples]) if samples else []
        return dict(zip(samples[0].names, merged, strict=True)) if merged else {}
