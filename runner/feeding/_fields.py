"""A part's declaration of a series that it reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor

from runner.errors import SettingError
from runner.feeding._columns import Ragged
from runner.feeding._padding import padded
from runner.vocabulary import END, PAD, START, UNKNOWN, Vocabulary
from runner.vocabulary._texts import as_tokens

Collated = Tensor | tuple[Tensor, ...]


class ExampleError(SettingError):
    """Raised by `Field.encode` to blame `examples[index]`. A corpus adds the file and line."""

    def __init__(self, message: str, index: int, *, hint: str | None = None) -> None:
        super().__init__(message, hint=hint)
        self.index = index


@dataclass(frozen=True)
class Field:
    """A series, and how its examples become tensors. Equal declarations share one tensor.

    A subclass is a frozen dataclass with `encode` and `collate`, and `length` if it is a sequence.
    """

    series: str

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        """One array for each example. Raises `ExampleError` for an example of the wrong kind."""
        raise NotImplementedError

    def collate(self, encoded: list[np.ndarray]) -> Collated:
        """Join encoded examples along a new first axis."""
        raise NotImplementedError

    def length(self, encoded: np.ndarray) -> int | None:
        """How many positions the example takes, or None for data that is not a sequence."""
        return None

    def is_cut(self, encoded: np.ndarray) -> bool:
        """Whether the model gets only a part of the example. Such examples are reported."""
        return False

    def extremes(self, encoded: np.ndarray) -> tuple[float, ...]:
        """Measures of an example, such as its class number. A check tries the greatest of each."""
        return ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A copy of a model must find its tensors under the same keys.
        return self


@dataclass(frozen=True)
class Tokens(Field):
    """Text as int64 ids of shape [batch, time], padded with PAD to at least one position.

    END is appended, then the example is cut to `max_length`, then START is prepended.
    `closed` marks labels, of which even one that is unknown deserves a warning.
    """

    vocabulary: Vocabulary
    max_length: int | None = None
    add_start: bool = False
    add_end: bool = False
    closed: bool = False

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        return frame(self, text_ids(self.vocabulary, examples))

    def collate(self, encoded: list[np.ndarray]) -> Tensor:
        return padded(encoded, PAD)[0]

    def length(self, encoded: np.ndarray) -> int:
        return len(encoded)


def plain_text(field: Field) -> Tokens | None:
    """The uncut ids that `field` is made from, or None if it has its own way to encode."""
    if isinstance(field, Tokens) and type(field).encode is Tokens.encode:
        return Tokens(field.series, field.vocabulary)
    return None


def id_type(vocabulary: Vocabulary) -> np.dtype:
    """The narrowest type for the ids. Its greatest value stands for a literal `<unk>`."""
    return np.dtype("<u2" if len(vocabulary) < 2**16 else "<u4")


def text_ids(vocabulary: Vocabulary, examples: Sequence[Any]) -> Ragged:
    sentences = [text_tokens(example, index) for index, example in enumerate(examples)]
    rows = vocabulary.encode_batch(sentences)
    ids = Ragged.from_lists(rows, id_type(vocabulary))
    # An `<unk>` that the data spells out says nothing about how well the vocabulary fits.
    literal = np.iinfo(ids.values.dtype).max
    for index in np.unique(ids.rows_of(np.flatnonzero(ids.values == UNKNOWN))).tolist():
        tokens = sentences[index]
        if "<unk>" in tokens and len(tokens) == len(rows[index]):
            row = ids.values[ids.offsets[index] : ids.offsets[index + 1]]
            row[(row == UNKNOWN) & np.array([token == "<unk>" for token in tokens])] = literal
    return ids


def framed_lengths(field: Tokens, lengths: np.ndarray) -> np.ndarray:
    """The positions that examples of `lengths` tokens take once `frame` has been applied."""
    ended = lengths + int(field.add_end)
    cut = ended if field.max_length is None else np.minimum(ended, field.max_length)
    return cut + int(field.add_start)


def frame(field: Tokens, ids: Ragged) -> list[np.ndarray]:
    """Cut the examples and add their START and END."""
    values = ids.values.astype(np.int64)
    values[values == np.iinfo(ids.values.dtype).max] = UNKNOWN
    starts, ends = ids.offsets[:-1], ids.offsets[1:]
    if field.add_end:
        values = np.insert(values, ends, END)
        starts = starts + np.arange(len(starts))
    if field.add_start:
        values = np.insert(values, starts, START)
        starts = starts + np.arange(len(starts))
    ends = starts + framed_lengths(field, ids.lengths)
    return [values[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def text_tokens(example: Any, index: int) -> list[str]:
    if (tokens := as_tokens(example)) is not None:
        return tokens
    kind = type(example).__name__
    if isinstance(example, list | tuple):
        stranger = next(token for token in example if not isinstance(token, str))
        kind += f" of {type(stranger).__name__}"
    raise ExampleError(
        f"expected text, found {kind}",
        index,
        hint="the model looks this series up in a vocabulary; check its reader and preprocessor",
    )
