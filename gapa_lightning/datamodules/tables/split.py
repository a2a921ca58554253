"""Which rows of a file were for training, and how to know that file and those rows again."""

import hashlib

import numpy as np

from gapa_lightning.storage.records import Record

WITNESSES = 64


class Split(Record, schema="split"):
    """Training rows first, then `val` and `test` rows: in file order, or shuffled where there is a seed."""

    rows: int
    val: int
    test: int
    seed: int | None

    def masks(self) -> dict[str, np.ndarray]:
        part = np.repeat(np.arange(3, dtype=np.int8), [self.rows - self.val - self.test, self.val, self.test])
        if self.seed is not None:
            # numpy promises that this generator's stream never changes, so neither do the splits.
            np.random.RandomState(self.seed).shuffle(part)
        return {name: part == index for index, name in enumerate(("train", "val", "test"))}


class Origin(Record, schema="origin"):
    """A digest of the file's values, and the hashes of a few training rows that it holds only once."""

    digest: str
    witnesses: list[int]

    @classmethod
    def of(cls, hashes: np.ndarray, train: np.ndarray) -> "Origin":
        distinct, counts = np.unique(hashes, return_counts=True)
        single = distinct[counts == 1][: 16 * WITNESSES]
        found = hashes[train & (hashes <= single.max(initial=0))]
        # Halved, they fit a signed 64-bit integer.
        return cls(_digest(hashes), (np.intersect1d(single, found)[:WITNESSES] >> 1).tolist())

    def is_same_file(self, hashes: np.ndarray) -> bool:
        return _digest(hashes) == self.digest

    def is_inside(self, hashes: np.ndarray) -> bool:
        """Whether another file holds the training rows. A few shared rows may be chance."""
        found = np.isin(np.array(self.witnesses, np.uint64), hashes >> 1)
        return self.is_same_file(hashes) or (len(found) >= 20 and found.mean() > 0.9)


def _digest(hashes: np.ndarray) -> str:
    return hashlib.sha256(hashes.astype("<u8").tobytes()).hexdigest()
