"""The check that a model is deterministic, and keeps a batch's examples apart unless they form a graph."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gapa_lightning.compat.torch import pytree
from gapa_lightning.core.containers import map_tensors
from gapa_lightning.core.rows import Inputs
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.tracing.call import BoundCall
from gapa_lightning.observe.tracing.tracer import RECURRENT, Tracer


def check_independence(
    network: BoundCall, names: Mapping[nn.Module, str], inputs: Inputs, examples: int
) -> bool:
    """Whether the batch is a graph. Otherwise its examples must not affect one another."""
    tracer = Tracer(names, {})

    def run(inputs: Inputs) -> Tensor:
        return network.select(tracer.run(network.callee, inputs.map(torch.clone)))

    output = run(inputs)
    tolerance = max(1e-4, 4 * torch.finfo(output.dtype).eps) * output.abs().nan_to_num(0, 0).amax(0).float()
    tolerance = tolerance + 16 * torch.finfo(output.dtype).eps * tolerance.max()
    if ((run(inputs) - output).abs() > tolerance).any():
        raise GAPAError(
            "The model gives different outputs for the same batch in eval mode. Turn off what is random "
            "there, such as F.dropout without training=self.training."
        )
    if has_edges(inputs):
        return True
    order = torch.arange(examples)
    for row in (0, examples - 1):
        alone = run(_reordered(inputs, torch.full_like(order, row)))
        if alone.shape == output.shape and ((alone[row] - output[row]).abs() > tolerance).any():
            # A node has a few neighbours, whereas a batch statistic or a running state reaches most rows.
            for changed in (0, examples - 1):
                other = run(_reordered(inputs, order.masked_fill(order == changed, examples // 2)))
                if 4 * (other != output).reshape(examples, -1).any(1).sum() > examples:
                    raise mixing_error()
            if any(function in RECURRENT.values() for _, function in tracer.calls):
                raise mixing_error()
            return True
    return False


def mixing_error() -> GAPAError:
    return GAPAError(
        "The model's output for one example depends on the others in its batch, even in eval mode. "
        "Remove what mixes them, such as BatchNorm with track_running_stats=False, a mean over the "
        "batch, or attention or an LSTM with the wrong batch_first."
    )


def has_edges(inputs: Inputs) -> bool:
    """Whether the inputs hold pairs of node numbers `(2, edges)`, or a square matrix that is mostly zeros."""
    tensors = [tensor for tensor in inputs.tensors() if tensor.ndim]
    for edges in (tensor for tensor in tensors if tensor.ndim == 2 and tensor.numel()):
        nodes = {len(tensor) for tensor in tensors if tensor is not edges and len(tensor) != 2}
        if edges.layout is not torch.strided:
            return edges.shape[1] in nodes
        if (
            len(edges) == 2
            and edges.dtype in (torch.int32, torch.int64)
            and max(nodes, default=0) > edges.max()
        ):
            return True
        if len(edges) == edges.shape[1] and len(edges) in nodes and _is_adjacency(edges):
            return True
    return False


def _is_adjacency(matrix: Tensor) -> bool:
    linked = matrix != 0
    return bool(0 < 2 * linked.sum() < linked.numel() and (linked == linked.T).all())


def _reordered(inputs: Inputs, order: Tensor) -> Inputs:
    """The batch with these of its examples."""
    examples, tensors = len(order), inputs.tensors()
    axis = 0 if any(tensor.shape[:1] == (examples,) for tensor in tensors) else 1

    def is_lengths(node: Any) -> bool:
        return isinstance(node, list) and len(node) == examples and isinstance(node[0], int | str)

    def select(tensor: Tensor) -> Tensor:
        # The second axis of a float matrix holds features, even if there are as many as examples.
        features = axis == 1 and tensor.ndim == 2 and tensor.is_floating_point()
        if features or tensor.shape[axis : axis + 1] != (examples,):
            return tensor
        return tensor.index_select(axis, order.to(tensor.device))

    def reorder(node: Any) -> Any:
        if isinstance(node, nn.utils.rnn.PackedSequence):
            return node
        return [node[row] for row in order.tolist()] if is_lengths(node) else map_tensors(node, select)

    def is_whole(node: Any) -> bool:
        return is_lengths(node) or isinstance(node, nn.utils.rnn.PackedSequence)

    return Inputs(*pytree.tree_map(reorder, (inputs.args, inputs.kwargs), is_leaf=is_whole))
