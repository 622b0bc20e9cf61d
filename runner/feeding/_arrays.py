"""Fields for series of numbers."""

from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.feeding._fields import ExampleError, Field
from runner.feeding._padding import padded
from runner.readers._arrays import number_type

_READER_HINT = "the model reads this series as numbers; check its reader and preprocessor"


@dataclass(frozen=True)
class Array(Field):
    """One array of a fixed shape for each example, collated to [batch, *shape].

    Numerals such as `["0.5"]` count as numbers. Axes of length 1 may be missing or spare.

    Args:
        shape: If None, that of the first example which this field encodes, in whichever dataset.
        dtype: A NumPy name, such as "int64" for class numbers.
    """

    shape: tuple[int, ...] | None = None
    dtype: str = "float32"
    # Examples arrive a chunk and a dataset at a time, and any two of them may share a batch.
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
        # Whole numbers are likely to index something.
        if encoded.dtype.kind == "f":
            return ()
        return float(encoded.max(initial=0)), -float(encoded.min(initial=0))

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
        hint = "the count of numbers is right; reshape or transpose them"
        raise ExampleError(message, index, hint=hint if array.size == prod(shape) else None)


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
