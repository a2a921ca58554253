"""The NNGP and NTK as a gpytorch kernel."""

from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.activations import find_activation
from gapa_lightning.methods.nngp.gram import gram_of
from gapa_lightning.methods.nngp.network import Network
from gapa_lightning.methods.nngp.table import Function


class NNGPKernel(Kernel):
    """The covariance of the output of an infinitely wide, fully connected network with random weights.

    It is a gpytorch kernel: rows `(n, features)` and `(m, features)` give a matrix `(n, m)`. Both variances
    are trainable parameters. The arithmetic is float64, and the result has the inputs' type.

    Args:
        depth: Number of hidden layers. With 0 the kernel is linear.
        activation: "relu", "erf", "tanh", "gelu", or in Python any elementwise function of a tensor.
        weight_variance: σ_w². The network's weights are N(0, σ_w² / inputs).
        bias_variance: σ_b². Its biases are N(0, σ_b²).
        ntk: Use the neural tangent kernel, which describes the network after training by gradient descent.
        table: Compute the activation's expectation by numerical integration even for ReLU and erf, which
            have closed forms. It serves to check one against the other.
        **kwargs: gpytorch's `batch_shape` and `active_dims`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> kernel = gl.NNGPKernel(depth=2, weight_variance=2.0, bias_variance=0.0)
        >>> kernel(torch.ones(1, 4), torch.ones(3, 4)).to_dense().tolist()
        [[2.0, 2.0, 2.0]]
    """

    def __init__(
        self,
        *,
        depth: int = 3,
        activation: str | Function = "relu",
        weight_variance: float = 1.6,
        bias_variance: float = 0.1,
        ntk: bool = False,
        table: bool = False,
        **kwargs: Any,
    ) -> None:
        # gpytorch would swallow a misspelt option.
        if unknown := sorted(set(kwargs) - {"batch_shape", "active_dims"}):
            raise GAPAError(f"{type(self).__name__} has no option {unknown[0]}. Check its spelling.")
        if not isinstance(depth, int) or depth < 0:
            raise GAPAError(f"depth is {depth}. Pass a whole number of hidden layers, or 0.")
        super().__init__(**kwargs)
        self.depth, self.ntk, self.table = depth, ntk, table
        self.activation = find_activation(activation, table)
        for name in ("raw_weight_variance", "raw_bias_variance"):
            self.register_parameter(name, nn.Parameter(torch.zeros(self.batch_shape, dtype=torch.float64)))
            self.register_constraint(name, Positive(transform=torch.exp, inv_transform=torch.log))
        self.weight_variance, self.bias_variance = weight_variance, bias_variance

    @property
    def weight_variance(self) -> Tensor:
        return self.raw_weight_variance_constraint.transform(self.raw_weight_variance)

    @weight_variance.setter
    def weight_variance(self, value: Tensor | float) -> None:
        if not (torch.as_tensor(value) > 0).all():
            raise GAPAError(f"weight_variance is {value}. Pass a positive number.")
        self._set("raw_weight_variance", value)

    @property
    def bias_variance(self) -> Tensor:
        return self.raw_bias_variance_constraint.transform(self.raw_bias_variance)

    @bias_variance.setter
    def bias_variance(self, value: Tensor | float) -> None:
        if not (torch.as_tensor(value) >= 0).all():
            raise GAPAError(f"bias_variance is {value}. Pass zero or a positive number.")
        self._set("raw_bias_variance", value)

    def _set(self, name: str, value: Tensor | float) -> None:
        raw = getattr(self, name)
        value = torch.as_tensor(value, dtype=raw.dtype, device=raw.device)
        with torch.no_grad():
            raw.copy_(getattr(self, f"{name}_constraint").inverse_transform(value))

    def network(self) -> Network:
        """The present values as plain numbers, for a kernel with no batch shape."""
        return self._network(self.weight_variance.item(), self.bias_variance.item())

    def _network(self, weight: Tensor | float, bias: Tensor | float) -> Network:
        return Network(self.depth, self.activation, weight, bias, self.ntk)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Tensor:
        """`(..., n, features)` and `(..., m, features)` to `(..., n, m)`, or with `diag` to `(..., n)`."""
        dtype = x1.dtype if x1.is_floating_point() else torch.float64
        x1, x2 = x1.double(), x2.double()
        weight, bias = (v.double()[..., None, None] for v in (self.weight_variance, self.bias_variance))
        if last_dim_is_batch:
            x1, x2, weight, bias = x1.mT[..., None], x2.mT[..., None], weight[..., None], bias[..., None]
        tracked = torch.is_grad_enabled() and any(part.requires_grad for part in (x1, x2, weight, bias))
        if not (tracked or diag) and x1.ndim == x2.ndim == weight.ndim == 2 and len(x1) and len(x2):
            gram = gram_of(self.network(), x1)
            return gram(gram.rows, gram.prepare(x2)).to(dtype)
        return self._whole(x1, x2, weight, bias, diag).to(dtype)

    def _whole(self, x1: Tensor, x2: Tensor, weight: Tensor, bias: Tensor, diag: bool) -> Tensor:
        """In one piece, with gradients and batch axes. The variances are `(..., 1, 1)`."""
        network = self._network(weight, bias)
        first, second = (x.square().mean(-1, keepdim=True) for x in (x1, x2))
        if diag:
            products = (x1 * x2).mean(-1, keepdim=True)
        else:
            products, second = x1 @ x2.mT / x1.shape[-1], second.mT
        values = network.covariance(products, network.diagonal(first), network.diagonal(second))
        return values[..., 0] if diag else values
