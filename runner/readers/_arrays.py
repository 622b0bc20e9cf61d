"""Readers of numbers, and of list files that name one file on each line."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.arguments import PositiveInt
from runner.errors import SettingError
from runner.readers._lines import Reader, RecordReader, excerpt, filled_lines, read_lines


@dataclass(frozen=True)
class ListedFiles(RecordReader):
    """The base of readers of list files, in which each line is the path of one example's file.

    It has no `cache_key`, since a list can stay the same while the files that it names change.
    """

    prefix: str

    def records(self, path: str) -> Iterator[tuple[int, str]]:
        return filled_lines(read_lines(path))

    def path_of(self, record: str) -> Path:
        return Path(self.prefix, record.strip())

    def check(self, record: str) -> None:
        path = self.path_of(record)
        if not os.path.isfile(path):  # noqa: PTH113 - unlike Path's, it takes an overlong name.
            raise SettingError(
                f"there is no file {str(path)[:300]!r}",
                hint=f"each line is a path, which is joined to the reader's prefix {self.prefix!r}",
            )

    def parse(self, record: str) -> Any:
        self.check(record)
        path = self.path_of(record)
        try:
            return self.load(path)
        except SettingError:
            raise
        except Exception as error:  # Decoders raise all kinds of errors for a damaged file.
            reason = str(error).encode("unicode_escape").decode()
            raise SettingError(f"{str(path)!r} is unreadable: {reason}") from error

    def load(self, path: Path) -> Any:
        raise NotImplementedError


def number_type(dtype: type | str) -> np.dtype:
    """The NumPy type that a `dtype` argument names."""
    try:
        if (found := np.dtype(dtype)).kind in "iuf":
            return found
    except (TypeError, ValueError, SyntaxError):
        pass
    hint = 'write "float32", "int64" or the like'
    raise SettingError(f"{dtype!r} is not a NumPy type of numbers", "dtype", hint=hint)


def get_string_vector_reader(
    dtype: type | str = np.float32, columns: PositiveInt | None = None
) -> Reader:
    """An array of the numbers on each line that is not blank.

    Args:
        dtype: The NumPy type of the numbers.
        columns: How many numbers each line must have.
    """
    return _VectorReader(number_type(dtype), columns)


def single_tensor(files: list[str]) -> Iterator[Any]:
    """The rows of `.npy` files, one file after another.

    Args:
        files: The paths. The rows of all must have one shape.
    """
    shape = None
    for path in files:
        try:
            array = np.asarray(np.lib.format.open_memmap(path, mode="c"))
        except (OSError, ValueError, EOFError) as error:
            hint = "write an array of numbers with numpy.save; from_file_list reads .npz files"
            raise SettingError(f"cannot read {path} as a .npy file: {error}", hint=hint) from None
        if not array.ndim:
            raise SettingError(f"{path} holds one value, not a row for each example")
        if shape not in (None, array.shape[1:]):
            message = f"the rows of {path} have shape {array.shape[1:]}, and earlier ones {shape}"
            raise SettingError(message)
        shape = array.shape[1:]
        yield from array


single_tensor.cache_key = "npy"  # type: ignore[attr-defined]


def from_file_list(
    prefix: str, shape: list[PositiveInt], suffix: str = "", default_tensor_name: str = "arr_0"
) -> Reader:
    """An array from the `.npz` or `.npy` file that each line names.

    Args:
        prefix: The folder that the paths start from.
        shape: The shape that each array must have.
        suffix: Appended to each path.
        default_tensor_name: Which array of a `.npz` file to take.
    """
    return _ArrayFiles(prefix, tuple(shape), suffix, default_tensor_name)


@dataclass(frozen=True)
class _VectorReader(RecordReader):
    """Reads each line as an array of numbers."""

    dtype: np.dtype
    columns: int | None

    cache_key = property(repr)

    def records(self, path: str) -> Iterator[tuple[int, str]]:
        return filled_lines(read_lines(path))

    def parse(self, record: str) -> np.ndarray:
        numbers = record.split()
        if self.columns not in (None, len(numbers)):
            raise SettingError(f"it has {len(numbers)} numbers, and `columns` is {self.columns}")
        try:
            with np.errstate(over="raise"):
                return np.array(numbers, self.dtype)
        except (ValueError, ArithmeticError):
            raise SettingError(
                f"{excerpt(record)} is not a row of {self.dtype} numbers",
                hint="separate the numbers by spaces, and write decimals with a point",
            ) from None


@dataclass(frozen=True)
class _ArrayFiles(ListedFiles):
    """Reads the array in each listed `.npy` or `.npz` file."""

    shape: tuple[int, ...]
    suffix: str
    tensor_name: str

    def path_of(self, record: str) -> Path:
        return Path(self.prefix, record.strip() + self.suffix)

    def load(self, path: Path) -> np.ndarray:
        with path.open("rb") as file:
            array = np.load(file)
            if not isinstance(array, np.ndarray):
                if self.tensor_name not in array:
                    raise SettingError(
                        f"{str(path)!r} has no array {self.tensor_name!r}",
                        hint=f"set default_tensor_name to one of {array.files[:12]}",
                    )
                array = array[self.tensor_name]
        if array.shape != self.shape:
            raise SettingError(
                f"{str(path)!r} has shape {list(array.shape)}, "
                f"and the reader's `shape` is {list(self.shape)}"
            )
        return array


FloatVectorReader = get_string_vector_reader(np.float32)
IntVectorReader = get_string_vector_reader(np.int32)
