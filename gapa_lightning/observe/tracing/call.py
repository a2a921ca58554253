"""How a model is called for a prediction, and where a batch's inputs and targets come from."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor, nn

from gapa_lightning.compat.torch import module_names
from gapa_lightning.errors import GAPAError
from gapa_lightning.observe.tracing.link import Link
from gapa_lightning.observe.tracing.outputs import select_output
from gapa_lightning.storage.records import Record


class Call(Record, schema="call"):
    """The defaults say that `forward` is called, and that a batch is split by its form.

    Attributes:
        module: The name of the submodule that is called in place of `forward`.
        inputs_from: "form" goes by the batch's form or by `unpack`, "whole" passes the batch itself, and
            "named" its entries that match the arguments. "call" takes the step's own call of the module,
            and "first" the step's first call of any module.
        targets_from: "form", or the name of the step whose loss gives them.
        units: Unused. Only files of earlier releases fill it.
        needs: The names of the `UserCode` that the fit used.
        shift: Whether the batch's labels are a causal model's own inputs, and so one position behind.
        plain: Whether the step was seen to use the batch's own inputs and targets, with nothing masked.
        link: What turns the module's result into the prediction, where that is not a part of it.
        weighted: Whether rows get the weights that the step's loss gives them.
    """

    module: str = ""
    inputs_from: str = "form"
    targets_from: str = "form"
    units: Tensor | None = None
    needs: list[str] = field(default_factory=list)
    shift: bool = False
    plain: bool = False
    link: Link | None = None
    weighted: bool = False


class UserCode(dict[str, Any]):
    """The user's functions and DataModule, by option name. A file never holds them, nor a pickle a lambda."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return UserCode, ({name: code for name, code in self.items() if _is_importable(code)},)


def _is_importable(code: Any) -> bool:
    try:
        return callable(code) and bool(pickle.dumps(code))
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


@dataclass(frozen=True)
class BoundCall:
    """A `Call` together with its model, its stored choice of `output` and the user's code."""

    model: nn.Module
    call: Call = field(default_factory=Call)
    output: Any = None
    code: UserCode = field(default_factory=UserCode)

    @functools.cached_property
    def module(self) -> nn.Module:
        return next(module for module, name in module_names(self.model).items() if name == self.call.module)

    @functools.cached_property
    def callee(self) -> Callable[..., Any]:
        predict = self.needed("predict")
        own = self.module if predict is None else functools.partial(predict, self.model)
        return own if self.call.link is None else functools.partial(self.call.link.call, own)

    def select(self, result: Any) -> Tensor:
        if self.call.link is not None:
            return result
        return select_output(result, self.needed("output") or self.output)

    def needed(self, name: str) -> Any:
        """The user's code of this name, or None. What only reads batches may be given after the fit."""
        if name in self.call.needs and self.code.get(name) is None:
            raise GAPAError(
                f"These error bars were fitted with {name}=, and code is never stored. Pass it again, as in "
                f"gl.load(path, model, {name}=...), or to the callback or module."
            )
        return (
            self.code.get(name)
            if name in (*self.call.needs, "unpack", "target", "row_weights", "datamodule")
            else None
        )
