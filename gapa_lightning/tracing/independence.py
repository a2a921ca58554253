"""The check that a model is deterministic and keeps a batch's examples apart."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gapa_lightning.compat.torch import pytree
from gapa_lightning.errors import GAPAError
from gapa_lightning.loading.unpacking import Inputs
from gapa_lightning.tracing.outputs import select_output
from gapa_lightning.tracing.tracer import Tracer


def check_independence(
    model: nn.Module, names: Mapping[nn.Module, str], inputs: Inputs, examples: int, key: str | int | None
) -> None:
    """One backward pass serves a whole batch only if the model is deterministic and keeps examples apart."""

    def run(inputs: Inputs) -> Tensor:
        return select_output(Tracer(names, {}).run(model, inputs.map(torch.clone)), key)

    output = run(inputs)
    tolerance = max(1e-4, 4 * torch.finfo(output.dtype).eps) * output.abs().amax(0).float()
    tolerance = tolerance + 16 * torch.finfo(output.dtype).eps * tolerance.max()
    if ((run(inputs) - output).abs() > tolerance).any():
        raise GAPAError(
            "The model gives different outputs for the same batch in eval mode. Turn off what is random "
            "there, such as F.dropout without training=self.training."
        )
    for row in (0, examples - 1):
        alone = run(_repeated(inputs, row, examples))
        if alone.shape == output.shape and ((alone[row] - output[row]).abs() > tolerance).any():
            raise GAPAError(
                "The model's output for one example depends on the others in its batch, even in eval mode. "
                "Remove what mixes them, such as BatchNorm with track_running_stats=False, a mean over the "
                "batch, or attention or an LSTM with the wrong batch_first."
            )


def _repeated(inputs: Inputs, row: int, examples: int) -> Inputs:
    """The batch with every example replaced by one of them."""
    axis = 0 if any(tensor.shape[:1] == (examples,) for tensor in inputs.tensors()) else 1

    def is_lengths(node: Any) -> bool:
        return isinstance(node, list) and len(node) == examples and isinstance(node[0], int | str)

    def repeat(node: Any) -> Any:
        if isinstance(node, Tensor) and node.shape[axis : axis + 1] == (examples,):
            return node.index_select(axis, torch.full((examples,), row, device=node.device))
        return [node[row]] * examples if is_lengths(node) else node

    def is_whole(node: Any) -> bool:
        return is_lengths(node) or isinstance(node, nn.utils.rnn.PackedSequence)

    return Inputs(*pytree.tree_map(repeat, (inputs.args, inputs.kwargs), is_leaf=is_whole))
