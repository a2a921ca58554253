"""From training rows to a GP with no calibration yet: exactly, or through inducing points."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gapa_lightning.core.conformal import is_reserved
from gapa_lightning.core.overlap import STORED_HASHES, smallest
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.rows import Rows
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.methods.nngp import scaling_choice
from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.centres import centres
from gapa_lightning.methods.nngp.cuts import cuts
from gapa_lightning.methods.nngp.fitted import Fitted, Settings
from gapa_lightning.methods.nngp.inducing import BATCH, Sums
from gapa_lightning.methods.nngp.measuring import as_rows, tallied
from gapa_lightning.methods.nngp.memory import budget, check_inducing_memory, check_memory
from gapa_lightning.methods.nngp.posterior import solve
from gapa_lightning.methods.nngp.predictor import Predictor
from gapa_lightning.methods.nngp.progress import announce, progress_bar
from gapa_lightning.methods.nngp.refining import can_refine, refined
from gapa_lightning.methods.nngp.repeats import identify
from gapa_lightning.methods.nngp.scaling import Mode, Pair, Scalers, finite_pair
from gapa_lightning.methods.nngp.scoring import Problem
from gapa_lightning.methods.nngp.selection import NOISE_ROWS, Choice, select
from gapa_lightning.methods.nngp.sources import Source, markers_of, streamed, whole
from gapa_lightning.methods.nngp.streams import Drawn, Stream
from gapa_lightning.methods.tally import Tally

T = TypeVar("T")

# The sample that is clustered has this many rows for each inducing point, and at least the second number.
ROWS_PER_POINT, LEAST_SAMPLE = 20, 20_000
# The targets count in the clustering with this share of the inputs' spread, so that few clusters mix classes.
TARGET_SHARE = 0.3
# An output that is constant keeps this share of the others' variance.
LEAST_SURPRISE = 1e-6


@dataclass(frozen=True)
class Recipe:
    """The options of `NNGP` that a fit follows. Where `scaling` is None it scales only if that is needed."""

    kernel: NetworkKernel
    noise: float | None
    choose: list[str]
    on_validation: bool
    scaling: Mode | None
    request: Request
    progress: bool


class Conditioned(NamedTuple):
    """A GP after its training rows.

    Attributes:
        hashes: The smallest of the training rows', and of their near copies among the validation rows.
        surprise: `(outputs,)`, `yᵀ(K + σ²I)⁻¹y / rows`. If the GP is right it is about 1.
        validation: The rows to calibrate on: all of them or, with inducing points, this rank's share.
        copies: The number of training rows that were left out as copies of others.
    """

    predictor: Predictor
    hashes: Tensor
    surprise: Tensor
    validation: Iterable[Rows] | None
    copies: int = 0

    @property
    def is_too_sure(self) -> bool:
        """Times the rows, the surprise is χ² with one degree of freedom for each."""
        return float(self.surprise.max()) > 1.5 + 4 * math.sqrt(2 / self.predictor.fitted.rows)


def condition(
    recipe: Recipe, points: int | None, training: Source, validation: Source | None, ranks: Ranks
) -> Conditioned:
    """With as many inducing `points` as rows, the rows are those points, and that is the exact GP."""
    if points is not None:
        stream = streamed("training", training, ranks)
        drawn = stream.sample(max(LEAST_SAMPLE, ROWS_PER_POINT * points))
        if drawn.rows > points:
            others = None if validation is None else streamed("validation", validation, ranks)
            return _sized(recipe, _fit_inducing(recipe, points, drawn, stream, others))
    x, y = whole(training, recipe.request.missing)
    pair = None if validation is None else whole(validation, recipe.request.missing)
    return _sized(recipe, _fit_exact(recipe, x, y, pair, ranks))


def _fit_exact(recipe: Recipe, x: Tensor, y: Tensor, validation: Pair | None, ranks: Ranks) -> Conditioned:
    """Every rank has all of the rows."""
    check_memory(len(x), x.shape[1:].numel(), ranks.size, budget(ranks, x.device))
    recipe.kernel.check_shape(x.shape[1:])
    if recipe.progress and ranks.rank == 0:
        announce(recipe.kernel, x, ranks.size)

    def search() -> tuple[Scalers, Choice, Tensor]:
        judge = None
        if recipe.on_validation and validation is not None:
            open_rows = ~is_reserved(torch.arange(len(validation[0]), device=x.device))
            judge = validation[0][open_rows], validation[1][open_rows]
        scalers, choice = _chosen(recipe, x, y, judge)
        given = [pair for pair in ((x, y), validation) if pair is not None]
        identities = torch.arange(sum(len(inputs) for inputs, _ in given))
        # Classes agree by chance, and a noise variance that is given is the user's word on what the rows are.
        if scalers.classes is None and recipe.noise is None:
            identities = identify([scalers.pair(*pair) for pair in given], choice.noise).cpu()
        return scalers.to("cpu"), dataclasses.replace(choice, weights=None), identities

    scalers, choice, identities = _agreed(ranks, search)
    scalers, own = scalers.to(x.device), torch.arange(len(x))
    hashes, extent = tallied(scalers, x, y, recipe.request.missing)
    if (copies := identities[: len(x)] != own).any():
        x, y = x[own[~copies]], y[own[~copies]]
    targets = scalers.targets(y)
    gram = recipe.kernel.gram(scalers.inputs(x), **choice.values)
    solution, factor = solve(gram, targets, choice.noise, ranks, recipe.progress)
    settings = Settings.of(recipe.kernel, gram.network)
    fitted = Fitted(settings, scalers, x.clone(), solution, None, hashes[:STORED_HASHES].clone(), extent)
    predictor = Predictor(fitted, settings.build(recipe.kernel.activation.function), gram, factor)
    surprise = (targets * solution.weights).mean(0)
    if validation is not None and (near := identities[len(own) :] < len(own)).any():
        found = tallied(scalers, validation[0][near], validation[1][near], None)[0].unique()
        hashes = smallest([hashes, found[~torch.isin(found, hashes)]])
    return Conditioned(predictor, hashes, surprise, validation and as_rows(*validation), int(copies.sum()))


def _fit_inducing(
    recipe: Recipe, points: int, drawn: Drawn, training: Stream, validation: Stream | None
) -> Conditioned:
    """The second pass over the training rows. `drawn` is from the first."""
    ranks, device = training.ranks, training.device
    check_inducing_memory(points, budget(ranks, device))
    recipe.kernel.check_shape(drawn.x.shape[1:])
    missing, judge = markers_of("sampled training", drawn.y, recipe.request.missing), None
    if missing is not None:
        training = dataclasses.replace(training, missing=missing)
        x, y = finite_pair(drawn.x, missing.blanked(drawn.y), "training", 2)
        drawn = drawn._replace(x=x, y=y)
    if recipe.on_validation and validation is not None:
        sample = dataclasses.replace(validation, missing=missing).sample(
            NOISE_ROWS, lambda place: ~is_reserved(place)
        )
        judge = sample.x.to(device), sample.y.to(device)

    def search() -> tuple[Scalers, Choice, Tensor]:
        scalers, choice = _chosen(recipe, drawn.x.to(device), drawn.y.to(device), judge, drawn.labels)
        return _with_points(recipe, scalers, choice, drawn, points)

    scalers, choice, inputs = _agreed(ranks, search)
    scalers, inputs = scalers.to(device), inputs.to(device)
    gram = recipe.kernel.gram(scalers.inputs(inputs), **choice.values)
    shown, made = recipe.progress and ranks.rank == 0, []

    def add_up() -> Tally:
        sums, tally = Sums(gram, len(scalers.target_mean)), Tally(scalers.layout, recipe.request.missing)
        with progress_bar(f"reading {drawn.rows:,} rows", drawn.rows, shown) as bar:
            for batch in training:
                x, y = scalers.pair(batch.inputs.args[0], batch.target)
                sums.add(x, y)
                tally.add(batch.target, x)
                bar.update(len(x) * ranks.size)
        made.append(sums)
        return tally.reduced()

    hashes, extent = Tally.merged(ranks.gather(add_up))
    (sums,) = made
    sums.reduce(ranks)
    solution, inducing, surprise = sums.solve(choice.noise, recipe.noise is None and not recipe.on_validation)
    settings = Settings.of(recipe.kernel, gram.network)
    fitted = Fitted(
        settings, scalers, inputs, solution, None, hashes[:STORED_HASHES].clone(), extent, inducing
    )
    predictor = Predictor(fitted, settings.build(recipe.kernel.activation.function), gram)
    return Conditioned(predictor, hashes, surprise, validation)


def _agreed(ranks: Ranks, compute: Callable[[], T]) -> T:
    """Rank 0's result, since devices round differently.

    Every rank computes it all the same: one that only waited would run into the process group's timeout.
    """
    results: list[T] = []
    ranks.gather(lambda: results.append(compute()))
    return ranks.from_first(results.pop)


def _chosen(
    recipe: Recipe, x: Tensor, y: Tensor, judge: Pair | None, labels: Tensor | None = None
) -> tuple[Scalers, Choice]:
    """The scaling, with any weights of the columns, and the hyperparameters. `judge` has validation rows."""
    mode, noise, names = recipe.scaling, recipe.noise, set(recipe.choose)
    if mode is None or mode == "auto":
        mode = (scaling_choice.automatic if mode else scaling_choice.if_needed)(recipe.kernel, x, y)
    scalers = Scalers.measure(x, y, mode, labels)
    scalers.layout.task.check_request(recipe.request, scalers.layout.channels)
    if recipe.scaling is None and noise is not None:
        scalers, noise = scaling_choice.with_noise_in_units(scalers, noise)
    if judge is not None:
        inputs, targets = scalers.pair(*judge)
        complete = ~targets.isnan().any(1)
        judge = inputs[complete], targets[complete]
    table = mode == "columns" != recipe.scaling and not recipe.kernel.for_images
    # The weight of a single column matters only to the sine.
    weigh = table and (len(scalers.input_mean) > 1 or "activation" in names)
    problem = Problem(scalers.pair(x, y), judge, scalers.classes is not None, noise)
    choice = select(
        recipe.kernel, recipe.choose, problem, weigh and {"weight_variance", "bias_variance"} <= names
    )
    return dataclasses.replace(scalers, input_weights=choice.weights), choice


def _with_points(
    recipe: Recipe, scalers: Scalers, choice: Choice, drawn: Drawn, points: int
) -> tuple[Scalers, Choice, Tensor]:
    """On the CPU, with the inducing points. Refined values are taken where they raise the sample's bound."""
    choices = [choice]
    if can_refine(recipe.kernel, choice, len(drawn.x)) and not recipe.on_validation:
        x, y = dataclasses.replace(scalers, input_weights=None).pair(drawn.x, drawn.y)
        given = None if recipe.noise is None else choice.noise
        choices.append(refined(recipe.kernel, choice, x, y, points, given))
    tried = [dataclasses.replace(scalers, input_weights=choice.weights) for choice in choices]
    found = [_inducing_points(own.to("cpu"), drawn, points) for own in tried]

    def bound(number: int) -> float:
        own, choice = tried[number], choices[number]
        sums = Sums(recipe.kernel.gram(own.inputs(found[number]), **choice.values), len(own.target_mean))
        for rows in cuts(len(drawn.x), BATCH):
            sums.add(*own.pair(drawn.x[rows], drawn.y[rows]))
        return sums.solve(choice.noise, recipe.noise is None).solution.log_marginal_likelihood

    best = max(range(len(choices)), key=bound) if len(choices) > 1 else 0
    return tried[best].to("cpu"), dataclasses.replace(choices[best], weights=None), found[best]


def _inducing_points(scalers: Scalers, drawn: Drawn, points: int) -> Tensor:
    """In the inputs' own shape and units."""
    x, y = (part.float() for part in scalers.pair(drawn.x, drawn.y))
    ratio = (x.var(0).sum() / y.var(0).sum()).sqrt().nan_to_num(0, 0)
    found = centres(drawn.x.reshape(len(x), -1), torch.cat([x, TARGET_SHARE * ratio * y], 1), points)
    return found.view(-1, *drawn.x.shape[1:])


def _sized(recipe: Recipe, found: Conditioned) -> Conditioned:
    """A chosen noise suits the outputs' average, so each gets error bars of its own size.

    A factor on an output's kernel and noise together leaves its mean alone. The likeliest is its surprise.
    """
    fitted, surprise = found.predictor.fitted, found.surprise
    if recipe.noise is not None or fitted.scalers.classes is not None or not surprise.any():
        return found
    factors = surprise / surprise.mean()
    if found._replace(surprise=surprise.mean()).is_too_sure:
        factors = surprise
    factors, solution = factors.clamp_min(LEAST_SURPRISE), fitted.solution
    gain = fitted.rows * float((surprise - surprise / factors).sum()) / 2
    solution = dataclasses.replace(
        solution,
        weights=solution.weights / factors.sqrt(),
        log_marginal_likelihood=solution.log_marginal_likelihood + gain,
    )
    scalers = dataclasses.replace(fitted.scalers, target_scale=fitted.scalers.target_scale * factors.sqrt())
    predictor = found.predictor.holding(dataclasses.replace(fitted, scalers=scalers, solution=solution))
    return found._replace(predictor=predictor, surprise=surprise / factors)
