"""Readers of text that has one example on each line."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

from runner.readers._lines import check_encoding, read_lines

Reader = Callable[[list[str]], Iterable[Any]]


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

    @property
    def cache_key(self) -> str | None:
        """Names a built-in way to parse, which also accepts every line."""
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
