"""The logits behind a classifier's output, where the network itself ends in a softmax or a sigmoid."""

import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError


def logits_behind(output: Tensor, link: str | None) -> Tensor:
    """Probabilities that have rounded to 0 or 1 get the largest logit that their type can tell."""
    if link is None:
        return output
    limits = torch.finfo(output.dtype)
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    if link == "logsigmoid":
        return output - (-output.clamp_max(-limits.tiny).expm1()).log()
    logs = output.clamp_min(limits.tiny).log()
    return logs if link == "softmax" else logs - (-output.clamp_max(1 - limits.eps / 2)).log1p()


def find_link(output: Tensor, exclusive: bool, last: str | None, from_layer: bool) -> str | None:
    """For a classifier's `(..., channels)`. `last` is the activation after its last layer, if it has one."""
    # Logits straight from a layer may lie between 0 and 1 by chance.
    shares = not from_layer and bool(((output >= 0) & (output <= 1)).all())
    if shares and exclusive and ((output.float().sum(-1) - 1).abs() < 0.02).all():
        return "softmax"
    if shares and (last == "sigmoid" or not exclusive):
        return "sigmoid"
    if last in ("sigmoid", "logsigmoid") and (output <= 0).all():
        return "logsigmoid"
    if last == "sigmoid" and not exclusive:
        raise probabilities_error()
    return None


def probabilities_error() -> GAPAError:
    return GAPAError(
        "The model returns probabilities in a form that cannot be turned back into logits. Let forward "
        "return the scores from before the sigmoid, or return both and pick the logits with output=."
    )
