"""`E[f(u) f(v)]` for any function: a table of quadratures, interpolated by Chebyshev polynomials.

Its axes are the log deviations of `u` and `v`, and the angle `θ = arccos(correlation)`. The expectation is
smooth in all three, also where `f` has a kink, so a few dozen nodes on each axis reach the last digits.
"""

import math
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gapa_lightning.errors import GAPAError, GAPAWarning

Function = Callable[[Tensor], Tensor]

# Panel p holds the deviations within a factor of 2 of 4ᵖ. Panels are fixed, so no entry depends on its batch.
LOG_PANEL = math.log(4)
PANEL_NODES = 16
# Nodes of the table's angle, and of the quadrature along each polar coordinate. Each is tried in turn.
RESOLUTIONS = ((48, 48), (96, 64), (192, 96))
# Less than 1e-17 of a plane Gaussian lies beyond this many deviations.
RADIUS = 9.0
CONVERGED, ACCURATE, USABLE = 1e-11, 1e-5, 1e-3


def angle(correlation: Tensor) -> Tensor:
    """`arccos`, with gradient 0 instead of infinity at ±1, where the correlation is itself stationary."""
    if not correlation.requires_grad:
        return correlation.acos()
    inside = correlation.abs() < 1
    return torch.where(inside, correlation.where(inside, 0).acos(), correlation.detach().acos())


class Table:
    """An `Expectation` that tabulates each pair of panels when it first meets it."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.panels: dict[tuple[int, int], Tensor] = {}

    def __call__(self, std1: Tensor, std2: Tensor, correlation: Tensor) -> Tensor:
        (panels1, basis1), (panels2, basis2) = _panel_basis(std1), _panel_basis(std2)
        coefficients = self._assembled(panels1, panels2).to(correlation.device)
        left = torch.einsum("...p,kpq->k...q", basis1, coefficients)
        terms = torch.einsum("k...q,...q->k...", left, basis2)
        return _clenshaw(terms, angle(correlation) * (2 / math.pi) - 1)

    def _assembled(self, panels1: list[int], panels2: list[int]) -> Tensor:
        """Coefficients `(degrees, nodes of panels1, nodes of panels2)`."""
        parts = [self._coefficients(first, second) for first in panels1 for second in panels2]
        padded = torch.nn.utils.rnn.pad_sequence(parts).unflatten(1, (len(panels1), len(panels2)))
        return padded.transpose(2, 3).flatten(3, 4).flatten(1, 2)

    def _coefficients(self, first: int, second: int) -> Tensor:
        if first > second:
            return self._coefficients(second, first).mT
        if (first, second) not in self.panels:
            # What is kept here may later be saved for a backward pass.
            with torch.inference_mode(False), torch.no_grad():
                self.panels[first, second] = _tabulate(self.function, first, second)
        return self.panels[first, second]


def _panel_basis(std: Tensor) -> tuple[list[int], Tensor]:
    """The panels in use, and the polynomials `(..., panels × nodes)` that are zero outside a value's own."""
    position = std.log() / LOG_PANEL
    panel = position.detach().round()
    t = 2 * (position - panel)
    polynomials = [torch.ones_like(t), t]
    while len(polynomials) < PANEL_NODES:
        polynomials.append(2 * t * polynomials[-1] - polynomials[-2])
    used = panel.unique()
    basis = (panel[..., None] == used)[..., None] * torch.stack(polynomials, -1)[..., None, :]
    return used.long().tolist(), basis.flatten(-2)


def _clenshaw(terms: Tensor, t: Tensor) -> Tensor:
    """`Σ terms[k] T_k(t)`."""
    first, *rest = terms.unbind()
    near = far = t.new_zeros(())
    for term in reversed(rest):
        near, far = torch.addcmul(term - far, t, near, value=2), near
    return torch.addcmul(first - far, t, near)


def _tabulate(function: Function, first: int, second: int) -> Tensor:
    """Chebyshev coefficients `(degrees, nodes, nodes)` for two panels."""
    nodes, transform = _chebyshev(PANEL_NODES)
    std1, std2 = (((panel + nodes / 2) * LOG_PANEL).exp() for panel in (first, second))
    coefficients = nodes.new_zeros(0, PANEL_NODES, PANEL_NODES)
    for degrees, points in RESOLUTIONS:
        angles, angle_transform = _chebyshev(degrees)
        values = _quadrature(function, std1, std2, (angles + 1) * (math.pi / 2), points)
        coarse = coefficients
        coefficients = transform @ torch.tensordot(angle_transform, values, 1) @ transform.T
        scale = values.abs().max().clamp_min(1e-300)
        sizes = coefficients.abs().amax((1, 2)) / scale
        if sizes[-4:].max() < CONVERGED:
            break
    else:
        change = torch.cat([coefficients[: len(coarse)] - coarse, coefficients[len(coarse) :]])
        _check_error(float((change / scale).norm()), 4.0**second)
    return coefficients[: 1 + max((sizes > 1e-14).nonzero()[:, 0].tolist(), default=0)]


def _check_error(error: float, std: float) -> None:
    message = (
        f"The table of the activation is only accurate to about {error:.0e} for pre-activations of size "
        f"{std:.3g}: it changes too sharply on that scale. Standardise the inputs, lower weight_variance, or "
        "use a smoother activation."
    )
    if error > USABLE:
        raise GAPAError(message)
    if error > ACCURATE:
        warnings.warn(message, GAPAWarning, stacklevel=2)


def _chebyshev(count: int) -> tuple[Tensor, Tensor]:
    """Nodes in (-1, 1), and the matrix that turns values at them into coefficients."""
    degrees = torch.arange(count, dtype=torch.float64, device="cpu")
    phases = (degrees + 0.5) * (math.pi / count)
    transform = (degrees[:, None] * phases).cos() * (2 / count)
    transform[0] /= 2
    return phases.cos(), transform


def _quadrature(function: Function, std1: Tensor, std2: Tensor, angles: Tensor, points: int) -> Tensor:
    """The expectation `(angles, std1, std2)` in polar coordinates, for angles symmetric about π / 2.

    The lines `u = 0` and `v = 0` cut the plane into two wedges of width θ, where the signs differ, and two
    of width π - θ, where they agree. So no wedge holds a kink or a step at zero.
    """
    nodes, weights = (torch.from_numpy(part) / 2 for part in np.polynomial.legendre.leggauss(points))
    nodes = nodes + 0.5
    # Squaring crowds the radii near zero, where a saturating function changes fastest.
    radii = RADIUS * nodes.square()
    mass = weights[:, None] * (2 * RADIUS * nodes * weights) * radii * (-radii.square() / 2).exp()
    differing, agreeing = [], []
    for width in angles:
        z = (width * nodes).sin()[:, None] * radii
        z = torch.stack([z, -z])
        u = _evaluated(function, std1[:, None, None, None] * z)
        v = u if torch.equal(std1, std2) else _evaluated(function, std2[:, None, None, None] * z)
        weighted = (u * (mass * width / (2 * math.pi))).flatten(1)
        differing.append(weighted @ v.flip(1, 2).flatten(1).T)
        agreeing.append(weighted @ v.flip(2).flatten(1).T)
    return torch.stack(differing) + torch.stack(agreeing[::-1])


def _evaluated(function: Function, z: Tensor) -> Tensor:
    remedy = "Pass a function that maps each value of a float64 tensor by itself, as torch.tanh does."
    try:
        values = function(z)
    except (RuntimeError, TypeError) as error:
        raise GAPAError(f"The activation failed with {error}. {remedy}") from error
    if not isinstance(values, Tensor) or values.shape != z.shape:
        raise GAPAError(f"The activation does not return a tensor of its input's shape. {remedy}")
    if not values.isfinite().all():
        raise GAPAError(
            f"The activation gives NaN or infinity for inputs within ±{float(z.max()):.3g}. Use one that is "
            "finite everywhere, or lower weight_variance or depth."
        )
    return values.double()
