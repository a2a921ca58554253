"""A step's loss as a sum of terms, each a differentiable function of one of the step's tensors."""

import itertools
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.steps.tape import Node, ancestors, between, replay
from gapa_lightning.observe.steps.watching import Recording

SUMS = ("add", "radd", "iadd", "sub", "rsub", "isub")


class Doubt(GAPAError):
    """A step that was watched and not understood. The message completes "The step cannot be followed: "."""


@dataclass(frozen=True)
class Summand:
    """`sign` is 1 if a lower value is better and -1 if a higher one is. For a mere metric it is unknown."""

    node: Node
    sign: float | None


def summands(recording: Recording) -> list[Summand]:
    """Those of the step's losses or, where it names none, of all single numbers that it computes."""
    if recording.losses:
        ends = dict.fromkeys(recording.losses)
        signs = {part: _sign(part, end) for end in ends for part in _parts(end)}
        return [Summand(part, sign) for part, sign in signs.items() if sign]
    inner = {parent for node in recording.numbers for parent in node.parents}
    parts = dict.fromkeys(part for node in recording.numbers if node not in inner for part in _parts(node))
    return [Summand(part, _sign_by_name(part)) for part in parts]


def _parts(node: Node) -> list[Node]:
    """A weighted sum of numbers is taken apart, so that no term can pull another's target aside."""
    parents = list(dict.fromkeys(node.parents))
    if any(parent.value.ndim for parent in parents) or (len(parents) > 1 and node.name not in SUMS):
        return [node]
    parts = [part for parent in parents for part in _parts(parent)]
    return parts if len(parts) > 1 else [node]


def _sign(part: Node, end: Node) -> float:
    """Whether `end` rises or falls with `part`."""
    return 1.0 if part is end else float(Term([part], Summand(end, 1)).slope(finite(part.value)).sum().sign())


def _sign_by_name(node: Node) -> float | None:
    """Whatever it is logged as, the result of one of torch's losses is better when it is lower."""
    losses = (n for n in ancestors([node]) if n.name.endswith("_loss") or "cross_entropy" in n.name)
    return next((_sign(loss, node) for loss in losses), None) or None


def finite(values: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    return values.to(dtype, copy=True).nan_to_num_(0, 0, 0)


class Term:
    """A summand as a function of one tensor, with the rest of the step as it was.

    Attributes:
        sources: The tensor, each time that the step has computed it.
        value: Its value or, where it is `logged`, the exponential of that. The term is a function of this.
        data: The operands on the way that do not come from the weights, such as targets and masks.
        others: Those that do, such as another head's output.
    """

    def __init__(self, sources: list[Node], summand: Summand, *, logged: bool = False) -> None:
        self.sources, self.end, self.sign, self.logged = sources, summand.node, summand.sign, logged
        self.value = sources[0].value.exp() if logged else sources[0].value
        self.nodes = between(sources, self.end)
        leaves = [leaf for node in reversed(self.nodes) if node not in sources for leaf in node.leaves]
        self.data = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        outside = {leaf for leaf in leaves if isinstance(leaf, Node)} - set(self.nodes)
        self.others = [node for node in outside if node.value.is_floating_point()]

    @property
    def is_differentiable(self) -> bool:
        """A count of hits is not: every way to it leads through whole numbers."""
        smooth = set(self.sources)
        for node in self.nodes:
            if node.value.is_floating_point() and not smooth.isdisjoint(node.parents):
                smooth.add(node)
        return self.end in smooth

    @property
    def spreads(self) -> bool:
        """Whether an entry is broadcast against several values of the data."""
        for node in self.nodes:
            own = [parent.value.shape for parent in node.parents if parent in self.nodes]
            for shape, leaf in itertools.product(own, node.leaves):
                if isinstance(leaf, Tensor) and leaf.is_floating_point() and shape.numel() > 1:
                    with suppress(RuntimeError):
                        if torch.broadcast_shapes(shape, leaf.shape).numel() > shape.numel():
                            return True
        return False

    def _replayed(self, value: Tensor, others: float = 1.0, changed: Any = None) -> dict[Node, Tensor]:
        given = {node: node.value.to(value.dtype) * others for node in self.others if others != 1}
        value = value.clamp_min(torch.finfo(value.dtype).tiny).log() if self.logged else value
        given |= changed or {}
        given |= {source: value.reshape(source.value.shape) for source in self.sources}
        return replay(self.nodes, given, value.dtype)

    def slope(
        self, value: Tensor, others: float = 1.0, changed: dict[Tensor, Tensor] | None = None
    ) -> Tensor:
        """The derivative of the loss by each entry, if the tensor had this value. 0 where there is none.

        Args:
            others: A factor for all else that comes from the weights. No target may depend on it.
            changed: Other values for some of the `data`.
        """
        value = value.detach().requires_grad_()
        try:
            with torch.enable_grad():
                total = self._replayed(value, others, changed)[self.end].sum()
                total = (self.sign or 1) * total + 0 * value.flatten()[:1].sum()
            slope = torch.autograd.grad(total, value)[0]
        except (RuntimeError, IndexError, ValueError) as error:
            raise Doubt(f"its loss cannot be differentiated at other outputs ({error})") from error
        return slope.nan_to_num(0)

    def is_defined(self, value: Tensor) -> bool:
        return not self._replayed(value)[self.end].isnan().any()

    def leaves_out(self, entries: Tensor) -> bool:
        """Whether no batch could make the loss treat these entries otherwise, as another mask would."""
        value = finite(self.value)
        # The same step for all would leave a softmax as it is.
        steps = 1 + torch.arange(value.numel(), device=value.device).view(value.shape) % 7
        first, second = self._replayed(value), self._replayed(value + entries * steps)
        changed = {node for node in self.nodes if not _same(first[node], second[node])}
        return not any(
            node not in changed
            and not changed.isdisjoint(node.parents)
            and any(isinstance(leaf, Tensor) for leaf in node.leaves)
            for node in self.nodes
        )


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)
