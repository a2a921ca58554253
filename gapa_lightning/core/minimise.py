"""L-BFGS for the few parameters of a calibration."""

from collections.abc import Callable

import torch
from torch import Tensor


def minimise(
    loss: Callable[[Tensor], Tensor], start: Tensor, *, steps: int, tolerance: float = 1e-12
) -> Tensor:
    point = start.clone(memory_format=torch.contiguous_format).requires_grad_()
    optimiser = torch.optim.LBFGS(
        [point], max_iter=steps, history_size=20, tolerance_change=tolerance, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        value = loss(point)
        point.grad = torch.autograd.grad(value, point)[0]
        return value.detach()

    optimiser.step(evaluate)
    return point.detach()
