"""A shortcut for a plain MLP: its layers run one by one, and its backward pass is written out.

Watching a forward pass and recording it for autograd costs as much as a small network does. The shortcut is
taken only where the model's types prove what its forward does, and its result is the tracer's.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gapa_lightning.compat.torch import has_hooks
from gapa_lightning.gapa.plan import Plan, Trace
from gapa_lightning.loading.unpacking import Inputs
from gapa_lightning.tracing.sites import Site, SiteKey
from gapa_lightning.tracing.tracer import SiteValues

aten = torch.ops.aten

# The tracer's name for each activation, and `(layer, gradient, kept) -> gradient at its input`.
ACTIVATIONS: dict[type, tuple[str, Callable[..., Tensor]]] = {
    nn.Tanh: ("tanh", lambda _, g, post: aten.tanh_backward.default(g, post)),
    nn.Sigmoid: ("sigmoid", lambda _, g, post: aten.sigmoid_backward.default(g, post)),
    nn.ReLU: ("relu", lambda _, g, post: aten.threshold_backward.default(g, post, 0)),
    nn.SiLU: ("silu", lambda _, g, pre: aten.silu_backward.default(g, pre)),
    nn.GELU: ("gelu", lambda f, g, pre: aten.gelu_backward.default(g, pre, approximate=f.approximate)),
}
KEEP_INPUT = (nn.SiLU, nn.GELU)
# In eval mode these do nothing.
SKIPPED = (nn.Dropout, nn.Identity)


@dataclass(frozen=True)
class MLPTrace(Trace):
    # Each layer with its site, if it is a wanted one, and the tensor that its derivative needs.
    steps: list[tuple[nn.Module, SiteKey | None, Tensor]]
    scale: Tensor | None

    def pull_back(self, sites: list[Site], cotangent: Tensor, create_graph: bool = False) -> list[Tensor]:
        keys, found = [site.key for site in sites], {}
        g = cotangent if self.scale is None else cotangent * self.scale
        for layer, key, kept in reversed(self.steps):
            if key in keys:
                found[key] = g
                if len(found) == len(keys):
                    break
            if type(layer) is nn.Linear:
                g = g * kept if kept.shape[0] == 1 else g.mm(kept)
            elif type(layer) in ACTIVATIONS:
                g = ACTIVATIONS[type(layer)][1](layer, g, kept)
        return [found[key] for key in keys]


@dataclass(frozen=True)
class PlainMLP:
    """An `nn.Sequential`, or a class marked `_is_scaled_mlp`, which is `BackboneModule`."""

    model: Any
    # Each module with the type and the forward that it had when the shortcut was chosen.
    modules: list[tuple[nn.Module, type[nn.Module], Callable[..., Any]]]
    layers: list[tuple[nn.Module, SiteKey | None]]

    @classmethod
    def find(cls, model: nn.Module, names: Mapping[nn.Module, str], plan: Plan) -> "PlainMLP | None":
        # A subclass may have another forward, so the mark must be the class's own.
        network = model.network if "_is_scaled_mlp" in vars(type(model)) else model
        plainly = plan.output is None
        plainly &= plan.call is None or not (plan.call.module or {"predict", "output"} & {*plan.call.needs})
        if type(network) is not nn.Sequential or plan.sketched or plan.layout.link or not plainly:
            return None
        layers: list[tuple[nn.Module, SiteKey | None]] = []
        calls: Counter[nn.Module] = Counter()
        for layer in _flattened(network):
            if type(layer) in ACTIVATIONS:
                key = SiteKey(names[layer], ACTIVATIONS[type(layer)][0], calls[layer])
                calls[layer] += 1
                layers.append((layer, key if key in plan.wanted else None))
            elif type(layer) is nn.Linear or (type(layer) is nn.Flatten and layer.start_dim == 1):
                layers.append((layer, None))
            elif type(layer) not in SKIPPED:
                return None
        found = {key: calls[layer] for layer, key in layers if key is not None}
        plain = all(type(parameter) is nn.Parameter for parameter in model.parameters())
        unpatched = all(map(_has_own_forward, (model, *network.modules())))
        flat = all(
            (site.ndim, site.batch_axis, site.neuron_axis) == (2, 0, 1) and found.get(key) == site.calls
            for key, site in plan.wanted.items()
        )
        if plain and unpatched and flat:
            return cls(model, [(module, type(module), type(module).forward) for module in names], layers)
        return None

    def takes(self, inputs: Inputs) -> bool:
        """Whether this is one ordinary batch, and nothing has since been put around a layer's forward."""
        x = inputs.args[0] if len(inputs.args) == 1 and not inputs.kwargs else None
        if type(x) is not Tensor or x.ndim < 2 or x.dtype not in (torch.float32, torch.float64):
            return False
        if torch.is_autocast_enabled(x.device.type) or has_hooks([m for m, _, _ in self.modules]):
            return False
        return not any(
            "forward" in vars(m) or type(m) is not kind or kind.forward is not forward
            for m, kind, forward in self.modules
        )

    def trace(self, x: Tensor) -> MLPTrace:
        """Call it with gradients off."""
        scaled, values, steps = type(self.model) is not nn.Sequential, {}, []
        x = self.model._standardised(x) if scaled else x
        for layer, key in self.layers:
            pre, x = x, layer.forward(x.clone() if vars(layer).get("inplace") else x)
            kept = pre if type(layer) in KEEP_INPUT else x
            steps.append((layer, key, layer.weight.detach() if type(layer) is nn.Linear else kept))
            if key is not None:
                values[key] = SiteValues(pre, x, None, None)
        x = self.model._in_units(x) if scaled else x
        return MLPTrace(x, x, values, steps, self.model.target_scale if scaled else None)


def _has_own_forward(module: nn.Module) -> bool:
    """Whether the class's forward was written in the class's file. A patch can copy all names but this."""
    kind = type(module)
    return getattr(kind.forward, "__globals__", {}).get("__name__") == kind.__module__


def _flattened(module: Any) -> Iterator[Any]:
    for layer in module:
        yield from _flattened(layer) if type(layer) is nn.Sequential else [layer]
