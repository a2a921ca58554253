"""What is noted of every labelled example, however many there are: its hash, and the targets' extent."""

import torch
from torch import Tensor

from gapa_lightning.core.bounds import extent_of
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.overlap import KEPT_HASHES, row_hashes, smallest
from gapa_lightning.methods.method import labelled_rows

# An example is known by its marks and this many targets. Stored hashes depend on the number.
HASHED_VALUES = 6
# Small batches are reduced together, which spares most of the calls.
PENDING_VALUES = 2**18


class Tally:
    """One rank's. Training and validation rows are hashed alike, so that shared ones are found."""

    def __init__(self, layout: OutputLayout) -> None:
        self.layout = layout
        self.hashes: list[Tensor] = []
        self.extents: list[Tensor] = []
        self._marks: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._pending = 0

    def add(
        self, target: Tensor, marks: Tensor, unpadded: Tensor | None = None, kept: Tensor | None = None
    ) -> None:
        """`marks` and `unpadded` are as in `Measured`. Only the examples that are `kept` are hashed."""
        layout = self.layout
        if unpadded is not None:
            marks = marks.where(unpadded[..., None], 0)
        marks = marks.flatten(1, -2).sum(1) if marks.ndim > 2 else marks
        if not layout.task.has_classes:
            target = layout.arrange(target)
            if layout.positional:
                self._targets.append(target[labelled_rows(layout, target, unpadded)])
            else:
                marks = torch.cat([marks, target[:, 0, :HASHED_VALUES].to(marks)], 1)
                self._targets.append(target[:, 0].clone())
            self._pending += target.numel()
        self._marks.append(marks.clone() if kept is None else marks[kept])
        self._pending += marks.numel()
        if self._pending > PENDING_VALUES:
            self.reduced()

    def reduced(self) -> "Tally":
        """With nothing pending, and so nothing on a device."""
        if self._marks:
            self.hashes.append(row_hashes(torch.cat(self._marks)))
        if sum(map(len, self.hashes)) > 2 * KEPT_HASHES:
            self.hashes = [smallest(self.hashes)]
        if self._targets:
            self.extents = [extent_of(torch.cat(self._targets), *self.extents)]
        self._marks, self._targets, self._pending = [], [], 0
        return self

    @staticmethod
    def merged(shares: list["Tally"]) -> tuple[Tensor, Tensor | None]:
        """The smallest hashes and the extent over all ranks."""
        hashes = [part for share in shares for part in share.reduced().hashes]
        extents = [extent for share in shares for extent in share.extents]
        return smallest(hashes), extent_of(*extents) if extents else None
