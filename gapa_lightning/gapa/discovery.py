"""Checking that GAPA's assumptions hold for a model, and choosing the sites that it will read."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from gapa_lightning.batches import Batch
from gapa_lightning.errors import GAPAError
from gapa_lightning.gapa.options import Options
from gapa_lightning.gapa.outputs import (
    OutputLayout,
    check_logits,
    find_layout,
    probabilities_error,
    select_output,
)
from gapa_lightning.gapa.plan import Plan
from gapa_lightning.gapa.survey import Found, Survey
from gapa_lightning.gapa.tracing import Tracer
from gapa_lightning.unpacking import Inputs


def discover(
    model: nn.Module, names: Mapping[nn.Module, str], batches: Sequence[Batch], options: Options
) -> Plan:
    """Study a `borrowed` model on the first few batches of validation data."""
    inputs, target = _probe(batches)
    survey = Survey(names)
    output = select_output(_first_call(survey, model, inputs), options.output)
    layout = _layout(survey, output, [target, *(batch.target for batch in batches)], options.task)
    if not output.isfinite().all():
        raise non_finite_error("validation", inputs)
    layout.targets(target, output)
    _check_independence(model, names, inputs, len(target), options.output)
    found = survey.found(output)
    if not found:
        raise GAPAError(
            "The model's output does not depend on any activation that GAPA can see, such as ReLU, tanh "
            "or a recurrent layer. Use a network with a hidden layer, in plain PyTorch rather than "
            "TorchScript, whose forward neither detaches its output nor runs under inference_mode."
        )
    hidden = [site for site in found if site.after.depth < survey.layer.depth] or found
    if layout.task == "binary" and found[-1] not in hidden and found[-1].site.function == "sigmoid":
        raise probabilities_error()
    if survey.latest is None or survey.latest.data_ptr() != output.data_ptr():
        # Logits straight from a layer may lie between 0 and 1 by chance.
        check_logits(layout.arrange(output).flatten(0, 1), layout)
    chosen = _choose(found, hidden, options.layers, layout, list(names.values()))
    # A classifier's last layer separates unfamiliar inputs best. A regressor's may have discarded what
    # makes them unfamiliar, whereas its first is linear in the input.
    first = layout.task == "regression" and hidden[0].positions == 0
    joint = (hidden[0] if first else hidden[-1]) if options.joint else None
    return Plan(
        [site.site for site in chosen],
        None if joint is None else joint.site,
        joint is not None and joint.positions == 1,
        options.output,
        layout,
    )


def non_finite_error(data: str, inputs: Inputs) -> GAPAError:
    if all(tensor.isfinite().all() for tensor in inputs.tensors()):
        return GAPAError(
            f"The model gives NaN or infinity on the {data} data. Check whether its training diverged."
        )
    return GAPAError(f"The {data} inputs hold NaN or infinity. Remove or fill those values.")


def _first_call(survey: Survey, model: nn.Module, inputs: Inputs) -> Any:
    """The model's own error keeps its type, and gains what GAPA took for the inputs."""
    try:
        return survey.run(model, inputs.map(torch.clone))
    except GAPAError:
        raise
    except Exception as error:
        shapes = tree_map(lambda leaf: getattr(leaf, "shape", type(leaf)), (inputs.args, inputs.kwargs))
        error.add_note(
            f"GAPA called forward with the arguments {shapes[0]} and the keywords {shapes[1]}. If it takes "
            "something else, such as the whole batch, pass unpack=lambda batch: (inputs, target)."
        )
        raise


def _probe(batches: Sequence[Batch]) -> tuple[Inputs, Tensor]:
    """A batch of several examples, made by joining two where the loader gives them one at a time."""
    first = batches[0]
    if len(first.target) > 1:
        return first.inputs, first.target
    parts = [tree_flatten((b.inputs.args, b.inputs.kwargs, b.target)) for b in (first, batches[-1])]
    shapes = [[getattr(leaf, "shape", None) for leaf in leaves] for leaves, _ in parts]
    pairs = zip(parts[0][0], parts[shapes[0] == shapes[1]][0], strict=True)
    joined = [torch.cat([a, b]) if isinstance(a, Tensor) and a.shape[:1] == (1,) else a for a, b in pairs]
    args, kwargs, target = tree_unflatten(joined, parts[0][1])
    return Inputs(args, kwargs), target


def _layout(survey: Survey, output: Tensor, targets: list[Tensor], task: str | None) -> OutputLayout:
    axis = survey.layer.channel_axis(output.shape, 0) if len(survey.layer.shape) > 2 else 0
    target = targets[0]
    if output.ndim and len(output) == len(target):
        # More rows leave less doubt about the task than one batch does.
        target = torch.cat([t for t in targets if t.shape[1:] == target.shape[1:]])
        if len(target) > len(output):
            try:
                return find_layout(output[:1].expand(len(target), *output.shape[1:]), target, task, axis)
            except GAPAError:
                # The same fault in one batch is reported with the shapes that the user knows.
                find_layout(output, targets[0], task, axis)
                raise
    return find_layout(output, target, task, axis)


def _check_independence(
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

    return Inputs(*tree_map(repeat, (inputs.args, inputs.kwargs), is_leaf=is_whole))


def _choose(
    found: list[Found],
    hidden: list[Found],
    layers: str | Sequence[str] | None,
    layout: OutputLayout,
    modules: list[str],
) -> list[Found]:
    if layers is None:
        return hidden[-1:] if layout.wide else found
    if layers in ("first", "all"):
        return found[:1] if layers == "first" else found
    chosen = []
    for name in [layers] if isinstance(layers, str) else layers:
        inside = [site for site in found if f"{site.site.module}.".startswith(f"{name}.")]
        # A layer followed by a functional activation stands for that activation.
        matches = inside or [site for site in found if f"{site.after.module}.".startswith(f"{name}.")]
        if not matches:
            usable = list(dict.fromkeys(site.site.module or site.after.module for site in found))
            nearest = difflib.get_close_matches(name, usable, n=8, cutoff=0)
            cause = "has no activation that reaches the output" if name in modules else "is not in the model"
            raise GAPAError(
                f'The layer {name!r} {cause}. Pass "first", "all", or names such as {", ".join(nearest)}.'
            )
        chosen += matches
    return [site for site in found if site in chosen]
