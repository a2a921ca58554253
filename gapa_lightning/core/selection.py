"""Choosing the rows whose labels most lower the shared variance of a whole pool."""

import torch
from torch import Tensor
from tqdm.auto import tqdm

from gapa_lightning.core.sampling import scramble
from gapa_lightning.errors import GAPAError

# The choice is made among this many rows, or this many for each row to choose.
CANDIDATES, CANDIDATES_PER_ROW = 2**15, 4
# A row's shared variance counts as at most this many times its noise, or one wild row would drown all others.
MOST_VARIANCE = 100.0
# Training again learns more from a label than the linearised network would. So the choice takes the pool's
# mean shared variance to be this many times a label's noise. Most of a classifier's rows have hardly any.
SIGNAL, CLASS_SIGNAL = 10.0, 1.0


class Pool:
    """All that a choice needs to know of the rows, in memory that does not grow with them."""

    def __init__(self, count: int, has_classes: bool) -> None:
        self.signal = CLASS_SIGNAL if has_classes else SIGNAL
        self.count, self.size, self.rows = count, max(CANDIDATES, CANDIDATES_PER_ROW * count), 0
        # `Σ loadings loadingsᵀ`: the pool's variance is its inner product with the weights'.
        self.moment: Tensor | float = 0.0
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []
        self._held = 0

    def add(self, loadings: Tensor) -> None:
        """The next rows: `(rows, rank)` in units of a label's noise."""
        loadings = loadings.cpu().double()
        if (broken := ~loadings.sum(1).isfinite()).any():
            raise GAPAError(
                f"The model gives NaN or infinity for row {self.rows + int(broken.nonzero()[0])} of the "
                "pool. Correct that row, or leave it out."
            )
        loadings = loadings * (MOST_VARIANCE / loadings.square().sum(1, True)).clamp_max(1).sqrt()
        self.moment = self.moment + loadings.T @ loadings
        positions = torch.arange(self.rows, self.rows + len(loadings))
        # A sample in which a row's chance is in proportion to its variance keeps rare, informative ones.
        uniform = (scramble(positions) % 2**32 + 0.5).double() / 2**32
        keys = loadings.square().sum(1) / -uniform.log()
        self._parts.append((keys, positions, loadings.float()))
        self.rows, self._held = self.rows + len(loadings), self._held + len(loadings)
        if self._held >= 2 * self.size:
            self._trim()

    def _trim(self) -> None:
        keys, positions, loadings = (torch.cat(column) for column in zip(*self._parts, strict=True))
        kept = keys.topk(min(self.size, len(keys))).indices.sort().values
        self._parts, self._held = [(keys[kept], positions[kept], loadings[kept])], len(kept)

    def chosen(self, progress: bool) -> Tensor:
        """The rows' positions, best first."""
        if self.count > self.rows:
            raise GAPAError(
                f"The pool has {self.rows} rows, so {self.count} cannot be chosen. Ask for fewer."
            )
        self._trim()
        _, positions, loadings = self._parts[0]
        moment = torch.as_tensor(self.moment)
        gain = (self.signal * self.rows / moment.trace()).sqrt().nan_to_num(1, 1)
        return positions[greedy(loadings * gain, moment, self.count, progress)]


def greedy(loadings: Tensor, moment: Tensor, count: int, progress: bool = False) -> Tensor:
    """With `S` the weights' covariance, the label of a row `l` removes `lᵀ S M S l / (1 + lᵀ S l)`.

    This is BAIT (Ash et al., arXiv 2106.09675), forwards only. Each choice changes `S` by rank one.
    """
    moment = moment / moment.trace().clamp_min(1e-300)
    covariance, chosen = torch.eye(len(moment), dtype=torch.float64), []
    variances = loadings.square().sum(1).double()
    removed = torch.cat([(part.double() @ moment * part).sum(1) for part in loadings.split(4096)])
    # Rows of two products run several times as fast as columns.
    columns = loadings.T.contiguous()
    for _ in tqdm(range(count), "GAPA: choosing rows", leave=False, disable=not progress):
        best = int((removed / (1 + variances.clamp_min(0))).argmax())
        row = loadings[best].double()
        step = covariance @ row
        step = step / (1 + row @ step).sqrt()
        pulled = moment @ step
        along, across = (torch.stack([step, covariance @ pulled]).float() @ columns).double()
        removed += along * (along * (step @ pulled) - 2 * across)
        variances -= along.square()
        covariance.addr_(step, step, alpha=-1)
        removed[best] = -torch.inf
        chosen.append(best)
    return torch.tensor(chosen, dtype=torch.long)
