"""The operators that one call runs, as a program that torch runs again without Python.

On small tensors Python takes most of the time. The program has the same kernels in the same order, for inputs
of the same shapes. `make_fx` would record the same, but patches `nn.Module` for all threads meanwhile.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gapa_lightning.compat.torch import pytree

Program = Callable[..., Sequence[Tensor]]

# With more values than this, the kernels take most of the time.
MOST_VALUES = 2**22
# Other values would make such an operator do something else, or it changes what a tensor is.
UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
    torch.Tag.inplace_view,
}
# These hand values to Python without an operator.
EXITS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}


class _Slot(int):
    """Stands for the recorded tensor with this number."""


def is_plain(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.layout is torch.strided
    return plain and not value.is_nested


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """Autograd hands the same tensor on as several objects."""
    return _memory(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class OperatorLog(TorchDispatchMode):
    """It never changes what runs. Where that cannot be repeated, it only gives no `program`."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inputs, self.steps = inputs, list[tuple[Any, Any]]()
        # The tensors are held so that their memory stays their own.
        self.tensors, self.size = list(inputs), 0
        self.slots = {_identity(tensor): _Slot(number) for number, tensor in enumerate(inputs)}
        self.given, self.made = {*map(_memory, inputs)}, set[int]()
        self.repeatable = len(self.given) == len(inputs)

    def run(self, work: Callable[[], Any]) -> Any:
        with _Exits(self), self:
            return work()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Looking at a tensor must not reach the modes of whoever is being recorded.
        with torch._C.DisableTorchFunction():
            self.repeatable = self.repeatable and self._add(func, args, kwargs or {}, result)
        return result

    def varies(self, tensor: Tensor) -> bool:
        """Whether it is an input or was computed. Any other tensor, such as a weight, is a constant."""
        return is_plain(tensor) and (_memory(tensor) in self.given or _memory(tensor) in self.made)

    def _add(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        operands = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        results = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
        if (
            func.namespace != "aten"
            or UNREPEATABLE & {*func.tags}
            or not all(map(is_plain, operands + results))
        ):
            return False
        if any(self.varies(tensor) and _identity(tensor) not in self.slots for tensor in operands):
            return False
        # TorchScript would take this view for a copy, and drop later writes to it.
        func = torch.ops.aten.view.default if func is torch.ops.aten._unsafe_view.default else func
        if func._schema.is_mutable:
            # A write to an input or a constant would outlast the call.
            if not results or any(_memory(tensor) not in self.made for tensor in results):
                return False
        elif func.is_view and all(not self.varies(t) or _identity(t) in self.slots for t in results):
            return True
        arguments = pytree.tree_map_only(Tensor, self._operand, (args, kwargs))
        self.steps.append((func, arguments))
        old = {*map(_memory, operands)}
        for tensor in results:
            self.slots[_identity(tensor)] = _Slot(len(self.tensors))
            self.tensors.append(tensor)
            if _memory(tensor) not in old:
                self.made.add(_memory(tensor))
                self.size += tensor.numel()
        return self.size <= MOST_VALUES

    def _operand(self, tensor: Tensor) -> Tensor | _Slot:
        return self.slots[_identity(tensor)] if self.varies(tensor) else tensor.detach()

    def program(self, outputs: list[Tensor]) -> Program | None:
        """From tensors like the inputs to these outputs. It has given them once, bit for bit."""
        if not self.repeatable or any(_identity(tensor) not in self.slots for tensor in outputs):
            return None
        wanted = [self.slots[_identity(tensor)] for tensor in outputs]

        def repeat(*inputs: Tensor) -> tuple[Tensor, ...]:
            values = list(inputs)
            for func, arguments in self.steps:
                args, kwargs = pytree.tree_map_only(_Slot, values.__getitem__, arguments)
                values += [leaf for leaf in pytree.tree_leaves(func(*args, **kwargs)) if leaf is not None]
            return tuple(values[slot] for slot in wanted)

        def run(*inputs: Tensor) -> Sequence[Tensor]:
            # This thread's optimiser is turned off, since fused kernels round differently.
            optimises = torch._C._get_graph_executor_optimize(False)
            try:
                with torch._C._AutoDispatchBelowAutograd():
                    return traced(*inputs)
            finally:
                torch._C._set_graph_executor_optimize(optimises)

        try:
            # `torch.jit.trace` without its warning. It refuses a few operators, and may one day be gone.
            trace: Any = torch._C._create_function_from_trace
            traced = trace("repeat", repeat, tuple(self.inputs), lambda _: "", False, False, ())
            torch.testing.assert_close(run(*self.inputs), outputs, rtol=0, atol=0, equal_nan=True)
        except (AssertionError, AttributeError, RuntimeError, TypeError):
            return None
        return run


class _Exits(TorchFunctionMode):
    def __init__(self, log: OperatorLog) -> None:
        super().__init__()
        self.log = log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in EXITS and self.log.varies(args[0]):
            self.log.repeatable = False
        return func(*args, **(kwargs or {}))
