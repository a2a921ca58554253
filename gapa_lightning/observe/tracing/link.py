"""A function that a step applies to the network's output before its loss, kept as plain data."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.compat.torch import is_in_place, is_pointwise, pytree
from gapa_lightning.core.containers import located_tensors
from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.records import Record

HOMES = {"torch": torch, "Tensor": Tensor, "functional": F, "special": torch.special}
SHAPES = {
    "getitem",
    "select",
    "narrow",
    "unbind",
    "chunk",
    "split",
    "squeeze",
    "unsqueeze",
    "flatten",
    "view",
}
SHAPES |= {"reshape", "transpose", "permute", "cat", "stack", "setitem"}
OTHERS = {
    "sum",
    "mean",
    "softmax",
    "log_softmax",
    "logsumexp",
    "softplus",
    "rtruediv",
    "truediv",
    "radd",
    "rmul",
}


class Link(Record, schema="link"):
    """A short program of torch's arithmetic. A file can name nothing else.

    Attributes:
        steps: Each gives one value, and the last the prediction. It is `{"result": place}` for a part of the
            network's result, `{"operand": number}`, or a call with `home`, `name`, `arguments` and `index`.
            Among the arguments, `{"step": number}` stands for an earlier value.
        operands: The places in a batch of the tensors that it needs too, such as an exposure.
        arguments: How many positional arguments the network takes. The operands come after them.
    """

    steps: list[Any]
    operands: list[Any]
    arguments: int

    def call(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        if self.operands and len(args) != self.arguments + len(self.operands):
            raise GAPAError(
                f"The prediction needs {self.operand_names} too. Pass that after the model's own arguments, "
                "or give whole batches to gapa.predict."
            )
        own = len(args) - len(self.operands)
        result = module(*args[:own], **kwargs)
        parts, values = dict(located_tensors(result)), []
        for step in self.steps:
            if "result" in step:
                values.append(parts[tuple(step["result"])])
            else:
                values.append(args[own + step["operand"]] if "operand" in step else _computed(step, values))
        return values[-1]

    def operands_in(self, batch: Any) -> list[Tensor]:
        tensors = dict(located_tensors(batch))
        if not all(tuple(place) in tensors for place in self.operands):
            raise GAPAError(
                f"The prediction needs {self.operand_names}. Give it batches like the validation's."
            )
        return [tensors[tuple(place)] for place in self.operands]

    @property
    def operand_names(self) -> str:
        return " and ".join("batch" + "".join(f"[{key!r}]" for key in place) for place in self.operands)

    @property
    def functions(self) -> dict[str, None]:
        """The names of those that change values, in their order."""
        names = (step["name"].strip("_") for step in self.steps if "name" in step)
        return dict.fromkeys(name for name in names if name not in SHAPES)


def is_arithmetic(name: str) -> bool:
    name = name.strip("_")
    return name in SHAPES or name in OTHERS or is_pointwise(name)


def _computed(step: dict[str, Any], values: list[Tensor]) -> Tensor:
    if not is_arithmetic(step["name"]):
        raise GAPAError(f"The calibration names the function {step['name']!r}, which GAPA never stores.")

    def decoded(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(values[0].device)
        if not isinstance(leaf, dict):
            return leaf
        return values[leaf["step"]] if "step" in leaf else slice(*leaf["slice"]) if "slice" in leaf else ...

    def is_code(leaf: Any) -> bool:
        return isinstance(leaf, dict) and leaf.keys() in ({"step"}, {"slice"}, {"ellipsis"})

    args, kwargs = pytree.tree_map(decoded, step["arguments"], is_leaf=is_code)
    function = getattr(HOMES[step["home"]], step["name"])
    if is_in_place(function, kwargs):
        args = (args[0].clone(), *args[1:])
    result = function(*args, **kwargs)
    return args[0] if result is None else pytree.tree_leaves(result)[step["index"]]
