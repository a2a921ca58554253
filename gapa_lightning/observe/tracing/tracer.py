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
from gapa_lightning.observe.tracing.sites import Site, SiteKey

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
FUSED = {F.glu: "glu"} | {getattr(torch, f"{name}_cell"): f"{name}_cell" for name in RECURRENT.values()}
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
    edge: GradientEdge | Tensor | None
    # `(batch, positions)`: false where the model has so far said that a position is padding.
    unpadded: Tensor | None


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
        self.occasional = {key.function for key in wanted} - ALWAYS_SITES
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
            if (calls := self.calls[site.module, site.function]) != site.calls:
                raise GAPAError(
                    f"The activation {site.key._replace(call=0)} ran {calls} times, but {site.calls} times "
                    "when GAPA was fitted: the model's path depends on its input. Fit with layers= naming "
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
        if func in ATTENTION and self.twice and self.recording:
            with without_fused_attention():
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if func in HEADS:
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

    def _next_key(self, function: str, caller: dict[str, Any]) -> SiteKey:
        module = self.names[caller["self"]] if caller else ""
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
