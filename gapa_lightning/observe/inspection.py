"""What every method checks before it fits: the model on a few validation batches, and then the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gapa_lightning.compat.torch import pytree
from gapa_lightning.core.layout import OutputLayout, find_layout
from gapa_lightning.core.links import find_link
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.tracing.borrowing import borrowed, weight_writes
from gapa_lightning.observe.tracing.call import BoundCall
from gapa_lightning.observe.tracing.fingerprints import unsaved_weights
from gapa_lightning.observe.tracing.independence import check_independence
from gapa_lightning.observe.tracing.site_finder import SiteCandidate, SiteFinder

MIN_VALIDATION_ROWS = 10


@dataclass(frozen=True)
class Inspection:
    """A model's output layout, all of its activation sites, and those that come before its last layer."""

    layout: OutputLayout
    sites: list[SiteCandidate]
    hidden: list[SiteCandidate]
    # As in `Plan`.
    output_size: float
    unsaved: dict[str, str]


def inspect_model(network: BoundCall, val: Reader, task: str | None) -> Inspection:
    batches = val.first_examples()
    if not batches:
        raise no_validation_error()
    with borrowed(network.model) as names:
        weight_writes(names)
        inputs, target = _probe(batches)
        finder = SiteFinder(names)
        output = network.select(_first_call(finder, network, inputs))
        layout = _layout(finder, output, [target, *(batch.target for batch in batches)], task)
        if not is_usable(output, layout):
            raise non_finite_error("validation", inputs)
        layout.targets(target, output)
        graph = check_independence(network, names, inputs, len(target))
        lengths = {len(tensor) for tensor in inputs.tensors() if tensor.ndim}
        if not (found := finder.found(output, lengths, graph)):
            # The model is linear, or all its activations belong to experts that take only some rows.
            finder = SiteFinder(names, of_results=True)
            output = network.select(_first_call(finder, network, inputs))
            found = finder.found(output, lengths, graph)
        fresh = inputs.map(torch.clone)
        unsaved = unsaved_weights(network.model, lambda: network.callee(*fresh.args, **fresh.kwargs))
    if not found:
        raise GAPAError(
            "The model's output does not depend on any activation or layer that GAPA can see. Use a "
            "network in plain PyTorch rather than TorchScript, whose forward neither detaches its output "
            "nor runs under inference_mode."
        )
    hidden = [site for site in found if site.after.depth < finder.layer.depth] or found
    if layout.task.has_classes:
        last = None if found[-1] in hidden else found[-1].site.function
        from_layer = finder.latest is not None and finder.latest.data_ptr() == output.data_ptr()
        link = find_link(layout.arrange(output.detach()), layout.task.exclusive, last, from_layer)
        # The sigmoid that gives the probabilities is no neuron.
        layout, found = replace(layout, link=link), found[:-1] if link and last else found
    return Inspection(layout, found, hidden, float(output.detach().abs().nan_to_num(0, 0).max()), unsaved)


def no_validation_error() -> GAPAError:
    return GAPAError(
        "There is no validation data, and GAPA calibrates on rows that the network was not trained on. "
        "Hold some out and pass them as the validation loader, with limit_val_batches above 0."
    )


def check_rows(rows: int, least: int, data: str) -> None:
    if rows < least:
        raise GAPAError(
            f"The {data} data has {rows} labelled rows, and GAPA needs at least {least}. Give it more."
        )


def is_usable(output: Tensor, layout: OutputLayout) -> bool:
    """Whether it is finite, but for logits that a mask has set to minus infinity."""
    if output.isfinite().all():
        return True
    if not layout.task.has_classes or output.isnan().any() or output.isposinf().any():
        return False
    return layout.class_axis is None or bool(output.isfinite().any(layout.class_axis).all())


def checked_targets(output: Tensor, layout: OutputLayout, batch: Rows, data: str) -> Tensor:
    """The batch's targets with the axes of the output, once both are known to be finite."""
    if not is_usable(output, layout):
        raise non_finite_error(data, batch.inputs)
    if batch.target.isinf().any():
        raise GAPAError(f"The {data} targets hold infinity. Correct it, or mark it as missing with NaN.")
    if data == "training" and layout.task.has_classes:
        # Training labels may be soft, as with mixup.
        return batch.target
    return layout.targets(batch.target, output)


def non_finite_error(data: str, inputs: Inputs) -> GAPAError:
    if all(tensor.to_dense().isfinite().all() for tensor in inputs.tensors()):
        return GAPAError(f"The model gives NaN or infinity on the {data} data. Check if training diverged.")
    return GAPAError(f"The {data} inputs hold NaN or infinity. Remove or fill those values.")


def _first_call(finder: SiteFinder, network: BoundCall, inputs: Inputs) -> Any:
    """The model's own error keeps its type, and gains what GAPA took for the inputs."""
    try:
        return finder.run(network.callee, inputs.map(torch.clone))
    except GAPAError:
        raise
    except Exception as error:
        shapes = pytree.tree_map(lambda x: getattr(x, "shape", type(x)), (inputs.args, inputs.kwargs))
        error.add_note(
            f"GAPA called forward with the arguments {shapes[0]} and the keywords {shapes[1]}. If it takes "
            "something else, such as the whole batch, pass unpack=lambda batch: (inputs, target)."
        )
        raise


def _probe(batches: Sequence[Rows]) -> tuple[Inputs, Tensor]:
    """A batch of several examples, made by joining two where the loader gives them one at a time."""
    first = next((batch for batch in batches if len(batch.target) > 1), batches[0])
    tensors = first.inputs.tensors()
    leaves = [
        leaf for leaf in pytree.tree_leaves((first.inputs.args, first.inputs.kwargs)) if torch.is_tensor(leaf)
    ]
    # Tensors inside an object, or the nodes of a graph, cannot be joined along their first axis.
    if len(first.target) > 1 or len(leaves) < len(tensors) or not any(t.shape[:1] == (1,) for t in tensors):
        return first.inputs, first.target
    parts = [pytree.tree_flatten((b.inputs.args, b.inputs.kwargs, b.target)) for b in (first, batches[-1])]
    shapes = [[getattr(leaf, "shape", None) for leaf in leaves] for leaves, _ in parts]
    pairs = zip(parts[0][0], parts[shapes[0] == shapes[1]][0], strict=True)
    joined = [torch.cat([a, b]) if isinstance(a, Tensor) and a.shape[:1] == (1,) else a for a, b in pairs]
    args, kwargs, target = pytree.tree_unflatten(joined, parts[0][1])
    return Inputs(args, kwargs), target


def _layout(finder: SiteFinder, output: Tensor, targets: list[Tensor], task: str | None) -> OutputLayout:
    axis = finder.layer.channel_axis(output.shape, 0) if len(finder.layer.shape) > 2 else 0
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
