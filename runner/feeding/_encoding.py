"""Encodes a series into columns, and keeps the ids of text in the user's cache."""

import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import numpy as np

from runner.dataset import Dataset
from runner.errors import Setting, SettingError
from runner.feeding._fields import (
    Arrays,
    Cell,
    Cells,
    Column,
    ExampleError,
    Field,
    Ragged,
    id_type,
    plain_text,
    text_ids,
)
from runner.storage import cached, digest

_FORMAT_VERSION = 1
_TRAILER = struct.Struct("<QQI")
_OFFSET = np.dtype("<i8")
_BLOCK_BYTES = 1 << 16

# Encode this many examples at a time. As Python strings they take far more memory than as ids.
_CHUNK = 2048


def column_reader(dataset: Dataset, source: Field) -> Callable[[int], Iterator[Column]]:
    """A function that goes through the series, giving the asked number of examples at a time."""
    text = plain_text(source)
    if text is None:
        return partial(_encode, dataset, source, partial(_arrays, source))
    encode = partial(_encode, dataset, text, partial(text_ids, text.vocabulary))
    fingerprint = dataset.fingerprint(text.series)
    if fingerprint is None:
        return encode
    key = (fingerprint, text.vocabulary.fingerprint)
    return _IdFile(key, id_type(text.vocabulary), partial(encode, _CHUNK)).read


def column_of(
    dataset: Dataset, source: Field, fetched: Mapping[str, list[Any]], indices: list[int]
) -> Column:
    """Encode examples that the caller has fetched. Messages number them by `indices`."""
    text, examples = plain_text(source), fetched[source.series]
    if source.paired_series is not None:
        examples = list(zip(examples, fetched[source.paired_series], strict=True))
    try:
        return _arrays(source, examples) if text is None else text_ids(text.vocabulary, examples)
    except ExampleError as error:
        raise _with_location(error, dataset, source.series, indices[error.index]) from None


def _arrays(field: Field, examples: list[Any]) -> Arrays | Cells:
    if isinstance(field, Cell):
        return Cells(field.values(examples))
    arrays = field.encode(examples)
    measures = (list(map(each, arrays)) for each in (field.length, field.batched_length))
    return Arrays(arrays, *(None if None in x else np.array(x, np.int32) for x in measures))


def _encode(
    dataset: Dataset, field: Field, encode: Callable[[list[Any]], Column], size: int
) -> Iterator[Any]:
    series = field.series
    read = dataset.exact_series if field.reads_exact_text else dataset.get_series
    examples: Iterator[Any] = read(series)
    if field.paired_series is not None:
        examples = zip(examples, read(field.paired_series), strict=True)
    done = 0
    while True:
        chunks: list[Any] = []
        window = islice(examples, size)
        while chunk := list(islice(window, _CHUNK)):
            try:
                chunks.append(encode(chunk))
            except ExampleError as error:
                raise _with_location(error, dataset, series, done + error.index) from None
            done += len(chunk)
        if not chunks:
            return
        yield chunks[0].join(chunks)


def _with_location(error: ExampleError, dataset: Dataset, series: str, index: int) -> SettingError:
    problem = error.problems[0]
    return SettingError(
        f"example {index + 1} of series '{series}' in dataset '{dataset.name}': {problem.message}",
        Setting(owner=dataset),
        hint=problem.hint,
        location=dataset.locate(series, index),
    )


class _IdFile:
    """A cache file of the ids that `encode` gives. It is written again if it is damaged.

    It holds the ids of all examples, then the offset of each example and of the end, then a
    trailer: the number of examples, the number of ids, and a CRC-32 of what precedes the trailer.
    """

    def __init__(
        self, key: tuple[str, ...], dtype: np.dtype, encode: Callable[[], Iterable[Ragged]]
    ) -> None:
        self._key = digest(*key, dtype.str, _FORMAT_VERSION)
        self._dtype = dtype
        self._encode = encode
        path = self._path()
        if not self._is_intact(path):
            path.unlink(missing_ok=True)
            self._path()

    def read(self, size: int) -> Iterator[Ragged]:
        """All the examples, `size` at a time."""
        # Plain reads, because the pages of a memory map would count towards our memory use.
        with self._path().open("rb") as file:
            examples, ids, _ = _read_trailer(file)
            for start in range(0, examples, size):
                file.seek(ids * self._dtype.itemsize + start * _OFFSET.itemsize)
                offsets = np.fromfile(file, _OFFSET, min(size, examples - start) + 1)
                file.seek(int(offsets[0]) * self._dtype.itemsize)
                offsets -= offsets[0]
                yield Ragged(np.fromfile(file, self._dtype, offsets[-1]), offsets)

    def _path(self) -> Path:
        # Look the file up on every pass, so that a run survives the cache being emptied.
        return cached("ids", self._key, self._write)

    def _write(self, path: Path) -> None:
        examples = ids = checksum = 0
        with path.open("wb") as file, TemporaryFile(dir=path.parent) as offsets:
            offsets.write(bytes(_OFFSET.itemsize))
            for chunk in self._encode():
                values = chunk.values.tobytes()
                file.write(values)
                checksum = zlib.crc32(values, checksum)
                offsets.write((chunk.offsets[1:] + ids).astype(_OFFSET).tobytes())
                examples += len(chunk.lengths)
                ids += len(chunk.values)
            offsets.seek(0)
            for block in iter(partial(offsets.read, _BLOCK_BYTES), b""):
                file.write(block)
                checksum = zlib.crc32(block, checksum)
            file.write(_TRAILER.pack(examples, ids, checksum))

    def _is_intact(self, path: Path) -> bool:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size - _TRAILER.size
            if size < 0:
                return False
            examples, ids, expected = _read_trailer(file)
            if size != ids * self._dtype.itemsize + (examples + 1) * _OFFSET.itemsize:
                return False
            file.seek(0)
            checksum = 0
            for start in range(0, size, _BLOCK_BYTES):
                checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, size - start)), checksum)
            return checksum == expected


def _read_trailer(file: BinaryIO) -> tuple[int, int, int]:
    file.seek(-_TRAILER.size, os.SEEK_END)
    return _TRAILER.unpack(file.read(_TRAILER.size))
