"""Finding every activation site of a model, and how its tensor is laid out, from one batch."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gapa_lightning.compat.torch import write_count
from gapa_lightning.loading.sampling import scramble
from gapa_lightning.tracing.sites import Site, SiteKey
from gapa_lightning.tracing.tracer import RECURRENT, Tracer

CONVOLUTIONS = {getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)}
LAYERS = CONVOLUTIONS | {F.linear, F.bilinear, F.embedding, torch.addmm}
PRODUCTS = {torch.matmul, Tensor.matmul, torch.mm, Tensor.mm}
CHANNEL_NORMS = {F.batch_norm, F.group_norm, F.instance_norm}


@dataclass(frozen=True)
class LatestLayer:
    """The latest call that fixed where the channels are."""

    module: str
    shape: tuple[int, ...]
    channels_first: bool
    # How many layers with weights have run.
    depth: int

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
    """A tracer that values every activation, and notes the layer before each."""

    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        super().__init__(names, {})
        self.layer = LatestLayer("", (), False, 0)
        self.layers: dict[SiteKey, LatestLayer] = {}
        # The result of the latest layer with weights.
        self.latest: Tensor | None = None
        self.versions: dict[SiteKey, list[tuple[Tensor, int]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in RECURRENT:
            self.layer = LatestLayer(self._owner(), (), False, self.layer.depth + 1)
        result = super().__torch_function__(func, types, args, kwargs)
        weighted = func in LAYERS or (func in PRODUCTS and args[-1].ndim <= 2)
        if weighted or func in CHANNEL_NORMS:
            channels_first = func in CONVOLUTIONS or func in CHANNEL_NORMS
            module = self._owner() if weighted else self.layer.module
            self.latest = result
            self.layer = LatestLayer(module, tuple(result.shape), channels_first, self.layer.depth + weighted)
        return result

    def _owner(self) -> str:
        return self.names.get(self._caller().get("self"), "")  # type: ignore[arg-type]

    def wants(self, key: SiteKey) -> bool:
        return True

    def differentiates(self, key: SiteKey) -> bool:
        return True

    def is_overwritten(self, key: SiteKey) -> bool:
        return True

    def _kept(self, key: SiteKey, values: Tensor) -> Tensor:
        self.layers[key] = self.layer
        self.versions.setdefault(key, []).append((values, write_count(values)))
        return values.detach()

    def found(self, output: Tensor) -> list[SiteCandidate]:
        """The sites that the output depends on, example by example, in the order in which they ran."""
        keys = [key for key, seen in self.values.items() if seen.edge is not None]
        if not keys or not output.requires_grad:
            return []
        edges: Any = [self.values[key].edge for key in keys]
        # Gradients of one half of the examples must stay within that half. That shows the batch axis.
        half = scramble(torch.arange(len(output), device=output.device)).argsort() % 2 == 0
        weights = 1 + (scramble(torch.arange(output.numel(), device=output.device)) % 64) / 64
        halves = []
        for rows in (half, ~half):
            cotangent = (weights.view(len(output), -1) * rows[:, None]).view(output.shape).to(output.dtype)
            halves.append(torch.autograd.grad(output, edges, cotangent, retain_graph=True, allow_unused=True))
        located = [
            self._locate(key, half, *gradients)
            for key, *gradients in zip(keys, *halves, strict=True)
            if gradients[0] is not None
        ]
        return [found for found in located if found is not None]

    def _locate(self, key: SiteKey, half: Tensor, inside: Tensor, outside: Tensor) -> SiteCandidate | None:
        shape, examples, layer = inside.shape, len(half), self.layers[key]
        # Recording the first site is itself one write, which is counted before the activation is kept.
        overwritten = any(write_count(values) != version for values, version in self.versions[key])
        axes = [axis for axis, size in enumerate(shape) if size % examples == 0]
        for axis in sorted(axes, key=lambda axis: shape[axis] != examples):
            neuron_axis = layer.channel_axis(shape, axis)
            neurons = 1 if neuron_axis is None else shape[neuron_axis]
            calls = self.calls[key.module, key.function]
            site = Site(*key, calls, len(shape), axis, False, neuron_axis, neurons, overwritten)
            for candidate in (site, dataclasses.replace(site, interleaved=True)):
                first, second = (candidate.arrange(g.nan_to_num(0), examples) for g in (inside, outside))
                if not first[~half].any() and not second[half].any():
                    return SiteCandidate(candidate, layer, first.ndim - 2)
        return None
