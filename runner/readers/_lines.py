"""The one place where the bytes of a data file become lines, and the readers of plain text."""

import codecs
import gzip
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any, ClassVar, TypeVar

from runner.errors import DataError, SettingError

MAX_LINE_LENGTH = 1_000_000
_BLOCK_BYTES = 1 << 16

_Stream = IO[bytes] | gzip.GzipFile
_RESAVE = "save the file as UTF-8, or give its reader the right `encoding`"

T = TypeVar("T")

Reader = Callable[[list[str]], Iterable[Any]]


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
    return chain.from_iterable(split_lines(_decode(binary_stream, name, encoding), name))


def read_text(path: str | os.PathLike[str], encoding: str = "utf-8") -> str:
    """A whole text file, for formats such as JSON, whose lines may be of any length.

    Args:
        path: The file, which is decompressed if its name ends in `.gz`.
        encoding: The text encoding of the file.
    """
    return "".join(text_blocks(os.fspath(path), encoding))


def text_blocks(path: str, encoding: str) -> Iterator[str]:
    """The text of a file, a piece at a time."""
    with _opened(path) as stream:
        yield from _decode(stream, path, encoding)


def line_blocks(path: str, encoding: str) -> Iterator[list[str]]:
    """The lines of a file, many at a time."""
    return split_lines(text_blocks(path, encoding), path)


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
            # UTF-16 with no byte order mark often decodes as UTF-8, with a NUL by each letter.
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


def split_lines(pieces: Iterator[str], name: str) -> Iterator[list[str]]:
    """Split pieces of decoded text into lists of whole lines."""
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


class RecordReader:
    """The base of readers whose examples are not simply lines, such as a table's rows.

    A record is the raw form of one example. `parse`, `check` and `from_line` raise a `ValueError`
    for a bad one, and the caller adds the file and line.
    """

    kind_description: ClassVar[str] = "a reader"

    def __call__(self, paths: list[str]) -> Iterator[Any]:
        for path in paths:
            for number, record in self.records(path):
                yield at_line(self.parse, record, path, number)

    def records(self, path: str) -> Iterator[tuple[int, Any]]:
        """The number of each record's first line, and the record."""
        raise NotImplementedError

    def parse(self, record: Any) -> Any:
        """The example that a record stands for."""
        return record

    def check(self, record: Any) -> None:
        """Raise for a bad record. This runs whenever a dataset is loaded, so it must be cheap."""
        self.parse(record)

    def from_line(self, line: str) -> Any:
        """The example for a line of plain text, which is what a pipe or `predict` gives."""
        return self.parse(line)

    def unsplit(self) -> "RecordReader":
        """The reader of the same examples as exact strings, if this one splits or trims text."""
        return self


def at_line(parse: Callable[[Any], T], record: Any, path: str, number: int) -> T:
    """Call `parse(record)`, and add the file and line to its error."""
    try:
        return parse(record)
    except ValueError as error:
        problem = error.problems[0] if isinstance(error, SettingError) else None
        message = f"cannot read line {number} of {path}: {problem.message if problem else error}"
        raise DataError(message, path, number, hint=problem.hint if problem else None) from error


def filled_lines(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    """The number and the text of each line that is not blank."""
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


@dataclass(frozen=True)
class LineReader:
    """A reader that makes one example of each line, so that messages can name an example's line.

    Args:
        parse: A function from a line, without its ending, to an example.
        encoding: The text encoding of the files.
    """

    kind_description: ClassVar[str] = "a reader"

    parse: Callable[[str], Any]
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        check_encoding(self.encoding)

    def __call__(self, paths: list[str]) -> Iterator[Any]:
        return map(self.parse, self.lines(paths))

    def lines(self, paths: list[str]) -> Iterator[str]:
        """The lines of all the files, not yet parsed."""
        return chain.from_iterable(read_lines(path, self.encoding) for path in paths)

    def unsplit(self) -> "LineReader":
        """The reader of whole lines, if this is a built-in one that splits them."""
        splits = type(self) is LineReader and self.parse in (str.split, _t2t_tokens)
        return string_reader(self.encoding) if splits else self

    @property
    def cache_key(self) -> str | None:
        """A key if `parse` is one of the built-in functions, and None otherwise."""
        names = [name for name, parse in _BUILT_IN.items() if parse is self.parse]
        return f"{names[0]} {self.encoding}" if names else None


def string_reader(encoding: str = "utf-8") -> LineReader:
    """Each line as one string.

    Args:
        encoding: The text encoding of the files.
    """
    return LineReader(str, encoding)


def tokenized_text_reader(encoding: str = "utf-8") -> LineReader:
    """Each line as a list of the tokens between its whitespace.

    Args:
        encoding: The text encoding of the files.
    """
    return LineReader(str.split, encoding)


def t2t_tokenized_text_reader(encoding: str = "utf-8") -> LineReader:
    """Each line split as Tensor2Tensor does: where letters and digits meet other characters.

    Args:
        encoding: The text encoding of the files.
    """
    return LineReader(_t2t_tokens, encoding)


def _t2t_tokens(line: str) -> list[str]:
    return [run for run in re.findall(r"[^\W_]+|[\W_]+", line.strip()) if run != " "]


_BUILT_IN = {"string": str, "tokens": str.split, "t2t": _t2t_tokens}

UtfPlainTextReader = tokenized_text_reader()
T2TReader = t2t_tokenized_text_reader()
