"""What a field's data looks like."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from runner.feeding._columns import Arrays, Ragged
from runner.feeding._fields import Field, Tokens
from runner.feeding._window import Window, source_of
from runner.vocabulary import UNKNOWN


@dataclass
class Statistics:
    """A summary of one field over a dataset. Data that is not a sequence has only `examples`.

    Attributes:
        examples: How many there are.
        tokens: Their total length in the data: uncut, without START and END.
        unknown: How many of those the vocabulary lacks. A literal `<unk>` is not one.
        truncated: How many examples lose a token, a frame or their END to the field's limit.
        mean_length: The mean length as the model gets it: cut, with START and END.
        max_length: The greatest such length.
        longest: The index of the first example of that length.
        first_unknown: The index of the first example with an unknown token.
    """

    examples: int = 0
    tokens: int = 0
    unknown: int = 0
    truncated: int = 0
    mean_length: float = 0.0
    max_length: int = 0
    longest: int | None = None
    first_unknown: int | None = None


def summarize(windows: Iterable[Window], fields: Sequence[Field]) -> dict[Field, Statistics]:
    """The windows' examples must be in the dataset's order."""
    summaries = {field: Statistics() for field in fields}
    for window in windows:
        for field, summary in summaries.items():
            summary.examples += len(window)
            summary.truncated += int(np.count_nonzero(window.are_cut(field)))
            _add_lengths(summary, window, field)
            _add_unknown(summary, window, field)
    return summaries


def _add_lengths(summary: Statistics, window: Window, field: Field) -> None:
    lengths, fed = window.data_lengths(field), window.fed_lengths(field)
    if lengths is None or fed is None:
        return
    summary.tokens += int(lengths.sum())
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
