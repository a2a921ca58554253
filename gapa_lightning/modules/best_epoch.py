"""A running average of a network's weights, kept as it was at the end of the best epoch."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

# The average spans about so many steps, and the last quarter of a shorter run.
AVERAGED_STEPS = 50
# Multiples of the lowest loss. Within the first a later epoch wins, as a mean overfits after its members.
AS_GOOD, CLEARLY_WORSE = 1.03, 1.1
# A loss must fall to this multiple to count as progress.
PROGRESS = 0.995


class BestEpoch:
    """`show` puts the best weights in the network, to be validated and saved, and `resume` takes them out."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self.weights = list(weights)
        # Half precision would round the average's small steps away.
        self.average = [w.to(torch.promote_types(w.dtype, torch.float32)) for w in _copies(self.weights)]
        self.best: list[Tensor] = []
        self.trained: list[Tensor] = []
        self.steps, self.progress_step = 0, 0
        self.best_loss = self.last_loss = self.progress_loss = math.inf

    @torch.no_grad()
    def after_step(self) -> None:
        self.steps += 1
        for average, weight in zip(self.average, self.weights, strict=True):
            average.lerp_(weight.to(average.dtype), max(1 / AVERAGED_STEPS, 4 / (self.steps + 3)))

    def after_epoch(self, loss: float) -> None:
        self.last_loss, self.best_loss = loss, min(self.best_loss, loss)
        if loss <= PROGRESS * self.progress_loss:
            self.progress_loss, self.progress_step = loss, self.steps
        if loss <= AS_GOOD * self.best_loss:
            self.best = _copies(self.average)

    def has_stalled(self, patience: float) -> bool:
        """Whether there was no progress in the later half of the steps, and in `patience` steps."""
        return self.steps - self.progress_step > max(self.progress_step, patience)

    @property
    def is_overfitting(self) -> bool:
        return self.last_loss > CLEARLY_WORSE * self.best_loss

    def show(self) -> None:
        # Part of an epoch has no loss to compare. It counts if the last whole one was the best.
        improving = not self.best or self.last_loss <= AS_GOOD * self.best_loss
        self.trained = _copies(self.weights)
        self._set(self.average if improving else self.best)

    def resume(self) -> None:
        if self.trained:
            self._set(self.trained)
            self.trained = []

    @torch.no_grad()
    def _set(self, values: list[Tensor]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.copy_(value)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]
