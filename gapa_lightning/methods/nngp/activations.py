"""`E[φ(u) φ(v)]` and `E[φ′(u) φ′(v)]` for Gaussian `u, v`, from their deviations and their correlation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.table import Function, Table, angle

# The arguments broadcast against one another.
Expectation = Callable[[Tensor, Tensor, Tensor], Tensor]


def sine(z: Tensor) -> Tensor:
    """With this phase, one hidden layer has the RBF kernel."""
    return z.sin() + z.cos()


FUNCTIONS: dict[str, Function] = {
    "relu": torch.relu,
    "erf": torch.erf,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "sine": sine,
}


@dataclass(frozen=True)
class Activation:
    """`name` is None for the user's own function."""

    name: str | None
    function: Function
    values: Expectation
    slopes: Expectation


class _ArcCosine(torch.autograd.Function):
    """`sin θ + (π - θ) cos θ` from `cos θ`. Its derivative is just `π - θ`, finite also at θ = 0."""

    @staticmethod
    def forward(ctx: Any, cosine: Tensor) -> Tensor:
        supplement = cosine.neg().acos_()
        ctx.save_for_backward(cosine, supplement)
        values = torch.addcmul(cosine.new_ones(()), cosine, cosine, value=-1).sqrt_()
        return values.addcmul_(supplement, cosine)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        cosine, supplement = ctx.saved_tensors
        # For a second derivative the angle has to be in the graph.
        return gradient * (angle(-cosine) if torch.is_grad_enabled() else supplement)


def relu_values(std1: Tensor, std2: Tensor, correlation: Tensor) -> Tensor:
    return _ArcCosine.apply(correlation) * (std1 / (2 * math.pi)) * std2


def relu_slopes(std1: Tensor, std2: Tensor, correlation: Tensor) -> Tensor:
    return 0.5 - angle(correlation) / (2 * math.pi)


def erf_values(std1: Tensor, std2: Tensor, correlation: Tensor) -> Tensor:
    shrunk1, shrunk2 = (std * (0.5 + std.square()).rsqrt() for std in (std1, std2))
    return (correlation * shrunk1 * shrunk2).clamp(-1, 1).asin() * (2 / math.pi)


def erf_slopes(std1: Tensor, std2: Tensor, correlation: Tensor) -> Tensor:
    determinant = (std1 * std2).square() * (1 - correlation.square())
    return (1 + 2 * std1.square() + 2 * std2.square() + 4 * determinant).rsqrt() * (4 / math.pi)


def sine_values(std1: Tensor, std2: Tensor, correlation: Tensor) -> Tensor:
    """`E[cos(u - v)]`, which is that of the slopes too."""
    return ((correlation - 1) * std1 * std2 - (std1 - std2).square() / 2).exp()


CLOSED_FORMS = {
    "relu": (relu_values, relu_slopes),
    "erf": (erf_values, erf_slopes),
    "sine": (sine_values, sine_values),
}


def find_activation(activation: str | Function, table: bool) -> Activation:
    """By its closed form where there is one, unless `table` is set."""
    if callable(activation):
        return _tabulated(None, activation)
    if activation not in FUNCTIONS:
        raise GAPAError(
            f"There is no activation {activation!r}. Choose from {', '.join(FUNCTIONS)}, or pass a function."
        )
    if activation in CLOSED_FORMS and not table:
        return Activation(activation, FUNCTIONS[activation], *CLOSED_FORMS[activation])
    return _shared_table(activation)


@cache
def _shared_table(name: str) -> Activation:
    return _tabulated(name, FUNCTIONS[name])


def _tabulated(name: str | None, function: Function) -> Activation:
    return Activation(name, function, Table(function), Table(partial(_slope, function)))


def _slope(function: Function, z: Tensor) -> Tensor:
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        # The copy lets the function work in place.
        return torch.autograd.grad(function(z.clone()).sum(), z)[0]
