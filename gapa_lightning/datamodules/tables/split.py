"""Which rows of a file were for training, and how to know that file and those rows again."""

import base64
import hashlib
import zlib

import numpy as np

from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.records import Record

WITNESSES = 64


class Split(Record, schema="split"):
    """Training rows first, then `val` and `test` rows: in file order, or shuffled where there is a seed.

    Where some rows had to stay together, `parts` holds each row's part as compressed text.
    """

    rows: int
    val: int
    test: int
    seed: int | None
    parts: str | None = None

    def masks(self) -> dict[str, np.ndarray]:
        if self.parts is None:
            part = self._part_at(self._places())
        else:
            part = np.frombuffer(zlib.decompress(base64.b64decode(self.parts)), np.int8)
        return {name: part == index for index, name in enumerate(("train", "val", "test"))}

    def keeping(self, units: np.ndarray | None, half_of_test: np.ndarray | None = None) -> "Split":
        """A split of about these sizes in which the rows of each unit stay together.

        Args:
            units: `(rows,)`, numbered from 0. By default each row is one.
            half_of_test: Larger units, of which whole ones fill half of a random test part.
        """
        places = self._places()
        middles = self._middles(np.arange(self.rows) if units is None else units, places)
        if half_of_test is not None and self.seed is not None:
            whole = self._middles(half_of_test, places) >= self.rows - self.test / 2
            middles = self._middles(np.unique(middles, return_inverse=True)[1], places + self.rows * whole)
        part = self._part_at(middles)
        _, val, test = np.bincount(part, minlength=3).tolist()
        if (self.val and not val) or (self.test and not test):
            raise GAPAError(
                "The rows that belong together are too many to be held out. Raise `val_share` and "
                "`test_share`, or name a finer `group`."
            )
        return Split(
            self.rows, val, test, self.seed, base64.b64encode(zlib.compress(part.tobytes())).decode()
        )

    def _places(self) -> np.ndarray:
        # numpy promises that this generator's stream never changes, so neither do the splits.
        return (
            np.arange(self.rows)
            if self.seed is None
            else np.random.RandomState(self.seed).permutation(self.rows)
        )

    def _part_at(self, places: np.ndarray) -> np.ndarray:
        ends = [self.rows - self.val - self.test, self.rows - self.test]
        return np.searchsorted(ends, places, side="right").astype(np.int8)

    def _middles(self, units: np.ndarray, places: np.ndarray) -> np.ndarray:
        """For each row, the middle of its unit once the units are lined up by their first rows' places."""
        _, first, sizes = np.unique(units, return_index=True, return_counts=True)
        # A unit that would fill a held-out part by itself is trained on.
        order = np.argsort(np.where(sizes > max(self.val, self.test), -1, places[first]), kind="stable")
        middles = np.empty(len(sizes))
        middles[order] = sizes[order].cumsum() - sizes[order] / 2
        return middles[units]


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
