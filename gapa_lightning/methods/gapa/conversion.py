"""Numpy arrays, and floats of another precision, for a model that does not convert them itself."""

import re
from typing import Any

import numpy as np
import torch

from gapa_lightning.compat.torch import pytree
from gapa_lightning.core.rows import Inputs
from gapa_lightning.observe.loading.unpacking import for_model
from gapa_lightning.observe.tracing.borrowing import borrowed, device_of
from gapa_lightning.observe.tracing.call import BoundCall

# torch has no class of error for a wrong dtype, but each of its messages for one has such a word.
WRONG_TYPE = re.compile(r"\b(d?types?|numpy)\b", re.IGNORECASE)


class Conversion:
    """A model that converts its own inputs knows better, as when it subtracts an offset before it rounds.

    So it is tried once on each kind of input that would otherwise be converted.
    """

    def __init__(self, network: BoundCall) -> None:
        self.network = network
        self.dtype = next((p.dtype for p in network.model.parameters() if p.is_floating_point()), None)
        self._takes: dict[Any, bool] = {}

    def __call__(self, inputs: Inputs) -> Inputs:
        dtype = self.dtype
        # The usual case is told apart quickly, since a small network's prediction costs little more.
        if all(getattr(arg, "dtype", 0) is dtype for arg in (*inputs.args, *inputs.kwargs.values())):
            return inputs
        if (converted := for_model(inputs, self.network.model)) is None:
            return inputs
        leaves = [*pytree.tree_leaves((inputs.args, inputs.kwargs)), *inputs.tensors()]
        kind = (
            *((type(leaf), str(getattr(leaf, "dtype", None))) for leaf in leaves),
            dtype,
            torch.is_autocast_enabled(device_of(self.network.model).type),
        )
        if kind not in self._takes:
            self._takes[kind] = self._model_takes(inputs)
        return inputs if self._takes[kind] else converted

    def _model_takes(self, inputs: Inputs) -> bool:
        """Any fault but a refusal of the type, such as running out of memory, is the user's to see."""
        with borrowed(self.network.model), torch.enable_grad():
            # The model may write into its inputs.
            copy = inputs.map(torch.clone)
            args, kwargs = pytree.tree_map_only(np.ndarray, np.copy, (copy.args, copy.kwargs))
            try:
                self.network.callee(*args, **kwargs)
            except (TypeError, AttributeError):
                return False
            except (RuntimeError, ValueError) as error:
                if not WRONG_TYPE.search(str(error)):
                    raise
                return False
        return True
