"""Carrying a loss's targets back to the entries and the units of the model's output."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from gapa_lightning.core.sampling import scramble
from gapa_lightning.core.targets import IGNORED, same_but_for_ones
from gapa_lightning.observe.steps.comparisons import Comparison, Doubt
from gapa_lightning.observe.steps.sandbox import Recording
from gapa_lightning.observe.steps.tape import Node, Tape, ancestors

LINKS = {"softmax": "classification", "log_softmax": "classification"}
LINKS |= dict.fromkeys(("sigmoid", "log_sigmoid", "special_expit"), "binary")
# What a step does to probabilities on their way into a loss.
AFTER_LINKS = ("log", "clamp", "clip", "clamp_min")
# A map must be affine this many typical errors away, so that a clamp shows before a later batch meets it.
REACH = 30
# Beyond this, one-hot targets would cost many times the model's own pass.
MANY_CLASSES = 256


@dataclass(frozen=True)
class Labels:
    """What comparisons say of each entry of one output. Tensors have its shape, and are float64.

    Attributes:
        target: NaN where there is none. For classes it is one-hot.
        compared: Which entries reach a loss at all, whatever their weight there.
        level: For amounts, the quantile that the loss aims at.
        plain: Whether no batch could have an entry that is masked, or a target that the step changed.
        indexed: Whether the tensors' last axis has size 1 and `target` holds class indices, for many classes.
    """

    task: str
    target: Tensor
    compared: Tensor
    level: Tensor
    plain: bool
    indexed: bool = False


class _Path:
    """The map from `anchor` to what is compared, with any softmax or sigmoid taken out. It must be affine."""

    def __init__(self, tape: Tape, anchor: Node, comparison: Comparison) -> None:
        self.tape, self.anchor, self.end = tape, anchor, comparison.compared
        self.nodes = tape.descendants([anchor]) & set(ancestors([self.end]))
        steps = self.nodes - {anchor}
        outside = [p for node in steps for p in node.parents if p.live and p not in self.nodes]
        if any(node.weighted for node in steps) or any(p.value.is_floating_point() for p in outside):
            raise Doubt("what the loss reads depends on other weights than those behind the output")
        links = [node for node in steps if node.name in LINKS]
        self.link = LINKS[links[0].name] if links else None
        # Under a loss for classes, the output may be probabilities already.
        after = steps if comparison.task in ("classification", "binary") else tape.descendants(links) & steps
        self.skipped = {*links, *(node for node in after if node.name in AFTER_LINKS)}
        self.start = anchor.value.detach().double().nan_to_num(0, 0, 0).requires_grad_()
        self.value = self(self.start)
        if not self.value.requires_grad:
            raise self.doubt()
        self.slope = self._pulled(torch.ones_like(self.value))

    def __call__(self, value: Tensor) -> Tensor:
        return self.tape.replay(self.anchor, value, self.nodes, self.skipped)[self.end]

    def _pulled(self, cotangent: Tensor) -> Tensor:
        return torch.autograd.grad(self.value, self.start, cotangent, retain_graph=True)[0]

    def carried(self, change: Tensor) -> Tensor:
        """The change of the anchor that changes the compared tensor so: `change / slope`, entry by entry."""
        return torch.where(self.slope != 0, self._pulled(change) / self.slope.square(), 0)

    def check(self, size: float) -> None:
        value, places = self.value.detach(), torch.arange(self.value.numel(), device=self.value.device)
        trial = size * (1 + scramble(places) % 64 / 64).view(value.shape).double()
        step, rounding = self.carried(trial), 8 * torch.finfo(self.end.value.dtype).eps
        for factor in (1, REACH, -REACH):
            moved = self(self.start.detach() + factor * step) - value
            allowed = 1e-3 * abs(factor) * trial + rounding * (value.abs() + abs(factor) * trial)
            # An entry that does not move has been masked.
            if (value.isfinite() & (moved != 0) & ~((moved - factor * trial).abs() <= allowed)).any():
                raise self.doubt()

    def doubt(self) -> Doubt:
        names = dict.fromkeys(node.name for node in self.tape.nodes if node in self.nodes - {self.anchor})
        return Doubt(
            f"between the output and the loss stands more than a change of units ({', '.join(names)})"
        )


@torch.enable_grad()
def carry_back(
    recording: Recording, anchor: Node, comparisons: Sequence[Comparison], task: str | None
) -> Labels:
    """`comparisons` all read `anchor`. `task` is the user's, or the one that earlier batches showed."""
    if task in (None, "classification") and len(comparisons) == 1:
        with suppress(RuntimeError):
            if (labels := _by_index(recording, anchor, comparisons[0])) is not None:
                return labels
    paths = [_Path(recording.tape, anchor, comparison) for comparison in comparisons]
    tasks, targets = zip(*(_target(p, c, task) for p, c in zip(paths, comparisons, strict=True)), strict=True)
    if len(set(tasks)) > 1 or task not in (None, tasks[0]):
        raise Doubt(
            f"its losses are for {' and '.join(sorted({*tasks}))}" + f", but task is {task!r}" * bool(task)
        )
    target, output = merged(targets), paths[0].start.detach()
    compared = torch.stack([path.slope != 0 for path in paths]).any(0)
    slopes, plain = _loss_slopes(recording, anchor, comparisons, paths)
    if tasks[0] == "regression":
        size = float((target - output).abs().nanmedian().nan_to_num(1)) or 1.0
        above, below = (slopes(target.where(~target.isnan(), output) + side * size) for side in (1, -1))
        counts, level = above + below > 0, below / (above + below)
        # A loss may be flat near its target or far from it.
        for factor in (1e-3, 1e3) if not counts.all() else ():
            counts |= slopes(target.where(~target.isnan(), output) + factor * size) > 0
    else:
        counts, level = slopes(torch.full_like(output, 0.5)) > 0, torch.full_like(output, 0.5)
    plain = plain and all(comparison.is_plain for comparison in comparisons)
    return Labels(tasks[0], target.where(counts, math.nan), compared, level, plain)


def _by_index(recording: Recording, anchor: Node, comparison: Comparison) -> Labels | None:
    """Where a loss reads whole rows of many logits, their numbers are sent down the path in their place."""
    logits, compared, labels = anchor.value.detach(), comparison.compared.value.detach(), comparison.target
    classes, tape = logits.shape[-1], recording.tape
    if comparison.task != "classification" or labels.is_floating_point() or not classes >= MANY_CLASSES:
        return None
    nodes = tape.descendants([anchor]) & set(ancestors([comparison.compared]))
    if compared.shape[1:2] != (classes,) or any(node.weighted for node in nodes - {anchor}):
        return None
    count = logits.numel() // classes
    numbers = torch.arange(count, device=logits.device).double().view(*logits.shape[:-1], 1).expand_as(logits)
    links = [node for node in nodes - {anchor} if node.name == "log_softmax"]
    rows = tape.replay(anchor, numbers, nodes, links)[comparison.compared].select(1, 0).flatten()
    rows = rows.nan_to_num(0).long().clamp(0, count - 1)
    own, seen = (
        logits[..., :8].reshape(count, 8)[rows].float(),
        compared[:, :8].movedim(1, -1).reshape(-1, 8).float(),
    )
    if not torch.allclose(own.log_softmax(1), seen.log_softmax(1), atol=1e-3):
        return None
    known, plain = labels != comparison.options.get("ignore_index", IGNORED), comparison.is_plain
    if comparison.node.value.ndim:
        slopes, unmasked = _loss_slopes(recording, comparison.node, [comparison], [])
        known, plain = known & (slopes(torch.ones_like(labels, dtype=torch.float64)) > 0), plain and unmasked
    target = numbers.new_full((count,), math.nan)
    target[rows[known.flatten()]] = labels[known].double()
    target = target.view(*logits.shape[:-1], 1)
    read = torch.zeros(count, dtype=torch.bool, device=rows.device).index_fill(0, rows, True).view_as(target)
    return Labels("classification", target, read, torch.full_like(target, 0.5), plain, indexed=True)


def merged(targets: Sequence[Tensor]) -> Tensor:
    stacked = torch.stack(list(targets))
    first = stacked.gather(0, (~stacked.isnan()).byte().argmax(0, keepdim=True))[0]
    if ((stacked - first).abs() > 1e-4 * first.abs().nanmean()).any():
        raise Doubt("its losses compare the output with different targets")
    return first


def _target(path: _Path, comparison: Comparison, asked: str | None) -> tuple[str, Tensor]:
    task, target, value = comparison.task, comparison.target.double(), path.value.detach()
    if task is None:
        raise Doubt(f"{comparison.node.name} does not say in which units its target is")
    if task == "classification" and not comparison.target.is_floating_point():
        target = _one_hot(comparison, value.shape)
    elif same_but_for_ones(target.shape, value.shape):
        target = target.reshape(value.shape)
    elif torch.broadcast_shapes(target.shape, value.shape) == value.shape:
        target = target.expand_as(value)
    else:
        raise Doubt(f"the loss broadcasts {tuple(value.shape)} against targets of {tuple(target.shape)}")
    link = path.link or (
        task if task != "regression" and comparison.node.name != "binary_cross_entropy" else None
    )
    known = ~target.isnan()
    if task == "binary" or link == "binary":
        # Under a mask, the value that stands for "no label" may be anything whole.
        known &= (target >= 0) & (target <= 1) | (target % 1 != 0)
    whole = bool(((target == 0) | (target == 1))[known].all())
    if link is None and task == "regression" and _is_one_hot(target, asked):
        link, whole, target = "classification", True, (target == target.amax(-1, keepdim=True)).double()
    if whole and (link or task) != "regression" and (asked != "regression" or link):
        path.check(1.0)
        if (path.slope < 0).any():
            raise Doubt("the loss reads the output with its sign changed")
        signs = path.carried(torch.where(known, 2 * target - 1, 0))
        return link or task, torch.where(signs == 0, math.nan, (signs > 0).double())
    if link is None and path.skipped:
        raise path.doubt()
    if link == "binary" and ((target > 0) & (target < 1))[known].all():
        target = target.logit()
    elif link is not None:
        raise Doubt("its targets are fractions, and the output holds their logits")
    errors = (target - value).where(known, 0)
    path.check(float(errors[known].abs().nan_to_num(0, 0).median().nan_to_num(1)) or 1.0)
    labelled = path.carried(known.double()) != 0
    return "regression", (path.start.detach() + path.carried(errors)).where(labelled, math.nan)


def _one_hot(comparison: Comparison, shape: torch.Size) -> Tensor:
    axis, labels = min(1, len(shape) - 1), comparison.target
    classes = torch.arange(shape[axis], device=labels.device).view(-1, *[1] * (len(shape) - axis - 1))
    hot = (labels.unsqueeze(axis) == classes).double()
    return hot.masked_fill(
        labels.unsqueeze(axis) == comparison.options.get("ignore_index", IGNORED), math.nan
    )


def _is_one_hot(target: Tensor, asked: str | None) -> bool:
    """Class indices under a squared error, with any two values in place of 0 and 1."""
    if target.ndim < 2 or target.shape[-1] < 2 or asked not in (None, "classification"):
        return False
    single = bool(((target == target.amax(-1, keepdim=True)).sum(-1) == 1).all())
    return single and (asked is not None or (len(target) > 1 and len(target.unique()) == 2))


def _loss_slopes(
    recording: Recording, anchor: Node, comparisons: Sequence[Comparison], paths: list[_Path]
) -> tuple[Callable[[Tensor], Tensor], bool]:
    """How steeply the loss depends on each entry of the anchor, at any value. And whether it has no mask."""
    tape, starts = recording.tape, [comparison.node for comparison in comparisons]
    after = tape.descendants(starts)
    if named := [loss for loss in recording.losses if loss in after]:
        after &= set(ancestors(named))
    # The first single numbers: what follows them cannot tell one entry from another.
    sums = [n for n in after if n.value.ndim == 0 and n.value.is_floating_point()]
    sums = [n for n in sums if n in starts or any(p in after and p.value.ndim for p in n.parents)] or named
    between = {node for path in paths for node in path.nodes} - {anchor}
    nodes = (after & set(ancestors(sums))) | between

    def slopes(value: Tensor) -> Tensor:
        value = value.detach().requires_grad_()
        values = tape.replay(anchor, value, nodes)
        totals = [values[node].sum() for node in sums if values[node].requires_grad]
        parts = [torch.autograd.grad(t, value, retain_graph=True, allow_unused=True)[0] for t in totals]
        return sum((part.abs().nan_to_num(0) for part in parts if part is not None), torch.zeros_like(value))

    others = nodes - set(starts)
    return slopes, not any(n.data or "nan" in n.name or n.value.dtype is torch.bool for n in others)
