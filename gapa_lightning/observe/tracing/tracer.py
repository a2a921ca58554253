"""Watching a forward pass for activations, whether they are modules or function calls."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from gapa_lightning.compat.reentrant import ReentrantBlocks
from gapa_lightning.compat.switches import without_cudnn, without_fused_attention
from gapa_lightning.compat.torch import SET_GRAD_ENABLED, function_name, is_in_place, is_view, keep_writable
from gapa_lightning.core.rows import Inputs
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.tracing.padding import MASKED_CALLS, packed_places
from gapa_lightning.observe.tracing.sites import AFTER, RESULT, Site, SiteKey

POINTWISE = {
    getattr(home, name + suffix): name
    for name in (
        *("relu", "relu6", "leaky_relu", "prelu", "rrelu", "elu", "selu", "celu", "gelu", "silu", "mish"),
        *("tanh", "sigmoid", "logsigmoid", "softplus", "softsign", "tanhshrink", "softshrink", "hardshrink"),
        *("hardtanh", "hardswish", "hardsigmoid", "threshold"),
    )
    for suffix in ("", "_")
    for home in (torch, F, Tensor)
    if hasattr(home, name + suffix)
}
# These hide their activations inside one call, so their result is a site whose activation is the identity.
RECURRENT = {getattr(torch, name): name for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
CELLS = {getattr(torch, f"{name}_cell"): f"{name}_cell" for name in RECURRENT.values()}
FUSED = {F.glu: "glu"} | CELLS
CONVOLUTIONS = {getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)}
LAYERS = CONVOLUTIONS | {F.linear, F.bilinear, F.embedding, torch.addmm}
PRODUCTS = {torch.matmul, Tensor.matmul, torch.mm, Tensor.mm}
HEADS = {F.linear, F.conv1d, F.conv2d, F.conv3d}
ATTENTION = {F.scaled_dot_product_attention, F.multi_head_attention_forward}
ALWAYS_SITES = {*POINTWISE.values(), *FUSED.values()}
ALWAYS_SITES |= {name + suffix for name in RECURRENT.values() for suffix in ("", " state")}


@dataclass(frozen=True)
class SiteValues:
    """What one site saw, in the model's own layout."""

    pre: Tensor
    post: Tensor
    # The activation's place in the graph, which later writes into the tensor do not move. A leaf is its own.
    # A loop has a list, and its tensors have a first axis for its turns.
    edge: Any
    # `(batch, positions)`: false where the model has so far said that a position is padding.
    unpadded: Tensor | None


def is_layer(func: Any, args: Any) -> bool:
    return func in LAYERS or (func in PRODUCTS and args[-1].ndim <= 2)


def pull(
    output: Tensor, sites: list[SiteValues], cotangent: Tensor, create_graph: bool = False
) -> list[Tensor]:
    """`cotangentᵀ ∂output/∂activation` for each site."""
    edges = [edge for site in sites for edge in (site.edge if isinstance(site.edge, list) else [site.edge])]
    # The last turns of a loop may be computed for nothing.
    looped = len(edges) > len(sites)
    found = iter(torch.autograd.grad(output, edges, cotangent, True, create_graph, allow_unused=looped))
    return [
        torch.stack([torch.zeros_like(turn) if (g := next(found)) is None else g for turn in site.post])
        if isinstance(site.edge, list)
        else next(found)
        for site in sites
    ]


class Tracer(TorchFunctionMode):
    """Runs a model once and keeps the `SiteValues` of each wanted site. Use it inside `borrowed`.

    Autograd records nothing before the first differentiated site.

    Args:
        twice: Keep to kernels that can be differentiated twice.
    """

    def __init__(
        self,
        names: Mapping[nn.Module, str],
        wanted: Mapping[SiteKey, Site],
        differentiated: Collection[SiteKey] = (),
        twice: bool = False,
    ) -> None:
        super().__init__()
        self.names, self.wanted, self.differentiated, self.twice = names, wanted, differentiated, twice
        self.values: dict[SiteKey, SiteValues] = {}
        self.calls: defaultdict[tuple[str, str], int] = defaultdict(int)
        # Functions such as `sin` or `mul`, which are an activation only in some of their calls.
        self.occasional = {key.function.partition(AFTER)[0] for key in wanted} - ALWAYS_SITES
        # In a model without activations the layers' results are the sites.
        self.of_results = any(RESULT in key.function for key in wanted)
        self.turns: dict[SiteKey, list[SiteValues]] = {key: [] for key in wanted if AFTER in key.function}
        self.latest_owner = ""
        # Each use of an embedding table: its module, the indices, and the table's number of rows.
        self.lookups: list[tuple[str, Tensor, int]] = []
        self.unpadded: Tensor | None = None
        self.recording = False
        # The input and the weight of the latest linear layer that was recorded.
        self.head: tuple[Tensor, Tensor] | None = None

    def run(self, model: Callable[..., Any], inputs: Inputs) -> Any:
        # Autograd cannot save tensors that were made in inference mode.
        if any(tensor.is_inference() for tensor in inputs.tensors()):
            inputs = inputs.map(torch.clone)
        self.blocks = ReentrantBlocks(after_block=self._resume_recording)
        try:
            with torch.no_grad(), closing(self.blocks), self:
                result = model(*inputs.args, **inputs.kwargs)
        finally:
            # Weights that autocast cached without gradients must not reach the user's next training step.
            torch.clear_autocast_cache()
        for site in self.wanted.values():
            calls, turns = self.calls[site.module, site.function], self.turns.get(site.key)
            if turns and len({turn.pre.shape for turn in turns}) == 1:
                pre, post = (torch.stack([getattr(turn, name) for turn in turns]) for name in ("pre", "post"))
                self.values[site.key] = SiteValues(
                    pre, post, [turn.edge for turn in turns], turns[-1].unpadded
                )
            elif calls != site.calls or turns is not None:
                raise GAPAError(
                    f"The activation {site.key._replace(call=0)} ran {calls} times, and not as it did when "
                    "GAPA was fitted: the model's path depends on its input. Fit with layers= naming "
                    "modules that run alike for every batch, and joint=False if this remains."
                )
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not SET_GRAD_ENABLED:
            self._resume_recording()
        return self.blocks.keep_graph(self._call(func, args, kwargs or {}))

    def _resume_recording(self) -> None:
        """A no_grad block in the model would hide part of the Jacobian."""
        if self.recording and not torch.is_grad_enabled():
            torch.set_grad_enabled(True)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if (name := POINTWISE.get(func) or self._occasional_name(func)) is not None:
            key = self._next_key(name, self._caller())
            if not self.wants(key):
                return func(*args, **kwargs)
            return self._pointwise(key, func, args, kwargs)
        if func in RECURRENT:
            return self._recurrent(func, args, kwargs)
        if func is torch.autograd.grad and self.recording:
            # The model differentiates itself, as for forces. That too must be differentiable.
            kwargs = kwargs | {"retain_graph": True, "create_graph": True}
        if func in ATTENTION and self.twice and self.recording:
            with without_fused_attention():
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if (self.turns or self.of_results) and (func in CELLS or is_layer(func, args)):
            self.latest_owner = self._owner()
            if self.of_results and func not in CELLS:
                self._record_result(self._next_key(function_name(func) + RESULT, self._caller()), result)
        if func is F.embedding and len(args) > 1:
            self.lookups.append((f"{self._owner()} {tuple(args[1].shape)}", args[0], len(args[1])))
        elif func in HEADS:
            self.head = args[:2] if self.recording and len(args) > 1 else None
        elif func in FUSED:
            key = self._next_key(FUSED[func], self._caller())
            self._record_result(key, result[0] if isinstance(result, tuple) else result)
        elif func in MASKED_CALLS and (unpadded := MASKED_CALLS[func](args, kwargs)) is not None:
            self.unpadded = unpadded
        if not self.recording:
            keep_writable(result)
        return result

    def _occasional_name(self, func: Any) -> str | None:
        return function_name(func) if self.occasional and function_name(func) in self.occasional else None

    def operand(self, key: SiteKey) -> int:
        return self.wanted[key].operand

    def wants(self, key: SiteKey) -> bool:
        return key in self.wanted

    def differentiates(self, key: SiteKey) -> bool:
        return key in self.differentiated

    def is_overwritten(self, key: SiteKey) -> bool:
        return self.wanted[key].overwritten

    def _caller(self) -> dict[str, Any]:
        """The local variables of the innermost method of one of the model's modules.

        Hooks would name the module too, but they would change the model and fire in other threads.
        """
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_filename != __file__:
                variables = frame.f_locals
                if isinstance(variables.get("self"), nn.Module) and variables["self"] in self.names:
                    return variables
            frame = frame.f_back
        return {}

    def _owner(self) -> str:
        return self.names.get(self._caller().get("self"), "")  # type: ignore[arg-type]

    def _next_key(self, function: str, caller: dict[str, Any]) -> SiteKey:
        module = self.names[caller["self"]] if caller else ""
        if self.turns and (loop := SiteKey(module, function + AFTER + self.latest_owner, 0)) in self.turns:
            self.calls[module, loop.function] += 1
            return loop
        self.calls[module, function] += 1
        return SiteKey(module, function, self.calls[module, function] - 1)

    def _kept(self, key: SiteKey, values: Tensor) -> Tensor:
        return values.detach().clone() if self.is_overwritten(key) else values.detach()

    def _pointwise(self, key: SiteKey, func: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        x = args[self.operand(key)] if args else kwargs["input"]
        pre = self._kept(key, x)
        if not (args and x is args[0] and is_view(x) and is_in_place(func, kwargs)):
            return self._record(key, pre, func(*args, **kwargs))
        # Gradients reach a view's base without passing the view, so the site gets a tensor of its own. The
        # same strides give the same rounding.
        own = x.new_empty_strided(x.shape, x.stride()).copy_(x)
        return x.copy_(self._record(key, pre, func(own, *args[1:], **kwargs)))

    def _record(self, key: SiteKey, pre: Tensor, post: Tensor) -> Tensor:
        edge: GradientEdge | Tensor | None = None
        if self.differentiates(key) and post.is_floating_point():
            self.recording = True
            self._resume_recording()
            if not post.requires_grad and self.is_overwritten(key):
                # A leaf cannot be written to, and the model may go on using this very tensor.
                post.add_(post.new_zeros((), requires_grad=True))
            edge = post.requires_grad_() if post.is_leaf else get_gradient_edge(post)
        self.values[key] = SiteValues(pre, self._kept(key, post), edge, self.unpadded)
        if key in self.turns:
            self.turns[key].append(self.values[key])
        return post

    def _record_result(self, key: SiteKey, result: Tensor) -> Tensor:
        return self._record(key, self._kept(key, result), result) if self.wants(key) else result

    def _recurrent(self, func: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Tensor, ...]:
        """The output sequence and the final hidden state are a site each: a model may read either."""
        caller = self._caller()
        # cuDNN has no backward pass for a recurrent layer in eval mode.
        with without_cudnn() if self.recording and not args[0].is_cpu else nullcontext():
            sequence, final, *rest = func(*args, **kwargs)
        # With batch_first the sequence is a view, whose place in the graph a later write would bypass.
        sequence = sequence.clone() if is_view(sequence) else sequence
        sequence_key = self._next_key(RECURRENT[func], caller)
        final_key = self._next_key(f"{RECURRENT[func]} state", caller)
        if not isinstance(args[1], Tensor) or args[1].is_floating_point():
            return self._record_result(sequence_key, sequence), self._record_result(final_key, final), *rest
        # A packed sequence is recorded padded, and in the order of the batch.
        order = caller.get("sorted_indices")
        order = torch.arange(final.shape[1], device=final.device) if order is None else order
        places, self.unpadded = packed_places(args[1], order)
        padded = sequence.new_zeros(*self.unpadded.shape, sequence.shape[-1]).index_put(places, sequence)
        sequence = self._record_result(sequence_key, padded)[places]
        unpadded, self.unpadded = self.unpadded, None
        final = self._record_result(final_key, final[:, order.argsort()])[:, order]
        self.unpadded = unpadded
        return sequence, final, *rest
