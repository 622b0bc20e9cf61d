"""Encoded examples of one series."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Protocol, Self

import numpy as np

# Rows whose values are widened at one time.
_BLOCK_ROWS = 4096


class Column(Protocol):
    @property
    def lengths(self) -> np.ndarray | None:
        """Each example's length, or None if the examples are not sequences."""

    def take(self, rows: np.ndarray) -> Self:
        """A copy of these examples."""

    @classmethod
    def join(cls, columns: Sequence[Self]) -> Self:
        """The examples of one or more columns."""


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of numbers in one flat array: row i is `values[offsets[i]:offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]], dtype: np.dtype) -> Self:
        offsets = _offsets(np.fromiter(map(len, rows), np.int64, len(rows)))
        return cls(np.fromiter(chain.from_iterable(rows), dtype, offsets[-1]), offsets)

    @classmethod
    def join(cls, columns: Sequence[Self]) -> Self:
        lengths = np.concatenate([column.lengths for column in columns])
        return cls(np.concatenate([column.values for column in columns]), _offsets(lengths))

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets).astype(np.int32)

    def take(self, rows: np.ndarray) -> Self:
        lengths = self.lengths[rows]
        offsets = _offsets(lengths)
        places = np.repeat(self.offsets[rows] - offsets[:-1], lengths)
        places += np.arange(len(places))
        return type(self)(self.values[places], offsets)

    def row_sums(self, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """For each row, the sum of `measure` of its values, modulo 2 ** 64."""
        sums = np.zeros(len(self.offsets) - 1, np.uint64)
        for start in range(0, len(sums), _BLOCK_ROWS):
            offsets = self.offsets[start : start + _BLOCK_ROWS + 1]
            running = np.zeros(offsets[-1] - offsets[0] + 1, np.uint64)
            running[1:] = measure(self.values[offsets[0] : offsets[-1]])
            sums[start : start + _BLOCK_ROWS] = np.diff(running.cumsum()[offsets - offsets[0]])
        return sums

    def rows_of(self, places: np.ndarray) -> np.ndarray:
        """The rows that hold these places of `values`."""
        return np.searchsorted(self.offsets, places, side="right") - 1


@dataclass(frozen=True, eq=False)
class Arrays:
    """One array for each example, as any field's `encode` gives them."""

    arrays: list[np.ndarray]
    lengths: np.ndarray | None

    @classmethod
    def join(cls, columns: Sequence[Self]) -> Self:
        arrays = [array for column in columns for array in column.arrays]
        lengths = [column.lengths for column in columns if column.lengths is not None]
        return cls(arrays, np.concatenate(lengths) if lengths else None)

    def take(self, rows: np.ndarray) -> Self:
        lengths = None if self.lengths is None else self.lengths[rows]
        return type(self)([self.arrays[row] for row in rows.tolist()], lengths)


def _offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
