"""Finds where a value ends, and splits it into tokens. It reports nothing: the parser does."""

import re
from typing import NamedTuple

from runner.config._source import Source
from runner.errors import Location

CLOSERS = {"[": "]", "(": ")", "{": "}"}

_SPACE = re.compile(r"\s*")
_COMMENT_OR_END = re.compile(r"\s*$|\s+[;#]")
_UNTIL_COMMENT = re.compile(r"[^;#]*")
_FIELD = re.compile(r"\{\w+\}")
# A word runs to the next separator, blanks included, so that a hint can quote all of it.
_WORD = re.compile(r"(?:\{\w+\}|[^,\[\](){};#])++")
_WORD_IN_DICT = re.compile(r"(?:\{\w+\}|[^,\[\](){};#:])++")
_AFTER_ITEM = re.compile(r"""\s*(?:$|[,:\])};#"'])""")
_ITEM_WITH_INNER_QUOTES = re.compile(r'"[^,]*?"(?=\s*[,\])])')
_KEY_LINE = re.compile(r"\s*[\w.-]++(?:\[[\w.-]*\])?\s*([=:])")
_HEADER_LINE = re.compile(
    r"\s*\[\s*(?!(?i:true|false|none|inf|nan)\s*\])[^\W\d][\w :-]*+\]\s*(?:$|[;#])"
)


class Token(NamedTuple):
    """`kind` is "string", "unclosed" (a string), "word", or the punctuation itself."""

    kind: str
    text: str
    location: Location


def tokenize(source: Source, row: int, offset: int) -> tuple[list[Token], int]:
    """The tokens of the value that starts at this place, and the first row after it."""
    tokenizer = _Tokenizer(source)
    line = source.lines[row]
    start = _skip_space(line, offset)
    first = line[start : start + 1]
    if first == '"' and _has_inner_quotes(line, start):
        tokenizer.add("string", row, start, len(line))
    elif first in ('"', "'") or (first in CLOSERS and not _FIELD.match(line, start)):
        tokenizer.scan(row, start)
    elif first not in ("", ";", "#"):
        tokenizer.add("word", row, start, _end(_UNTIL_COMMENT, line, start))
    row += 1
    while row < len(source.lines) and tokenizer.continues_on(source.lines[row]):
        tokenizer.scan(row, 0)
        row += 1
    return tokenizer.tokens, row


class _Tokenizer:
    def __init__(self, source: Source) -> None:
        self.tokens: list[Token] = []
        self._source = source
        self._awaited: list[str] = []
        self._inner_quotes_possible = True

    def add(self, kind: str, row: int, start: int, end: int) -> None:
        text = self._source.lines[row][start:end].rstrip()
        self.tokens.append(Token(kind, text, self._source.locate(row, start, start + len(text))))

    def continues_on(self, line: str) -> bool:
        """A bracket that was left open must not swallow the keys and sections after it."""
        if not self._awaited or _HEADER_LINE.match(line):
            return False
        key = _KEY_LINE.match(line)
        return key is None or (key[1] == ":" and self._in_dict)

    def scan(self, row: int, offset: int) -> None:
        line = self._source.lines[row]
        while (start := _skip_space(line, offset)) < len(line) and line[start] not in ";#":
            kind, offset = self._next(line, start)
            self.add(kind, row, start, offset)

    @property
    def _in_dict(self) -> bool:
        return self._awaited[-1:] == ["}"]

    def _next(self, line: str, start: int) -> tuple[str, int]:
        first = line[start]
        if first in "\"'":
            return self._string(line, start)
        if first in CLOSERS and not _FIELD.match(line, start):
            self._awaited.append(CLOSERS[first])
        elif first in "])}":
            del self._awaited[-1:]
        elif first not in ",:":
            return "word", _end(_WORD_IN_DICT if self._in_dict else _WORD, line, start)
        return first, start + 1

    def _string(self, line: str, start: int) -> tuple[str, int]:
        end = line.find(line[start], start + 1) + 1
        if not end:
            return "unclosed", len(line)
        if self._awaited and self._inner_quotes_possible and not _AFTER_ITEM.match(line, end):
            if item := _ITEM_WITH_INNER_QUOTES.match(line, start):
                return "string", item.end()
            # The value is wrong anyway, and searching again would take quadratic time.
            self._inner_quotes_possible = False
        return "string", end


def _has_inner_quotes(line: str, start: int) -> bool:
    """Whether the value is a string only in Neural Monkey's reading, from quote to last quote."""
    end = line.find('"', start + 1) + 1
    return end > 0 and not _COMMENT_OR_END.match(line, end) and line.rstrip().endswith('"')


def _skip_space(line: str, offset: int) -> int:
    return _end(_SPACE, line, offset)


def _end(pattern: re.Pattern[str], line: str, start: int) -> int:
    match = pattern.match(line, start)
    assert match is not None
    return match.end()
