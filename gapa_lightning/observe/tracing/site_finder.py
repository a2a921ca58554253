"""Finding every activation site of a model, and how its tensor is laid out, from one batch."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gapa_lightning.compat.torch import function_name, is_pointwise, write_count
from gapa_lightning.core.sampling import scramble
from gapa_lightning.observe.tracing.independence import mixing_error
from gapa_lightning.observe.tracing.nonlinearities import LINEAR, Nonlinearities
from gapa_lightning.observe.tracing.ragged import uneven_weights
from gapa_lightning.observe.tracing.sites import AFTER, RESULT, Site, SiteKey
from gapa_lightning.observe.tracing.tracer import (
    ALWAYS_SITES,
    CELLS,
    CONVOLUTIONS,
    FUSED,
    POINTWISE,
    RECURRENT,
    Tracer,
    is_layer,
)

# The same weights before the same call this many times make a loop. Twice may be two inputs' turns.
LEAST_TURNS = 3
CHANNEL_NORMS = {F.batch_norm, F.group_norm, F.instance_norm}


@dataclass(frozen=True)
class LatestLayer:
    """The latest call that fixed where the channels are."""

    module: str
    shape: tuple[int, ...]
    channels_first: bool
    # How many layers with weights have run.
    depth: int
    # The `id` of each of its parameters.
    weights: tuple[int, ...] = ()

    def channel_axis(self, shape: torch.Size, batch_axis: int) -> int | None:
        """Where a later tensor has this layer's channels. None if it holds just one of them."""
        axes = [axis for axis in range(len(shape)) if axis != batch_axis]
        axes = axes if self.channels_first else axes[::-1]
        channels = self.shape[1 if self.channels_first else -1] if self.shape else -1
        matching = [axis for axis in axes if shape[axis] == channels]
        if not matching and shape.numel() * channels == torch.Size(self.shape).numel():
            return None
        return next(iter(matching or axes), None)


@dataclass(frozen=True)
class SiteCandidate:
    """A site that could get GPs, the layer before it, and how many axes of positions it has."""

    site: Site
    after: LatestLayer
    positions: int


class SiteFinder(Tracer):
    """A tracer that values every activation, and notes the layer before each.

    Args:
        of_results: Take the layers' results for sites too.
    """

    def __init__(self, names: Mapping[nn.Module, str], *, of_results: bool = False) -> None:
        super().__init__(names, {})
        self.of_results = of_results
        self.layer = LatestLayer("", (), False, 0)
        self.layers: dict[SiteKey, LatestLayer] = {}
        # The result of the latest layer with weights.
        self.latest: Tensor | None = None
        self.versions: dict[SiteKey, list[tuple[Tensor, int]]] = {}
        self.nonlinearities = Nonlinearities()
        # The operand of each call that is no usual activation but may act as one, and of the current call.
        self.operands: dict[SiteKey, int] = {}
        self.current: int | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in RECURRENT:
            self.layer = LatestLayer(self._owner(), (), False, self.layer.depth + 1)
        if func in CELLS:
            self.layer = LatestLayer(self._owner(), (), False, self.layer.depth + 1, _weights(args))
        name, usual, before = function_name(func), func in POINTWISE or func in FUSED, len(self.operands)
        self.current = self.nonlinearities.operand(name, args) if self._occasional_name(func) else None
        result = super().__torch_function__(func, types, args, kwargs)
        weighted = is_layer(func, args)
        if weighted:
            self.nonlinearities.after_layer(args, result)
        else:
            key = next(reversed(self.operands)) if len(self.operands) > before else None
            self.nonlinearities.after(name, args, result, key, usual)
        if weighted or func in CHANNEL_NORMS:
            channels_first = func in CONVOLUTIONS or func in CHANNEL_NORMS
            module = self._owner() if weighted else self.layer.module
            self.latest = result
            depth, weights = self.layer.depth + weighted, _weights(args) if weighted else self.layer.weights
            self.layer = LatestLayer(module, tuple(result.shape), channels_first, depth, weights)
            if weighted and self.of_results:
                self.layers[next(reversed(self.layers))] = self.layer
        return result

    def _occasional_name(self, func: Any) -> str | None:
        name = function_name(func)
        return name if name not in ALWAYS_SITES and name not in LINEAR and is_pointwise(name) else None

    def wants(self, key: SiteKey) -> bool:
        if key.function not in ALWAYS_SITES and self.current is not None:
            self.operands[key] = self.current
        return key.function in ALWAYS_SITES or key in self.operands or RESULT in key.function

    def operand(self, key: SiteKey) -> int:
        return self.operands.get(key, 0)

    def differentiates(self, key: SiteKey) -> bool:
        return True

    def is_overwritten(self, key: SiteKey) -> bool:
        return True

    def _kept(self, key: SiteKey, values: Tensor) -> Tensor:
        self.layers[key] = self.layer
        self.versions.setdefault(key, []).append((values, write_count(values)))
        return values.detach()

    def found(self, output: Tensor, lengths: Collection[int], graph: bool) -> list[SiteCandidate]:
        """The sites that the output depends on, in the order in which they ran.

        Args:
            lengths: The inputs' numbers of rows, by which a site on nodes or the like is recognised.
            graph: Whether the examples may be connected, so that outputs share activations.
        """
        keys = self._activations()
        if not keys or not output.requires_grad:
            return []
        edges: Any = [self.values[key].edge for key in keys]
        # Gradients of one half of the examples must stay within that half. That shows the batch axis.
        numbers = torch.arange(len(output), device=output.device)
        half, gradients = scramble(numbers).argsort() % 2 == 0, []
        for rows in (half, ~half, numbers == 0)[: 2 + graph]:
            cotangent = uneven_weights(output) * rows.view(-1, *[1] * (output.ndim - 1))
            pulled = torch.autograd.grad(output, edges, cotangent, retain_graph=True, allow_unused=True)
            gradients.append([g if g is None else g.nan_to_num(0) for g in pulled])
        located = [
            self._locate(key, half, lengths, graph, *parts)
            for key, *parts in zip(keys, *gradients, strict=True)
            if parts[0] is not None
            # After the last layer, one that moves nothing is for another part of the output.
            and (self.layers[key].depth < self.layer.depth or parts[0].any() or parts[1].any())
        ]
        return self._with_loops([found for found in located if found is not None])

    def _with_loops(self, found: list[SiteCandidate]) -> list[SiteCandidate]:
        """The calls that follow one layer again and again become one site, whatever their number."""
        groups: defaultdict[SiteKey, list[SiteKey]] = defaultdict(list)
        for key, layer in self.layers.items():
            groups[SiteKey(key.module, key.function + AFTER + layer.module, 0)].append(key)
        located = {candidate.site.key: candidate for candidate in found}
        loops: dict[SiteKey, SiteKey] = {}
        for loop, keys in groups.items():
            kinds = {(self.layers[key].weights, self.values[key].pre.shape) for key in keys}
            own = [located[key].site for key in keys if key in located]
            is_loop = len(keys) >= LEAST_TURNS and len(kinds) == 1 and self.layers[keys[0]].weights
            # Of a function that is not always an activation, a loop's site would take the other calls too.
            counted = keys[0] not in self.operands or len(keys) == self.calls[keys[0][:2]]
            if is_loop and counted and own and all(site.rows == "example" for site in own):
                loops |= dict.fromkeys(keys, loop)
        merged: dict[SiteKey, SiteCandidate] = {}
        for key, candidate in located.items():
            site, turns = candidate.site, [other.call for other in loops if other[:2] == key[:2]]
            if key in loops:
                written = any(located[k].site.overwritten for k in groups[loops[key]] if k in located)
                site = replace(site, function=loops[key].function, call=0, calls=0, overwritten=written)
            elif turns:
                before = sum(call < site.call for call in turns)
                site = replace(site, call=site.call - before, calls=site.calls - len(turns))
            merged.setdefault(
                site.key, SiteCandidate(site, candidate.after, candidate.positions + (key in loops))
            )
        return list(merged.values())

    def _activations(self) -> list[SiteKey]:
        """The usual activations, and other nonlinearities between two layers."""
        keys = [key for key, seen in self.values.items() if seen.edge is not None]
        hidden = [key for key in keys if self.layers[key].depth < self.layer.depth]
        # Pooling hides where a layer's input came from, so a network with nothing else gets them all.
        others = self.nonlinearities.reaching
        if not any(key in others or key not in self.operands for key in hidden):
            others = set(hidden)
        fits = {key for key in others if self.values[key].pre.shape == self.values[key].post.shape}
        return [key for key in keys if key not in self.operands or key in fits]

    def _locate(
        self, key: SiteKey, half: Tensor, lengths: Collection[int], graph: bool, *gradients: Tensor
    ) -> SiteCandidate | None:
        """`gradients` are of one half of the examples, of the rest and, for a graph, of the first."""
        shape, examples, layer = gradients[0].shape, len(half), self.layers[key]
        # Recording the first site is itself one write, which is counted before the activation is kept.
        overwritten = any(write_count(values) != version for values, version in self.versions[key])

        def site(axis: int, rows: str = "example", interleaved: bool = False) -> Site:
            neuron_axis = layer.channel_axis(shape, axis)
            neurons = 1 if neuron_axis is None else shape[neuron_axis]
            layout: Any = (
                len(shape),
                axis,
                interleaved,
                neuron_axis,
                neurons,
                overwritten,
                rows,
                self.operand(key),
            )
            return Site(*key, self.calls[key.module, key.function], *layout)

        def along(axes: list[int]) -> SiteCandidate | None:
            for option in (site(axis, interleaved=order) for axis in axes for order in (False, True)):
                first, second = (option.arrange(g, examples) for g in gradients[:2])
                if not first[~half].any() and not second[half].any():
                    return SiteCandidate(option, layer, first.ndim - 2)
            return None

        if found := along([axis for axis, size in enumerate(shape) if size == examples]):
            return found
        if len(shape) > 1 and shape[0] != examples and (graph or shape[0] in lengths):
            reached = [g.flatten(1).any(1) for g in gradients]
            if not (reached[0] & reached[1]).any():
                return SiteCandidate(site(0, "ragged"), layer, 1)
            if graph and shape[0] in lengths and examples > 2 and reached[2].all():
                raise mixing_error()
        if graph and shape[:1] == (examples,):
            shared = site(0, "shared")
            return SiteCandidate(shared, layer, shared.arrange(gradients[0], examples).ndim - 2)
        return along([axis for axis, size in enumerate(shape) if size != examples and size % examples == 0])


def _weights(args: Any) -> tuple[int, ...]:
    return tuple(id(arg) for arg in args if isinstance(arg, nn.Parameter))
