"""How a tensor that `predict_step` returned comes from the prediction: which entry is which, and by what."""

import math
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from gapa_lightning.core.containers import located_tensors, map_tensors, tensors_in
from gapa_lightning.core.prediction import Prediction, RegressionPrediction
from gapa_lightning.core.prediction.mapped import MappedPrediction
from gapa_lightning.core.prediction.maps import Curves
from gapa_lightning.core.rows import Inputs
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.steps.following import is_close
from gapa_lightning.observe.steps.form import same_values, unrepeated
from gapa_lightning.observe.steps.tape import Node, ancestors, replay
from gapa_lightning.observe.steps.watching import ModuleCall, Recording
from gapa_lightning.observe.tracing.call import BoundCall


@dataclass(frozen=True)
class Returned:
    """The error bars of one batch.

    Attributes:
        base: In the units of the network's call.
        described: For what the step returned. None if the two could not be related.
        untraced: The tensors that it then returned without a trace of how, as after a detour through numpy.
    """

    base: Prediction
    described: Prediction | None
    untraced: tuple[Tensor, ...] = ()

    def to(self, device: str) -> "Returned":
        base = self.base.to(device)
        described = base if self.described is self.base else self.described and self.described.to(device)
        return Returned(base, described, tuple(tensor.to(device) for tensor in self.untraced))


def describe(
    recording: Recording, network: BoundCall, calls: list[tuple[Inputs, int]], base: RegressionPrediction
) -> Returned:
    """`base` joins the predictions of these `calls`, each given with its number of rows."""
    numbers = torch.arange(base.mean.numel(), device=base.mean.device).view_as(base.mean)
    made = {
        id(call): ids
        for call in recording.calls
        if (ids := _ids(call, recording, calls, numbers)) is not None
    }
    own = [call for call in recording.calls if call.module == network.call.module]
    traced = [(tensor, node) for tensor, node in recording.returned if node is not None]
    for _, node in traced:
        for call in own:
            if node in call.returned and id(call) in made:
                rows = made[id(call)].reshape(len(made[id(call)]), -1)[:, 0] // numbers[0].numel()
                # The network's own output, whichever part of it the error bars are for.
                return Returned(base, base if len(rows) == len(numbers) or len(own) > 1 else base[rows])
    if network.call.link is not None and any(node in call.returned for _, node in traced for call in own):
        return Returned(base, base)
    found = []
    for tensor, node in traced:
        way = _Way(node, base, _sources(node, base.mean, numbers, network, recording.calls, made))
        way.check_reach([node for call in own if call.from_weights for node in call.returned])
        with suppress(RuntimeError, IndexError, ValueError):
            found += [] if recording.is_random else way.described(tensor, recording.raw.rows)
    if same := [part for part in found if _is_unchanged(part, base)]:
        return Returned(base, same[0])
    if found and all(
        is_close(part.mean, found[0].mean) for part in found if part.mean.shape == found[0].mean.shape
    ):
        return Returned(base, found[0])
    given = tensors_in(recording.raw.content)
    untraced = [tensor for tensor, node in recording.returned if node is None]
    untraced = [tensor for tensor in untraced if not any(same_values(tensor, other) for other in given)]
    return Returned(base, None, tuple(untraced)) if traced or untraced else Returned(base, base)


def _is_unchanged(mapped: RegressionPrediction, base: RegressionPrediction) -> bool:
    return mapped.mean.numel() == base.mean.numel() and is_close(mapped.mean, base.mean)


def _ids(
    call: ModuleCall, recording: Recording, calls: list[tuple[Inputs, int]], numbers: Tensor
) -> Tensor | None:
    """The prediction's entries that this call of the step computes again."""
    (inputs, rows), start = unrepeated(call.inputs, recording.raw.rows), 0
    for other, count in calls:
        if not call.from_weights and same_values(inputs, other):
            own = numbers[start : start + count]
            return own if rows is None else own[rows.to(own.device)]
        start += count
    return None


def _sources(
    end: Node,
    mean: Tensor,
    numbers: Tensor,
    network: BoundCall,
    calls: list[ModuleCall],
    made: dict[int, Tensor],
) -> dict[Node, Tensor]:
    """The step's tensors that hold the prediction, each with its entries' numbers. Other entries have -1."""
    sources: dict[Node, Tensor] = {}
    for call in (call for call in calls if id(call) in made and call.module == network.call.module):
        ids = made[id(call)].flatten()
        for node, place in call.returned.items():
            with suppress(GAPAError, RuntimeError, IndexError):
                picked = _picked(call, place, network).flatten()
                if len(picked) == len(ids) and is_close(node.value.flatten()[picked], mean.flatten()[ids]):
                    blank = ids.new_full((node.value.numel(),), -1)
                    sources[node] = blank.index_put((picked,), ids).view(node.value.shape)
    # The step may have computed the prediction in a way of its own.
    for node in sorted(ancestors([end]), key=lambda node: node.number) if not sources else []:
        if (
            node.value.is_floating_point()
            and node.value.numel() == mean.numel()
            and is_close(node.value, mean)
        ):
            return {node: numbers.reshape(node.value.shape)}
    return sources


def _picked(call: ModuleCall, place: tuple[object, ...], network: BoundCall) -> Tensor:
    """Which entries of the result's tensor at `place` the option `output` picks."""
    part = dict(located_tensors(call.result))[place]

    def numbered(tensor: Tensor) -> Tensor:
        numbers = torch.arange(tensor.numel(), dtype=torch.float64, device=tensor.device).view(tensor.shape)
        return numbers if tensor is part else numbers * math.nan

    picked = network.select(map_tensors(call.result, numbered))
    if not ((picked >= 0) & (picked < part.numel())).all():
        raise IndexError
    return picked.long()


class _Way:
    """From the prediction to one returned tensor. Whatever else came from the weights is NaN on it."""

    def __init__(self, end: Node, base: RegressionPrediction, sources: dict[Node, Tensor]) -> None:
        self.end, self.base, self.sources = end, base, sources
        self.nodes = sorted(ancestors([end]), key=lambda node: node.number)
        self.mean = base.mean.detach().double().flatten()

    def __call__(self, values: Tensor, known: list[Node] | None = None) -> Tensor:
        """The returned tensor if the prediction had these flat values."""
        given = {node: node.value for node in self.nodes if node.func is None}
        unknown = [node for node in given if node.value.is_floating_point() and node not in (known or [])]
        given |= {node: torch.full_like(node.value, math.nan, dtype=values.dtype) for node in unknown}
        given |= {node: values[ids].masked_fill(ids < 0, math.nan) for node, ids in self.sources.items()}
        return replay(self.nodes, given, values.dtype)[self.end]

    def check_reach(self, later: list[Node]) -> None:
        """`later` holds the results of calls that were given the network's own predictions."""
        if not set(later).isdisjoint(self.nodes):
            earlier = [node for node in self.nodes if node not in later]
            if (beyond := self(self.mean, earlier).isnan() & ~self.end.value.isnan()).any():
                steps = max(
                    len(axis) - int(axis.sum()) if not axis.all() else 0 for axis in _profiles(beyond)
                )
                raise GAPAError(
                    f"predict_step feeds the network its own predictions. The error bars reach {steps} "
                    f"step{'s' * (steps != 1)} ahead, as far as one call, and later steps were never "
                    "calibrated. Predict no further, or train a model whose one call covers the horizon."
                )

    def described(self, returned: Tensor, rows: int | None) -> list[RegressionPrediction]:
        """Empty unless each returned entry is an increasing function of one entry of the prediction."""
        if not self.sources or not is_close(self(self.mean), returned) or (ids := self._origins()) is None:
            return []
        # Draws of one value for each row may lie along an axis before the rows.
        axes = 0
        while ids.ndim > 1 and ids.shape[1] == rows and ids.shape[:2] != (1, 1) and (ids == ids[0]).all():
            ids, axes = ids[0], axes + 1
        ids, size = torch.atleast_1d(ids), self.base.mean[0].numel()
        flat = ids.reshape(len(ids), -1)
        examples = flat[:, 0] // size
        if (flat // size != examples[:, None]).any() or (flat.sort(1).values.diff(dim=1) == 0).any():
            return []
        whole = len(examples) == len(self.base.mean) and examples.equal(torch.arange(len(ids)).to(ids))
        base = self.base if whole else self.base[examples]

        def function(values: Tensor) -> Tensor:
            return self(self.mean.index_put((ids,), values))[(0,) * axes].reshape(ids.shape)

        centre, scale = (part.detach().flatten()[ids].float() for part in (self.base.mean, self.base.std))
        centre = centre.to(torch.promote_types(self.base.mean.dtype, torch.float32))
        entries = torch.unravel_index(ids % size, base.mean.shape[1:]) if base.mean.ndim > 1 else ()
        coordinates = torch.stack([ids, *entries], -1)[..., 1:].float()
        mean = returned[(0,) * axes].reshape(ids.shape).to(ids.device)
        mapped = MappedPrediction(base, Curves.through(function, centre, scale), mean, coordinates)
        return [mapped] if mapped._is_increasing else []

    def _origins(self) -> Tensor | None:
        """For each returned entry, the one entry of the prediction whose change reaches it."""
        usual, numbers = self(self.mean), torch.arange(len(self.mean), device=self.mean.device)
        # Either passes a place where the function is flat.
        for probe in (math.nan, math.inf):

            def changed(entries: Tensor, probe: float = probe) -> Tensor:
                return self(self.mean.masked_fill(entries, probe)) != usual

            if changed(numbers >= 0).all():
                ids = torch.zeros_like(usual, dtype=torch.long)
                for bit in range((len(numbers) - 1).bit_length()):
                    ones = changed(has_bit := (numbers >> bit) % 2 == 1)
                    if (ones == changed(~has_bit)).any():
                        return None
                    ids += ones.long() << bit
                return ids.to(numbers.device)
        return None


def _profiles(mask: Tensor) -> list[Tensor]:
    """For each axis, where along it the mask holds anywhere."""
    return [mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1) for axis in range(mask.ndim)]
