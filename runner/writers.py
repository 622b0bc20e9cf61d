"""Writers: from a series of outputs to a file that appears whole or not at all."""

import codecs
import gzip
import io
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any, ClassVar, cast

import numpy as np

from runner.errors import RunnerError
from runner.readers import check_encoding
from runner.storage import atomic, is_stream

__all__ = [
    "AutoWriter",
    "T2TWriter",
    "UtfPlainTextWriter",
    "Writer",
    "auto_writer",
    "jsonl_writer",
    "numpy_array_writer",
    "numpy_dict_writer",
    "t2t_tokenized_text_writer",
    "text_writer",
    "tokenized_text_writer",
]


Writer = Callable[[str, Any], object]
# Adds examples to a file that is being written.
Append = Callable[[Iterable[Any]], None]

# Every character at which `str.splitlines` breaks. None may stay inside an output line.
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


class ExactText(str):
    """Text whose line breaks and spaces are part of it, such as a language model's answer."""


class LabelSet(list[str]):
    """The labels of an example that may have several. In a line, bars separate them."""


class Probabilities(dict[str, float]):
    """The probability of each class. In a line, they are a JSON object."""


def as_line(example: Any) -> str:
    """An example as exactly one line, without its ending.

    Tokens and the numbers of an array are joined by spaces, and line breaks become spaces. Only
    `ExactText` keeps its line breaks: it is then written as a JSON string. So is one that is in
    quotes itself, so that a line in quotes is always JSON.
    """
    if isinstance(example, ExactText) and (_LINE_BREAK.search(example) or _is_quoted(example)):
        return _as_json(example)
    if isinstance(example, Probabilities):
        return _as_json(example)
    return _LINE_BREAK.sub(
        " ", "|".join(example) if isinstance(example, LabelSet) else _joined(example)
    )


def spreadsheet_cell(text: str) -> str:
    """Put a quote before text that a spreadsheet would run as a formula."""
    is_formula = re.match(r"\s*[=+\-@]", text) and not re.fullmatch(r"-[\d.]+(e[+-]?\d+)?", text)
    return f"'{text}" if is_formula else text


def _is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] == '"'


def _as_json(value: Any) -> str:
    quoted = json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist())
    return _LINE_BREAK.sub(lambda match: f"\\u{ord(match[0]):04x}", quoted)


def text_writer(encoding: str = "utf-8") -> Writer:
    """Writes each example as the line that `as_line` makes of it.

    Args:
        encoding: The text encoding of the file that it writes.
    """
    return _LineWriter(as_line, encoding)


def tokenized_text_writer(encoding: str = "utf-8") -> Writer:
    """Writes each example's tokens on a line, with spaces between them.

    Args:
        encoding: The text encoding of the file that it writes.
    """
    return text_writer(encoding)


def t2t_tokenized_text_writer(encoding: str = "utf-8") -> Writer:
    """Undoes `t2t_tokenized_text_reader`: only two words or numbers get a space between them.

    Args:
        encoding: The text encoding of the file that it writes.
    """
    return _LineWriter(_t2t_line, encoding)


def jsonl_writer(field: str = "text") -> Writer:
    """Writes JSON Lines. Text stays exactly as it is, and tokens are joined by spaces.

    Args:
        field: The key under which each line's object has the example.
    """
    return _LineWriter(partial(_json_line, field), "utf-8")


def _json_line(field: str, example: Any) -> str:
    is_n_best = isinstance(example, list) and any(isinstance(x, ExactText) for x in example)
    return _as_json({field: example if is_n_best else as_text(example)})


def as_text(output: Any) -> Any:
    """Join a list of tokens into a string, and leave any other output as it is."""
    is_tokens = isinstance(output, list) and all(isinstance(token, str) for token in output)
    return " ".join(output) if is_tokens and not isinstance(output, LabelSet) else output


@dataclass(frozen=True)
class _LineWriter:
    """Writes one line for each example, as `render` makes it."""

    kind_description: ClassVar[str] = "a writer"

    render: Callable[[Any], str]
    encoding: str

    def __post_init__(self) -> None:
        check_encoding(self.encoding)

    def __call__(self, path: str, data: Iterable[Any]) -> None:
        with self.appending(path) as append:
            append(data)

    @contextmanager
    def appending(self, path: str) -> Iterator[Append]:
        encoder, numbers = codecs.getincrementalencoder(self.encoding)(), count(1)

        def append(data: Iterable[Any]) -> None:
            for example, number in zip(data, numbers, strict=False):
                try:
                    stream.write(encoder.encode(f"{self.render(example)}\n"))
                except UnicodeEncodeError as error:
                    raise RunnerError(
                        f"cannot write line {number} of {path}: "
                        f"{self.encoding} has no character {error.object[error.start]!r}",
                        hint="give the writer another `encoding`",
                    ) from None

        with opened(path) as stream:
            yield append


def _joined(example: Any) -> str:
    if hasattr(example, "ndim"):
        if not example.ndim:
            return str(example.item() if hasattr(example, "detach") else example)
        return " ".join(map(_joined, example))
    if isinstance(example, list | tuple):
        return " ".join(item if type(item) is str else _member(item) for item in example)
    return str(example)


def _member(item: Any) -> str:
    """An item of a list, such as a text in an n-best list, whose line breaks must survive too."""
    return as_line(item) if isinstance(item, ExactText) else _joined(item)


def _t2t_line(example: Any) -> str:
    if not isinstance(example, list | tuple):
        return as_line(example)
    pieces, after_word = [], False
    for token in map(str, example):
        is_word = token[:1].isalnum()
        pieces.append(f" {token}" if is_word and after_word else token)
        after_word = is_word
    return as_line("".join(pieces))


UtfPlainTextWriter = tokenized_text_writer()
T2TWriter = t2t_tokenized_text_writer()


def numpy_array_writer(path: str, data: Iterable[Any]) -> None:
    """Writes a `.npy` file with one row for each example. Smaller rows are padded with zeros.

    Args:
        path: The file to write.
        data: The examples: arrays with the same number of axes.
    """
    content = io.BytesIO()  # NumPy cannot write to a pipe itself.
    np.save(content, _stacked(data, path), allow_pickle=False)
    with opened(path, ".npy") as stream:
        stream.write(content.getbuffer())


def numpy_dict_writer(path: str, data: Iterable[Mapping[str, Any]]) -> None:
    """Writes a `.npz` file from one dict of arrays for each example, with an array for each key.

    Args:
        path: The file to write.
        data: The examples: dicts with the same keys.
    """
    examples = list(data)
    if not all(
        isinstance(each, Mapping) and each.keys() == examples[0].keys() for each in examples
    ):
        raise RunnerError(f"cannot write {path}: the examples are not dicts with the same keys")
    keys = examples[0] if examples else ()
    arrays: dict[str, Any] = {key: _stacked([each[key] for each in examples], path) for key in keys}
    content = io.BytesIO()
    np.savez(content, **arrays)
    with opened(path, ".npz") as stream:
        stream.write(content.getbuffer())


def _stacked(data: Iterable[Any], path: str) -> np.ndarray:
    if isinstance(data, np.ndarray) and not data.dtype.hasobject:
        return data
    rows = [np.asarray(example) for example in data]
    if not rows:
        return np.zeros(0)
    if any(row.dtype.hasobject or row.ndim != rows[0].ndim for row in rows):
        raise RunnerError(
            f"cannot write {path}: the examples are not arrays with the same number of axes"
        )
    shape = tuple(map(max, zip(*(row.shape for row in rows), strict=True)))
    stacked = np.zeros((len(rows), *shape), np.result_type(*{row.dtype for row in rows}))
    for number, row in enumerate(rows):
        corner: tuple[Any, ...] = (number, *map(slice, row.shape))
        stacked[corner] = row
    return stacked


def auto_writer(encoding: str = "utf-8") -> Writer:
    """Writes arrays as `.npy`, dicts of arrays as `.npz`, and anything else as lines of text.

    A language model's exact text is written as JSON Lines if the file's name ends in `.jsonl`.

    Args:
        encoding: The encoding of the file, if it is text.
    """
    return _AutoWriter(encoding)


@dataclass(frozen=True)
class _AutoWriter:
    """Chooses the format from the first example."""

    kind_description: ClassVar[str] = "a writer"

    encoding: str

    def __post_init__(self) -> None:
        check_encoding(self.encoding)

    def __call__(self, path: str, data: Iterable[Any]) -> None:
        if isinstance(data, np.ndarray):
            numpy_array_writer(path, data)
            return
        examples = list(data)
        self.choose(path, examples[0] if examples else None)(path, examples)

    def choose(self, path: str, first: Any) -> Writer:
        if _is_array(first):
            return numpy_array_writer
        if isinstance(first, Mapping) and any(map(_is_array, first.values())):
            return numpy_dict_writer
        if _has_exact_text(first) and os.fspath(path).lower().endswith((".jsonl", ".jsonl.gz")):
            return jsonl_writer()
        return text_writer(self.encoding)


@contextmanager
def appending(path: str, first: Any) -> Iterator[Append]:
    """Write as `AutoWriter` does, a few examples at a time. `first` chooses the format.

    The file appears when the block ends. Arrays wait until then, to be padded to one shape.
    """
    writer = _AutoWriter("utf-8").choose(path, first)
    if isinstance(writer, _LineWriter):
        with writer.appending(path) as append:
            yield append
        return
    examples: list[Any] = []
    yield examples.extend
    writer(path, examples)


def _has_exact_text(example: Any) -> bool:
    if isinstance(example, list | tuple):
        return any(map(_has_exact_text, example))
    return isinstance(example, ExactText)


def _is_array(example: Any) -> bool:
    return getattr(example, "ndim", 0) > 0


AutoWriter = auto_writer()


@contextmanager
def opened(path: str | os.PathLike[str], suffix: str = "") -> Iterator[IO[bytes]]:
    """A stream to `path`, compressed for `.gz`. A regular file gets `suffix` if it lacks it."""
    name = os.fspath(path)
    compressed = name.lower().endswith(".gz")
    try:
        with ExitStack() as stack:
            if is_stream(name):
                sys.stdout.flush()
                stream: IO[bytes] = stack.enter_context(Path(name).open("ab"))
            else:
                name += "" if compressed or name.endswith(suffix) else suffix
                stream = stack.enter_context(_replacing(Path(os.path.realpath(name))))
            if compressed:
                # With no name and no time in the header, equal data gives equal files.
                packer = gzip.GzipFile("", "wb", 6, stream, mtime=0)
                stream = cast(IO[bytes], stack.enter_context(packer))
            yield stream
    except BrokenPipeError:
        raise  # A program such as `head` has closed the pipe, which is not the user's mistake.
    except OSError as error:
        raise RunnerError(f"cannot write {name}: {error.strerror or error}") from None


@contextmanager
def _replacing(target: Path) -> Iterator[IO[bytes]]:
    if not target.parent.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
    with atomic(target) as scratch:
        with scratch.open("wb") as stream:
            yield stream
        if target.is_file():
            shutil.copymode(target, scratch)
