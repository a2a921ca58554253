"""The pass over the validation data, which collects what a calibration is fitted on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gapa_lightning.core.binning import MANY_CLASSES, binned
from gapa_lightning.core.bounds import extent_of
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.overlap import KEPT_HASHES, row_hashes, smallest
from gapa_lightning.core.rows import Rows
from gapa_lightning.core.sampling import NamedSample, sample_keys
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.gapa.plan import Plan, Trace, precise, trace
from gapa_lightning.methods.gapa.posterior import Posterior
from gapa_lightning.observe.inspection import MIN_VALIDATION_ROWS, check_finite, check_rows
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.call import BoundCall

# Bounds on the samples, in rows and in values, which keep memory independent of the size of the data.
VALIDATION_ROWS, VALIDATION_VALUES = 2**17, 2**22
WHOLE_EXAMPLES, WHOLE_VALUES = 2**13, 2**22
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
    network: BoundCall,
    val: Reader,
    posterior: Posterior,
    batches: Iterator[Rows],
    *,
    steps: bool | None = None,
    offsets: bool = False,
) -> Validation:
    """Trace the batches, and gather what the ranks found.

    Args:
        steps: Whether positions are steps. By default they are if every example has the same ones.
        offsets: Whether classes get offsets, for which their logits cannot be binned.
    """
    layout = posterior.plan.layout

    def collect() -> _Collected:
        collected = _Collected(layout.task.exclusive and layout.channels > MANY_CLASSES and not offsets)
        with borrowed(network.model) as names:
            for batch in batches:
                seen = trace(network, names, posterior.plan, batch.inputs)
                collected.add(posterior, seen, checked_targets(seen, posterior.plan, batch, val), batch.place)
        collected.tally.reduced()
        return collected

    shares = val.ranks.gather(collect)
    columns = NamedSample.columns([share.rows for share in shares if share.rows is not None])
    check_rows(len(columns.get("raw", ())), MIN_VALIDATION_ROWS, val)
    if not all(columns[name].isfinite().all() for name in ("raw", "distance") if name in columns):
        raise GAPAError(
            "The model's gradients or activations hold NaN or infinity on the validation data. Look for a "
            "square root or a division at zero in forward, or choose later layers with layers=."
        )
    examples, shapes = None, {shape for share in shares for shape in share.shapes}
    if len(shapes) == 1:
        whole = NamedSample.columns([share.examples for share in shares if share.examples is not None])
        shaped = {name: whole[name].view(-1, *min(shapes)) for name in ("output", "target", "raw")}
        examples = ValidationRows(**whole | shaped | {"place": whole["place"][:, 0]})
    if steps is None:
        steps = examples is not None and not any(share.padded for share in shares)
        steps = steps and 0 < int(columns["position"].max()) < MOST_STEPS
    rows = ValidationRows(**columns | {"place": columns["place"][:, 0]})
    rows = rows if steps else replace(rows, position=None)
    return Validation(rows, examples, *Tally.merged([share.tally for share in shares]))


class _Collected:
    """One rank's sample of rows and, for a regression along positions, of whole examples."""

    def __init__(self, binning: bool) -> None:
        self.binning, self.tally, self.padded = binning, Tally(), False
        self.shapes: set[tuple[int, ...]] = set()
        self.rows: NamedSample | None = None
        self.examples: NamedSample | None = None

    def add(self, posterior: Posterior, seen: Trace, target: Tensor, numbers: Tensor) -> None:
        plan, layout, measured = posterior.plan, posterior.plan.layout, posterior.measure(seen)
        outputs = {"output": precise(seen.output.detach()), "target": target, "raw": measured.raw}
        columns = {name: layout.arrange(part) for name, part in outputs.items()}
        labelled, device = seen.labelled(plan, columns["target"]), measured.raw.device
        self.tally.add(seen, plan, target, labelled.any(1))
        # `(batch, positions or 1, width)`.
        own = {"place": numbers.to(device)[:, None, None]}
        if measured.distance is not None and measured.features is not None:
            own["distance"] = measured.distance.view(len(labelled), -1, 1)
            if not layout.task.has_classes:
                own["features"] = measured.features.reshape(*own["distance"].shape[:2], -1)
        columns |= own | {"position": torch.arange(labelled.shape[1], device=device)[:, None]}
        if measured.unpadded is not None:
            columns["example_distance"] = measured.unpadded.nanmean(1)[:, None, None]
        if self.binning:
            logits, classes = columns["output"], columns["target"]
            means, counts = (
                part.view(*labelled.shape, -1)
                for part in binned(logits.flatten(0, 1), classes.flatten(0, 1).clamp_min(0))
            )
            columns |= {
                "output": means,
                "log_counts": counts,
                "classes": classes,
                "target": classes.clamp_max(0),
            }
            columns["raw"] = columns["raw"].mean(-1, keepdim=True)
        self.rows = self.rows or NamedSample(
            max(
                2048,
                min(VALIDATION_ROWS, VALIDATION_VALUES // (columns["output"].shape[-1] * (1 + self.binning))),
            )
        )
        expanded = {name: part.expand(*labelled.shape, -1) for name, part in columns.items()}
        self.rows.add_named(sample_keys(numbers, labelled.shape[1], labelled), expanded)
        if layout.positional and not layout.task.has_classes:
            self.padded |= seen.unpadded(plan.sites[-1]) is not None
            self.shapes.add(tuple(target.shape[1:]))
            size = WHOLE_VALUES // (target[0].numel() + sum(part[0].numel() for part in own.values()) // 3)
            self.examples = self.examples or NamedSample(max(32, min(WHOLE_EXAMPLES, size)))
            if len(self.shapes) == 1:
                outputs["target"] = target.double().where(labelled[:, layout.positions(target)], math.nan)
                flat = {name: part.flatten(1) for name, part in (outputs | own).items()}
                self.examples.add_named(sample_keys(numbers, 1, labelled.any(1)), flat)


def checked_targets(seen: Trace, plan: Plan, batch: Rows, reader: Reader) -> Tensor:
    """The batch's targets with the axes of the output, once both are known to be finite."""
    check_finite(seen.output, plan.layout, batch, reader)
    if reader.name == "training" and plan.layout.task.has_classes:
        # Training labels go unused here, and may be soft, as with mixup.
        return batch.target
    return plan.layout.targets(batch.target, seen.output)
