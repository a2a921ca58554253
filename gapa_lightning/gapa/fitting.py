"""The passes over the data: GPs from the training rows, then a calibration from the validation rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gapa_lightning.calibration.checks import check_result
from gapa_lightning.calibration.conformal import is_reserved
from gapa_lightning.calibration.fitted import fit_calibration
from gapa_lightning.calibration.inspection import MIN_VALIDATION_ROWS, check_finite, check_rows
from gapa_lightning.calibration.tasks import ValidationRows
from gapa_lightning.errors import GAPAError
from gapa_lightning.gapa.distance import joint_vectors, store_vectors
from gapa_lightning.gapa.neurons import empirical_gps
from gapa_lightning.gapa.plan import Plan, Trace, precise, trace
from gapa_lightning.gapa.posterior import FittedGAPA, Posterior
from gapa_lightning.gapa.setup import FitSetup
from gapa_lightning.loading.reader import LOADER_STRIDE, Batch, Reader
from gapa_lightning.loading.sampling import Sample, sample_keys
from gapa_lightning.loading.targets import IGNORED
from gapa_lightning.tracing.borrowing import borrowed, device_of
from gapa_lightning.tracing.sites import Site

# Bounds on the samples, in rows and in values, which keep memory independent of the size of the data.
NEURON_ROWS, NEURON_VALUES = 2**13, 2**22
VALIDATION_ROWS, VALIDATION_VALUES = 2**17, 2**22
ROWS_PER_STORED_VECTOR = 12
SCANNED_VALUES = 2**24


def fit_free(setup: FitSetup, train: Reader) -> FittedGAPA:
    """GAPA-Free from start to end. All ranks get the same result."""
    return calibrate(setup, fit_posterior(setup, train), announce=True)


def check_data(setup: FitSetup, reader: Reader, least_rows: int = 1) -> None:
    """Raise now what fitting would raise later, reading a bounded amount and hardly running the model."""
    network, plan = setup.network, setup.plan

    def scan() -> int:
        rows = values = 0
        with borrowed(network.model) as names:
            for batch in reader:
                tensors = [*batch.inputs.tensors(), batch.target]
                if rows == 0 or not all(tensor.isfinite().all() for tensor in tensors):
                    _checked(trace(network, names, plan, batch.inputs, propagate=False), plan, batch, reader)
                elif reader.name == "validation":
                    plan.layout.task.check_labels(batch.target, plan.layout.channels)
                rows += len(batch.target)
                values += sum(tensor.numel() for tensor in tensors)
                if values > SCANNED_VALUES and rows >= least_rows:
                    break
        return rows

    check_rows(sum(reader.ranks.gather(scan)), least_rows, reader)


def fit_posterior(setup: FitSetup, train: Reader) -> Posterior:
    """GAPA-Free's GPs and the stored vectors, from one pass over the training data."""
    network, plan, options = setup.network, setup.plan, setup.options
    train = train.using(setup.splitter.training)

    def observe() -> tuple[list[_Observed], Sample]:
        observed = [_Observed(site) for site in plan.sites]
        vectors = Sample(ROWS_PER_STORED_VECTOR * options.stored_vectors)
        with borrowed(network.model) as names:
            for batch in train.with_progress():
                seen = trace(network, names, plan, batch.inputs, propagate=False)
                _checked(seen, plan, batch, train)
                kept = _trained_on(batch)
                keys = sample_keys(batch.rows, 1, kept)
                for site in observed:
                    site.add(seen, batch.rows, keys, kept)
                if plan.joint_site is not None:
                    vectors.add(keys, joint_vectors(seen, plan))
        return [site.on_cpu() for site in observed], vectors

    shares = train.ranks.gather(observe)
    gps = []
    for parts in zip(*(sites for sites, _ in shares), strict=True):
        columns = Sample.merged([part.sample for part in parts])
        check_rows(len(columns[0]) if columns else 0, 1, train)
        extremes = torch.cat([torch.stack(part.extremes) for part in parts if part.extremes])
        if not extremes.isfinite().all():
            raise GAPAError(f"{parts[0].site.key} has NaN or infinite inputs. Leave it out with layers=.")
        pre, post = columns
        gps.append(empirical_gps(pre, post, *extremes.aminmax(dim=0), options.inducing_points))
    stored = None
    if plan.joint_site is not None:
        (sample,) = Sample.merged([vectors for _, vectors in shares])
        stored = store_vectors(sample, options.stored_vectors, plan.layout.task.has_classes)
    return Posterior(plan, gps, stored).to(device_of(network.model))


def calibrate(setup: FitSetup, posterior: Posterior, *, announce: bool = False) -> FittedGAPA:
    rows, reserved, loaders = validation_rows(setup, posterior, setup.val.with_progress())
    layout, spread = posterior.plan.layout, None if posterior.stored is None else posterior.stored.spread
    calibration = fit_calibration(layout, rows, reserved, setup.options.noise, spread)
    if announce:
        check_result(layout.task, rows, loaders, setup.found)
    return FittedGAPA(posterior, calibration.to(device_of(setup.network.model)))


def validation_rows(
    setup: FitSetup, posterior: Posterior, batches: Iterator[Batch]
) -> tuple[ValidationRows, Tensor, Tensor]:
    """A bounded sample of all ranks' labelled outputs, which of them are reserved, and their loaders."""
    network, val, plan, layout = setup.network, setup.val, posterior.plan, posterior.plan.layout

    def collect() -> Sample:
        sample = Sample(max(2048, min(VALIDATION_ROWS, VALIDATION_VALUES // layout.channels)))
        with borrowed(network.model) as names:
            for batch in batches:
                seen = trace(network, names, plan, batch.inputs)
                target = _checked(seen, plan, batch, val)
                raw, distance = posterior.measure(seen)
                columns = [layout.arrange(part) for part in (precise(seen.output.detach()), target, raw)]
                distance = raw.new_zeros(len(target)) if distance is None else distance
                places = batch.rows.to(distance.device)
                positions = columns[0].shape[1]
                columns += [part[:, None, None].expand(-1, positions, 1) for part in (distance, places)]
                sample.add(sample_keys(batch.rows, positions, seen.labelled(plan, columns[1])), *columns)
        return sample

    merged = Sample.merged(val.ranks.gather(collect))
    check_rows(len(merged[0]) if merged else 0, MIN_VALIDATION_ROWS, val)
    rows, places = ValidationRows(*merged[: 3 if posterior.stored is None else 4]), merged[4][:, 0]
    if not (rows.raw.isfinite().all() and merged[3].isfinite().all()):
        raise GAPAError(
            "The model's gradients or activations hold NaN or infinity on the validation data. Look for a "
            "square root or a division at zero in forward, or choose later layers with layers=."
        )
    return rows, is_reserved(places), places // LOADER_STRIDE


def _checked(seen: Trace, plan: Plan, batch: Batch, reader: Reader) -> Tensor:
    """The batch's targets with the axes of the output, once both are known to be finite."""
    check_finite(seen.output, batch, reader)
    if reader.name == "training" and plan.layout.task.has_classes:
        # Training labels go unused here, and may be soft, as with mixup.
        return batch.target
    return plan.layout.targets(batch.target, seen.output)


def _trained_on(batch: Batch) -> Tensor | None:
    """The examples that have a label, where a loss masks some, as it does the held-out nodes of a graph."""
    if not batch.partly_labelled:
        return None
    target = batch.target.reshape(len(batch.target), -1)
    return (~target.isnan() if target.is_floating_point() else target != IGNORED).any(1)


@dataclass
class _Observed:
    """A site's extremes and a sample of its values."""

    site: Site
    extremes: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sample = Sample(max(1024, min(NEURON_ROWS, NEURON_VALUES // self.site.neurons)))

    def add(self, seen: Trace, rows: Tensor, keys: Tensor, kept: Tensor | None) -> None:
        pre, unpadded = seen.pre(self.site), seen.unpadded(self.site)
        if kept is not None:
            kept = kept.view(-1, *[1] * (pre.ndim - 2)).expand(pre.shape[:-1])
            unpadded = kept if unpadded is None else unpadded & kept
        if pre.ndim > 2:
            keys = sample_keys(rows, pre.shape[1:-1].numel(), unpadded)
        self.sample.add(keys, pre, seen.post(self.site))
        values = pre if unpadded is None else pre[unpadded]
        axes = tuple(range(values.ndim - 1))
        if len(values):
            lowest, highest = values.amin(axes), values.amax(axes)
            before = self.extremes or [lowest, highest]
            self.extremes = [lowest.minimum(before[0]), highest.maximum(before[1])]

    def on_cpu(self) -> "_Observed":
        self.extremes = [extreme.cpu() for extreme in self.extremes]
        return self
