"""What the kernels of all wide networks share, and what a new one has to define."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.activations import find_activation
from gapa_lightning.methods.nngp.gram import Gram, TiledGram
from gapa_lightning.methods.nngp.network import Network
from gapa_lightning.methods.nngp.table import Function

# By their names in files.
KERNELS: dict[str, type["NetworkKernel"]] = {}


class NetworkKernel(Kernel):
    """`class Residual(NetworkKernel, name="residual")` with an `evaluate` is a new kernel.

    It is then a gpytorch kernel, and `NNGP` chooses its values, shards it, saves it and loads it. Its
    `__init__` keeps its own arguments, plain values, as attributes of the same names, and passes on the rest.
    """

    name: ClassVar[str]
    # Whether `scaling="auto"` standardises each row, and whether other options settle the depth.
    for_images = fixed_depth = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name is not None:
            cls.name, KERNELS[name] = name, cls
        if "evaluate" in vars(cls):
            if name is None:
                raise TypeError(f'{cls.__name__} needs a name for files. Pass name="..." after its base.')
            # A parent's quicker way would give the parent's kernel.
            cls.gram = vars(cls).get("gram", NetworkKernel.gram)  # type: ignore[method-assign]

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

    def evaluate(self, network: Network, x1: Tensor, x2: Tensor) -> Tensor:
        """Float64 rows `(..., n, features)` and `(..., m, features)` to `(..., n, m)`, with gradients.

        The depth, activation, variances and `ntk` are those of `network`, which may be a candidate.
        """
        raise NotImplementedError

    def gram(self, x: Tensor, **values: Any) -> Gram:
        """The kernel of `network(**values)` between `x` and other rows. A kernel may have a quicker one."""
        return TiledGram(self.network(**values), x, self.evaluate)

    def options(self) -> dict[str, Any]:
        """The arguments that this kind of kernel adds. A file stores them."""
        own, shared = (inspect.signature(kind).parameters for kind in (KERNELS[self.name], NetworkKernel))
        named = [name for name, parameter in own.items() if parameter.kind is not parameter.VAR_KEYWORD]
        return {name: getattr(self, name) for name in named if name not in shared}

    def check_shape(self, shape: Sequence[int]) -> None:
        """Refuse rows of this shape, before they are flattened."""

    def network(self, **values: Any) -> Network:
        """The present values, or those given, as plain numbers. The kernel must have no batch shape."""
        network = self._network(self.weight_variance.item(), self.bias_variance.item())
        return dataclasses.replace(network, **values)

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
            gram = self.gram(x1)
            return gram(gram.rows, gram.prepare(x2)).to(dtype)
        if not diag:
            return self.evaluate(self._network(weight, bias), x1, x2).to(dtype)
        # Each pair of rows is a batch of its own.
        network = self._network(weight[..., None], bias[..., None])
        return self.evaluate(network, x1[..., None, :], x2[..., None, :])[..., 0, 0].to(dtype)
