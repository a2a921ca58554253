"""The pass over the validation data, which collects what a calibration is fitted on."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.core.binning import MANY_CLASSES, binned
from gapa_lightning.core.bounds import extent_of
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.missing import Missing, find_missing
from gapa_lightning.core.overlap import JUDGED_ROWS, chance_of_a_match, judged_values, new_places, row_hashes
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.resampling import copies_for_each_weight, resampled
from gapa_lightning.core.rows import Rows
from gapa_lightning.core.sampling import NamedSample, Sample, sample_keys
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.method import Measured, Method, labelled_rows
from gapa_lightning.methods.tally import Tally, identifying
from gapa_lightning.observe.inspection import MIN_VALIDATION_ROWS, check_rows, checked_targets

# Bounds on the samples, in rows and in values, which keep memory independent of the size of the data.
VALIDATION_ROWS, VALIDATION_VALUES = 2**17, 2**22
WHOLE_EXAMPLES, WHOLE_VALUES = 2**13, 2**22
FACTORED_ROWS = 2**13
# Up to this many positions are steps, with noise of their own.
MOST_STEPS = 4096
# Any other field that both records have holds a number for each example, and is carried over as it is.
CARRIED = sorted({f.name for f in fields(Rows)} & {f.name for f in fields(ValidationRows)} - {"target"})


@dataclass(frozen=True)
class Validation:
    """A bounded sample of all ranks' labelled outputs, and the extent of all their targets.

    Attributes:
        examples: As `fit_calibration` takes them.
        missing: The targets that a regression takes for no label.
        notes: What was left out, in words.
        factors: The places `(rows, 1)` and the factors of a smaller sample, where the method gives any.
    """

    rows: ValidationRows
    examples: ValidationRows | None
    extent: Tensor | None
    missing: Missing | None = None
    notes: list[str] = field(default_factory=list)
    factors: list[Tensor] = field(default_factory=list)

    @property
    def factored(self) -> ValidationRows | None:
        """The rows of that sample."""
        if not self.factors:
            return None
        places, order = self.factors[0][:, 0].sort()
        rows = self.rows[torch.isin(self.rows.place, places)]
        return replace(rows, factors=self.factors[1][order[torch.searchsorted(places, rows.place)]])


def read_validation(
    method: Method,
    batches: Iterable[Rows],
    ranks: Ranks,
    request: Request,
    *,
    steps: bool | None = None,
    least: int = MIN_VALIDATION_ROWS,
) -> Validation:
    """Measure this rank's batches, and gather what the ranks found, without markers or training rows.

    Args:
        steps: Whether positions are steps. By default they are if every example has the same ones.
        least: How many rows must remain.
    """
    layout = method.layout
    # The scores of a method that regresses on one-hot targets are no logits, so bins would not fit them.
    binning = layout.task.exclusive and layout.channels > MANY_CLASSES and method.own_noise is None

    def collect() -> _Collected:
        collected = _Collected(layout, binning and not request.class_offsets, request.missing)
        with method.running():
            for batch in batches:
                collected.add(batch, method.measure(batch.inputs))
        collected.tally.reduced()
        return collected

    shares = ranks.gather(collect)
    columns = NamedSample.columns([share.rows for share in shares if share.rows is not None])
    check_rows(len(columns.get("raw", ())), least, "validation")
    if not all(columns[name].isfinite().all() for name in ("raw", "distance", "leverage") if name in columns):
        raise GAPAError(
            "The model's gradients or activations hold NaN or infinity on the validation data. Look for a "
            "square root or a division at zero in forward, or choose later layers with layers=."
        )
    examples, shapes = None, {shape for share in shares for shape in share.shapes}
    if len(shapes) == 1:
        whole = NamedSample.columns([share.examples for share in shares if share.examples is not None])
        shaped = {name: whole[name].view(-1, *min(shapes)) for name in ("output", "target", "raw")}
        examples = _as_rows(whole | shaped)
    if steps is None:
        steps = examples is not None and not any(share.padded for share in shares)
        steps = steps and 0 < int(columns["position"].max()) < MOST_STEPS
    rows = replace(_as_rows(columns), own_noise=method.own_noise)
    rows = rows if steps else replace(rows, position=None)
    found = Validation(rows, examples, Tally.merged([share.tally for share in shares])[1])
    if not layout.task.has_classes:
        found = _without_markers(found, method, request)
        check_rows(len(found.rows.place), least, "validation")
    found = replace(found, factors=Sample.merged([share.factors for share in shares]))
    if method.hashes is not None:
        match = chance_of_a_match(*Sample.merged([share.values for share in shares]))
        found = _only(found, new_places(layout.task, found.rows, method.hashes.cpu(), match, least))
    return _by_weight(found, least)


def _by_weight(found: Validation, least: int) -> Validation:
    if (copies := copies_for_each_weight(found.rows)) is None:
        return found
    rows, examples = resampled(found.rows, copies), found.examples and resampled(found.examples, copies)
    if (count := len(rows.place.unique())) < least:
        raise GAPAError(
            f"Nearly all of the rows' weight lies on {count} of them. Add rows, or pass row_weights=False."
        )
    note = "the error bars hold for the rows as they are weighted, unless row_weights=False."
    return replace(found, rows=rows, examples=examples, notes=[*found.notes, note])


def _without_markers(found: Validation, method: Method, request: Request) -> Validation:
    earlier, examples = None if request.earlier is None else request.earlier.missing, found.examples
    ends = None if earlier is None else torch.stack([earlier.low.flatten(), earlier.high.flatten()])
    known = None if ends is None else extent_of(ends)
    missing, notes = find_missing(found.rows.target, request.missing, "validation", known)
    rows = replace(found.rows, target=missing.blanked(found.rows.target))
    missing = missing.reshaped(method.layout.channel_shape)
    examples = examples and replace(examples, target=missing.blanked(examples.target))
    return Validation(rows[~rows.target.isnan().all(1)], examples, found.extent, missing, notes)


def _only(found: Validation, places: Tensor | None) -> Validation:
    if places is None:
        return found
    rows, examples = found.rows, found.examples
    note = (
        "some validation rows are also training rows, and have smaller errors. The error bars come from "
        f"{len(places)} new rows out of {len(rows.place.unique())}."
    )
    examples = examples and examples[torch.isin(examples.place, places)]
    return replace(
        found, rows=rows[torch.isin(rows.place, places)], examples=examples, notes=[*found.notes, note]
    )


def _as_rows(columns: dict[str, Any]) -> ValidationRows:
    return ValidationRows(**columns | {name: columns[name][:, 0] for name in CARRIED if name in columns})


class _Collected:
    """One rank's sample of rows and, for a regression along positions, of whole examples."""

    def __init__(self, layout: OutputLayout, binning: bool, missing: list[float] | None) -> None:
        self.layout, self.binning, self.tally, self.padded = layout, binning, Tally(layout, missing), False
        self.values, self.factors = Sample(JUDGED_ROWS), Sample(FACTORED_ROWS)
        self.shapes: set[tuple[int, ...]] = set()
        self.rows: NamedSample | None = None
        self.examples: NamedSample | None = None

    def add(self, batch: Rows, measured: Measured) -> None:
        layout, output = self.layout, measured.output.detach()
        target = checked_targets(output, layout, batch, "validation")
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        entries = {"output": output, "target": target, "raw": measured.measurement.raw}
        labelled = labelled_rows(layout, layout.arrange(target), measured.unpadded)
        self.tally.add_targets(target, measured.unpadded)
        context = self._context(batch, measured)
        columns = {name: layout.arrange(part) for name, part in entries.items()} | context
        hashes = row_hashes(identifying(layout, target, measured.marks, measured.unpadded))
        self.values.add(sample_keys(batch.place, 1, labelled.any(1)), judged_values(batch), hashes[:, None])
        columns["hashes"] = hashes.to(output.device)[:, None, None]
        if (factors := measured.measurement.factors) is not None:
            columns["leverage"] = factors.square().sum(1)[:, None, None]
            self.factors.add(
                sample_keys(batch.place, 1, labelled), batch.place.to(factors.device)[:, None], factors
            )
        if measured.measurement.unpadded is not None:
            columns["example_distance"] = measured.measurement.unpadded.nanmean(1)[:, None, None]
        self._add_rows(_binned(columns) if self.binning else columns, labelled, batch.place)
        if layout.positional and not layout.task.has_classes:
            self.padded |= measured.unpadded is not None
            entries["target"] = target.double().where(labelled[:, layout.positions(target)], math.nan)
            self._add_examples(entries, context, labelled.any(1), batch.place)

    def _context(self, batch: Rows, measured: Measured) -> dict[str, Tensor]:
        """What all channels of a row share, each `(batch, positions or 1, width)`."""
        measurement, device = measured.measurement, measured.output.device
        carried = {name: getattr(batch, name) for name in CARRIED}
        if batch.weight is None and not self.layout.task.has_classes:
            # Another batch may have weights.
            carried["weight"] = torch.ones(len(measured.output))
        context = {name: part.to(device)[:, None, None] for name, part in carried.items() if part is not None}
        if measurement.distance is not None:
            context["distance"] = measurement.distance.view(len(measured.output), -1, 1)
            if measurement.features is not None and not self.layout.task.has_classes:
                context["features"] = measurement.features.reshape(*context["distance"].shape[:2], -1)
        return context

    def _add_rows(self, columns: dict[str, Tensor], labelled: Tensor, place: Tensor) -> None:
        size = VALIDATION_VALUES // (columns["output"].shape[-1] * (1 + self.binning))
        self.rows = self.rows or NamedSample(max(2048, min(VALIDATION_ROWS, size)))
        columns = columns | {"position": torch.arange(labelled.shape[1], device=labelled.device)[:, None]}
        expanded = {name: part.expand(*labelled.shape, -1) for name, part in columns.items()}
        self.rows.add_named(sample_keys(place, labelled.shape[1], labelled), expanded)

    def _add_examples(
        self, entries: dict[str, Tensor], context: dict[str, Tensor], labelled: Tensor, place: Tensor
    ) -> None:
        self.shapes.add(tuple(entries["target"].shape[1:]))
        flat = {name: part.flatten(1) for name, part in (entries | context).items()}
        size = WHOLE_VALUES // (sum(part.shape[1] for part in flat.values()) // len(entries))
        self.examples = self.examples or NamedSample(max(32, min(WHOLE_EXAMPLES, size)))
        if len(self.shapes) == 1:
            self.examples.add_named(sample_keys(place, 1, labelled), flat)


def _binned(columns: dict[str, Tensor]) -> dict[str, Tensor]:
    """With bins of logits in place of very many classes, as `ValidationRows` describes."""
    logits, classes = columns["output"], columns["target"]
    means, counts = binned(logits.flatten(0, 1), classes.flatten(0, 1).clamp_min(0))
    return columns | {
        "output": means.view(*classes.shape[:2], -1),
        "log_counts": counts.view(*classes.shape[:2], -1),
        "classes": classes,
        "target": classes.clamp_max(0),
        "raw": columns["raw"].mean(-1, keepdim=True),
    }
