"""The examples that are in memory at one time: a whole dataset, or a buffer of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from runner.feeding._batch import Batch
from runner.feeding._columns import Arrays, Column, Ragged
from runner.feeding._fields import Field, Tokens, frame, framed_lengths, plain_text

Noise = Callable[[Tokens, Ragged], Ragged]


def source_of(field: Field) -> Field:
    """The key of the column that `field` reads. Fields on one series and vocabulary share it."""
    return plain_text(field) or field


@dataclass(frozen=True, eq=False)
class Window:
    """Example i is row `rows[i]` of each column, and number `indices[i]` of the dataset."""

    columns: dict[Field, Column]
    rows: np.ndarray
    indices: np.ndarray

    @staticmethod
    def join(windows: Sequence["Window"]) -> "Window":
        """A copy of the examples of one or more windows, which lets their columns be freed."""
        columns = {
            source: column.join([each.columns[source].take(each.rows) for each in windows])
            for source, column in windows[0].columns.items()
        }
        indices = np.concatenate([window.indices for window in windows])
        return Window(columns, np.arange(len(indices)), indices)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Window":
        return Window(self.columns, self.rows[chosen], self.indices[chosen])

    def shifted(self, offset: int) -> "Window":
        """The same examples, numbered as part of a larger dataset."""
        return replace(self, indices=self.indices + offset)

    def outline(self) -> "Window":
        """The same examples without their arrays. Their lengths are enough to plan batches."""
        columns = dict(self.columns)
        for source, column in self.columns.items():
            if isinstance(column, Arrays):
                columns[source] = Arrays([np.empty(0)] * len(column.arrays), column.lengths)
        return replace(self, columns=columns)

    def data_lengths(self, field: Field) -> np.ndarray | None:
        """Lengths as the data has them: uncut, without START and END."""
        lengths = self.columns[source_of(field)].lengths
        return None if lengths is None else lengths[self.rows]

    def fed_lengths(self, field: Field) -> np.ndarray | None:
        """Lengths as the model gets them."""
        lengths = self.data_lengths(field)
        if lengths is not None and plain_text(field):
            return framed_lengths(cast(Tokens, field), lengths)
        return lengths

    def are_cut(self, field: Field) -> np.ndarray:
        """For each example, whether the field's limit takes away a token, a frame or its END."""
        column = self.columns[source_of(field)]
        if isinstance(column, Arrays):
            return np.array([field.is_cut(column.arrays[row]) for row in self.rows], bool)
        text, lengths = cast(Tokens, field), cast(Ragged, column).lengths[self.rows]
        return framed_lengths(text, lengths) < lengths + text.add_start + text.add_end

    def extremes(self, field: Field) -> np.ndarray:
        """The field's `extremes`, as [measures, examples]."""
        column = self.columns[source_of(field)]
        arrays = [column.arrays[row] for row in self.rows] if isinstance(column, Arrays) else []
        return np.array([field.extremes(each) for each in arrays]).T

    def checksums(self, fields: Sequence[Field]) -> np.ndarray:
        """A number for each example. Those with the same text in these fields have the same."""
        total = np.zeros(len(self), np.uint64)
        for field in fields:
            if isinstance(column := self.columns[source_of(field)], Ragged):
                total = _scrambled(total) + column.row_sums(_scrambled)[self.rows]
        return total

    def collate(self, fields: Sequence[Field], noise: Noise | None = None) -> Batch:
        columns = {source: column.take(self.rows) for source, column in self.columns.items()}
        for source, column in columns.items():
            if noise and isinstance(column, Ragged):
                columns[source] = noise(cast(Tokens, source), column)
        tensors = {
            field: field.collate(_encoded(field, columns[source_of(field)])) for field in fields
        }
        lengths = {
            field: each.astype(np.int64)
            for field in fields
            if (each := self.fed_lengths(field)) is not None
        }
        return Batch(tensors, self.indices.copy(), lengths)


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    """Large numbers with no pattern, whose sums are therefore seldom equal by chance."""
    spread = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return spread ^ (spread >> np.uint64(29))


def _encoded(field: Field, column: Column) -> list[np.ndarray]:
    if isinstance(column, Ragged):
        return frame(cast(Tokens, field), column)
    return cast(Arrays, column).arrays
