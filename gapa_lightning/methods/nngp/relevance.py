"""A weight for each column, chosen with the variances and the depth by marginal likelihood."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gapa_lightning.methods.nngp.cuts import cuts
from gapa_lightning.methods.nngp.network import Network

# The log weights have a Student-t prior about a common level. Its narrow middle keeps few rows from telling
# the columns apart by chance, and its heavy tails let clear evidence move a weight a long way.
SPREAD, DEGREES = 0.4, 1.5
# Of each logarithm. With the floor on the noise, a share of the prior variance, the matrix stays sound.
BOUND, NOISE_FLOOR = 12.0, 1e-9
# A kernel whose values differ by less than this share is refused, with the second number as its loss.
LEAST_CONTRAST, HIGHEST_LOSS = 1e-8, 1e12
STEPS, LATER_STEPS = 60, 15
# The search ends when a step gains less than this, in nats.
GAIN = 0.01
STRIP = 128
# The sine's first inverse lengthscales, in standardised inputs. A thousand rows resolve no finer one.
FREQUENCIES = [2 ** (step / 2) for step in range(2, 15)]
# Where one column is tried at those, the others have at most this one.
SMOOTH = 0.2
# A pattern must be likelier than noise by this many nats.
EVIDENCE = 3
# The columns that are named, and the least share of the largest weight that they have.
SHOWN, SLIGHT = 10, 0.1


@dataclass(frozen=True)
class Relevance:
    """`loss` is minus the log posterior at `logs`: of the weights, their level, σ_w², σ_b² and the noise."""

    depth: int
    logs: Tensor
    loss: float = math.inf

    @classmethod
    def at(cls, depth: int, weights: Tensor, variances: Tensor) -> "Relevance":
        """The point whose `values` are these, as far as the bounds allow."""
        logs = BOUND * (torch.cat([weights, variances]).log() / BOUND).clamp(-0.99, 0.99).atanh()
        level = logs[:-3].median()
        return cls(depth, torch.cat([logs[:-3] - level, level[None], logs[-3:]]))

    def values(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The columns' weights, σ_w², σ_b² and the noise variance."""
        logs = torch.cat([self.logs[:-4] + self.logs[-4], self.logs[-3:]])
        values = (BOUND * (logs / BOUND).tanh()).exp()
        return values[:-3], values[-3], values[-2], values[-1]

    @property
    def freedom(self) -> float:
        """About how many of the weights the data has set, against the prior."""
        squares = (self.logs[:-4] / SPREAD).square()
        return float((2 * squares / (squares + 1)).clamp_max(1).sum())


def fit_relevance(
    network: Network, x: Tensor, y: Tensor, noise: float | None, depths: list[int]
) -> Relevance:
    """From the depth nearest to 2, on through `depths` for as long as that helps."""
    start = min(range(len(depths)), key=lambda rung: abs(depths[rung] - 2))
    logs = torch.cat([x.new_zeros(x.shape[1] + 1), x.new_tensor([2.0, 0.5, 0.1]).log()])
    loss = partial(_loss_with_gradient, network, noise=noise)
    best = descend(loss, Relevance(depths[start], logs), (x, y), STEPS)
    for onward in (depths[:start][::-1], depths[start + 1 :]):
        for depth in onward:
            tried = descend(loss, Relevance(depth, best.logs), (x, y), LATER_STEPS)
            if tried.loss > best.loss - 0.5:
                break
            best = tried
        if best.depth != depths[start]:
            break
    return best


def find_pattern(network: Network, x: Tensor, residuals: Tensor, weights: Tensor) -> Tensor | None:
    """The columns' weights under which a layer of sines explains much of `residuals`, if there are any.

    The likelihood is flat where the lengthscale is too long, so a descent would not find them. Each
    frequency is tried for all columns, in the proportions of `weights`, and for the likeliest one alone.
    """
    residuals, shares = residuals / residuals.square().mean().sqrt(), weights / weights.max()
    tried = [frequency * shares for frequency in FREQUENCIES]
    if x.shape[1] > 1:
        # Along the column that has a pattern, neighbours' residuals differ least.
        roughness = torch.stack([residuals[order].diff(dim=0).square().sum() for order in x.argsort(0).T])
        alone = roughness == roughness.min()
        tried += [(SMOOTH * shares).masked_fill(alone, frequency) for frequency in FREQUENCIES]
    tried = [frequencies * math.sqrt(x.shape[1]) for frequencies in tried]
    losses = [_loss_with_gradient(network, _sine_at(w, 0.25), x, residuals, None) for w in tried]
    as_noise = residuals.numel() / 2
    return tried[losses.index(min(losses))] if min(losses) < as_noise - EVIDENCE else None


def fit_sine(
    network: Network, x: Tensor, y: Tensor, noise: float | None, weights: Tensor, first_noise: float
) -> Relevance:
    loss = partial(_loss_with_gradient, network, noise=noise)
    return descend(loss, _sine_at(weights, first_noise), (x, y), STEPS)


def _sine_at(weights: Tensor, noise: float) -> Relevance:
    return Relevance.at(1, weights, weights.new_tensor([1.0, 0.1, noise]))


def descend(loss_of: Callable[..., float], start: Relevance, data: Sequence[Tensor], steps: int) -> Relevance:
    """L-BFGS on `loss_of(point, *data)`, which leaves its gradient in `point.logs.grad`."""
    best = start
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(data[0].device.type, enabled=False):
        data, logs = [part.clone() for part in data], start.logs.clone().requires_grad_()
        optimiser = torch.optim.LBFGS(
            [logs], max_iter=steps, tolerance_change=GAIN, line_search_fn="strong_wolfe"
        )

        def closure() -> float:
            nonlocal best
            optimiser.zero_grad()
            loss = loss_of(Relevance(start.depth, logs), *data)
            if loss < best.loss:
                best = Relevance(start.depth, logs.detach().clone(), loss)
            # The line search turns an infinite loss into a step of NaN.
            return min(loss, HIGHEST_LOSS)

        optimiser.step(closure)
    return best


def _loss_with_gradient(
    network: Network, point: Relevance, x: Tensor, y: Tensor, noise: float | None
) -> float:
    """Where `point.logs` requires a gradient, that is left in its `grad`."""
    weights, weight, bias, chosen = point.values()
    network = dataclasses.replace(network, depth=point.depth, weight_variance=weight, bias_variance=bias)
    x = x * weights
    own = network.diagonal(x.square().mean(1))
    diagonal = own.value + NOISE_FLOOR * own.value.mean() + (chosen if noise is None else noise)
    # Strips of one triangle: half the work, and each stays in cache.
    parts = cuts(len(x), STRIP)
    strips = [
        network.covariance(
            x[rows] / x.shape[1] @ x[: rows.stop].T, own[..., rows, None], own[..., None, : rows.stop]
        )
        for rows in parts
    ]
    penalty = (DEGREES + 1) / 2 * (point.logs[:-4] / SPREAD).square().div(DEGREES).log1p().sum()
    with torch.no_grad():
        matrix = x.new_zeros(len(x), len(x))
        for rows, strip in zip(parts, strips, strict=True):
            matrix[rows, : rows.stop] = strip
        matrix.diagonal().copy_(diagonal)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        # Targets that look like noise would draw the kernel to a constant, which the fit refuses.
        if failed or strips[0].min() > (1 - LEAST_CONTRAST) * strips[0].max():
            return math.inf
        solved = torch.cholesky_solve(y, factor)
        loss = float((y * solved).sum() / 2 + y.shape[1] * factor.diagonal().log().sum() + penalty)
        if not point.logs.requires_grad:
            return loss
        # Twice the loss's derivative by the matrix, since each entry below the diagonal stands for two.
        slopes = torch.addmm(torch.cholesky_inverse(factor), solved, solved.T, beta=y.shape[1], alpha=-1)
        below = slopes.tril(-1)
    gradients = [below[rows, : rows.stop] for rows in parts]
    torch.autograd.backward([*strips, diagonal, penalty], [*gradients, slopes.diagonal() / 2, None])
    return loss


def describe(relevance: Tensor, names: Sequence[str] | None) -> str:
    """One line on the columns that matter most."""
    if names is None or len(names) != len(relevance):
        names = [f"x[{column}]" for column in range(len(relevance))]
    order = relevance.argsort(descending=True, stable=True).tolist()
    shown = [column for column in order if relevance[column] >= SLIGHT][:SHOWN]
    line = ", ".join(f"{names[column]} {relevance[column]:.2f}" for column in shown)
    if rest := order[len(shown) :]:
        line += f"; the other {len(rest)} at most {relevance[rest[0]]:.2f}"
    return f"Columns that matter, by their weights: {line}"
