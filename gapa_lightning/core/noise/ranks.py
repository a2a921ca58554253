"""A law's inputs as the normal scores of their ranks, which suits any units and any skew."""

import torch
from torch import Tensor

from gapa_lightning.storage.records import Record

SCORES, REACH = 13, 3.0


class RankScale(Record, schema="rank scale"):
    """Straight between validation quantiles, level outside them. Fields are `(*channels, inputs, _)`."""

    starts: Tensor
    # One over each piece's length.
    paces: Tensor
    rises: Tensor
    lowest: Tensor

    @classmethod
    def fit(cls, values: Tensor, rounding: Tensor) -> "RankScale":
        """`values` is `(rows, channels, inputs)`, with the relative errors `rounding`, `(inputs, 1)`."""
        scores = torch.linspace(-REACH, REACH, SCORES, dtype=torch.float64)
        chosen = (torch.special.ndtr(scores) * len(values)).long()
        quantiles = values.sort(0).values[chosen].movedim(0, -1)
        # Equal values share their mean score. A jump among them would let rounding decide the law.
        tolerance = 1000 * rounding * quantiles.abs().maximum(quantiles.abs().median(-1, True).values) + 1e-30
        tied = ((quantiles[..., None] - quantiles[..., None, :]).abs() <= tolerance[..., None]).double()
        scores = tied @ scores / tied.sum(-1)
        paces = 1 / quantiles.diff().maximum(tolerance[..., 1:])
        return cls(quantiles[..., :-1].contiguous(), paces, scores.diff(), scores[..., :1].contiguous())

    def __call__(self, values: Tensor) -> Tensor:
        """`(..., inputs)`, from about -3 to 3."""
        pieces = (values[..., None] - self.starts).mul_(self.paces).clamp_(0, 1)
        return pieces.mul_(self.rises).sum(-1).add_(self.lowest[..., 0])

    def reshaped(self, channels: list[int]) -> "RankScale":
        parts = (self.starts, self.paces, self.rises, self.lowest)
        return RankScale(*(part.reshape(*channels, *part.shape[-2:]) for part in parts))
