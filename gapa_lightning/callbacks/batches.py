"""The error bars for one batch of a test or predict run, from the calls that its step was seen to make."""

from functools import cached_property

import torch
from torch import Tensor

from gapa_lightning.core.prediction import Prediction, RegressionPrediction
from gapa_lightning.core.rows import Rows
from gapa_lightning.methods.gapa.model import GAPA
from gapa_lightning.modules.scoreboard import predict_all
from gapa_lightning.observe.loading.reader import RawBatch
from gapa_lightning.observe.steps.returned import Returned, describe
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.steps.watching import NextStep


class WatchedBatch:
    """Made just before the step. Its results are there after it, for whichever callback asks first."""

    def __init__(self, gapa: GAPA, splitter: Splitter, step: str, raw: RawBatch) -> None:
        self.gapa, self.splitter = gapa, splitter
        self.step = NextStep(splitter.live, step, raw, splitter.call.module)

    @cached_property
    def rows(self) -> list[Rows]:
        return self.splitter.test(self.step.recording.raw, self.step.recording)

    @cached_property
    def tested(self) -> tuple[Prediction, Tensor] | None:
        """The prediction and its target. None if the batch has no labelled rows."""
        if not self.rows:
            return None
        calls = [part.inputs.map(torch.clone) for part in self.rows]
        return predict_all(self.gapa, calls), torch.cat([part.target for part in self.rows])

    @cached_property
    def predicted(self) -> Returned:
        recording = self.step.recording
        calls = self.splitter.inputs(recording.raw, recording)
        parts = [Prediction._joined([predict_all(self.gapa, [inputs.map(torch.clone)])]) for inputs in calls]
        base = parts[0] if len(parts) == 1 else Prediction._joined(parts)
        if not isinstance(base, RegressionPrediction):
            return Returned(base, base)
        sizes = [(inputs, len(part.mean)) for inputs, part in zip(calls, parts, strict=True)]
        with torch.autocast(base.mean.device.type, enabled=False):
            return describe(recording, self.splitter.network, sizes, base)
