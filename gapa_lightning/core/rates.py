"""Whether a classifier's probabilities match its classes' rates, as they do not after class weights."""

import torch
from torch import Tensor

from gapa_lightning.core.targets import IGNORED

# How often each of the two tests may ask for offsets in vain. Needless ones cost very little.
FALSE_ALARMS = 0.005
# With many rows any error is clear. One matters if it moves a class's log odds by this much.
LEAST_OFFSET = 0.2
# A log probability below this, such as a masked class's, says nothing of the temperature.
LEAST_LOG = -30


def rates_are_off(logits: Tensor, labels: Tensor, exclusive: bool) -> bool:
    """Rao's score test for an offset of each class, allowing for the temperature that `logits` have had."""
    known = labels != IGNORED
    if exclusive:
        logits = logits.log_softmax(1).clamp_min(LEAST_LOG)
        probs, happened = logits.exp(), labels == torch.arange(logits.shape[1])
        logits = logits - (probs * logits).sum(1, keepdim=True)
        slopes = probs * logits * known
    else:
        logits = logits.clamp(LEAST_LOG, -LEAST_LOG)
        probs, happened = logits.sigmoid(), labels == 1
        slopes = probs * (1 - probs) * logits * known
    errors = (happened.double() - probs) * known
    # What a change of the temperature would explain is taken out of each class's error and its variance.
    explained = slopes.sum(0) / (slopes * logits).sum().clamp_min(1e-12)
    excess = errors.sum(0) - explained * (errors * logits).sum()
    # One row's worth of variance keeps a single row of a very rare class from deciding.
    variance = (probs * (1 - probs) * known).sum(0) - explained * slopes.sum(0) + 1
    squares = (excess.square() / variance)[excess.abs() > LEAST_OFFSET * variance]
    if not len(squares):
        return False
    classes = logits.shape[1]
    # Either one class is clearly off, or many are a little.
    of_one, of_all = classes * _chi_squared_tail(squares.max(), 1), _chi_squared_tail(squares.sum(), classes)
    return min(of_one, of_all) < FALSE_ALARMS


def _chi_squared_tail(value: Tensor, degrees: int) -> float:
    return float(torch.special.gammaincc(value.new_tensor(degrees / 2), value / 2))
