"""The passes over the data: GPs from the training rows, then a calibration from the validation rows."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gapa_lightning.core.checks import check_result
from gapa_lightning.core.overlap import STORED_HASHES
from gapa_lightning.core.rows import Rows
from gapa_lightning.core.sampling import Sample, sample_keys
from gapa_lightning.core.targets import IGNORED
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.gapa.distance import joint_vectors, store_vectors
from gapa_lightning.methods.gapa.features import NeuronFeatures
from gapa_lightning.methods.gapa.lookups import LookupCounts
from gapa_lightning.methods.gapa.measuring import GAPAMethod
from gapa_lightning.methods.gapa.neurons import empirical_gps
from gapa_lightning.methods.gapa.plan import Trace, trace, without_autocast
from gapa_lightning.methods.gapa.posterior import FittedGAPA, Posterior
from gapa_lightning.methods.gapa.setup import FitSetup
from gapa_lightning.methods.gapa.sketch_check import check_sketch
from gapa_lightning.methods.gram import FeatureSums
from gapa_lightning.methods.pipeline import calibrate
from gapa_lightning.methods.tally import Tally
from gapa_lightning.methods.validation import Validation, read_validation
from gapa_lightning.observe.inspection import check_rows, checked_targets
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.tracing.borrowing import borrowed, device_of
from gapa_lightning.observe.tracing.sites import Site

# Bounds on the samples, in rows and in values, which keep memory independent of the size of the data.
NEURON_ROWS, NEURON_VALUES = 2**13, 2**22
ROWS_PER_STORED_VECTOR, JOINT_VALUES, VECTORS_PER_NEURON = 12, 2**23, 8
SCANNED_VALUES = 2**24


def fit_free(setup: FitSetup, train: Reader) -> FittedGAPA:
    """GAPA-Free from start to end. All ranks get the same result."""
    return calibrated(setup, *fit_posterior(setup, train), check=True)


def check_data(setup: FitSetup, reader: Reader, least_rows: int = 1) -> None:
    """Raise now what fitting would raise later, reading a bounded amount and hardly running the model."""
    network, plan = setup.network, setup.plan

    def scan() -> int:
        rows = values = 0
        with borrowed(network.model) as names:
            for batch in reader:
                tensors = [*batch.inputs.tensors(), batch.target]
                if rows == 0 or not all(tensor.isfinite().all() for tensor in tensors):
                    seen = trace(network, names, plan, batch.inputs, propagate=False)
                    checked_targets(seen.output, plan.layout, batch, reader.name)
                elif reader.name == "validation":
                    plan.layout.task.check_labels(batch.target, plan.layout.channels)
                rows += len(batch.target)
                values += sum(tensor.numel() for tensor in tensors)
                if values > SCANNED_VALUES and rows >= least_rows:
                    break
        return rows

    check_rows(sum(reader.ranks.gather(scan)), least_rows, reader.name)


def fit_posterior(setup: FitSetup, train: Reader) -> tuple[Posterior, Tensor]:
    """GAPA-Free's posterior and the rows' hashes, from one pass over the training data."""
    network, plan, options = setup.network, setup.plan, setup.options
    train, count = train.using(setup.splitter.training), options.stored_vectors
    if plan.by_position and plan.joint_site is not None:
        # The search at each position must not cost many times what the layer itself does.
        count = min(count, VECTORS_PER_NEURON * max(32, plan.joint_site.neurons))

    features = NeuronFeatures.of(plan)
    features = features and features.to(device_of(network.model))

    def observe() -> tuple[list[_Observed], Sample, Tally, FeatureSums, LookupCounts]:
        gram, differentiated = FeatureSums(), [] if features is None else features.chosen(plan)
        observed, tally = [_Observed(site) for site in plan.sites], Tally(plan.layout, options.missing)
        rows, lookups = ROWS_PER_STORED_VECTOR * count, LookupCounts()
        vectors = Sample(max(2 * count, min(rows, JOINT_VALUES // getattr(plan.joint_site, "neurons", 1))))
        with borrowed(network.model) as names:
            for batch in train.with_progress():
                seen = trace(network, names, plan, batch.inputs, propagate=differentiated)
                target = checked_targets(seen.output, plan.layout, batch, train.name)
                kept = _trained_on(batch)
                tally.add(target, seen.marks(plan.marked), seen.unpadded(plan.marked), kept)
                if features is not None:
                    with without_autocast(seen.output.device):
                        blocks = features.blocks(seen, plan)
                    gram.add(blocks if kept is None else [block[kept] for block in blocks])
                if plan.joint_site is not None and not plan.by_position:
                    lookups.add(seen, kept, not plan.layout.positional)
                keys = sample_keys(batch.place, 1, kept)
                for site in observed:
                    site.add(seen, batch.place, keys, kept)
                if plan.joint_site is not None:
                    joint = joint_vectors(seen, plan)
                    if plan.by_position:
                        keys = sample_keys(batch.place, joint.shape[1], _counted(seen, plan.joint_site, kept))
                    vectors.add(keys, joint)
        return [site.on_cpu() for site in observed], vectors, tally.reduced(), gram.reduced(), lookups

    sites, samples, tallies, grams, lookups = map(list, zip(*train.ranks.gather(observe), strict=True))
    gps = []
    for parts in zip(*sites, strict=True):
        columns = Sample.merged([part.sample for part in parts])
        check_rows(len(columns[0]) if columns else 0, 1, train.name)
        extremes = torch.cat([torch.stack(part.extremes) for part in parts if part.extremes])
        if not extremes.isfinite().all():
            raise GAPAError(f"{parts[0].site.key} has NaN or infinite inputs. Leave it out with layers=.")
        pre, post = columns
        gps.append(empirical_gps(pre, post, *extremes.aminmax(dim=0), options.inducing_points))
    stored = None
    if plan.joint_site is not None:
        (sample,) = Sample.merged(samples)
        stored = store_vectors(sample, count, plan.layout.task.has_classes)
    hashes, extent = Tally.merged(tallies)
    whitener = FeatureSums.whitener(grams)
    features = None if features is None or whitener is None else replace(features, whitener=whitener)
    known = LookupCounts.known(lookups)
    posterior = Posterior(plan, gps, stored, extent, hashes[:STORED_HASHES].clone(), features, known)
    return posterior.to(device_of(network.model)), hashes


def calibrated(
    setup: FitSetup,
    posterior: Posterior,
    trained_on: Tensor | None,
    *,
    check: bool = False,
    quiet: bool = False,
) -> FittedGAPA:
    """`trained_on` holds more of the training rows' hashes than `posterior` stores."""
    method, val, request = GAPAMethod(setup.network, posterior), setup.val, setup.options.request
    request = replace(request, quiet=quiet, linked=setup.network.call.link is not None)
    if trained_on is not None:
        method.hashes = trained_on
    found = read_validation(method, val.with_progress(), val.ranks, request)
    if check:
        check_fit(setup, method, found)
    posterior = replace(posterior, plan=replace(posterior.plan, call=setup.splitter.checked_call(val.ranks)))
    return FittedGAPA(posterior, calibrate(method, found, request, setup.trials))


def check_fit(setup: FitSetup, method: GAPAMethod, found: Validation) -> None:
    check_result(method.layout.task, found.rows, setup.found, setup.options.calibrate_on is None)
    if setup.plan.sketched and setup.val.ranks.rank == 0:
        with method.running():
            inputs = setup.val.first_examples()[0].inputs
            check_sketch(method.posterior, trace(setup.network, method.names, method.posterior.plan, inputs))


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
