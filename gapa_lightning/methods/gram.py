"""The one small matrix that conditions a linear model's weights on all the training rows."""

import torch
from torch import Tensor

from gapa_lightning.compat.torch import exact_matmul
from gapa_lightning.core.updates import LEAST_ROWS

# The prior's precision, for each training row, where a row's features have length 1. Chosen on three tables.
# It grows with the rows because most of a network's shared error is misfit, which more rows do not remove.
RIDGE = 0.002
# Small batches are multiplied together.
PENDING_ROWS = 4096


class FeatureSums:
    """One rank's `ΦᵀΦ`. The features come in blocks, each in units of its own."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.rows, self._held = 0, 0
        self.matrix: Tensor | float = 0.0
        # For each block: the sum of the rows' log lengths, and how many rows were not zero.
        self.logs: Tensor | float = 0.0
        self._pending: list[Tensor] = []

    def add(self, blocks: list[Tensor]) -> None:
        """Each block is `(rows, features)`."""
        self.sizes = [block.shape[1] for block in blocks]
        lengths = torch.stack([block.double().norm(dim=1) for block in blocks], 1)
        usable = lengths.isfinite().all(1)
        lengths = lengths[usable]
        self.logs = self.logs + torch.stack([lengths.log().nan_to_num(0, 0, 0), lengths > 0]).sum(1).cpu()
        self._pending.append(torch.cat(blocks, 1)[usable])
        self.rows, self._held = self.rows + len(lengths), self._held + len(lengths)
        if self._held > PENDING_ROWS:
            self.reduced()

    def reduced(self) -> "FeatureSums":
        """With only the longest rows pending, on the CPU."""
        if self._pending:
            features = torch.cat([part.cpu() for part in self._pending])
            order = features.double().norm(dim=1).argsort(descending=True)
            rest = features[order[LEAST_ROWS:]].double()
            self.matrix = self.matrix + rest.T @ rest
            self._pending, self._held = [features[order[:LEAST_ROWS]]], 0
        return self

    @staticmethod
    def whitener(shares: list["FeatureSums"]) -> Tensor | None:
        """`W`, for which `φ W` are the factors of the posterior covariance `φᵀ (ΦᵀΦ + λI)⁻¹ φ′`."""
        if not (shares := [share for share in shares if share.rows]):
            return None
        whole = FeatureSums()
        whole.matrix = sum(share.matrix for share in shares)
        whole._pending = [part for share in shares for part in share._pending]
        # A wild row would be a direction by itself, so the longest count only as much as the tenth.
        longest = whole.reduced()._pending[0].double()
        lengths = longest.norm(dim=1, keepdim=True)
        longest = longest * (lengths[-1] / lengths).nan_to_num(0)
        logs, counts = torch.as_tensor(sum(share.logs for share in shares))
        units = (-logs / counts.clamp_min(1)).exp() / len(logs) ** 0.5
        units = units.repeat_interleave(torch.tensor(shares[0].sizes))
        matrix = (whole.matrix + longest.T @ longest) * units * units[:, None]
        strengths, directions = torch.linalg.eigh(matrix)
        rows = sum(share.rows for share in shares)
        precisions = _blurred(strengths.clamp_min(0), rows // LEAST_ROWS) + RIDGE * rows
        return (units[:, None] * directions * precisions.rsqrt() @ directions.T).float()


def factors_of(blocks: list[Tensor], whitener: Tensor) -> Tensor:
    return exact_matmul(blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1), whitener)


def _blurred(strengths: Tensor, kept: int) -> Tensor:
    """All but the `kept` largest of these ascending values become equal, with the same sum in all.

    The matrix of a few rows spans just those rows, and a search for inputs in that span would find them.
    """
    if kept >= len(strengths):
        return strengths
    above = (strengths - strengths[-kept - 1]).clamp_min(0)
    return above + (strengths - above).mean()
