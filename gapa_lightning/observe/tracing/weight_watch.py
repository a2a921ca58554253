"""Noticing, at little cost for each prediction, that a model's weights may have changed."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from gapa_lightning.compat.torch import own_weights
from gapa_lightning.observe.tracing.borrowing import weight_writes

# Of each weight. Training moves nearly all entries, so a few hundred show it.
WATCHED_ENTRIES = 256


class WeightWatch:
    """torch counts most writes. A fused optimiser and `.data` escape it, so values are compared too."""

    def __init__(self, modules: dict[nn.Module, str]) -> None:
        self._watched, self._writes = modules, weight_writes(modules)
        weights = [weight for module in modules for _, weight in own_weights(module)]
        self._weights = [weight for weight in weights if weight.layout is torch.strided and weight.numel()]
        self._addresses = [weight.data_ptr() for weight in self._weights]
        groups = defaultdict(list)
        with torch.inference_mode(False):
            for weight in self._weights:
                groups[weight.device, weight.dtype].append(_some_entries(weight.detach()))
            self._groups = [(views, torch.cat(views)) for views in groups.values()]

    def is_unchanged(self) -> bool:
        return (
            weight_writes(self._watched) == self._writes
            and [weight.data_ptr() for weight in self._weights] == self._addresses
            and all(torch.equal(torch.cat(views), values) for views, values in self._groups)
        )


def _some_entries(weight: Tensor) -> Tensor:
    """A view. Its step is odd, so that it does not stay in one column of a matrix."""
    flat = weight.permute(sorted(range(weight.ndim), key=weight.stride, reverse=True)).reshape(-1)
    return flat[:: (len(flat) // WATCHED_ENTRIES) | 1]
