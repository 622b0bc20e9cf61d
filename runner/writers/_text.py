"""Writers of text that has one example on each line."""

import codecs
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from runner.errors import RunnerError
from runner.readers._lines import check_encoding
from runner.writers._files import Writer, opened

# All that `str.splitlines` breaks at, so that no later tool counts the lines differently.
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def as_line(example: Any) -> str:
    """An example as exactly one line, without its ending.

    Tokens and the numbers of an array are joined by spaces, and line breaks become spaces.
    """
    return _LINE_BREAK.sub(" ", _joined(example))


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


@dataclass(frozen=True)
class _LineWriter:
    kind_description: ClassVar[str] = "a writer"

    render: Callable[[Any], str]
    encoding: str

    def __post_init__(self) -> None:
        check_encoding(self.encoding)

    def __call__(self, path: str, data: Iterable[Any]) -> None:
        encoder = codecs.getincrementalencoder(self.encoding)()
        with opened(path) as stream:
            for number, example in enumerate(data, 1):
                try:
                    stream.write(encoder.encode(f"{self.render(example)}\n"))
                except UnicodeEncodeError as error:
                    raise RunnerError(
                        f"cannot write line {number} of {path}: "
                        f"{self.encoding} has no character {error.object[error.start]!r}",
                        hint="give the writer another `encoding`",
                    ) from None


def _joined(example: Any) -> str:
    if hasattr(example, "ndim"):
        if not example.ndim:
            return str(example.item() if hasattr(example, "detach") else example)
        return " ".join(map(_joined, example))
    if isinstance(example, list | tuple):
        return " ".join(item if isinstance(item, str) else _joined(item) for item in example)
    return str(example)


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
