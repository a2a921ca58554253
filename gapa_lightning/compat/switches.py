"""Three settings that torch has only for the whole process. Each is held no longer than it is needed.

They choose between kernels that compute the same thing, so other threads lose only speed meanwhile.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

P = ParamSpec("P")
T = TypeVar("T")


class _Switch:
    """The first thread to enter makes the change, and the last to leave undoes it. None waits for another."""

    def __init__(self, change: Callable[[], AbstractContextManager[Any]]) -> None:
        self.change, self.undo = change, ExitStack()
        self.users, self.lock = 0, threading.Lock()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if self.users == 0:
                self.undo.enter_context(self.change())
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if self.users == 0:
                    self.undo.close()


@contextmanager
def _disable_cudnn() -> Iterator[None]:
    """`torch.backends.cudnn.flags` resets the other flags, and raises once `fp32_precision` has been set."""
    enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(enabled)


without_cudnn = _Switch(_disable_cudnn)
# The fused attention kernels cannot be differentiated twice.
without_fused_attention = _Switch(lambda: sdpa_kernel(SDPBackend.MATH))
_force_eager = _Switch(lambda: torch.compiler.set_stance("force_eager"))


def never_compiled(method: Callable[P, T]) -> Callable[P, T]:
    """`torch.compile` runs this as it is. Compiling a bound method would undo a bare `compiler.disable`."""
    disabled = torch.compiler.disable(method)

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return disabled(*args, **kwargs)

    return call


def without_compilation() -> AbstractContextManager[None]:
    """Nothing is changed in a process that has never called `torch.compile`."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    # The first `torch.compile` runs this cached function. Unlike the compiler's caches, it is never reset.
    has_compiled = hasattr(dynamo, "TorchPatcher") and dynamo.TorchPatcher.patch.cache_info().currsize  # type: ignore[union-attr]
    return _force_eager() if has_compiled else nullcontext()
