"""The pass over the validation data, which collects what a calibration is fitted on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gapa_lightning.calibration.bounds import extent_of
from gapa_lightning.calibration.inspection import MIN_VALIDATION_ROWS, check_finite, check_rows
from gapa_lightning.calibration.overlap import KEPT_HASHES, row_hashes, smallest
from gapa_lightning.calibration.rows import ValidationRows
from gapa_lightning.errors import GAPAError
from gapa_lightning.gapa.plan import Plan, Trace, precise, trace
from gapa_lightning.gapa.posterior import Posterior
from gapa_lightning.loading.reader import Batch, Reader
from gapa_lightning.loading.sampling import Sample, sample_keys
from gapa_lightning.tracing.borrowing import borrowed
from gapa_lightning.tracing.call import BoundCall

# Bounds on the samples, in rows and in values, which keep memory independent of the size of the data.
VALIDATION_ROWS, VALIDATION_VALUES = 2**17, 2**22
WHOLE_EXAMPLES, WHOLE_VALUES = 2**13, 2**20
# Up to this many positions are steps, with noise of their own.
MOST_STEPS = 4096
# A row is known by this many neurons of the last site, and by as many targets.
HASHED_VALUES = 6
PENDING_VALUES = 2**18


@dataclass
class Tally:
    """Of all labelled examples: their hashes, and the extent of a regression's targets."""

    hashes: list[Tensor] = field(default_factory=list)
    extents: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Small batches are reduced together, which spares most of the calls.
        self._marks: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._pending = 0

    def add(self, seen: Trace, plan: Plan, target: Tensor, kept: Tensor | None) -> None:
        """Activations identify a row whatever its padding, and whatever form the model's inputs have."""
        site, layout = plan.sites[-1], plan.layout
        pre = seen.pre(site)
        marks, unpadded = pre[..., :: -(-site.neurons // HASHED_VALUES)], seen.unpadded(site)
        if unpadded is not None:
            marks = marks.where(unpadded[..., None], 0)
        marks = marks.flatten(1, -2).sum(1) if marks.ndim > 2 else marks
        if not layout.task.has_classes:
            target = layout.arrange(target)
            if not layout.positional:
                marks = torch.cat([marks, target[:, 0, :HASHED_VALUES].to(marks)], 1)
            self._targets.append(
                target[seen.labelled(plan, target)] if layout.positional else target[:, 0].clone()
            )
            self._pending += target.numel()
        self._marks.append(marks.clone() if kept is None else marks[kept])
        self._pending += marks.numel()
        if self._pending > PENDING_VALUES:
            self.reduced()

    def reduced(self) -> "Tally":
        if self._marks:
            self.hashes.append(row_hashes(torch.cat(self._marks)))
        if sum(map(len, self.hashes)) > 2 * KEPT_HASHES:
            self.hashes = [smallest(self.hashes)]
        if self._targets:
            self.extents = [extent_of(torch.cat(self._targets), *self.extents)]
        self.__post_init__()
        return self

    @staticmethod
    def merged(shares: list["Tally"]) -> tuple[Tensor, Tensor | None]:
        extents = [extent for share in shares for extent in share.extents]
        return smallest([part for share in shares for part in share.hashes]), extent_of(
            *extents
        ) if extents else None


@dataclass(frozen=True)
class Validation:
    """A bounded sample of all ranks' labelled outputs, and the tally of them all.

    Attributes:
        examples: As `fit_calibration` takes them.
    """

    rows: ValidationRows
    examples: ValidationRows | None
    hashes: Tensor
    extent: Tensor | None


def read_validation(
    network: BoundCall, val: Reader, posterior: Posterior, batches: Iterator[Batch], steps: bool | None = None
) -> Validation:
    """`steps` says whether positions are steps. By default they are if every example has the same ones."""
    plan, layout = posterior.plan, posterior.plan.layout
    along = layout.positional and not layout.task.has_classes

    def collect() -> tuple[Sample, dict[tuple[int, ...], Sample], bool, Tally]:
        sample = Sample(max(2048, min(VALIDATION_ROWS, VALIDATION_VALUES // layout.channels)))
        wholes: dict[tuple[int, ...], Sample] = {}
        padded, tally = False, Tally()
        with borrowed(network.model) as names:
            for batch in batches:
                seen = trace(network, names, plan, batch.inputs)
                target = checked_targets(seen, plan, batch, val)
                raw, distance, features = posterior.measure(seen)
                outputs = precise(seen.output.detach()), target, raw
                own = [batch.rows.to(raw.device)[:, None]]
                if distance is not None and features is not None:
                    own += [distance[:, None], features[:, : 0 if layout.task.has_classes else None]]
                columns = [layout.arrange(part) for part in outputs]
                labelled, positions = seen.labelled(plan, columns[1]), columns[0].shape[1]
                tally.add(seen, plan, target, labelled.any(1))
                columns.append(torch.arange(positions, device=raw.device)[:, None].expand(len(raw), -1, -1))
                columns += [part[:, None].expand(-1, positions, -1) for part in own]
                sample.add(sample_keys(batch.rows, positions, labelled), *columns)
                if along:
                    padded |= seen.unpadded(plan.sites[-1]) is not None
                    size = max(32, min(WHOLE_EXAMPLES, WHOLE_VALUES // raw[0].numel()))
                    whole = wholes.setdefault(tuple(raw.shape[1:]), Sample(size))
                    target = target.double().where(labelled[:, layout.positions(raw)], math.nan)
                    if len(wholes) == 1:
                        flat = [part.flatten(1) for part in (outputs[0], target, raw)]
                        whole.add(sample_keys(batch.rows, 1, labelled.any(1)), *flat, *own)
        return sample, wholes, padded, tally.reduced()

    samples, wholes, padded, tallies = zip(*val.ranks.gather(collect), strict=True)
    merged = Sample.merged(list(samples))
    check_rows(len(merged[0]) if merged else 0, MIN_VALIDATION_ROWS, val)
    output, target, raw, position, place, *joint = merged
    if not all(part.isfinite().all() for part in (raw, *joint)):
        raise GAPAError(
            "The model's gradients or activations hold NaN or infinity on the validation data. Look for a "
            "square root or a division at zero in forward, or choose later layers with layers=."
        )
    examples, shapes = None, {shape for share in wholes for shape in share}
    if len(shapes) == 1:
        parts = Sample.merged([whole for share in wholes for whole in share.values()])
        examples = _rows(*(part.view(-1, *min(shapes)) for part in parts[:3]), *parts[3:])
    if steps is None:
        steps = examples is not None and not any(padded) and 0 < int(position.max()) < MOST_STEPS
    rows = replace(_rows(output, target, raw, place, *joint), position=position if steps else None)
    return Validation(rows, examples, *Tally.merged(list(tallies)))


def _rows(*columns: Tensor) -> ValidationRows:
    output, target, raw, place, *joint = columns
    return ValidationRows(output, target, raw, place[:, 0], *joint)


def checked_targets(seen: Trace, plan: Plan, batch: Batch, reader: Reader) -> Tensor:
    """The batch's targets with the axes of the output, once both are known to be finite."""
    check_finite(seen.output, plan.layout, batch, reader)
    if reader.name == "training" and plan.layout.task.has_classes:
        # Training labels go unused here, and may be soft, as with mixup.
        return batch.target
    return plan.layout.targets(batch.target, seen.output)
