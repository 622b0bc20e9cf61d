"""A series of ids in the user's cache.

The file holds the ids of all examples, then the offset of each example and of the end, then a
trailer: the number of examples, the number of ids, and a CRC-32 of what precedes the trailer.
"""

import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np

from runner._storage import cached, digest
from runner.feeding._columns import Ragged

_FORMAT_VERSION = 1
_TRAILER = struct.Struct("<QQI")
_OFFSET = np.dtype("<i8")
_BLOCK_BYTES = 1 << 16


class IdFile:
    """The ids that `encode` gives, written on first use and again if the file is damaged."""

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
        """All the examples, `size` at a time. No memory map: its pages would count as ours."""
        with self._path().open("rb") as file:
            examples, ids, _ = _read_trailer(file)
            for start in range(0, examples, size):
                file.seek(ids * self._dtype.itemsize + start * _OFFSET.itemsize)
                offsets = np.fromfile(file, _OFFSET, min(size, examples - start) + 1)
                file.seek(int(offsets[0]) * self._dtype.itemsize)
                offsets -= offsets[0]
                yield Ragged(np.fromfile(file, self._dtype, offsets[-1]), offsets)

    def _path(self) -> Path:
        # Asked for on every pass, so that a run survives the cache being emptied.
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
