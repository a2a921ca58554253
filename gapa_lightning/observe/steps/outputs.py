"""Finding the part of a model's result that a step's loss takes for the prediction."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.steps.following import FollowedCall, Junction, is_close, is_constant
from gapa_lightning.observe.steps.loss import Doubt
from gapa_lightning.observe.steps.proof import Labels, NoTarget, Proof
from gapa_lightning.observe.steps.tape import ancestors
from gapa_lightning.observe.tracing.call import BoundCall
from gapa_lightning.observe.tracing.outputs import is_within, select_output

# Up to this many columns, such as a distribution's parameters, are also tried one by one.
MOST_COLUMNS = 8
# Quantiles whose levels differ by less than this are the same.
LEVEL = 0.01


class SeveralOutputs(Doubt):
    """`outputs` holds the values of the option `output` that would each settle it."""

    def __init__(self, outputs: list[Any]) -> None:
        self.outputs = [
            output[0] if len(output) == 1 and isinstance(output[0], str) else output for output in outputs
        ]
        super().__init__(f"its losses read several outputs, {' and '.join(map(repr, self.outputs))}")


def find_output(calls: list[FollowedCall], network: BoundCall, task: str | None) -> tuple[Any, str] | None:
    """The value of the option `output`, and the task. None if no loss reads any of the calls."""
    found = [predictions for call in calls if (predictions := _predictions(call, network, task))]
    # Beside auxiliary outputs, the one that is named `logits` is the prediction.
    found = [[pair for pair in predictions if pair[0] is None][:1] or predictions for predictions in found]
    if several := next((predictions for predictions in found if len(predictions) > 1), None):
        if network.output is not None or "output" in network.code:
            raise Doubt("its losses take the chosen output for several tasks")
        raise SeveralOutputs([output for output, _ in several])
    # A batch of fractions may by chance hold only zeros and ones.
    return min(
        (predictions[0] for predictions in found), key=lambda pair: pair[1] != "regression", default=None
    )


def _predictions(call: FollowedCall, network: BoundCall, task: str | None) -> list[tuple[Any, str]]:
    """The output and the task of each prediction that a loss is proved to read."""
    chosen = network.output is not None or "output" in network.code
    found: dict[tuple[Junction, str], list[Labels]] = {}
    doubts: list[Doubt] = []
    for junction in sorted(call.junctions, key=lambda junction: len(junction.onward)):
        if found and len(junction.onward) > 1:
            break
        everything = torch.ones_like(junction.nodes[0].value, dtype=torch.bool)
        selected = call.selected(network, junction) if chosen else everything
        for term in call.terms(junction) if selected.any() else []:
            try:
                proved = _whole_or_by_column(Proof(term, selected, call.batch), task, chosen)
            except Doubt as doubt:
                doubts.append(doubt)
                continue
            for labels in proved:
                found.setdefault((junction, labels.task), []).append(labels)
    if doubts and not found:
        raise doubts[0]
    # A penalty has the same target everywhere, and a part that another is made from is not the final one.
    found = {
        key: all_ for key, all_ in found.items() if not all(is_constant(x.target) for x in all_)
    } or found
    earlier = set(ancestors(parent for junction, _ in found for parent in junction.nodes[0].parents))

    def output(junction: Junction, labels: list[Labels]) -> Any:
        """The user's choice stands, but for a pick of the median from a part that they have named."""
        if "output" in network.code:
            return network.output
        own = _output(call, network, junction, labels)
        is_pick = (
            isinstance(own, list) and len(own) > len(junction.place) > 0 and is_within(own, network.output)
        )
        return own if not chosen or (is_pick and call.selected(network, junction).all()) else network.output

    return [
        (output(junction, labels), kind)
        for (junction, kind), labels in found.items()
        if junction.nodes[0] not in earlier
    ]


def _whole_or_by_column(proof: Proof, task: str | None, chosen: bool) -> list[Labels]:
    try:
        return [labels for labels in [_of_reached(proof, task)] if labels is not None]
    except Doubt as whole:
        reason: Doubt = whole
        columns = proof.output.shape[-1] if proof.output.ndim > 1 else 1
        if chosen or task not in (None, "regression") or not 1 < columns <= MOST_COLUMNS:
            raise
        found = []
        for column in torch.eye(columns, dtype=torch.bool, device=proof.output.device):
            try:
                found.append(Proof(proof.term, proof.selected & column, proof.batch).labels("regression"))
            except Doubt as doubt:
                # A spread is only ever pushed one way, which says nothing of the targets.
                reason = reason if isinstance(doubt, NoTarget) else doubt
        if not any(found):
            raise reason from None
        return [labels for labels in found if labels is not None]


def _of_reached(proof: Proof, task: str | None) -> Labels | None:
    """Classes leave no mark on the columns that the term does not read."""
    labels = proof.labels(task)
    if labels is None or labels.task != "classification" or proof.output.ndim != 2:
        return labels
    read = (proof.slope(0.5, dtype=torch.float32) != 0).any(0)
    narrower = Proof(proof.term, proof.selected & read, proof.batch)
    return labels if read.all() or proof.is_normalised(-1) else narrower.labels(labels.task)


def _output(call: FollowedCall, network: BoundCall, junction: Junction, labels: list[Labels]) -> Any:
    """Of a part, the loss may read one column, some columns, or several quantiles."""
    target = junction.carried(_merged([part.target for part in labels]))
    level = torch.full_like(target, 0.5)
    if labels[0].level is not None and target.numel() == labels[0].level.numel():
        level = _merged([part.level for part in labels if part.level is not None]).view_as(target)
    picks = []
    for axis in range(1 - target.ndim, 0):
        targets, levels = (part.movedim(axis, 0).flatten(1) for part in (target, level))
        used, size = (~targets.isnan()).any(1).nonzero()[:, 0].tolist(), len(targets)
        levels = levels.nanmean(1)
        if size == 1 or not used:
            continue
        if levels[used].max() - levels[used].min() > LEVEL and is_close(*targets[[used[0], used[-1]]]):
            # Without a median among them, the calibration's bias makes up for the nearest one's distance.
            picks.append([axis, int((levels - 0.5).abs().nan_to_num(1).mul(1 / LEVEL).round().argmin())])
            continue
        pick = [axis, -1 if used[0] == size - 1 else used[0]]
        pick = pick if len(used) == 1 else [axis, used[0], used[-1] + 1]
        in_a_row = len(used) == 1 or (axis == -1 and len(used) == used[-1] + 1 - used[0] < size)
        # Columns that merely had no label in this batch are still part of the prediction.
        rest = (
            ~call.selected(replace(network, output=[*junction.place, pick]), junction) if in_a_row else None
        )
        if rest is not None and all(term.leaves_out(rest) for term in call.terms(junction)):
            picks.append(pick)
    with suppress(GAPAError):
        if not picks and select_output(call.result, None) is call.parts[junction.place]:
            return None
    return [*junction.place, *picks]


def _merged(parts: list[torch.Tensor]) -> torch.Tensor:
    merged = torch.full_like(parts[0], math.nan)
    for part in parts:
        merged = merged.where(~merged.isnan(), part)
    return merged
