"""Keeping the graph of a block under `checkpoint(..., use_reentrant=True)`.

Such a block is the `forward` of an autograd Function. On its return, autograd cuts each output from the graph
that was recorded inside, and puts a node in its place that `autograd.grad` cannot pass. It spares an output
that is a view and is marked as not differentiable. So each tensor made in the block becomes such a view.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _set_creation_meta
from torch.utils.checkpoint import CheckpointFunction

from gapa_lightning.compat.torch import keep_writable, pytree


class ReentrantBlocks:
    """The blocks of one forward pass. `after_block` is called as each returns. `close` ends the pass."""

    def __init__(self, after_block: Callable[[], None]) -> None:
        self.after_block = after_block
        self.endings: list[weakref.finalize[Any, Any]] = []

    def keep_graph(self, result: Any) -> Any:
        """What the model should get in place of a torch function's result."""
        # Forward-mode gradients are off inside any Function, which is far cheaper to ask than the stack.
        if torch._C._is_fwd_grad_enabled() or not (blocks := self._running()):
            return result

        def view(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or tensor.layout is not torch.strided or tensor.is_nested:
                return tensor
            alias = tensor[...]
            keep_writable(alias)
            for block in blocks:
                block.views.append(alias)
                block.mark_non_differentiable(*block.non_differentiable, alias)
            return alias

        return pytree.tree_map_only(Tensor, view, result)

    def _running(self) -> list[Any]:
        """The `ctx` of each block that this thread is in."""
        blocks = []
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code is CheckpointFunction.forward.__code__:
                block = frame.f_locals["ctx"]
                if not hasattr(block, "views"):
                    self._start(block, frame.f_locals["run_function"], frame.f_locals["args"])
                blocks.append(block)
            frame = frame.f_back
        return blocks

    def _start(self, block: Any, function: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        block.views = []
        # A block may return an input as it is, such as a mask.
        block.mark_non_differentiable(*(x for x in inputs if isinstance(x, Tensor) and not x.requires_grad))
        # Any other such input still gets this block's node, whose backward pass is looked up here.
        block.apply = _passing_on(function, inputs)
        # Without that, no output refers to the `ctx`, so it is freed as the block returns.
        self.endings.append(weakref.finalize(block, self._end, block.views))

    def _end(self, views: list[Tensor]) -> None:
        # Autograd has forbidden writing to the views that a Function returned.
        for view in views:
            _set_creation_meta(view, CreationMeta.DEFAULT)
        self.after_block()

    def close(self) -> None:
        """After an error, a traceback may keep a block alive."""
        for ending in self.endings:
            ending.detach()


def _passing_on(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Callable[..., tuple[Any, ...]]:
    """A backward pass that hands each input the gradients of the outputs that are that very tensor."""

    @functools.cache
    def places() -> list[list[int]]:
        with torch.no_grad():
            result = function(*inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        tracked = [(i, y) for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.requires_grad]
        return [[i for i, y in tracked if y is x] for x in inputs]

    def backward(*gradients: Tensor) -> tuple[Any, ...]:
        # The Function's first two arguments are the block and a flag.
        return None, None, *(sum(gradients[i] for i in found) if found else None for found in places())

    return backward
