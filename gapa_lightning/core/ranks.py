"""Sharing results, and failures, between the processes of a distributed run."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gapa_lightning.errors import GAPAError

T = TypeVar("T")


def digest(tensors: Iterable[Tensor]) -> str:
    """A hash of the values, by which ranks compare their data."""
    parts = (
        tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
        for tensor in tensors
    )
    return " ".join(hashlib.sha256(part.data).hexdigest() for part in parts)


@dataclass(frozen=True)
class Ranks:
    """This process's place in the default process group. `Ranks()` works alone, even inside a group."""

    rank: int = 0
    size: int = 1

    def gather(self, compute: Callable[[], T]) -> list[T]:
        """Every rank's result. If one rank fails they all raise, so that none is left waiting."""
        if self.size == 1:
            return [compute()]
        outcomes: list[Any] = [None] * self.size
        try:
            result = compute()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, f"{type(error).__name__}: {error}"))
            raise
        dist.all_gather_object(outcomes, (result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise GAPAError(f"Rank {rank} failed with {failure}")
        return [result for result, _ in outcomes]

    def from_first(self, compute: Callable[[], T]) -> T:
        """Run `compute` on rank 0 alone and give its result to all."""
        box: list[Any] = [None]
        self.gather(lambda: box.__setitem__(0, compute()) if self.rank == 0 else None)
        if self.size > 1:
            # A gather would set aside room for the result once for each rank, on every GPU.
            dist.broadcast_object_list(box, 0)
        return box[0]
