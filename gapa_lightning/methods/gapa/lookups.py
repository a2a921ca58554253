"""The rows of embedding tables that training has used. Any other holds noise, however ordinary it looks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gapa_lightning.methods.gapa.plan import Trace
from gapa_lightning.storage.records import Record

# Where an example looks up many rows, as a text does, at most this share of new examples may meet a new one.
# Beyond that a new row is ordinary, and commonly a pretrained one.
RARELY = 0.01
# An example with a new row lies this many times the training data's size away.
FAR = 6.0


class KnownRows(Record, schema="known rows"):
    """Whether each row was used, by the name of its table's module, and the training outputs' moments."""

    tables: dict[str, Tensor]
    output_mean: Tensor
    output_variance: Tensor

    def is_new(self, trace: Trace) -> Tensor:
        """`(batch,)`."""
        found = torch.zeros(trace.output.shape[0], dtype=torch.bool, device=trace.output.device)
        for name, index, _ in _of_examples(trace):
            if name in self.tables:
                found = found | ~self.tables[name][index].all(1)
        return found

    def variance(self, output: Tensor) -> Tensor:
        """The mean squared error of a prediction that knows nothing of its example."""
        mean, variance = (part.to(output.dtype) for part in (self.output_mean, self.output_variance))
        return variance + (output - mean).square()


class LookupCounts:
    """One rank's training rows."""

    def __init__(self) -> None:
        self.counts: dict[str, Tensor] = {}
        self.several: set[str] = set()
        # A table of positions has a row of indices for each example only by chance.
        self.by_chance: set[str] = set()
        self.examples, self.sums = 0, torch.zeros(3, 1, dtype=torch.float64)

    def add(self, trace: Trace, kept: Tensor | None, flat: bool) -> None:
        """Outputs that are not `flat` may change their shape, and share one mean and variance."""
        if not trace.lookups:
            return
        lookups = _of_examples(trace)
        self.by_chance |= {name for name, *_ in trace.lookups} - {name for name, *_ in lookups}
        for name, index, rows in lookups:
            used = (index if kept is None else index[kept]).flatten().cpu()
            counts = self.counts.setdefault(name, torch.zeros(rows, dtype=torch.long))
            counts.index_add_(0, used, torch.ones_like(used))
            self.several |= {name} if index.shape[1] > 1 else set()
        output = trace.output.detach().cpu().double().nan_to_num(0, 0, 0)
        output = output if flat else output.reshape(-1, 1)
        self.examples += len(trace.output)
        sums = torch.stack([torch.ones_like(output), output, output.square()]).sum(1)
        self.sums = self.sums + sums.reshape(3, -1)
        self.shape = output.shape[1:] if flat else ()

    @staticmethod
    def known(shares: Sequence["LookupCounts"]) -> KnownRows | None:
        shares, tables = [share for share in shares if share.counts], {}
        for name in dict.fromkeys(name for share in shares for name in share.counts):
            counts = torch.stack([share.counts[name] for share in shares if name in share.counts]).sum(0)
            # By Good and Turing, the rows that were used once tell how often a new one comes.
            is_rare = (counts == 1).sum() <= RARELY * sum(share.examples for share in shares)
            if counts.all() or any(name in share.by_chance for share in shares):
                continue
            if is_rare or not any(name in share.several for share in shares):
                tables[name] = counts > 0
        if not tables:
            return None
        count, total, squares = torch.stack([share.sums for share in shares]).sum(0).view(3, *shares[0].shape)
        return KnownRows(tables, total / count, (squares / count - (total / count).square()).clamp_min(0))


def _of_examples(trace: Trace) -> list[tuple[str, Tensor, int]]:
    """Each lookup with a row of indices for each example, and its table's number of rows."""
    examples = trace.output.shape[0]
    own = (lookup for lookup in trace.lookups if lookup[1].shape[:1] == (examples,) and lookup[1].numel())
    return [(name, index.long().reshape(examples, -1), rows) for name, index, rows in own]
