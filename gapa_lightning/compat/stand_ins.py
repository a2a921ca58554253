"""What a copy of the user's module sees in place of its Trainer, while we run one of its steps."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Self

from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import RunningStage

STAGES = {
    "validation": RunningStage.VALIDATING,
    "test": RunningStage.TESTING,
    "predict": RunningStage.PREDICTING,
}


class Absorber:
    """Takes any attribute, call, index or arithmetic, and does nothing. Every result is itself."""

    def _itself(self, *args: Any, **kwargs: Any) -> Self:
        return self

    __call__ = __getitem__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _itself
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __gt__ = __lt__ = __invert__ = _itself

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Self:
        return cls()


class StandInTrainer:
    """One process in an evaluation loop. It tells the real Trainer's plain values, and changes nothing."""

    def __init__(self, real: Any, stage: str, module: Any, datamodule: Any, trial: bool) -> None:
        self._real, self.datamodule, self.strategy = real, datamodule, SingleDeviceStrategy(module.device)
        self.model = self.lightning_module = module
        self.state = SimpleNamespace(stage=STAGES[stage], fn=Absorber())
        self.validating, self.testing, self.predicting = (stage == name for name in STAGES)
        self.evaluating, self.sanity_checking = not self.predicting, trial
        # What only the first rank does is printing and writing.
        self.training = self.is_global_zero = False
        # Its rank names the files that a step writes, but it has no other process to wait for.
        self.world_size = 1
        self.loggers = [Absorber()] if real is None or real.loggers else []
        self.logger = next(iter(self.loggers), None)
        if real is None:
            self.current_epoch = self.global_step = self.global_rank = self.local_rank = 0

    def __getattr__(self, name: str) -> Any:
        real = vars(self).get("_real")
        value = getattr(Absorber() if real is None else real, name)
        if isinstance(value, int | float | str | None) or name.endswith("dataloaders"):
            return value
        return value.copy() if name.endswith(("_metrics", "_batches")) else Absorber()
