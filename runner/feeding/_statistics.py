"""What a field's data looks like."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from dataclasses import field as attribute

import numpy as np

from runner.feeding._columns import Arrays, Ragged
from runner.feeding._fields import Field, Tokens
from runner.feeding._window import Window, source_of
from runner.vocabulary import UNKNOWN

# Numbers are compared in blocks of about this many, which bounds the memory that it takes.
_BLOCK_NUMBERS = 1 << 18


@dataclass
class Statistics:
    """A summary of one field over a dataset. Only sequences have lengths.

    Attributes:
        examples: How many there are.
        tokens: Their total length in the data: uncut, without START and END.
        unknown: How many of those the vocabulary lacks. A literal `<unk>` is not one.
        truncated: How many examples lose a token, a frame or their END to the field's limit.
        mean_length: The mean length as the model gets it: cut, with START and END.
        max_length: The greatest such length.
        longest: The index of the first example of that length.
        first_unknown: The index of the first example with an unknown token.
        empty: How many examples have length 0.
        largest: Of floating-point data, the number that is farthest from 0.
        largest_at: The index of the first example with that number.
        next_largest: The greatest magnitude that is less than that of `largest`.
        extremes: For each of the field's `extremes`, its greatest value and that example's index.
    """

    examples: int = 0
    tokens: int = 0
    unknown: int = 0
    truncated: int = 0
    mean_length: float = 0.0
    max_length: int = 0
    longest: int | None = None
    first_unknown: int | None = None
    empty: int = 0
    largest: float = 0.0
    largest_at: int | None = None
    next_largest: float = 0.0
    extremes: dict[int, tuple[float, int]] = attribute(default_factory=dict)


def summarize(windows: Iterable[Window], fields: Sequence[Field]) -> dict[Field, Statistics]:
    """The windows' examples must be in the dataset's order."""
    summaries = {field: Statistics() for field in fields}
    for window in windows:
        for field, summary in summaries.items():
            summary.examples += len(window)
            summary.truncated += int(np.count_nonzero(window.are_cut(field)))
            _add_lengths(summary, window, field)
            _add_unknown(summary, window, field)
            _add_largest(summary, window, field)
            _add_extremes(summary, window, field)
    return summaries


def _add_lengths(summary: Statistics, window: Window, field: Field) -> None:
    lengths, fed = window.data_lengths(field), window.fed_lengths(field)
    if lengths is None or fed is None:
        return
    summary.tokens += int(lengths.sum())
    summary.empty += int(np.count_nonzero(lengths == 0))
    summary.mean_length += (int(fed.sum()) - summary.mean_length * len(fed)) / summary.examples
    if summary.longest is None or fed.max() > summary.max_length:
        summary.max_length = int(fed.max())
        summary.longest = int(window.indices[fed.argmax()])


def _add_unknown(summary: Statistics, window: Window, field: Field) -> None:
    column = window.columns[source_of(field)]
    if isinstance(column, Arrays) and isinstance(field, Tokens):
        column = Ragged.from_lists([ids.tolist() for ids in column.arrays], np.dtype(np.int64))
    if not isinstance(column, Ragged):
        return
    unknown = column.row_sums(lambda ids: ids == UNKNOWN)[window.rows]
    summary.unknown += int(unknown.sum())
    if summary.first_unknown is None and summary.unknown:
        summary.first_unknown = int(window.indices[(unknown > 0).argmax()])


def _add_largest(summary: Statistics, window: Window, field: Field) -> None:
    column = window.columns[source_of(field)]
    if not isinstance(column, Arrays):
        return
    arrays = column.take(window.rows).arrays
    if not all(isinstance(each, np.ndarray) and each.dtype.kind == "f" for each in arrays):
        return
    step = max(_BLOCK_NUMBERS // max([1, *(each.size for each in arrays)]), 1)
    for start in range(0, len(arrays), step):
        block = arrays[start : start + step]
        numbers = np.concatenate(block, axis=None)
        # A user's own field may give infinities on purpose, as a mask does.
        magnitudes = np.where(np.isfinite(numbers), np.abs(numbers), 0)
        top, before = float(magnitudes.max(initial=0)), abs(summary.largest)
        if top > before:
            place = magnitudes.argmax()
            row = np.searchsorted(np.cumsum([each.size for each in block]), place, side="right")
            summary.largest = float(numbers[place])
            summary.largest_at = int(window.indices[start + row])
            summary.next_largest = before
        lesser = magnitudes.max(initial=0, where=magnitudes < abs(summary.largest))
        summary.next_largest = max(summary.next_largest, float(lesser))


def _add_extremes(summary: Statistics, window: Window, field: Field) -> None:
    if type(field).extremes is Field.extremes:
        return
    for number, measures in enumerate(window.extremes(field)):
        if measures.max() > summary.extremes.get(number, (0, 0))[0]:
            summary.extremes[number] = measures.max(), int(window.indices[measures.argmax()])
