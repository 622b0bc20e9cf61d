"""The one place where the bytes of a data file become lines."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

from runner.errors import DataError, SettingError

MAX_LINE_LENGTH = 1_000_000
_BLOCK_BYTES = 1 << 16

_Stream = IO[bytes] | gzip.GzipFile
_RESAVE = "save the file as UTF-8, or give its reader the right `encoding`"


def read_lines(path: str | os.PathLike[str], encoding: str = "utf-8") -> Iterator[str]:
    """The lines of a text file, which is decompressed if its name ends in `.gz`.

    Lines end at `\\n` only. A byte order mark, and a `\\r` at the end of a line, are dropped.

    Args:
        path: The file.
        encoding: The text encoding of the file.
    """
    return chain.from_iterable(line_blocks(os.fspath(path), encoding))


def lines_of(binary_stream: IO[bytes], name: str, encoding: str = "utf-8") -> Iterator[str]:
    """The lines of an open stream, as `read_lines` gives them, each as soon as it has arrived.

    Args:
        binary_stream: Gives the bytes.
        name: What messages call the stream, such as "<stdin>".
        encoding: The text encoding of the stream.
    """
    return chain.from_iterable(_split(_decode(binary_stream, name, encoding), name))


def read_text(path: str | os.PathLike[str], encoding: str = "utf-8") -> str:
    """A whole text file, for formats such as JSON, whose lines may be of any length.

    Args:
        path: The file, which is decompressed if its name ends in `.gz`.
        encoding: The text encoding of the file.
    """
    name = os.fspath(path)
    with _opened(name) as stream:
        return "".join(_decode(stream, name, encoding))


def line_blocks(path: str, encoding: str) -> Iterator[list[str]]:
    """The lines of a file, many at a time."""
    with _opened(path) as stream:
        yield from _split(_decode(stream, path, encoding), path)


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise SettingError(
            f"unknown text encoding {encoding!r}",
            "encoding",
            hint='use a name that Python knows, such as "utf-8", "latin-1" or "cp1252"',
        ) from None


def excerpt(text: str) -> str:
    """A piece of a user's file for a message: short, quoted, with control characters escaped."""
    return repr(text if len(text) <= 60 else f"{text[:60]}...")


@contextmanager
def _opened(path: str) -> Iterator[_Stream]:
    try:
        with gzip.open(path) if path.lower().endswith(".gz") else Path(path).open("rb") as stream:
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SettingError(
            f"{path} is not an intact gzip file: {error}",
            hint="copy or download it again; if it is plain text, take .gz off its name",
        ) from None
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror or error}") from None


def _decode(stream: _Stream, name: str, encoding: str) -> Iterator[str]:
    check_encoding(encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    read = getattr(stream, "read1", stream.read)  # `read` would wait for a whole block of a pipe.
    line, started = 1, False
    while True:
        block = read(_BLOCK_BYTES)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            raise _undecodable(error, name, line, encoding, b"" if started else block) from None
        if text and not started:
            text, started = text.removeprefix("\ufeff"), True
            # Without its mark, UTF-16 is often valid UTF-8, with a NUL beside each letter.
            if "\0" in text.partition("\n")[0]:
                message = f"{name} has NUL bytes in line 1: it looks like UTF-16 or binary data"
                raise DataError(message, name, 1, hint=_RESAVE)
        yield text
        line += text.count("\n")
        if not block:
            return


def _undecodable(
    error: UnicodeError, name: str, line: int, encoding: str, start: bytes
) -> DataError:
    message = f"{name} is not valid {encoding.upper()}"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return DataError(f"{message}: it starts as UTF-16 does", name, 1, hint=_RESAVE)
    if start.startswith(b"\x1f\x8b"):
        hint = "decompress it; a file whose name ends in .gz is decompressed once"
        return DataError(f"{message}: it is compressed with gzip", name, 1, hint=hint)
    if isinstance(error, UnicodeDecodeError):
        line += error.object[: error.start].decode(encoding, "replace").count("\n")
        message += f": line {line} has the byte 0x{error.object[error.start]:02X}"
    return DataError(message, name, line, hint=_RESAVE)


def _split(pieces: Iterator[str], name: str) -> Iterator[list[str]]:
    done, rest = 0, ""
    for piece in pieces:
        text = rest + piece
        lines = (text.replace("\r\n", "\n") if "\r" in text else text).split("\n")
        # A block is shorter than the limit, so only a line that began earlier can pass it.
        if len(lines[0]) > MAX_LINE_LENGTH:
            raise DataError(
                f"line {done + 1} of {name} is longer than the limit of "
                f"{MAX_LINE_LENGTH:,} characters",
                name,
                done + 1,
                hint="put one example on each line; lines end at \\n or \\r\\n",
            )
        rest = lines.pop()
        done += len(lines)
        yield lines
    if not done and "\r" in rest.rstrip("\r"):
        message = f"the lines of {name} end in a carriage return (\\r) alone"
        raise DataError(message, name, 1, hint="save it with \\n or \\r\\n line endings")
    if rest:
        yield [rest.removesuffix("\r")]
