"""Finding the function between a network's output and its loss that leads to the target's units."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.compat.torch import pytree
from gapa_lightning.core.containers import Place, tensors_in
from gapa_lightning.observe.steps.loss import Doubt, Summand, Term, finite, summands
from gapa_lightning.observe.steps.proof import Proof
from gapa_lightning.observe.steps.tape import TRANSPARENT, Node, ancestors, between
from gapa_lightning.observe.steps.watching import ModuleCall, Recording
from gapa_lightning.observe.tracing.link import HOMES, Link, is_arithmetic

# A link leaves these out, or its own broadcasting does their work.
COPIES = {*TRANSPARENT, "clone", "contiguous", "cpu", "expand", "expand_as"}
STRAIGHT = {"add", "radd", "sub", "rsub", "neg", "mul", "rmul", "div", "truediv", "addcmul"}


@dataclass(frozen=True)
class LinkOption:
    """`places` are those of the result's parts that it reads. `declared`: it is a distribution's own mean."""

    link: Link
    module: str
    places: tuple[Place, ...]
    declared: bool

    def reads(self, output: Any) -> bool:
        """Whether it reads the part that this option names. Of a part's columns, any will do."""
        keys = [] if output is None else output if isinstance(output, list) else [output]
        return any(list(place[: len(keys)]) == keys[: len(place)] for place in self.places)

    @property
    def is_straight(self) -> bool:
        return self.link.functions.keys() <= STRAIGHT


def link_options(recording: Recording, module: str) -> list[LinkOption]:
    """Where the step passes `module` by, its one call of another stands in."""
    made = [call for call in recording.calls if not call.from_weights]
    calls = [call for call in made if call.module == module] or made
    return list(_options(recording, calls[0])) if len(calls) == 1 else []


def _options(recording: Recording, call: ModuleCall) -> Iterator[LinkOption]:
    """The mean of each distribution that scored the data, and then each tensor that a target is best for.

    A count's loss commonly holds its exponential inside, so there the tensor is the prediction's logarithm.
    """
    ends = summands(recording)
    for scored in recording.scored:
        with suppress(_Unstorable):
            yield _Writer(recording, call).option(scored.mean, declared=True)
    nodes = {node: None for summand in ends for node in between(call.returned, summand.node)}
    batch = tensors_in(recording.raw.content)
    nodes = {node: None for node in nodes if node.value.is_floating_point() and node.value.ndim}
    for summand in ends:
        proved = _proved(nodes, summand, batch, logged=False)
        for node, target in proved or _proved(nodes, summand, batch, logged=True):
            with suppress(Doubt, _Unstorable):
                writer = _Writer(recording, call)
                option = writer.option(node, logged=not proved)
                # What is known only with the target, such as its own scale, predicts nothing.
                if writer.used.isdisjoint(recording.data.history(target)) and _rises(node, call):
                    yield option


def _proved(
    nodes: Iterable[Node], summand: Summand, batch: list[Tensor], *, logged: bool
) -> list[tuple[Node, Tensor]]:
    """The nodes whose best value is a tensor of the step's, with that tensor."""
    found = []
    for node in nodes:
        term, everything = Term([node], summand, logged=logged), torch.ones_like(node.value, dtype=torch.bool)
        with suppress(Doubt):
            if term.data and term.is_differentiable:
                found.append((node, Proof(term, everything, batch).own_target()))
    return [(node, target) for node, target in found if target is not None]


def _rises(node: Node, call: ModuleCall) -> bool:
    """An error, such as a censoring time minus the output, has a best value too, but is no prediction."""
    slopes = [
        Term([part], Summand(node, 1)).slope(finite(part.value))
        for part in call.returned
        if part in ancestors([node])
    ]
    return all((slope >= 0).all() for slope in slopes)


class _Unstorable(Exception):
    pass


class _Writer:
    """Writes the way to one tensor down as a `Link`."""

    def __init__(self, recording: Recording, call: ModuleCall) -> None:
        self.data, self.call, self.parts = recording.data, call, call.returned | call.constants
        self.steps: list[dict[str, Any]] = []
        self.numbers: dict[Node, int] = {}
        self.operands: list[list[Any]] = []
        # The batch's tensors among those operands.
        self.used: set[Node] = set()

    def option(self, end: Node, *, logged: bool = False, declared: bool = False) -> LinkOption:
        self.shape = end.value.shape
        last = self._number(end)
        if logged:
            self.steps.append(
                {"home": "torch", "name": "exp", "arguments": (({"step": last},), {}), "index": 0}
            )
        places = tuple(place for node, place in self.call.returned.items() if node in self.numbers)
        if not places:
            raise _Unstorable
        link = Link(self.steps, self.operands, len(self.call.inputs.args))
        return LinkOption(link, self.call.module, places, declared)

    def _number(self, node: Node) -> int:
        if node not in self.numbers:
            if node not in self.parts and node.name in COPIES:
                self.numbers[node] = self._leaf(node.leaves[0], must_vary=True)["step"]
            else:
                self.steps.append(self._step(node))
                self.numbers[node] = len(self.steps) - 1
        return self.numbers[node]

    def _step(self, node: Node) -> dict[str, Any]:
        if node in self.parts:
            return {"result": list(self.parts[node])}
        if node in self.data.places:
            self.used.add(node)
            self.operands.append(list(self.data.places[node]))
            return {"operand": len(self.operands) - 1}
        name = getattr(node.func, "__name__", "")
        home = next((home for home, space in HOMES.items() if getattr(space, name, None) is node.func), None)
        if home is None or not is_arithmetic(name):
            raise _Unstorable
        leaves = [self._leaf(leaf) for leaf in node.leaves]
        if node.name in ("view", "reshape") and len(leaves) > 1 and -1 not in leaves[1:]:
            # Other batches have other numbers of rows.
            leaves[1] = -1
        arguments = pytree.tree_unflatten(leaves, node.spec)
        # A shape is stored as the plain tuple that it is.
        arguments = pytree.tree_map_only(torch.Size, tuple, arguments)
        return {"home": home, "name": name, "arguments": arguments, "index": node.index}

    def _leaf(self, leaf: Any, must_vary: bool = False) -> Any:
        leaf = self.data.node_of(leaf) or leaf
        if isinstance(leaf, Node):
            return {"step": self._number(leaf)}
        if must_vary:
            raise _Unstorable
        if isinstance(leaf, slice) and all(isinstance(end, int | None) for end in (leaf.start, leaf.stop)):
            return {"slice": [leaf.start, leaf.stop, leaf.step]}
        if leaf is ...:
            return {"ellipsis": True}
        if isinstance(leaf, Tensor):
            if leaf.ndim == len(self.shape) and leaf.shape[:1] == self.shape[:1]:
                # A value for each row is a constant only if it is the same for all.
                if not (leaf == leaf[:1]).all():
                    raise _Unstorable
                leaf = leaf[:1]
            return leaf.detach().cpu()
        if type(leaf) in (int, float, bool, str, type(None)):
            return leaf
        if isinstance(leaf, float):
            return float(leaf)
        raise _Unstorable
