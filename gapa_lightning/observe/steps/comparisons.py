"""Where a step compares a prediction with a target: a loss of torch's, or a subtraction in one of its own."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gapa_lightning.core.targets import IGNORED, UNLABELLED_PIXEL, same_but_for_ones
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.steps.sandbox import Recording
from gapa_lightning.observe.steps.tape import Node, ancestors

SUBTRACTIONS = ("sub", "rsub", "subtract")
# The task that each loss implies. Any other function that ends in `_loss` is a comparison that is not known.
LOSSES = dict.fromkeys((*SUBTRACTIONS, "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"), "regression")
LOSSES |= {"gaussian_nll_loss": "regression", "poisson_nll_loss": "regression"}
LOSSES |= dict.fromkeys(("cross_entropy", "nll_loss", "multi_margin_loss"), "classification")
LOSSES |= dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), "binary")
LOSSES |= {"multilabel_soft_margin_loss": "binary"}


class Doubt(GAPAError):
    """A step that was watched and not understood. The message completes "The step cannot be followed: "."""


@dataclass(frozen=True, eq=False)
class Comparison:
    """`node` compares the values of `compared` with `target`, which is the leaf at `target_place`."""

    node: Node
    compared: Node
    target: Tensor
    target_place: int

    @property
    def task(self) -> str | None:
        is_log_rate = self.node.name == "poisson_nll_loss" and self.options.get("log_input", True)
        return None if is_log_rate else LOSSES.get(self.node.name)

    @property
    def options(self) -> dict[str, Any]:
        return self.node.arguments[1]

    @property
    def is_plain(self) -> bool:
        """Whether the target is the batch's own, and the loss's options leave out no label that we count."""
        weight, usual = self.options.get("weight"), (IGNORED, UNLABELLED_PIXEL)
        unweighted = self.node.data == [self.target_place] and (
            not isinstance(weight, Tensor) or weight.all()
        )
        ignores = self.options.get("ignore_index", IGNORED) not in usual
        return self.target_place in self.node.untouched and bool(unweighted) and not ignores

    def __str__(self) -> str:
        name = "a subtraction" if self.node.name in SUBTRACTIONS else self.node.name
        return f"{name} of {tuple(self.compared.value.shape)} and {tuple(self.target.shape)}"


def find_comparisons(recording: Recording) -> list[Comparison]:
    """Those behind the step's loss or, where it names none, behind any single number that it computes."""
    nodes = recording.tape.nodes
    found = [comparison for comparison in map(_comparison, nodes) if comparison is not None]
    # A subtraction on the way to a layer, or to another comparison, is part of the prediction.
    inner = set(
        ancestors([c.compared for c in found] + [n for n in nodes if n.weighted and n.value.ndim > 1])
    )
    found = [comparison for comparison in found if comparison.node not in inner]
    for ends in (recording.losses, [node for node in nodes if node.value.ndim == 0]):
        behind = set(ancestors(ends))
        if chosen := [comparison for comparison in found if comparison.node in behind]:
            return chosen
    return []


def _comparison(node: Node) -> Comparison | None:
    if node.name not in LOSSES and not node.name.endswith(("_loss", "kl_div")):
        return None
    operands = [(place, leaf) for place, leaf in enumerate(node.leaves) if isinstance(leaf, Node | Tensor)][
        :2
    ]
    live = [leaf for _, leaf in operands if isinstance(leaf, Node) and leaf.live]
    if len(operands) < 2 or len(live) != 1 or not live[0].value.is_floating_point():
        return None
    place, other = next(operand for operand in operands if operand[1] is not live[0])
    target, shape = other.value if isinstance(other, Node) else other, live[0].value.shape
    if node.name in SUBTRACTIONS:
        # A target has a row for each example. A mean that is taken off does not, and ones are no data.
        rows = target.ndim == len(shape) > 0 and len(target) == shape[0]
        constant = place not in node.data and not isinstance(other, Node) and target.unique().numel() < 2
        if constant or not (rows or (target.ndim and same_but_for_ones(target.shape, shape))):
            return None
    return Comparison(node, live[0], target, place)
