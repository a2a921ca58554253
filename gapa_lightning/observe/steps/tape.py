"""A record of the tensors that a step computes from the weights, from which parts can be run again."""

import itertools
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gapa_lightning.compat.torch import function_name, is_in_place, is_random, pytree, top_function_mode
from gapa_lightning.core.containers import located_tensors

# A replay keeps its own precision and its gradients through these.
TRANSPARENT = ("detach", "to", "type", "type_as", "float", "double", "half", "bfloat16")
# A distribution inside others is called through at most this many functions.
CALLERS = 12


@dataclass(eq=False)
class Node:
    """One result of one call. Among the call's `leaves`, a tensor that has a node is replaced by it.

    A layer's result has no call and no leaves. Nothing is replayed through a layer, so what came before it
    is not kept.

    Attributes:
        number: Nodes are numbered in the order in which they were computed.
        index: Which of the call's results it is.
    """

    value: Tensor
    number: int
    func: Any = None
    leaves: tuple[Any, ...] = ()
    spec: Any = None
    index: int = 0

    @property
    def name(self) -> str:
        return function_name(self.func)

    @property
    def parents(self) -> list["Node"]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Node)]


class DataTape:
    """Where the step's other tensors come from. `places` has those of the batch itself."""

    def __init__(self, batch: Any = None) -> None:
        self._nodes = WeakIdKeyDictionary()
        self.places = {self.add(tensor): place for place, tensor in located_tensors(batch)}

    def node_of(self, value: Any) -> Node | None:
        return self._nodes.get(value) if isinstance(value, Tensor) else None

    def history(self, tensor: Tensor | None) -> list[Node]:
        return ancestors(filter(None, [self.node_of(tensor)]))

    def add(self, tensor: Tensor, *call: Any) -> Node:
        node = self._nodes[tensor] = Node(tensor.detach(), 0, *call)
        return node

    def copied(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        copy = leaf.detach().clone()
        if node := self.node_of(leaf):
            self._nodes[copy] = node
        return copy


@dataclass(eq=False)
class Scored:
    """A call of a distribution's `log_prob` on data. The tape fills in `mean` when the step has ended."""

    distribution: Distribution
    value: Tensor
    result: Node
    mean: Node = field(init=False)


class Tape(TorchFunctionMode):
    """The tensors that come from the weights have nodes here, and those that come from `batch` in `data`.

    Attributes:
        numbers: The single numbers that were computed, among which are the losses.
        is_random: Whether anything was drawn at random.
    """

    def __init__(self, batch: Any = None) -> None:
        super().__init__()
        self.data, self.is_random = DataTape(batch), False
        self._scored: dict[int, Scored] = {}
        self.numbers: list[Node] = []
        self._nodes, self._count, self._paused = WeakIdKeyDictionary(), itertools.count(), False
        self._floats: dict[float, Node] = {}

    def node_of(self, value: Any) -> Node | None:
        """Of a tensor as it is now, or of a number that was taken out of one."""
        if isinstance(value, float):
            return self._floats.get(value)
        return self._nodes.get(value) if isinstance(value, Tensor) else None

    def add(self, tensor: Tensor, *call: Any) -> None:
        """Without the fields of its call, the tensor counts as a layer's result."""
        node = self._nodes[tensor] = Node(tensor.detach(), next(self._count), *call)
        if tensor.numel() == 1 and tensor.is_floating_point():
            self.numbers.append(node)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Where it can, the tape steps aside altogether, since torch avoids fused kernels under any mode."""
        aside, was_paused, self._paused = top_function_mode() is self, self._paused, True
        if aside:
            self.__exit__(None, None, None)
        try:
            yield
        finally:
            self._paused = was_paused
            if aside:
                self.__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function_name(func)
        self.is_random |= not self._paused and is_random(name)
        if self._paused or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        if name == "broadcast_tensors":
            # Each result depends on one operand alone.
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in args))
            return tuple(self.__torch_function__(Tensor.expand, types, (tensor, shape)) for tensor in args)
        leaves, spec = pytree.tree_flatten((args, kwargs))
        # In `y.to(output)` and `y.view_as(output)` the second tensor lends only its type or its shape.
        operands = leaves[:1] if name == "to" or name.endswith("_as") else leaves
        nodes = {place: node for place, leaf in enumerate(operands) if (node := self.node_of(leaf))}
        nodes = {place: node for place, node in nodes.items() if isinstance(leaves[place], Tensor)}
        # A vector of parameters may be a scaler's, and one that is trained stands beside a matrix.
        is_layer = any(isinstance(leaf, nn.Parameter) and leaf.ndim > 1 for leaf in operands)
        if not nodes and not is_layer:
            return self._on_data(func, args, kwargs, leaves, spec)
        # Nothing is replayed through a derivative either.
        is_layer |= func is torch.autograd.grad
        if is_in_place(func, kwargs) and 0 in nodes:
            nodes[0].value = nodes[0].value.clone()
        # The step may yet write into the other operands.
        kept = (
            () if is_layer else tuple(nodes.get(n) or self.data.copied(leaf) for n, leaf in enumerate(leaves))
        )
        result = func(*args, **kwargs)
        if name in ("item", "float") and isinstance(result, float) and nodes:
            self._floats[result] = nodes[0]
        for index, item in enumerate([args[0]] if name == "setitem" else pytree.tree_leaves(result)):
            if isinstance(item, Tensor):
                self.add(item, *(() if is_layer else (func, kept, spec, index)))
        self._note_scoring(self.node_of(result))
        return result

    def _on_data(self, func: Any, args: Any, kwargs: Any, leaves: list[Any], spec: Any) -> Any:
        known = [self.data.node_of(leaf) for leaf in leaves]
        result = func(*args, **kwargs)
        if any(known):
            kept = tuple(node or leaf for node, leaf in zip(known, leaves, strict=True))
            results = [args[0]] if function_name(func) == "setitem" else pytree.tree_leaves(result)
            for index, item in enumerate(results):
                if isinstance(item, Tensor) and (item is not leaves[0] or is_in_place(func, kwargs)):
                    self.data.add(item, func, kept, spec, index)
        return result

    def _note_scoring(self, node: Node | None) -> None:
        """A distribution is no tensor, so its `log_prob` shows only among the callers."""
        frame, found = sys._getframe(), None
        for _ in range(CALLERS if node else 0):
            if frame.f_code.co_name == "log_prob" and isinstance(frame.f_locals.get("self"), Distribution):
                found = [frame.f_locals.get(name) for name in frame.f_code.co_varnames[:2]]
            frame = frame.f_back or frame
        if node is not None and found is not None:
            distribution: Any = found[0]
            if id(distribution) in self._scored:
                self._scored[id(distribution)].result = node
            elif isinstance(found[-1], Tensor) and self.node_of(found[-1]) is None:
                self._scored[id(distribution)] = Scored(distribution, self.data.copied(found[-1]), node)

    def scored(self) -> list[Scored]:
        """Those whose distribution has a mean, which is computed now."""
        found = []
        for scored in list(self._scored.values()):
            with suppress(NotImplementedError), self:
                if mean := self.node_of(scored.distribution.mean):
                    scored.mean = mean
                    found.append(scored)
        return found


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """With the nodes themselves, and the nearest first."""
    found = dict.fromkeys(nodes)
    queue = list(found)
    for node in queue:
        fresh = [parent for parent in dict.fromkeys(node.parents) if parent not in found]
        found.update(dict.fromkeys(fresh))
        queue += fresh
    return queue


def between(sources: Collection[Node], end: Node) -> list[Node]:
    """The nodes on the ways from `sources` to `end`, in the order of their computation. Empty if none."""
    found: dict[Node, None] = {}
    for node in sorted(ancestors([end]), key=lambda node: node.number):
        if node in sources or any(parent in found for parent in node.parents):
            found[node] = None
    return list(found)


def replay(nodes: Collection[Node], given: Mapping[Any, Tensor], dtype: torch.dtype) -> dict[Node, Tensor]:
    """What `nodes` would have been with the `given` values of nodes or leaves. Floats are of `dtype`."""
    values = dict(given)

    def now(leaf: Any) -> Any:
        if isinstance(leaf, Node | Tensor):
            leaf = values.get(leaf, leaf.value if isinstance(leaf, Node) else leaf)
        if not isinstance(leaf, Tensor):
            return leaf
        # Autograd cannot save a tensor that was made in inference mode.
        leaf = leaf.clone() if leaf.is_inference() else leaf
        return leaf.to(dtype) if leaf.is_floating_point() else leaf

    for node in nodes:
        if node not in given:
            values[node] = _computed(node, [now(leaf) for leaf in node.leaves])
    return values


def _computed(node: Node, leaves: list[Any]) -> Tensor:
    reads_data = node.name == "get" and getattr(node.func.__self__, "__name__", "") == "data"
    if (node.name in TRANSPARENT or reads_data) and node.value.is_floating_point():
        return leaves[0].to(node.value.device, leaves[0].dtype if leaves[0].is_floating_point() else float)
    args, kwargs = pytree.tree_unflatten(leaves, node.spec)
    if is_in_place(node.func, kwargs):
        args = (args[0].clone(), *args[1:])
    if node.func is F.binary_cross_entropy:
        # Outside this range it fails, and on a GPU that ends the process.
        args = (args[0].nan_to_num(0.5).clamp(0, 1), *args[1:])
    if "label_smoothing" in kwargs:
        # With class weights, the smoothed share of a heavy class could outweigh the label.
        kwargs = kwargs | {"label_smoothing": 0.0}
    result = node.func(*args, **kwargs)
    result = args[0] if node.name == "setitem" else pytree.tree_leaves(result)[node.index]
    # Outside a function's domain there is no slope, although torch gives `log` one.
    undefined = result.ndim and result.requires_grad and result.detach().sum().isnan()
    return result.where(~result.isnan(), torch.nan) if undefined else result
