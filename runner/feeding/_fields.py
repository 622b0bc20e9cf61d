"""Fields: how a part declares a series that it reads, and how that series becomes a tensor."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from math import prod
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from runner.dataset import TextWindow
from runner.errors import SettingError
from runner.readers import number_type
from runner.vocabulary import Vocabulary, as_tokens

# `row_sums` converts this many rows to 64 bits at a time, which bounds its memory.
_BLOCK_ROWS = 4096

Collated = Tensor | tuple[Tensor, ...]

_READER_HINT = "the model reads this series as numbers; check its reader and preprocessor"


class ExampleError(SettingError):
    """Raised by `Field.encode` to blame `examples[index]`. A corpus adds the file and line."""

    def __init__(self, message: str, index: int, *, hint: str | None = None) -> None:
        super().__init__(message, hint=hint)
        self.index = index


@dataclass(frozen=True)
class Field:
    """A series, and how its examples become tensors. Equal fields share one tensor.

    A subclass is a frozen dataclass with `encode` and `collate`, and `length` if it is a sequence.
    """

    series: str

    @property
    def is_input(self) -> bool:
        """Whether it is an input of the model even where only a loss reads it."""
        return False

    @property
    def reads_exact_text(self) -> bool:
        """Whether `encode` gets text as it was read, even from a reader that splits it."""
        return False

    @property
    def paired_series(self) -> str | None:
        """With a second series, `encode` gets a pair for each example."""
        return None

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        """One array for each example. Raises `ExampleError` for an example of the wrong kind."""
        raise NotImplementedError

    def collate(self, encoded: list[np.ndarray]) -> Collated:
        """Join encoded examples along a new first axis."""
        raise NotImplementedError

    def length(self, encoded: np.ndarray) -> int | None:
        """How many positions the example takes, or None for data that is not a sequence."""
        return None

    def batched_length(self, encoded: np.ndarray) -> int | None:
        """What the example counts for in `batch_tokens`, if that is not its `length`."""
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
    """Text as int64 ids of shape [batch, time], padded to at least one position.

    The end token is appended, then the example is cut to `max_length`, then the start token is
    prepended. Set `closed` for labels: the check then warns of even a single unknown one.
    """

    vocabulary: Vocabulary
    max_length: int | None = None
    add_start: bool = False
    add_end: bool = False
    closed: bool = False

    @property
    def reads_exact_text(self) -> bool:
        return self.vocabulary.is_exact

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        return frame(self, text_ids(self.vocabulary, examples))

    def collate(self, encoded: list[np.ndarray]) -> Tensor:
        return padded(encoded, self.vocabulary.special.pad)[0]

    def length(self, encoded: np.ndarray) -> int:
        return len(encoded)


@dataclass(frozen=True)
class Prompts(Tokens):
    """Text that a decoder continues. It never equals a field that an encoder reads."""

    add_start: bool = True


@dataclass(frozen=True)
class Array(Field):
    """One array of a fixed shape for each example, collated to [batch, *shape].

    Numerals such as `["0.5"]` count as numbers. Axes of length 1 are added or removed to fit.

    Args:
        shape: If None, that of the first example which this field encodes, in whichever dataset.
        dtype: A NumPy name, such as "int64" for class numbers.
    """

    shape: tuple[int, ...] | None = None
    dtype: str = "float32"
    # Remembered between calls of `encode`, since examples of different calls may share a batch.
    _first_shape: list[tuple[int, ...]] = field(
        default_factory=list, init=False, compare=False, repr=False
    )

    def __post_init__(self) -> None:
        if self.dtype != "bool":
            number_type(self.dtype)

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        return [
            self._shaped(_numbers(example, np.dtype(self.dtype), index), index)
            for index, example in enumerate(examples)
        ]

    def collate(self, encoded: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(encoded))

    def extremes(self, encoded: np.ndarray) -> tuple[float, ...]:
        # Whole numbers are often indices, so the check tries the greatest and the least.
        if encoded.dtype.kind == "f":
            return ()
        return float(encoded.max(initial=0)), -float(encoded.min(initial=0))

    def forget_shape(self) -> None:
        """Without a `shape`, let the next example decide it again."""
        self._first_shape.clear()

    def _shaped(self, array: np.ndarray, index: int) -> np.ndarray:
        if self.shape is None and not self._first_shape:
            self._first_shape.append(array.shape)
        shape = self._first_shape[0] if self.shape is None else self.shape
        if array.shape == shape:
            return array
        if _long_axes(array.shape) == _long_axes(shape):
            return array.reshape(shape)
        why = ", as in the first example read" if self.shape is None else ""
        message = f"expected shape {list(shape)}{why}, found {list(array.shape)}"
        hint = None
        if array.size == prod(shape):
            hint = "the count of numbers is right; reshape or transpose them"
        elif self.shape is None:
            hint = "if their lengths vary, pad them, as a collate_fn of dataset.from_torch can"
        raise ExampleError(message, index, hint=hint)


@dataclass(frozen=True)
class AsGiven(Array):
    """An `Array` for a user's own module, in which whole numbers and flags keep their type.

    Bytes become floats, being pixels. A batch that the user's own code collated is left as it is.
    """

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        return [
            self._shaped(self._typed(each, index), index) for index, each in enumerate(examples)
        ]

    def adopt(self, collated: Any) -> Any:
        # torch's own collation makes float64 of Python's floats, which no default layer takes.
        is_double = isinstance(collated, Tensor) and collated.dtype == torch.float64
        return collated.float() if is_double else collated

    def _typed(self, example: Any, index: int) -> np.ndarray:
        array = _as_array(example, index, whole=True)
        if array.dtype.kind == "b":
            return array
        is_whole = array.dtype.kind in "iu" and array.dtype != np.uint8
        return _numbers(array, np.dtype(np.int64 if is_whole else np.float32), index)

    def collate(self, encoded: list[np.ndarray]) -> Tensor:
        return self.adopt(super().collate(encoded))


@dataclass(frozen=True)
class Cell(Field):
    """One number for each example, collated to [batch]. A subclass defines `values`.

    A whole column is kept as one array, which is far smaller and quicker than one for each example.
    """

    def values(self, examples: list[Any]) -> np.ndarray:
        raise NotImplementedError

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        return list(self.values(examples))

    def collate(self, encoded: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.asarray(encoded))


@dataclass(frozen=True)
class Frames(Field):
    """A [time, size] array for each example, cut to `max_length` frames.

    Collated to float32 values [batch, time, size], padded with zeros to at least one position,
    and a mask [batch, time] that is true at real frames.
    """

    size: int
    max_length: int | None = None

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        return [self._frames(example, index) for index, example in enumerate(examples)]

    def collate(self, encoded: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        return padded([each[: self.max_length] for each in encoded], 0, np.float32, (self.size,))

    def length(self, encoded: np.ndarray) -> int:
        return len(encoded[: self.max_length])

    def is_cut(self, encoded: np.ndarray) -> bool:
        return self.length(encoded) < len(encoded)

    def _frames(self, example: Any, index: int) -> np.ndarray:
        array = _numbers(example, np.dtype(np.float32), index)
        if array.ndim == 1 and (self.size == 1 or not len(array)):
            array = array.reshape(len(array), self.size)
        if array.ndim != 2 or array.shape[1] != self.size:
            message = f"expected shape [time, {self.size}], found {list(array.shape)}"
            raise ExampleError(message, index)
        return array


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _numbers(example: Any, dtype: np.dtype, index: int) -> np.ndarray:
    given = _as_array(example, index, whole=dtype.kind in "iu")
    if given.dtype.kind == "f" and not (finite := np.isfinite(given)).all():
        raise ExampleError(f"expected finite numbers, found {given[~finite][0]}", index)
    if given.dtype == dtype:
        return given
    with np.errstate(over="ignore", invalid="ignore"):
        array = given.astype(dtype)
    kept = np.isfinite(array) if dtype.kind == "f" else array == given
    if not kept.all():
        raise ExampleError(f"expected numbers that fit {dtype}, found {given[~kept][0]}", index)
    return array


def _as_array(example: Any, index: int, whole: bool) -> np.ndarray:
    try:
        array = np.asarray(example.split() if isinstance(example, str) else example)
    except ValueError:
        raise ExampleError("expected an array, found rows of different lengths", index) from None
    if array.dtype.kind == "U":
        if whole:
            # A float would lose the last digits of a long number.
            with suppress(ValueError, OverflowError):
                return array.astype(np.int64)
        numbers = [_number(token, index) for token in array.ravel().tolist()]
        return np.array(numbers).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        message = f"expected numbers, found {type(example).__name__}"
        raise ExampleError(message + (f" of {array.dtype}" if array.ndim else ""), index)
    return array


def _number(token: str, index: int) -> float:
    try:
        return float(token)
    except ValueError:
        message = f"expected a number, found {token[:40]!r}"
        raise ExampleError(message, index, hint=_READER_HINT) from None


def padded(
    rows: Sequence[np.ndarray],
    filler: int,
    dtype: DTypeLike = np.int64,
    shape: tuple[int, ...] = (),
) -> tuple[Tensor, Tensor]:
    """Values [rows, time, *shape] with at least one position, and a mask of the real ones."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
    values = np.full((*mask.shape, *shape), filler, dtype)
    if rows:
        values[mask] = np.concatenate(rows)
    return torch.from_numpy(values), torch.from_numpy(mask)


class Column(Protocol):
    """The encoded examples of one series: `Ragged` for text, `Cells`, or else `Arrays`."""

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
    """Rows of numbers in one flat array: row i is `values[offsets[i]:offsets[i + 1]]`.

    `unfinished` marks the rows that are windows of a longer text, and so get no end token.
    """

    values: np.ndarray
    offsets: np.ndarray
    unfinished: np.ndarray | None = None

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]], dtype: np.dtype) -> Self:
        offsets = _offsets(np.fromiter(map(len, rows), np.int64, len(rows)))
        return cls(np.fromiter(chain.from_iterable(rows), dtype, offsets[-1]), offsets)

    @classmethod
    def join(cls, columns: Sequence[Self]) -> Self:
        lengths = np.concatenate([column.lengths for column in columns])
        values, unfinished = np.concatenate([column.values for column in columns]), None
        if any(column.unfinished is not None for column in columns):
            marks = [column.are_unfinished(np.arange(len(column.lengths))) for column in columns]
            unfinished = np.concatenate(marks)
        return cls(values, _offsets(lengths), unfinished)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets).astype(np.int32)

    def take(self, rows: np.ndarray) -> Self:
        lengths = self.lengths[rows]
        offsets = _offsets(lengths)
        places = np.repeat(self.offsets[rows] - offsets[:-1], lengths)
        places += np.arange(len(places))
        unfinished = None if self.unfinished is None else self.unfinished[rows]
        return type(self)(self.values[places], offsets, unfinished)

    def are_unfinished(self, rows: np.ndarray) -> np.ndarray:
        return np.zeros(len(rows), bool) if self.unfinished is None else self.unfinished[rows]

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
    batched_lengths: np.ndarray | None = None

    @classmethod
    def join(cls, columns: Sequence[Self]) -> Self:
        arrays = [array for column in columns for array in column.arrays]
        lengths = [column.lengths for column in columns if column.lengths is not None]
        batched = [each.batched_lengths for each in columns if each.batched_lengths is not None]
        return cls(arrays, *(np.concatenate(x) if x else None for x in (lengths, batched)))

    def take(self, rows: np.ndarray) -> Self:
        lengths = (None if x is None else x[rows] for x in (self.lengths, self.batched_lengths))
        return type(self)([self.arrays[row] for row in rows.tolist()], *lengths)


@dataclass(frozen=True, eq=False)
class Cells:
    """The values of a `Cell` field."""

    values: np.ndarray
    lengths = None

    @classmethod
    def join(cls, columns: Sequence[Self]) -> Self:
        return cls(np.concatenate([column.values for column in columns]))

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.values[rows])


def _offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def plain_text(field: Field) -> Tokens | None:
    """The field that reads the same text uncut and without start and end tokens.

    Such ids can be shared and cached. None if `field` is no text, or overrides `encode`.
    """
    if isinstance(field, Tokens) and type(field).encode is Tokens.encode:
        return Tokens(field.series, field.vocabulary)
    return None


def id_type(vocabulary: Vocabulary) -> np.dtype:
    """The narrowest type for the ids. Its greatest value stands for a literal `<unk>`."""
    return np.dtype("<u2" if len(vocabulary) < 2**16 else "<u4")


def text_ids(vocabulary: Vocabulary, examples: Sequence[Any]) -> Ragged:
    sentences = [
        [each] if vocabulary.is_exact and isinstance(each, str) else text_tokens(each, index)
        for index, each in enumerate(examples)
    ]
    rows = vocabulary.encode_batch(sentences)
    ids = Ragged.from_lists(rows, id_type(vocabulary))
    if any(unfinished := [isinstance(each, TextWindow) for each in examples]):
        ids = Ragged(ids.values, ids.offsets, np.array(unfinished))
    # Where the data itself says `<unk>`, store a separate mark. The statistics then count only
    # the words that the vocabulary lacks. `frame` turns the mark back into the unknown id.
    unknown = vocabulary.special.unknown
    literal = np.iinfo(ids.values.dtype).max
    for index in np.unique(ids.rows_of(np.flatnonzero(ids.values == unknown))).tolist():
        tokens = sentences[index]
        if "<unk>" in tokens and len(tokens) == len(rows[index]):
            row = ids.values[ids.offsets[index] : ids.offsets[index + 1]]
            row[(row == unknown) & np.array([token == "<unk>" for token in tokens])] = literal
    return ids


def uncut_lengths(field: Tokens, ids: Ragged, rows: np.ndarray) -> np.ndarray:
    """The positions that these rows would take with their start and end tokens, if none was cut."""
    ends = ~ids.are_unfinished(rows) & field.add_end
    return ids.lengths[rows] + ends + int(field.add_start)


def framed_lengths(field: Tokens, ids: Ragged, rows: np.ndarray) -> np.ndarray:
    """The positions that these rows take once `frame` has been applied."""
    whole = uncut_lengths(field, ids, rows)
    if field.max_length is None:
        return whole
    return np.minimum(whole, field.max_length + int(field.add_start))


def frame(field: Tokens, ids: Ragged) -> list[np.ndarray]:
    """Cut the examples, and add their start and end tokens."""
    special = field.vocabulary.special
    values = ids.values.astype(np.int64)
    values[values == np.iinfo(ids.values.dtype).max] = special.unknown
    starts, ends = ids.offsets[:-1], ids.offsets[1:]
    if field.add_end:
        values = np.insert(values, ends, special.end)
        starts = starts + np.arange(len(starts))
    if field.add_start:
        values = np.insert(values, starts, special.start)
        starts = starts + np.arange(len(starts))
    ends = starts + framed_lengths(field, ids, np.arange(len(starts)))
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
