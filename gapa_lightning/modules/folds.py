"""Which training rows each member of the table network leaves out, so that they can score it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gapa_lightning.core.sampling import Sample, hash_rows, scramble
from gapa_lightning.modules.scaling import are_images, flat_pair
from gapa_lightning.modules.table_data import table_rows
from gapa_lightning.modules.table_network import MEMBERS

if TYPE_CHECKING:
    from gapa_lightning.datamodules.tables.datasets import TableRows

# Quantiles come from a sample of the rows, which is smaller where they are wide.
SAMPLED_ROWS, SAMPLED_VALUES = 10_000, 10_000_000
# No member leaves out a row with so many copies: it could lose a whole category or class with them.
MANY_COPIES = 5


def row_hashes(x: Tensor, y: Tensor) -> Tensor:
    """`(batch,)`. A shuffled batch does not say which rows it holds, so they are known by their values."""
    return hash_rows(torch.cat([x.float(), y.float()], 1).view(torch.int32))


@dataclass(frozen=True)
class Folds:
    """A row's fold follows from its hash, unless it is among the sorted `hashes`, which have `folds`.

    A `common` row is scored although it was trained on, since new data will hold copies of it too.
    """

    common: Tensor
    hashes: Tensor | None = None
    folds: Tensor | None = None

    @classmethod
    def by_entity(cls, rows: "TableRows", entities: Tensor, cast: Callable[[Any], Any]) -> "Folds":
        """A member leaves out whole entities, or it would be scored on those that it knows by heart."""
        batches = (rows.__getitems__(part.tolist()) for part in torch.arange(len(rows)).split(SAMPLED_ROWS))
        hashes, order = torch.cat([row_hashes(*cast(batch)) for batch in batches]).sort(stable=True)
        distinct = torch.stack([hashes, entities[order]]).unique(dim=1)[0]
        return cls(_common(distinct), hashes, entities[order] % MEMBERS)

    def of(self, x: Tensor, y: Tensor) -> Tensor:
        """`(batch,)`."""
        return self._of(row_hashes(x, y))

    def masks(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each member trains on each row, and whether it is scored on it: `(batch, members)` each."""
        hashes = row_hashes(x, y)
        scored = self._of(hashes)[:, None] == torch.arange(MEMBERS, device=x.device)
        return ~scored | torch.isin(hashes, self.common.to(x.device))[:, None], scored

    def _of(self, hashes: Tensor) -> Tensor:
        if self.hashes is None or self.folds is None:
            return hashes % MEMBERS
        own = hashes.cpu()
        places = torch.searchsorted(self.hashes, own).clamp_max(len(self.hashes) - 1)
        return self.folds[places].where(self.hashes[places] == own, own % MEMBERS).to(hashes.device)


def _common(hashes: Tensor) -> Tensor:
    distinct, counts = hashes.unique(return_counts=True)
    return distinct[counts >= MANY_COPIES]


class TrainingRows:
    """What the table network needs from a pass over the training batches. `images=False` skips images."""

    def __init__(self, images: bool = True) -> None:
        self._images = images
        self._sample, self.count = Sample(SAMPLED_ROWS), 0
        self._hashes = [torch.empty(0, dtype=torch.long)]

    def recording(self, batches: Iterable[Any], cast: Callable[[Any], Any]) -> Iterator[Any]:
        """The same batches. `cast` gives them the precision that they will have in training."""
        for batch in batches:
            x, y = (part.cpu() for part in flat_pair(batch))
            if self._images or not are_images(batch[0]):
                self._sample.size = min(SAMPLED_ROWS, SAMPLED_VALUES // x.shape[1] + 1)
                self._sample.add(scramble(self.count + torch.arange(len(x))), x.float())
                self._hashes.append(row_hashes(*cast((x, y))))
                self.count += len(x)
            yield batch

    def sample(self) -> Tensor:
        """Inputs, `(rows, inputs)`."""
        return Sample.merged([self._sample])[0]

    def folds(self, loader: Any, cast: Callable[[Any], Any]) -> Folds:
        table = table_rows([loader])
        # An entity that is an input has to be learnt by every member.
        if self.count and table is not None and table.entities is not None and not table.entity_inputs:
            return Folds.by_entity(table, torch.from_numpy(table.entities), cast)
        return Folds(_common(torch.cat(self._hashes)))
