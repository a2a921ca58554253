"""What is noted of every labelled example, however many there are: its hash, and the targets' extent."""

import math

import torch
from torch import Tensor

from gapa_lightning.core.bounds import extent_of
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.missing import may_be_missing
from gapa_lightning.core.overlap import KEPT_HASHES, row_hashes, smallest
from gapa_lightning.methods.method import labelled_rows

# An example is known by its marks and this many targets. Stored hashes depend on the number.
HASHED_VALUES = 6
# Small batches are reduced together, which spares most of the calls.
PENDING_VALUES = 2**18


def identifying(layout: OutputLayout, target: Tensor, marks: Tensor, unpadded: Tensor | None) -> Tensor:
    """What is hashed of each example, `(batch, width)`. `marks` and `unpadded` are as in `Measured`."""
    if unpadded is not None:
        marks = marks.where(unpadded[..., None], 0)
    marks = marks.flatten(1, -2).sum(1) if marks.ndim > 2 else marks
    if layout.task.has_classes or layout.positional:
        return marks
    return torch.cat([marks, layout.arrange(target)[:, 0, :HASHED_VALUES].to(marks)], 1)


class Tally:
    """One rank's. The extent leaves out what may be a marker, given the option `missing`."""

    def __init__(self, layout: OutputLayout, missing: list[float] | None = None) -> None:
        self.layout, self.missing = layout, missing
        self.hashes: list[Tensor] = []
        self.extents: list[Tensor] = []
        self._marks: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._pending = 0

    def add(
        self, target: Tensor, marks: Tensor, unpadded: Tensor | None = None, kept: Tensor | None = None
    ) -> None:
        """Only the examples that are `kept` are hashed."""
        marks = identifying(self.layout, target, marks, unpadded)
        self.add_targets(target, unpadded)
        self._marks.append(marks.clone() if kept is None else marks[kept])
        self._pending += marks.numel()
        if self._pending > PENDING_VALUES:
            self.reduced()

    def add_targets(self, target: Tensor, unpadded: Tensor | None) -> None:
        layout = self.layout
        if layout.task.has_classes:
            return
        target = layout.arrange(target)
        known = target[labelled_rows(layout, target, unpadded)] if layout.positional else target[:, 0].clone()
        self._targets.append(known)
        self._pending += target.numel()
        if self._pending > PENDING_VALUES:
            self.reduced()

    def reduced(self) -> "Tally":
        """With nothing pending, and so nothing on a device."""
        if self._marks:
            self.hashes.append(row_hashes(torch.cat(self._marks)))
        if sum(map(len, self.hashes)) > 2 * KEPT_HASHES:
            self.hashes = [smallest(self.hashes)]
        if self._targets:
            targets = torch.cat(self._targets).cpu().double()
            targets = targets.masked_fill(may_be_missing(targets, self.missing), math.nan)
            self.extents = [extent_of(targets, *self.extents)]
        self._marks, self._targets, self._pending = [], [], 0
        return self

    @staticmethod
    def merged(shares: list["Tally"]) -> tuple[Tensor, Tensor | None]:
        """The smallest hashes and the extent over all ranks."""
        hashes = [part for share in shares for part in share.reduced().hashes]
        extents = [extent for share in shares for extent in share.extents]
        return smallest([torch.zeros(0, dtype=torch.long, device="cpu"), *hashes]), extent_of(
            *extents
        ) if extents else None
