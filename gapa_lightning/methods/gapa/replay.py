"""A small prediction that is asked for again and again runs as a recorded program, with the same result."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gapa_lightning.compat.programs import OperatorLog, Program, is_plain
from gapa_lightning.compat.torch import rounds_cpu_products
from gapa_lightning.core.containers import walk
from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.core.prediction.deferred import Deferred
from gapa_lightning.core.rows import Inputs
from gapa_lightning.methods.gapa.posterior import FittedGAPA
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.call import BoundCall

# Recording costs about what this many replays save.
CALLS_BEFORE_RECORDING = 32
# Bounds on the kinds of call that are counted, and on those that are recorded.
COUNTED_KINDS, RECORDED_KINDS = 256, 16
# A replay runs the model a second time, which pays only for a small one.
MOST_WEIGHTS = 2**21


@dataclass(frozen=True)
class _Recorded:
    """`program` gives the fields `names`, and `template` has the others."""

    program: Program
    names: list[str]
    template: AnyPrediction

    def prediction(self, fields: dict[str, Tensor]) -> AnyPrediction:
        # A frozen dataclass's own `__init__` takes as long as a small layer.
        prediction = object.__new__(type(self.template))
        vars(prediction).update(vars(self.template), **fields)
        return prediction


class Replays:
    """For one network and one calibration.

    The model itself still runs for every call. A recording is dropped if its output ever differs from the
    model's, as when an attribute or a hook has changed.
    """

    def __init__(self, fitted: FittedGAPA, network: BoundCall, modules: dict[nn.Module, str]) -> None:
        self.fitted, self.network, self.modules = fitted, network, modules
        self.pays = sum(weight.numel() for weight in network.model.parameters()) <= MOST_WEIGHTS
        self.calls: Counter[Any] = Counter()
        # None for a kind of call that cannot be replayed.
        self.recorded: dict[Any, _Recorded | None] = {}

    def __call__(self, inputs: Inputs, predict: Callable[[], AnyPrediction]) -> AnyPrediction:
        """What `predict` gives, which computes the prediction for these inputs."""
        tensors = [*inputs.args, *inputs.kwargs.values()]
        usual = self.pays and all(is_plain(tensor) and not tensor.requires_grad for tensor in tensors)
        if not usual or torch.is_autocast_enabled("cpu") or torch.overrides.has_torch_function(tensors):
            return predict()
        kind = (rounds_cpu_products(), *inputs.kwargs, *((t.shape, t.stride(), t.dtype) for t in tensors))
        if (recorded := self.recorded.get(kind)) is not None:
            with borrowed(self.network.model, self.modules):
                fields = dict(zip(recorded.names, recorded.program(*tensors), strict=True))
                mean = self.network.select(self.network.callee(*inputs.args, **inputs.kwargs))
            if torch.equal(mean, fields["mean"]):
                return recorded.prediction(fields)
            # NaN differs from itself, which says nothing of the recording.
            if not mean.isnan().any():
                self.recorded[kind] = None
        elif kind not in self.recorded and self._is_due(kind):
            with borrowed(self.network.model, self.modules):
                prediction, self.recorded[kind] = _record(tensors, predict)
            return prediction
        return predict()

    def _is_due(self, kind: Any) -> bool:
        if len(self.calls) > COUNTED_KINDS:
            self.calls.clear()
        self.calls[kind] += 1
        return self.calls[kind] > CALLS_BEFORE_RECORDING and len(self.recorded) < RECORDED_KINDS


def _record(
    tensors: list[Tensor], predict: Callable[[], AnyPrediction]
) -> tuple[AnyPrediction, _Recorded | None]:
    log = OperatorLog(tensors)
    prediction = log.run(predict)
    fields = {name: v for name, v in vars(prediction).items() if isinstance(v, Tensor) and log.varies(v)}
    # Whatever else the prediction holds must be the same for all inputs.
    others = [item for _, item in walk([v for name, v in vars(prediction).items() if name not in fields])]
    varies = any(isinstance(v, Deferred) or (isinstance(v, Tensor) and log.varies(v)) for v in others)
    program = None if varies or "mean" not in fields else log.program([*fields.values()])
    return prediction, program and _Recorded(program, [*fields], prediction._with(**dict.fromkeys(fields)))
