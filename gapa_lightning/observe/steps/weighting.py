"""The weights that a regression's loss gives its rows."""

import torch
from torch import Tensor

from gapa_lightning.observe.steps.loss import Term
from gapa_lightning.observe.steps.proof import Labels, uneven
from gapa_lightning.observe.steps.tape import DataTape

PRODUCTS = {"mul", "rmul", "imul", "multiply", "matmul", "dot", "einsum"}


def entry_weights(term: Term, labels: Labels, data: DataTape) -> Tensor | None:
    """For each entry of the term's source, or None where it has none but masks.

    A weight is a factor from the batch that scales the derivative and leaves its zero where it was. One that
    is made from the target, as for a relative error, says how errors are measured and not which rows count.
    """
    history = data.history(labels.given)
    from_target = {node for node in history if node.value.numel() == history[0].value.numel()}
    factors = [
        leaf
        for node in term.nodes
        if node.name in PRODUCTS or node.name.endswith("_loss")
        for leaf in node.leaves
        if isinstance(leaf, Tensor) and leaf.ndim and data.node_of(leaf) and leaf is not labels.given
        if (leaf >= 0).all()
        and ((leaf != 0) & (leaf != 1)).any()
        and from_target.isdisjoint(data.history(leaf))
    ]
    if not factors or labels.target.isnan().all():
        return None
    labelled, found = ~labels.target.isnan(), None
    target = labels.target.where(labelled, term.value.double())
    near = target + 1e-2 * (target - term.value)[labelled].abs().median().clamp_min(1e-6) * uneven(target)
    for factor in factors:
        without, own, squared = (term.slope(near, changed={factor: factor.double() ** n}) for n in (0, 1, 2))
        ratio = own / without
        left = (squared / own / ratio)[labelled]
        if (ratio[labelled] > 0).all() and left.max() <= 1.001 * left.min():
            found = ratio if found is None else found * ratio
    return found if found is None else found.where(labelled, torch.nan)


def row_weights(entries: Tensor | None, rows: int) -> Tensor | None:
    """Each row's mean over its labelled entries. None where they are all 1."""
    if entries is None or entries.shape[:1] != (rows,):
        return None
    weights = entries.reshape(rows, -1).nanmean(1).float()
    return weights.nan_to_num(0) if ((weights - 1).abs() > 1e-3).any() else None
