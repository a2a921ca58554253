"""Which weights get a posterior, where laplace-torch's own choice would fail or be wrong."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from gapa_lightning.compat.switches import without_cudnn
from gapa_lightning.core.tasks import TASKS
from gapa_lightning.errors import GAPAError

# The layers that KFAC has factors for.
FACTORED = (nn.Linear, nn.Conv2d)


def choose_weights(network: nn.Module, x: Tensor, method: str, task: str) -> list[str] | None:
    """Names of parameters, or None to leave the choice to laplace-torch. The network returns a matrix."""
    if "last_layer" not in method and method != "kfac":
        return None
    results: dict[nn.Module, Tensor] = {}

    def keep(layer: nn.Module, _: object, result: object) -> None:
        results[layer] = result.detach().clone() if isinstance(result, Tensor) else torch.empty(0)

    # A layer whose weight is computed, as under weight_norm, has children and other parameters than `weight`.
    leaves = [m for m in network.modules() if isinstance(m, FACTORED) or not any(m.children())]
    hooks = [layer.register_forward_hook(keep) for layer in leaves]
    names = {parameter: name for name, parameter in network.named_parameters()}
    with torch.enable_grad(), nullcontext() if x.is_cpu else without_cudnn():
        output = network(x)
        gradients = torch.autograd.grad(output.sum(), list(names), allow_unused=True)
    for hook in hooks:
        hook.remove()
    used = {parameter for parameter, gradient in zip(names, gradients, strict=True) if gradient is not None}
    layers = [layer for layer in results if isinstance(layer, FACTORED) and used & set(layer.parameters())]
    if not layers:
        raise GAPAError(f'method="{method}" needs an nn.Linear or nn.Conv2d layer. Pass method="diag".')
    if method == "kfac":
        chosen = [names[parameter] for layer in layers for parameter in layer.parameters()]
        return None if len(chosen) == len(names) else chosen
    last = layers[-1]
    if isinstance(last, nn.Linear) and last is [*results][-1] and _rescales(results[last], output, task):
        return None
    return [names[parameter] for parameter in last.parameters()]


def _rescales(result: Tensor, output: Tensor, task: str) -> bool:
    """Whether the output is the layer's result in other units. laplace-torch ignores what lies between."""
    if result.shape != output.shape:
        return False
    pair = torch.stack([result, output.detach()]).double()
    if TASKS[task].exclusive:
        # A softmax ignores what is added to all logits of a row.
        pair = pair - pair.mean(2, keepdim=True)
    before, after = pair - pair.mean(1, keepdim=True)
    slope = ((before * after).sum(0) / before.square().sum(0)).nan_to_num(0)
    return bool(((after - slope * before).norm(dim=0) <= 1e-3 * after.norm(dim=0)).all())
