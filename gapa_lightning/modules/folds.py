"""Which training rows each member of the table network leaves out, so that they can score it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.core.sampling import Sample, hash_rows, scramble
from gapa_lightning.modules.scaling import are_images, flat_pair
from gapa_lightning.modules.table_network import MEMBERS

# Quantiles come from a sample of the rows, which is smaller where they are wide.
SAMPLED_ROWS, SAMPLED_VALUES = 10_000, 10_000_000
# No member leaves out a row with so many copies: it could lose a whole category or class with them.
MANY_COPIES = 5


def row_hashes(x: Tensor, y: Tensor) -> Tensor:
    """`(batch,)`. A shuffled batch does not say which rows it holds, so they are known by their values."""
    return hash_rows(torch.cat([x.float(), y.float()], 1).view(torch.int32))


def fold_masks(x: Tensor, y: Tensor, common: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each member trains on each row, and whether it is scored on it. Both are `(batch, members)`.

    A `common` row is scored although it was trained on, since new data will hold copies of it too.
    """
    hashes = row_hashes(x, y)
    scored = (hashes % MEMBERS)[:, None] == torch.arange(MEMBERS, device=x.device)
    return ~scored | torch.isin(hashes, common.to(x.device))[:, None], scored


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

    def common(self) -> Tensor:
        """The hashes of the rows that have many copies."""
        hashes, counts = torch.cat(self._hashes).unique(return_counts=True)
        return hashes[counts >= MANY_COPIES]
