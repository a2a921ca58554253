"""The NNGP and NTK of a fully connected network."""

from typing import Any

from torch import Tensor

from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.gram import DenseGram, Gram
from gapa_lightning.methods.nngp.network import Network


class NNGPKernel(NetworkKernel, name="dense"):
    """The covariance of the output of an infinitely wide, fully connected network with random weights.

    It is a gpytorch kernel: rows `(n, features)` and `(m, features)` give a matrix `(n, m)`. Both variances
    are trainable parameters. The arithmetic is float64, and the result has the inputs' type.

    Args:
        depth: Number of hidden layers. With 0 the kernel is linear.
        activation: "relu", "erf", "tanh", "gelu", "sine", or in Python any function of each value.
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

    def evaluate(self, network: Network, x1: Tensor, x2: Tensor) -> Tensor:
        first, second = (x.square().mean(-1, keepdim=True) for x in (x1, x2))
        diagonals = network.diagonal(first), network.diagonal(second.mT)
        return network.covariance(x1 @ x2.mT / x1.shape[-1], *diagonals)

    def gram(self, x: Tensor, **values: Any) -> Gram:
        return DenseGram(self.network(**values), x)
