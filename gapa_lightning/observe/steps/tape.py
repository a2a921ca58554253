"""A record of every tensor that a step computes from the weights, from which parts can be run again."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gapa_lightning.compat.torch import function_name, is_in_place, is_view, pytree
from gapa_lightning.core.containers import tensors_in


@dataclass(eq=False)
class Node:
    """One result of one call. Among the call's `leaves`, a tensor that has a node is replaced by it.

    Attributes:
        index: Which of the call's results it is.
        weighted: Whether the call took a weight matrix, as a layer does.
        live: Whether its values come from the weights, rather than just a mask or an index that chose them.
        data: The places among the leaves of the other tensors that come from the batch.
        untouched: Those of them that are the batch's own, or only a view or a cast of them.
    """

    value: Tensor
    func: Any
    leaves: list[Any]
    spec: Any
    index: int
    weighted: bool
    live: bool
    data: list[int]
    untouched: set[int]

    @property
    def name(self) -> str:
        return function_name(self.func)

    @property
    def parents(self) -> list["Node"]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Node)]

    @property
    def arguments(self) -> tuple[Any, dict[str, Any]]:
        return pytree.tree_unflatten(self.leaves, self.spec)


class Tape(TorchFunctionMode):
    def __init__(self, model: nn.Module, batch: Any) -> None:
        super().__init__()
        # A vector of parameters may be a scaler's, and one that is trained stands beside a matrix.
        self.weights = {id(parameter) for parameter in model.parameters() if parameter.ndim > 1}
        self.nodes: list[Node] = []
        self.paused = False
        # By the id of a tensor, which each entry keeps alive.
        self._nodes: dict[int, tuple[Tensor, Node]] = {}
        # The flag says whether it is a tensor of the batch, or only a view or a cast of one.
        self._data = {id(tensor): (tensor, True) for tensor in tensors_in(batch)}
        self._numbers: dict[float, Node] = {}

    def node_of(self, value: Any) -> Node | None:
        """Of a tensor as it is now, or of a number that was taken out of one."""
        if isinstance(value, float):
            return self._numbers.get(value)
        return self._nodes[id(value)][1] if id(value) in self._nodes else None

    def is_untouched(self, tensor: Tensor) -> bool:
        return self._data.get(id(tensor), (None, False))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function_name(func)
        if str(getattr(func, "__module__", "")).startswith("torch.distributed"):
            raise RuntimeError("The step waits for other processes.")
        if self.paused or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        if name == "broadcast_tensors":
            # Each result depends on one operand alone.
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in args))
            return tuple(self.__torch_function__(Tensor.expand, types, (tensor, shape)) for tensor in args)
        leaves, spec = pytree.tree_flatten((args, kwargs))
        # In `y.to(output)` and `y.view_as(output)` the second tensor lends only its type or its shape.
        counted = leaves[:1] if name == "to" or name.endswith("_as") else leaves
        tensors = {place: leaf for place, leaf in enumerate(counted) if isinstance(leaf, Tensor)}
        nodes = {place: node for place, t in tensors.items() if (node := self.node_of(t)) is not None}
        weighted, in_place = any(id(t) in self.weights for t in tensors.values()), is_in_place(func, kwargs)
        data = [place for place, t in tensors.items() if id(t) in self._data and place not in nodes]
        kept: list[Any] = [nodes.get(place, leaf) for place, leaf in enumerate(leaves)]
        if in_place and 0 in nodes:
            nodes[0].value = nodes[0].value.clone()
        elif in_place and nodes:
            kept[0] = kept[0].clone()
        result = func(*args, **kwargs)
        if name in ("item", "float") and isinstance(result, float) and nodes:
            self._numbers[result] = nodes[0]
        results = [args[0]] if name == "setitem" else pytree.tree_leaves(result)
        if not any(isinstance(item, Tensor) for item in results):
            return result
        untouched = {place for place in data if self.is_untouched(tensors[place])}
        if nodes and not weighted:
            # The step may yet write into them.
            kept = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in kept]
        live = weighted or any(node.live and node.value.is_floating_point() for node in nodes.values())
        for index, item in enumerate(results):
            if isinstance(item, Tensor) and (nodes or weighted):
                node = Node(item, func, kept, spec, index, weighted, live, data, untouched)
                self.nodes.append(node)
                self._nodes[id(item)] = item, node
            elif isinstance(item, Tensor) and data:
                first = tensors[data[0]]
                same = (item is first or is_view(item) or item.dtype != first.dtype) and not in_place
                self._data[id(item)] = item, same and len(untouched) == len(tensors) == 1
        return result

    def descendants(self, sources: Iterable[Node]) -> set[Node]:
        """With the sources themselves."""
        found = set(sources)
        for node in self.nodes:
            if not found.isdisjoint(node.parents):
                found.add(node)
        return found

    def replay(
        self, source: Node, value: Tensor, nodes: Collection[Node], skipped: Collection[Node] = ()
    ) -> Any:
        """The values of `nodes` if `source` had had this one, in float64. `skipped` ones change nothing."""
        values = {source: value}

        def now(leaf: Any) -> Any:
            leaf = values.get(leaf, leaf.value) if isinstance(leaf, Node) else leaf
            return leaf.detach().double() if _is_narrow_float(leaf) else leaf

        for node in self.nodes:
            if node is source or node not in nodes:
                continue
            leaves = [now(leaf) for leaf in node.leaves]
            if node in skipped or node.name == "detach" or _reads_data_attribute(node):
                values[node] = leaves[0]
                continue
            if is_in_place(node.func, node.arguments[1]):
                leaves[0] = leaves[0].clone()
            args, kwargs = pytree.tree_unflatten(leaves, node.spec)
            result = node.func(*args, **kwargs)
            result = args[0] if node.name == "setitem" else pytree.tree_leaves(result)[node.index]
            values[node] = result.double() if result.is_floating_point() else result
        return values


def ancestors(nodes: Iterable[Node], *, through_layers: bool = True) -> list[Node]:
    """With the nodes themselves, and the nearest first."""
    found = dict.fromkeys(nodes)
    queue = list(found)
    for node in queue:
        fresh = (
            [p for p in dict.fromkeys(node.parents) if p not in found]
            if through_layers or not node.weighted
            else []
        )
        found.update(dict.fromkeys(fresh))
        queue += fresh
    return queue


def _is_narrow_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dtype is not torch.float64


def _reads_data_attribute(node: Node) -> bool:
    return node.name == "get" and getattr(node.func.__self__, "__name__", "") == "data"
