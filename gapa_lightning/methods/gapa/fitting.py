"""The passes over the data: GPs from the training rows, then a calibration from the validation rows."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.compat.lightning import transferred_alone
from gapa_lightning.core.bounds import extent_of
from gapa_lightning.core.checks import check_result
from gapa_lightning.core.fitting import fit_calibration
from gapa_lightning.core.noise.law import Gaussian
from gapa_lightning.core.noise.learned import LearnedNoise
from gapa_lightning.core.overlap import STORED_HASHES, check_overlap
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.rows import Rows
from gapa_lightning.core.sampling import Sample, sample_keys
from gapa_lightning.core.targets import IGNORED
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.gapa.distance import joint_vectors, store_vectors
from gapa_lightning.methods.gapa.neurons import empirical_gps
from gapa_lightning.methods.gapa.plan import Trace, trace
from gapa_lightning.methods.gapa.posterior import FittedGAPA, Posterior
from gapa_lightning.methods.gapa.setup import FitSetup
from gapa_lightning.methods.gapa.sketch_check import check_sketch
from gapa_lightning.methods.gapa.validation import Tally, Validation, checked_targets, read_validation
from gapa_lightning.observe.inspection import (
    check_rows,
    no_validation_error,
)
from gapa_lightning.observe.loading.reader import Reader, as_loaders
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.borrowing import borrowed, device_of
from gapa_lightning.observe.tracing.call import BoundCall
from gapa_lightning.observe.tracing.sites import Site

# Bounds on the samples, in rows and in values, which keep memory independent of the size of the data.
NEURON_ROWS, NEURON_VALUES = 2**13, 2**22
ROWS_PER_STORED_VECTOR, JOINT_VALUES, VECTORS_PER_NEURON = 12, 2**23, 8
SCANNED_VALUES = 2**24


def fit_free(setup: FitSetup, train: Reader) -> FittedGAPA:
    """GAPA-Free from start to end. All ranks get the same result."""
    return calibrate(setup, *fit_posterior(setup, train))


def check_data(setup: FitSetup, reader: Reader, least_rows: int = 1) -> None:
    """Raise now what fitting would raise later, reading a bounded amount and hardly running the model."""
    network, plan = setup.network, setup.plan

    def scan() -> int:
        rows = values = 0
        with borrowed(network.model) as names:
            for batch in reader:
                tensors = [*batch.inputs.tensors(), batch.target]
                if rows == 0 or not all(tensor.isfinite().all() for tensor in tensors):
                    checked_targets(
                        trace(network, names, plan, batch.inputs, propagate=False), plan, batch, reader
                    )
                elif reader.name == "validation":
                    plan.layout.task.check_labels(batch.target, plan.layout.channels)
                rows += len(batch.target)
                values += sum(tensor.numel() for tensor in tensors)
                if values > SCANNED_VALUES and rows >= least_rows:
                    break
        return rows

    check_rows(sum(reader.ranks.gather(scan)), least_rows, reader)


def fit_posterior(setup: FitSetup, train: Reader) -> tuple[Posterior, Tensor]:
    """GAPA-Free's GPs and the stored vectors, and the rows' hashes, from one pass over the training data."""
    network, plan, options = setup.network, setup.plan, setup.options
    train, count = train.using(setup.splitter.training), options.stored_vectors
    if plan.by_position and plan.joint_site is not None:
        # The search at each position must not cost many times what the layer itself does.
        count = min(count, VECTORS_PER_NEURON * max(32, plan.joint_site.neurons))

    def observe() -> tuple[list[_Observed], Sample, Tally]:
        observed, tally = [_Observed(site) for site in plan.sites], Tally()
        rows = ROWS_PER_STORED_VECTOR * count
        vectors = Sample(max(2 * count, min(rows, JOINT_VALUES // getattr(plan.joint_site, "neurons", 1))))
        with borrowed(network.model) as names:
            for batch in train.with_progress():
                seen = trace(network, names, plan, batch.inputs, propagate=False)
                target, kept = checked_targets(seen, plan, batch, train), _trained_on(batch)
                tally.add(seen, plan, target, kept)
                keys = sample_keys(batch.place, 1, kept)
                for site in observed:
                    site.add(seen, batch.place, keys, kept)
                if plan.joint_site is not None:
                    joint = joint_vectors(seen, plan)
                    if plan.by_position:
                        keys = sample_keys(batch.place, joint.shape[1], _counted(seen, plan.joint_site, kept))
                    vectors.add(keys, joint)
        return [site.on_cpu() for site in observed], vectors, tally.reduced()

    shares = train.ranks.gather(observe)
    gps = []
    for parts in zip(*(sites for sites, _, _ in shares), strict=True):
        columns = Sample.merged([part.sample for part in parts])
        check_rows(len(columns[0]) if columns else 0, 1, train)
        extremes = torch.cat([torch.stack(part.extremes) for part in parts if part.extremes])
        if not extremes.isfinite().all():
            raise GAPAError(f"{parts[0].site.key} has NaN or infinite inputs. Leave it out with layers=.")
        pre, post = columns
        gps.append(empirical_gps(pre, post, *extremes.aminmax(dim=0), options.inducing_points))
    stored = None
    if plan.joint_site is not None:
        (sample,) = Sample.merged([vectors for _, vectors, _ in shares])
        stored = store_vectors(sample, count, plan.layout.task.has_classes)
    hashes, extent = Tally.merged([tally for _, _, tally in shares])
    posterior = Posterior(plan, gps, stored, extent, hashes[:STORED_HASHES].clone())
    return posterior.to(device_of(network.model)), hashes


def calibrate(
    setup: FitSetup, posterior: Posterior, trained_on: Tensor | None = None, *, quiet: bool = False
) -> FittedGAPA:
    """`trained_on` holds the training rows' hashes. Given, the model and the data are checked too."""
    found = read_validation(
        setup.network, setup.val, posterior, setup.val.with_progress(), offsets=setup.options.class_offsets
    )
    if trained_on is not None:
        check_validation(setup, posterior, found, trained_on)
    return _calibrated(setup.network, posterior, found, replace(setup.options.request, quiet=quiet))


def check_validation(
    setup: FitSetup, posterior: Posterior, found: Validation, trained_on: Tensor | None
) -> None:
    check_result(setup.plan.layout.task, found.rows, setup.found)
    if trained_on is not None:
        check_overlap(trained_on, found.hashes)
    if setup.plan.sketched and setup.val.ranks.rank == 0:
        with borrowed(setup.network.model) as names:
            check_sketch(
                posterior, trace(setup.network, names, posterior.plan, setup.val.first_examples()[0].inputs)
            )


def repaired(network: BoundCall, fitted: FittedGAPA, loader: Any, class_offsets: bool | None) -> FittedGAPA:
    """The same GPs with a calibration for new rows."""
    posterior, earlier, model = (
        fitted.posterior.to(device_of(network.model)),
        fitted.calibration,
        network.model,
    )
    if not (loaders := as_loaders(loader)):
        raise no_validation_error()
    transfer = partial(
        transferred_alone, model, device=device_of(model), datamodule=network.needed("datamodule")
    )
    val = Reader("validation", loaders, transfer, Ranks())
    val = val.using(Splitter(network, posterior.plan.layout.task_name).validation)
    steps = earlier.noise.steps > 0 if isinstance(earlier.noise, LearnedNoise) else None
    noise = "gaussian" if isinstance(earlier.noise, Gaussian | None) else "learned"
    offsets = earlier.offsets is not None if class_offsets is None else class_offsets
    found = read_validation(network, val, posterior, val.batches(), steps=steps, offsets=offsets)
    if posterior.hashes is not None:
        check_overlap(posterior.hashes.cpu(), found.hashes, repair=False)
    return _calibrated(network, posterior, found, Request(noise, None, offsets, earlier=earlier))


def _calibrated(network: BoundCall, posterior: Posterior, found: Validation, request: Request) -> FittedGAPA:
    # Given bounds need only hold for the rows that the law is fitted to.
    given = request.bounds is not None or request.earlier is not None
    extents = [] if given else [extent for extent in (posterior.extent, found.extent) if extent is not None]
    request = replace(request, extent=extent_of(*extents) if extents else None)
    spread = None if posterior.stored is None else posterior.stored.spread
    calibration = fit_calibration(posterior.plan.layout, found.rows, request, spread, found.examples)
    return FittedGAPA(posterior, calibration.to(device_of(network.model)))


def _trained_on(batch: Rows) -> Tensor | None:
    """The examples that have a label, where a loss masks some, as it does the held-out nodes of a graph."""
    if not batch.masked:
        return None
    target = batch.target.reshape(len(batch.target), -1)
    return (~target.isnan() if target.is_floating_point() else target != IGNORED).any(1)


def _counted(seen: Trace, site: Site, kept: Tensor | None) -> Tensor | None:
    """The site's positions that are no padding, in the examples that are `kept`."""
    shape, unpadded = seen.pre(site).shape[:-1], seen.unpadded(site)
    if kept is None:
        return unpadded
    kept = kept.view(-1, *[1] * (len(shape) - 1)).expand(shape)
    return kept if unpadded is None else unpadded & kept


@dataclass
class _Observed:
    """A site's extremes and a sample of its values."""

    site: Site
    extremes: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sample = Sample(max(1024, min(NEURON_ROWS, NEURON_VALUES // self.site.neurons)))

    def add(self, seen: Trace, rows: Tensor, keys: Tensor, kept: Tensor | None) -> None:
        pre, unpadded = seen.pre(self.site), _counted(seen, self.site, kept)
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
