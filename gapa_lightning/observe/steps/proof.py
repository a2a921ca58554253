"""What a term of the loss asks of each entry of an output, proved by its derivative.

An entry whose derivative is always zero is masked. An amount's derivative changes sign at its target,
whatever lies between the output and the loss. A label's never does: it only says which way is better.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gapa_lightning.core.sampling import scramble
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.steps.loss import Doubt, Term, finite

# The derivative must change sign within this share of the mean error from the target.
NEAR = 1e-3
# Steps that grow so reach any target that a float32 can tell from its neighbours, in this many tries.
GROWTH, TRIES = 8, 16
# A search ends within this share of the target's size, or of the mean error. Both leave room for `NEAR`.
PRECISION, HALVINGS = 1e-8, 64
# A logit this far out stands for certainty: smoothed labels lie well inside it.
CERTAIN = 6.0
# Fewer targets than this may take only two values by chance.
LEAST_TARGETS = 8


class NoTarget(Doubt):
    """A loss that only pushes some predictions one way. No value in the batch is their target."""

    def __init__(self) -> None:
        super().__init__(
            "the loss pushes some predictions up or down without a value at which it turns back. That is so "
            "for censored targets and for rankings, which have no observed value to calibrate on and are not "
            "supported"
        )


@dataclass(frozen=True)
class Labels:
    """Tensors have the output's shape.

    Attributes:
        target: NaN where there is none. Classes are one-hot.
        level: For amounts, the quantile that the loss aims at.
        given: The tensor of the step or the batch that holds these very amounts, if one does.
    """

    task: str
    target: Tensor
    level: Tensor | None = None
    given: Tensor | None = None


class Proof:
    """Moves the `selected` entries of a term's source, and leaves the others as they were."""

    def __init__(self, term: Term, selected: Tensor, batch: Sequence[Tensor]) -> None:
        self.term, self.selected, self.batch = term, selected, batch
        self.whole, self.output = bool(selected.all()), term.value

    def slope(self, value: Tensor | float, others: float = 1.0, dtype: torch.dtype = torch.float64) -> Tensor:
        if not isinstance(value, Tensor):
            value = torch.full(self.output.shape, value, dtype=dtype, device=self.output.device)
        if self.whole:
            return self.term.slope(value, others)
        rest = finite(self.output, value.dtype) * abs(others)
        return self.term.slope(value.where(self.selected, rest), others) * self.selected

    def labels(self, task: str | None) -> Labels | None:
        """`task` is the user's, or the one that earlier batches showed. None if every entry is masked."""
        # Which way a metric is better is unknown, and with it which class it favours.
        classes = self.term.sign is not None
        if classes and task in (None, "classification") and (found := self._one_of_several()):
            return found
        start, slope = self.reach()
        if not slope.any():
            return None
        if classes and task == "binary" and (found := self._yes_or_no(start, slope)):
            return found
        try:
            return _as_task(self._amounts(start, slope, task == "regression"), task)
        except NoTarget:
            if classes and task is None and (found := self._yes_or_no(start, slope)):
                return found
            raise

    def reach(self) -> tuple[Tensor, Tensor]:
        """For each entry a value at which it has a derivative, and that derivative. A masked one has none."""
        start = finite(self.output)
        slope, size = self.slope(start), 1 + float(start.abs().mean().nan_to_num(0))
        typical = float(start.where(slope != 0, math.nan).nanmean().nan_to_num(0))
        # The output may be right, or lie where the loss is flat or undefined.
        for value in (typical, 0.5, 0.0, size, -size, size / NEAR, -size / NEAR):
            if not (missing := self.selected & (slope == 0)).any():
                break
            start, slope = start.masked_fill(missing, value), self.slope(value).where(missing, slope)
        return start, slope

    def _one_of_several(self) -> Labels | None:
        """Along an axis of classes, the loss raises one entry alone, however likely that class already is."""
        axes = [axis for axis in range(self.output.ndim - 1, -1, -1) if self.output.shape[axis] > 1]
        # Equal logits, or probabilities that are all nearly 1.
        slope = self.slope(1 - NEAR, dtype=torch.float32) if axes else self.output
        for axis in axes:
            raised, size = slope < 0, slope.abs().sum(axis, keepdim=True)
            if not size.any() or not raised.sum(axis, keepdim=True).equal((size > 0).long()):
                continue
            if (slope.sum(axis, keepdim=True).abs() <= NEAR * size).all() and (axis or slope.ndim == 1):
                # Logits, of which only differences count. Soft targets would now turn the favourite back.
                margin = math.log(4 * self.output.shape[axis])
                if (self.slope(margin * raised.float())[raised] > 0).any():
                    continue
            elif not self.is_normalised(axis):
                continue
            return Labels("classification", raised.float().where((size > 0) & self.selected, math.nan))
        return None

    def is_normalised(self, axis: int) -> bool:
        """Whether the output holds probabilities or their logarithms, to the rounding of half precision."""
        values = self.output.float()
        shares = values if (values >= 0).all() else values.exp()
        return bool((((shares * self.selected).sum(axis) - 1).abs() < 0.02).all())

    def _yes_or_no(self, start: Tensor, slope: Tensor) -> Labels | None:
        """The loss pushes each entry one way wherever the others are, and lets go once it is far that way."""
        side = -slope.sign()
        towards, away = (self.slope(far * side) for far in (CERTAIN, -CERTAIN))
        mixed = self.slope(uneven(start).abs() - 0.5, others=-1)
        if any((part * side > 0).any() for part in (towards, away, mixed)):
            return None
        if not (towards.abs() < mixed.abs().maximum(away.abs()) / 2).any():
            return None
        return Labels("binary", (side > 0).double().where(side != 0, math.nan))

    def _amounts(self, start: Tensor, slope: Tensor, known: bool) -> Labels:
        """A tensor of the step's is tried first, because that is quick and gives its very values."""
        reached = slope != 0
        if found := self._guessed(start, slope, known):
            return found
        if any(tensor.isinf().any() for tensor in self.term.data if tensor.numel() == int(reached.sum())):
            raise GAPAError("The targets hold infinity. Correct it, or mark it as missing with NaN.")
        target, turned = self._searched(start, slope)
        if found := self._checked(target, reached, known, from_step=False):
            if self.term.spreads:
                # Their mean is the best value, but no target: it varies less than each of them.
                raise Doubt(
                    f"the output has shape {tuple(self.output.shape)} and the targets have another, so the "
                    "loss compares each prediction with several targets"
                )
            return found
        if turned[reached].all():
            raise Doubt("the best value for one prediction depends on other predictions")
        raise NoTarget()

    def own_target(self) -> Tensor | None:
        """The tensor of the step's whose amounts, as they are, the loss asks for."""
        found = self.own_amounts()
        # An error, too, has a best value. It is the same for all rows.
        return None if found is None or len(found.target[~found.target.isnan()].unique()) < 2 else found.given

    def own_amounts(self) -> Labels | None:
        """A regression's targets, if that takes no search."""
        start, slope = self.reach()
        return self._guessed(start, slope, True) if slope.any() else None

    def _guessed(self, start: Tensor, slope: Tensor, known: bool) -> Labels | None:
        reached = slope != 0
        masks = {int(mask.sum()): mask for mask in (reached, self.selected, torch.ones_like(reached))}
        for tensor in (*self.term.data, *self.batch):
            if tensor.numel() in masks and tensor.layout is torch.strided and not tensor.is_complex():
                guess = start.masked_scatter(masks[tensor.numel()], tensor.to(start).flatten())
                if found := self._checked(guess.where(reached, start), reached, known, from_step=True):
                    return replace(found, given=tensor)
        return None

    def _searched(self, start: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """By bisection, where each derivative ends. And whether one of the other sign was met beyond it."""
        side, turned = -slope.sign(), torch.zeros_like(self.selected)

        def is_short(value: Tensor) -> Tensor:
            push = self.slope(value) * side
            turned.logical_or_(push > 0)
            return push < 0

        short, step = start, side * (float((start - start.mean()).abs().mean()) or 1.0)
        for _ in range(TRIES):
            if not (further := is_short(start + step)).any():
                break
            short, step = (start + step).where(further, short), (step * GROWTH).where(further, step)
        past = start + step
        for _ in range(HALVINGS):
            middle = (short + past) / 2
            size = middle.abs().minimum((middle - start).abs().mean()) + (middle - start).abs().mean()
            if ((past - short).abs() <= PRECISION * size).all():
                break
            further = is_short(middle)
            short, past = middle.where(further, short), past.where(further, middle)
        return middle, turned

    def _checked(self, target: Tensor, reached: Tensor, known: bool, *, from_step: bool) -> Labels | None:
        """The proof: every derivative changes sign at `target`, while the other entries and outputs move."""
        error = (target - finite(self.output)).abs()[reached]
        if not error.isfinite().all():
            return None
        size = float(error.median()) or float(error.mean()) or 1.0
        # A loss may be flat within some distance of its target.
        for distance in (NEAR * size, size) if from_step else (NEAR * size,):
            offset = distance * uneven(target)
            first, second = self.slope(target + offset, 0.9), self.slope(target - offset, 0.8)
            above, below = first.where(offset > 0, second), second.where(offset > 0, first)
            if (first * reached).any() or (second * reached).any():
                break
        turns = reached & (above.sign() * below.sign() < 0)
        if not (turns == reached).all():
            # A batch may by chance hold only targets on a bound.
            on_bounds = known and self.term.sign and ((target == 0) | (target == 1))[reached].all()
            # From inside, the loss must push towards a bound for it to be the target.
            if (
                self.term.sign
                and (reached & (above.sign() * below.sign() == 0) & ((above < 0) | (below > 0))).any()
            ):
                return None
            if not from_step or not (turns.any() or on_bounds):
                return None
            if not self._is_clamped(target, reached & ~turns, above, below, distance):
                return None
        level = below.abs() / (above.abs() + below.abs())
        return Labels("regression", target.where(reached, math.nan), level.where(turns, math.nan))

    def _is_clamped(
        self, target: Tensor, flat: Tensor, above: Tensor, below: Tensor, distance: float
    ) -> bool:
        """Beyond a clamp on the output the loss is flat for all entries. Censoring makes it so for some."""
        # A count of 0 lies on the edge of the values for which the loss is defined.
        explained = ~flat
        if not self.term.is_defined(torch.full_like(target, -distance)):
            explained |= (target == 0) & (above > 0)
        for side, beyond in ((1, above), (-1, below)):
            # An entry that is flat on both sides lies beyond the end that its target is nearer to.
            far = flat & (beyond == 0) & (above.ne(below) | (side * (target - target.mean()) > 0))
            if far.any() and not self.slope(side * float((side * target[far]).min() + distance)).any():
                explained |= far
        return bool(explained.all())


def uneven(like: Tensor) -> Tensor:
    """Fixed numbers of either sign, between 0.5 and 1.5 in size."""
    bits = scramble(torch.arange(like.numel(), device=like.device)).view(like.shape)
    return (0.5 + (bits % 64 + 0.5).to(like) / 64) * (1 - 2 * (bits < 0).to(like))


def _as_task(amounts: Labels, task: str | None) -> Labels:
    """Targets with only two values are classes, if they are one-hot or smoothed or if the task says so."""
    target, labelled = amounts.target, ~amounts.target.isnan()
    if task == "regression":
        return amounts
    values = target[labelled]
    lowest, highest = values.aminmax()
    high = target > (lowest + highest) / 2 if highest - lowest > NEAR else target > 0.5
    two_values = bool(((values - lowest).minimum(highest - values) <= NEAR * (1 + highest - lowest)).all())
    one_hot = (
        target.shape[-1:].numel() > 1 and target.ndim > 1 and high.sum(-1).equal(labelled.any(-1).long())
    )
    if task is None and two_values and len(values) >= LEAST_TARGETS:
        smoothed = (
            lowest < highest and lowest % 1 != 0 and highest % 1 != 0 and lowest < 0.5 < highest < CERTAIN
        )
        task = "classification" if one_hot else "binary" if smoothed else None
    if task is None:
        return amounts
    if not two_values or (task == "classification" and not one_hot):
        raise Doubt(f"its loss is for amounts, but the task is {task!r}")
    return Labels(task, high.double().where(labelled, math.nan))
