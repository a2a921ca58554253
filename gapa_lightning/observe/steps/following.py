"""From a watched step to the targets of one call of the model, in the units of that call's output."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gapa_lightning.core.containers import Place, located_tensors, map_tensors, tensors_in
from gapa_lightning.core.rows import Inputs
from gapa_lightning.core.targets import IGNORED, same_but_for_ones
from gapa_lightning.observe.steps.loss import Doubt, Summand, Term, finite, summands
from gapa_lightning.observe.steps.proof import Labels, NoTarget, Proof
from gapa_lightning.observe.steps.tape import Node, Tape, ancestors, between, replay
from gapa_lightning.observe.steps.watching import Recording
from gapa_lightning.observe.steps.weighting import entry_weights, row_weights
from gapa_lightning.observe.tracing.call import BoundCall
from gapa_lightning.observe.tracing.ragged import uneven_weights

# Two computations of one value differ by less than this share of the largest, or by 16 roundings.
SAME = 1e-4


@dataclass(frozen=True, eq=False)
class Junction:
    """The last tensor that the step and a part of the call's result have in common.

    Usually that is the part itself. But the call may go on from there, as to probabilities or to the data's
    units, and the step may have run the same layers in a way of its own.

    Attributes:
        nodes: The tensor in the step, each time that it was computed there.
        onward: The way in the call from that tensor to the part at `place`.
        logged: Whether the part is that tensor's exponential. Targets are then proved in the part's units,
            since a count of 0 has no logarithm.
    """

    nodes: list[Node]
    place: Place
    onward: list[Node]
    logged: bool = False

    def carried(self, value: Tensor) -> Tensor:
        """What the part would be if the common tensor had this value."""
        first, last = self.onward[0], self.onward[-1]
        return replay(self.onward, {first: value.reshape(first.value.shape)}, value.dtype)[last]


class Targets(NamedTuple):
    """In the form that a loader would give them, and `(rows,)` weights where the loss has any."""

    values: Tensor
    weight: Tensor | None


class FollowedCall:
    """A call of the model in plain eval mode, beside a step that has the same weights."""

    def __init__(self, network: BoundCall, inputs: Inputs, recording: Recording) -> None:
        self.inputs, self.recording, self.batch = inputs, recording, tensors_in(recording.raw.content)
        self.summands: list[Summand] = summands(recording)
        own = inputs.map(torch.clone)
        with Tape() as tape:
            self.result = network.callee(*own.args, **own.kwargs)
        self.parts = dict(located_tensors(self.result))
        behind = ancestors(summand.node for summand in self.summands)
        self.junctions: list[Junction] = []
        for place, part in self.parts.items():
            if part.is_floating_point() and (end := tape.node_of(part)):
                logged = network.call.link is not None and end.name == "exp"
                found = _junction(place, end.parents[0], behind) if logged else []
                found = [Junction(j.nodes, place, [end], True) for j in found if len(j.onward) == 1]
                self.junctions += found or _junction(place, end, behind)

    def terms(self, junction: Junction) -> list[Term]:
        """Those that compare it with something. The others, such as a penalty on its size, say nothing."""
        terms = (Term(junction.nodes, summand, logged=junction.logged) for summand in self.summands)
        return [term for term in terms if term.data and term.is_differentiable]

    def picked(self, network: BoundCall, junction: Junction, value: Tensor) -> Tensor:
        """The prediction if the common tensor had this value. NaN where it comes from another part."""
        part, carried = self.parts[junction.place], junction.carried(value)

        def stand_in(tensor: Tensor) -> Tensor:
            return carried if tensor is part else value.new_full((), math.nan).expand(tensor.shape)

        return network.select(map_tensors(self.result, stand_in))

    def selected(self, network: BoundCall, junction: Junction) -> Tensor:
        """The entries of the common tensor on which the prediction depends."""
        like = junction.nodes[0].value
        if len(junction.onward) == 1 and network.select(self.result) is self.parts[junction.place]:
            return torch.ones((), dtype=torch.bool, device=like.device).expand(like.shape)
        found = torch.zeros_like(like, dtype=torch.bool)
        # At its own value a function may be flat, and at any one other it may be undefined.
        for value in (finite(like), torch.full_like(like, 0.5, dtype=torch.float64)):
            with torch.enable_grad():
                picked = torch.atleast_1d(self.picked(network, junction, value.requires_grad_()))
                if picked.requires_grad:
                    found |= torch.autograd.grad(picked, value, uneven_weights(picked))[0].nan_to_num(0) != 0
        return found

    def targets(self, network: BoundCall, task: str, own: Tensor | None) -> Targets | None:
        """None if no loss reads the prediction.

        Args:
            own: The batch's target by its form, where it has one.
        """
        if network.call.link is not None and (declared := self._declared(network.call.weighted)):
            return declared
        found, weights = [], None
        for junction in self.junctions:
            selected = self.selected(network, junction)
            terms = self.terms(junction) if selected.any() else []
            for term, labels in _proved([Proof(term, selected, self.batch) for term in terms], task):
                found.append(self._as_targets(network, junction, labels))
                if weights is None and network.call.weighted and task == "regression":
                    weights = entry_weights(term, labels, self.recording.data)
        return Targets(target := _agreed(found, own), row_weights(weights, len(target))) if found else None

    def _declared(self, weighted: bool) -> Targets | None:
        """Where the prediction is the mean of a distribution, the targets are what it scored."""
        for scored in self.recording.scored:
            mean, result = scored.mean.value, scored.result
            terms = [term for summand in self.summands if (term := Term([result], summand)).nodes]
            alike = scored.value.numel() == mean.numel() == self.result.numel()
            if not terms or not alike or not is_close(mean, self.result):
                continue
            weight = terms[0].slope(finite(result.value)).abs()
            weight = weight.view(*weight.shape, *[1] * (mean.ndim - weight.ndim)).expand_as(mean)
            unscored = ~weight.reshape(len(mean), -1).any(1)
            for node in (node for junction in self.junctions for node in junction.nodes):
                pushed = Term([node], Summand(terms[0].end, 1)).slope(finite(node.value))
                if len(pushed) == len(mean) and pushed[unscored].any():
                    raise NoTarget()
            target = scored.value.reshape(mean.shape).float().where(weight != 0, math.nan)
            weights = weight.where(weight != 0, math.nan) / weight.max() if weighted else None
            return Targets(target.view(self.result.shape), row_weights(weights, len(mean)))
        return None

    def _as_targets(self, network: BoundCall, junction: Junction, labels: Labels) -> Tensor:
        target = self.picked(network, junction, labels.target)
        if labels.task == "regression":
            dtype = torch.promote_types(network.select(self.result).dtype, torch.float32)
            return torch.atleast_1d(target.to(dtype))
        if len(junction.onward) > 1 or "output" in network.code:
            # Whatever follows, an entry is the label if raising it raises the prediction.
            raised, lowered = (
                self.picked(network, junction, 0.5 + side * (labels.target - 0.5)) for side in (0.5, -0.5)
            )
            target = (raised - lowered).sign().clamp_min(0).where(~raised.isnan(), math.nan)
        if labels.task == "binary":
            return torch.atleast_1d(target.nan_to_num(IGNORED).long())
        return _class_indices(target)


def _junction(place: Place, end: Node, behind: list[Node]) -> list[Junction]:
    """At the nearest of `end`'s ancestors that is also `behind` the step's losses, if there is one."""
    floats = [node for node in behind if node.value.is_floating_point()]
    for common in (node for node in ancestors([end]) if node.value.is_floating_point()):
        alike = [node for node in floats if node.value.numel() == common.value.numel()]
        twins = [node for node in alike if node.value.flatten().equal(common.value.flatten())]
        twins = twins or [node for node in alike if is_close(node.value, common.value)]
        if twins:
            first = [node for node in twins if set(ancestors(node.parents)).isdisjoint(twins)]
            return [Junction(first, place, between([common], end))]
    return []


def is_close(first: Tensor, second: Tensor) -> bool:
    rounding = 16 * max(torch.finfo(part.dtype).eps for part in (first, second))
    first, second = first.flatten().double(), second.flatten().double().to(first.device)
    size = float(finite(second).abs().max()) if len(second) else 0.0
    return torch.allclose(first, second, 0, max(SAME, rounding) * size, equal_nan=True)


def _proved(proofs: list[Proof], task: str) -> list[tuple[Term, Labels]]:
    """A term that cannot be read, such as a second kind of loss, does no harm where others give labels."""
    if task == "regression" and len(proofs) > 1 and all(proof.term.sign is None for proof in proofs):
        # Of many metrics some name the targets, which spares a long search in each of the others.
        with suppress(Doubt):
            if named := [(proof.term, labels) for proof in proofs if (labels := proof.own_amounts())]:
                return named
    found, doubts = [], []
    for proof in proofs:
        try:
            labels = proof.labels(task)
        except Doubt as doubt:
            doubts.append((doubt, proof))
        else:
            # A loss may mask a whole batch. A metric that is flat says nothing.
            blank = Labels(task, torch.full_like(proof.output, math.nan, dtype=torch.float32))
            found += [(proof.term, labels or blank)] * (labels is not None or proof.term.sign is not None)
    for reason, proof in doubts:
        # A metric may be anything, but a loss that reads further entries hides what they should be.
        if found and proof.term.sign is None:
            continue
        unread = proof.reach()[1] != 0
        for _, labels in found:
            unread &= labels.target.isnan()
        if unread.any():
            raise reason
    return found


def _class_indices(one_hot: Tensor) -> Tensor:
    for axis in range(one_hot.ndim - 1, -1, -1):
        # Along the axis of the classes, each example has one label or no entry at all.
        count = one_hot.sum(axis)
        if one_hot.shape[axis] > 1 and ((count == 1) | one_hot.isnan().all(axis)).all():
            return torch.atleast_1d(one_hot.argmax(axis).masked_fill(count != 1, IGNORED))
    raise Doubt("the output does not hold all the classes that the loss reads")


def is_labelled(target: Tensor) -> Tensor:
    return ~target.isnan() if target.is_floating_point() else target != IGNORED


def same_targets(first: Tensor, second: Tensor, where: Any = ...) -> bool:
    """But for their type, rounding, and axes of size 1."""
    if not same_but_for_ones(first.shape, second.shape):
        return False
    first, second = first[where].double(), second.reshape(first.shape)[where].double()
    return torch.allclose(
        first, second, 1e-6, 1e-6 * float(finite(second).abs().mean().nan_to_num(0)), equal_nan=True
    )


def is_constant(target: Tensor) -> bool:
    return len(target[is_labelled(target)].unique()) < 2


def _agreed(targets: list[Tensor], own: Tensor | None) -> Tensor:
    """Where terms disagree, as a teacher's or a prior's may, those with the batch's own targets count."""
    choices = [targets]
    if len(targets) > 1:
        choices.append([t for t in targets if own is not None and same_targets(t, own, is_labelled(t))])
        choices.append([target for target in targets if not is_constant(target)])
    for first, *rest in filter(None, choices):
        for target in rest:
            first = first.where(is_labelled(first), target)
        if all(same_targets(target, first, is_labelled(target)) for target in rest):
            return first
    raise Doubt("its losses compare the output with different targets")
