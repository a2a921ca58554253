"""From one watched step to the model's calls in it, each with the targets of its output."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.compat.torch import module_names
from gapa_lightning.core.containers import Place, located_tensors, map_tensors
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.core.targets import IGNORED
from gapa_lightning.observe.steps.comparisons import Comparison, Doubt, find_comparisons
from gapa_lightning.observe.steps.sandbox import ModuleCall, Recording
from gapa_lightning.observe.steps.tape import Node, ancestors
from gapa_lightning.observe.steps.tokens import is_shifted
from gapa_lightning.observe.steps.units import Labels, carry_back, merged
from gapa_lightning.observe.tracing.call import BoundCall
from gapa_lightning.observe.tracing.tracer import Tracer

_SOFTMAX, _LOG_SOFTMAX = (functools.partial(link, dim=-1) for link in (torch.softmax, torch.log_softmax))


@dataclass
class LabelledCall:
    """A call, what it returns in plain eval mode, and the labels of that result's parts.

    `units` is set where the step saw a part in other units than this.
    """

    inputs: Inputs
    result: Any
    parts: dict[Place, Labels] = field(default_factory=dict)
    units: Tensor | None = None

    def picked(self, network: BoundCall, values: dict[Place, Tensor]) -> Tensor:
        """What `output` picks from a result whose parts hold these values, and NaN everywhere else."""
        tensors = dict(located_tensors(self.result))
        given = {id(tensors[place]): value for place, value in values.items()}
        blank = torch.tensor(math.nan, dtype=torch.float64)
        picked = network.select(
            map_tensors(self.result, lambda t: given.get(id(t), blank).to(t.device).expand(t.shape))
        )
        return picked[..., 0] if any(self.parts[place].indexed for place in values) else picked

    def examples(self, network: BoundCall) -> tuple[str, Rows] | None:
        """The task and the targets of the part that `output` picks. None if no loss reads it."""
        for task in dict.fromkeys(labels.task for labels in self.parts.values()):
            parts = {place: labels for place, labels in self.parts.items() if labels.task == task}
            compared = {
                p: labels.compared.double().masked_fill(~labels.compared, math.nan)
                for p, labels in parts.items()
            }
            if not self.picked(network, compared).isnan().all():
                target = torch.atleast_1d(
                    self.picked(network, {p: labels.target for p, labels in parts.items()})
                )
                if any(labels.indexed for labels in parts.values()):
                    target = target.nan_to_num(IGNORED).long()
                else:
                    target = _as_targets(task, target, network.select(self.result))
                # A Hugging Face model shifts its labels, even those that were shifted already.
                own = self.inputs.kwargs.get("labels")
                if isinstance(own, Tensor) and own.shape == target.shape and is_shifted(self.inputs, own):
                    target = own
                return task, Rows(self.inputs, target, True)
        return None


def follow(
    recording: Recording,
    network: BoundCall,
    calls: list[ModuleCall],
    task: str | None,
    *,
    fit_units: bool = False,
) -> tuple[list[LabelledCall], list[Doubt]]:
    """Those of the calls whose results the step's losses read, and why any other loss was not followed."""
    tracer = Tracer(module_names(network.model), {})
    found = [LabelledCall(c.inputs, tracer.run(network.callee, c.inputs.map(torch.clone))) for c in calls]
    groups: dict[tuple[int, Place, Node], list[Comparison]] = defaultdict(list)
    units, doubts = {}, []
    for comparison in find_comparisons(recording):
        try:
            key, units[key] = _find_anchor(comparison, calls, found, network.call.units, fit_units)
            groups[key].append(comparison)
        except Doubt as doubt:
            doubts.append(doubt)
    for key, comparisons in groups.items():
        (_, place, anchor), call = key, found[key[0]]
        try:
            labels = _carried(recording, anchor, comparisons, task, doubts)
            labels = _in_units(labels, dict(located_tensors(call.result))[place].shape, units[key])
            if (earlier := call.parts.get(place)) is not None:
                target, compared = merged([earlier.target, labels.target]), earlier.compared | labels.compared
                labels = replace(
                    labels, target=target, compared=compared, plain=labels.plain and earlier.plain
                )
            call.parts[place], call.units = labels, units[key] if call.units is None else call.units
        except Doubt as doubt:
            doubts.append(doubt)
    return [call for call in found if call.parts], doubts


def _carried(
    recording: Recording, anchor: Node, comparisons: list[Comparison], task: str | None, doubts: list[Doubt]
) -> Labels:
    """A comparison that cannot be followed, such as a metric in other units, does not hide the others."""
    try:
        return carry_back(recording, anchor, comparisons, task)
    except Doubt:
        if len(comparisons) == 1:
            raise
    usable = []
    for comparison in comparisons:
        try:
            carry_back(recording, anchor, [comparison], task)
            usable.append(comparison)
        except Doubt as doubt:
            doubts.append(doubt)
    return carry_back(recording, anchor, usable or comparisons, task)


def _find_anchor(
    comparison: Comparison,
    calls: list[ModuleCall],
    found: list[LabelledCall],
    units: Tensor | None,
    fit: bool,
) -> tuple[tuple[int, Place, Node], Tensor | None]:
    """The tensor behind a comparison that is a part of a call's result, perhaps in other units.

    A step may reach it through the call itself, or by running the same layers in its own way.
    """
    behind = ancestors([comparison.compared], through_layers=False)
    parts = [dict(located_tensors(call.result)) for call in found]
    keys = [
        (n, call.returned[node], node)
        for node in behind
        for n, call in enumerate(calls)
        if node in call.returned
    ]
    keys = keys or [(n, place, node) for node in behind for n in range(len(calls)) for place in parts[n]]
    pairs = {key: (key[2].value, parts[key[0]][key[1]]) for key in keys if key[1] in parts[key[0]]}
    pairs = {
        key: (a, b)
        for key, (a, b) in pairs.items()
        if a.numel() == b.numel() and a.is_floating_point() and b.is_floating_point()
    }
    for key, (seen, plain) in pairs.items():
        seen = seen.reshape(plain.shape)
        # A step may take the logits, where `forward` goes on to probabilities.
        links = () if comparison.task == "regression" else (Tensor.sigmoid, _SOFTMAX, _LOG_SOFTMAX)
        if seen.equal(plain) or _agree(seen, plain) or any(_agree(link(seen), plain) for link in links):
            return key, None
    for key, (seen, plain) in pairs.items():
        seen = seen.reshape(plain.shape)
        line = _fitted_line(seen, plain) if fit and units is None else units
        if (
            line is not None
            and line.shape[1] == _channels(plain)
            and _agree(seen, plain, line.to(seen.device))
        ):
            return key, line
    raise Doubt("the loss does not read the model's output, but something else, such as a trained head's")


def _channels(values: Tensor) -> int:
    return values.shape[-1] if values.ndim > 1 else 1


def _fitted_line(seen: Tensor, plain: Tensor) -> Tensor | None:
    x, y = (part.double().reshape(-1, _channels(plain)) for part in (seen, plain))
    slope = ((x - x.mean(0)) * (y - y.mean(0))).sum(0) / (x - x.mean(0)).square().sum(0)
    return (
        torch.stack([slope, y.mean(0) - slope * x.mean(0)]).cpu()
        if len(x) > 3 and (slope > 0).all()
        else None
    )


def _agree(seen: Tensor, plain: Tensor, line: Tensor | None = None) -> bool:
    rounding = 16 * max(torch.finfo(part.dtype).eps for part in (plain, seen) if part.is_floating_point())
    scaled = seen.double() if line is None else seen * line[0]
    size = scaled.abs().nan_to_num(0, 0).max() if scaled.numel() else 0
    mapped = scaled if line is None else scaled + line[1]
    return torch.allclose(mapped, plain.double(), rounding, float((1e-4 + rounding) * size), equal_nan=True)


def _in_units(labels: Labels, shape: torch.Size, line: Tensor | None) -> Labels:
    shape = torch.Size([*shape[:-1], 1]) if labels.indexed else shape
    target, compared, level = (part.reshape(shape) for part in (labels.target, labels.compared, labels.level))
    if line is not None and labels.task == "regression":
        target = target * line[0].to(target) + line[1].to(target)
    return Labels(
        labels.task, target.reshape(shape), compared, level, labels.plain and line is None, labels.indexed
    )


def _as_targets(task: str, target: Tensor, output: Tensor) -> Tensor:
    """In the form that a loader would give them, with `IGNORED` for a missing label."""
    if task == "regression":
        return target.to(torch.promote_types(output.dtype, torch.float32))
    if task == "binary":
        return target.nan_to_num(IGNORED).long()
    hot = target.nan_to_num(0)
    # Along the axis of the classes no label is repeated, and none stands without its zeros.
    axes = [
        axis for axis in range(target.ndim - 1, 0, -1) if target.shape[axis] > 1 and hot.sum(axis).max() <= 1
    ]
    if not axes and target.ndim > 1:
        raise Doubt("its losses give an example several classes")
    axis = min(
        axes or [0], key=lambda axis: int((((target == 0).sum(axis) > 0) & (hot.sum(axis) == 0)).sum())
    )
    return torch.atleast_1d(hot.argmax(axis).masked_fill(hot.sum(axis) == 0, IGNORED))


def narrowing(labels: Labels) -> list[list[int]]:
    """What to take of an output of which the loss reads one column, some columns, or several quantiles."""
    picks = []
    for axis in range(1 - labels.target.ndim, 0):
        compared, level, target = (
            part.movedim(axis, 0).flatten(1) for part in (labels.compared, labels.level, labels.target)
        )
        used, size, levels = compared.any(1).nonzero()[:, 0].tolist(), len(compared), level.nanmean(1)
        if size == 1 or not used:
            continue
        same = not (target - target[used[0]]).abs().gt(1e-4 * target.abs().nanmean()).any()
        if same and levels[used].max() - levels[used].min() > 0.02:
            median = int((levels - 0.5).abs().nan_to_num(1).argmin())
            if abs(levels[median] - 0.5) > 0.01:
                raise Doubt("it predicts several quantiles, and the median is not among them")
            picks.append([axis, median])
        elif len(used) == 1:
            picks.append([axis, -1 if used[0] == size - 1 else used[0]])
        elif axis == -1 and len(used) == used[-1] + 1 - used[0] < size:
            picks.append([axis, used[0], used[-1] + 1])
    return picks
