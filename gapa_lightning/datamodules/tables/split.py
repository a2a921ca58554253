"""Which rows of a file were for training, and how to know that file and those rows again."""

import base64
import hashlib
import math
import zlib

import numpy as np

from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.records import Record

WITNESSES, LEAST_WITNESSES = 2**13, 20
# A file may share this much more with training than chance explains, and this many rows or standard errors.
TOLERATED_SHARE, TOLERATED_ROWS, STANDARD_ERRORS = 0.02, 2, 4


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
    """How to know the table and its training rows again.

    Attributes:
        digest: Of all the file's values.
        witnesses: The smallest hashes of the training rows that the file holds only once. They are packed
            as text, which a checkpoint writes faster than the list that version 2 has.
        chance: How often a new row repeats such a row, as it does where there are few possible rows.
    """

    digest: str
    witnesses: str | list[int]
    chance: float

    @classmethod
    def of(cls, hashes: np.ndarray, train: np.ndarray) -> "Origin":
        distinct, first, counts = np.unique(hashes, return_index=True, return_counts=True)
        # Good and Turing's estimate.
        chance = float(counts[counts == 2].sum() / len(hashes))
        return cls(_digest(hashes), _packed(distinct[(counts == 1) & train[first]] >> 1), chance)

    def for_later(self, hashes: np.ndarray, earlier: "Origin | None") -> "Origin | None":
        """That of later rows and `earlier` ones together. None for a table whose rows repeat by chance."""
        if self.chance > TOLERATED_SHARE / 2 or len(self._hashes) < LEAST_WITNESSES:
            return None
        return Origin("", _packed(np.union1d(hashes >> 1, earlier._hashes if earlier else hashes[:0])), 0.0)

    def is_same_file(self, hashes: np.ndarray) -> bool:
        return _digest(hashes) == self.digest

    def shared_rows(self, hashes: np.ndarray) -> tuple[np.ndarray, float]:
        """The places of another file's rows that are witnesses, and the share of such rows in that file.

        The share is 0 where chance explains it.
        """
        witnesses = self._hashes
        found = np.flatnonzero(np.isin(hashes >> 1, witnesses))
        if self.is_same_file(hashes):
            return found, 1.0
        # Where there were more rows than witnesses, only those with so small a hash can be recognised.
        is_sample = isinstance(self.witnesses, list) or len(witnesses) == WITNESSES
        checked = max(1, int((hashes >> 1 <= witnesses.max(initial=0)).sum()) if is_sample else len(hashes))
        error = STANDARD_ERRORS * math.sqrt(self.chance * (1 - self.chance) / checked)
        tolerated = self.chance + max(TOLERATED_SHARE, TOLERATED_ROWS / checked, error)
        share = len(found) / checked
        return found, share if share > tolerated else 0.0

    @property
    def _hashes(self) -> np.ndarray:
        """Halved, so that version 2's fitted a signed 64-bit integer."""
        if isinstance(self.witnesses, list):
            return np.array(self.witnesses, np.uint64)
        return np.frombuffer(base64.b64decode(self.witnesses), "<u8")


def _packed(ordered: np.ndarray) -> str:
    return base64.b64encode(ordered[:WITNESSES].astype("<u8").tobytes()).decode()


def _digest(hashes: np.ndarray) -> str:
    return hashlib.sha256(hashes.astype("<u8").tobytes()).hexdigest()
