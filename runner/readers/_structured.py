"""Readers of JSON Lines, and of CoNLL files with one token on each line."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, get_args

from runner.arguments import PositiveInt
from runner.errors import DataError, SettingError, did_you_mean
from runner.readers._lines import (
    Reader,
    RecordReader,
    check_encoding,
    excerpt,
    filled_lines,
    read_lines,
)

_FORMAT = 'JSON Lines has one whole object on each line, as in {"text": "a b"}, and no outer list'

_Column = Literal["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_COLUMNS: tuple[str, ...] = get_args(_Column)
_RANGE_OR_EMPTY_NODE = re.compile(r"\d+[-.]\d+")


def jsonl_reader(field: str, tokenize: bool = True, encoding: str = "utf-8") -> Reader:
    """One field of a file that has a JSON object on each line. Blank lines are skipped.

    Args:
        field: The key to take from each object.
        tokenize: Whether a string is split at whitespace. Other values are kept as they are.
        encoding: The text encoding of the files.
    """
    check_encoding(encoding)
    return _FieldReader(field, tokenize, encoding)


@dataclass(frozen=True)
class _FieldReader(RecordReader):
    field: str
    tokenize: bool
    encoding: str

    cache_key = property(repr)

    def records(self, path: str) -> Iterator[tuple[int, str]]:
        return filled_lines(read_lines(path, self.encoding))

    def parse(self, record: str) -> Any:
        try:
            fields = json.loads(record)
        except json.JSONDecodeError as error:
            message = f"it is not valid JSON at column {error.colno}: {error.msg}"
            raise SettingError(message, hint=_FORMAT) from None
        except RecursionError:
            raise SettingError("it is nested too deeply") from None
        if not isinstance(fields, dict):
            raise SettingError("it is not a JSON object", hint=_FORMAT)
        if self.field not in fields:
            hint = did_you_mean(self.field, filter(str.isprintable, fields))
            known = ", ".join(map(excerpt, list(fields)[:12])) or "none"
            raise SettingError(f"it has no field {self.field!r}", hint=hint or f"it has {known}")
        if (value := fields[self.field]) is None:
            raise SettingError(f"its field {self.field!r} is null")
        if "\\ud" in record.lower():
            # Half of an escaped surrogate pair is valid JSON, but no tokenizer or writer takes it.
            json.dumps(value, ensure_ascii=False).encode()
        return self._split(value)

    def from_line(self, line: str) -> Any:
        with suppress(ValueError):
            return self.parse(line)
        return self._split(line)

    def _split(self, value: Any) -> Any:
        return value.split() if self.tokenize and isinstance(value, str) else value


def conllu_reader(column: _Column = "form", encoding: str = "utf-8") -> Reader:
    """One column of each sentence of a CoNLL-U file, without multiword ranges and empty nodes.

    Args:
        column: The column that gives a token for each word.
        encoding: The text encoding of the files.
    """
    check_encoding(encoding)
    if column not in _COLUMNS:
        hint = did_you_mean(str(column), _COLUMNS) or f"the columns are {', '.join(_COLUMNS)}"
        raise SettingError(f"CoNLL-U has no column {column!r}", "column", hint=hint)
    return _SentenceReader(_COLUMNS.index(column), encoding)


def conll_reader(column: PositiveInt = 1, encoding: str = "utf-8") -> Reader:
    """One column of each sentence, in a file with a token on each line and blank lines between.

    Args:
        column: The column's number, from 1. Tabs separate columns, or else spaces do.
        encoding: The text encoding of the files.
    """
    check_encoding(encoding)
    if column < 1:
        raise SettingError("columns are numbered from 1", "column")
    return _TokenRowsReader(column, encoding)


@dataclass(frozen=True)
class _TokenRowsReader(RecordReader):
    column: int
    encoding: str

    cache_key = property(repr)

    def records(self, path: str) -> Iterator[tuple[int, list[str]]]:
        lines = enumerate(read_lines(path, self.encoding), 1)
        width = None
        for has_tokens, group in groupby(lines, lambda each: _is_token_row(each[1])):
            if not has_tokens:
                continue
            rows = [(number, _cells(line)) for number, line in group]
            width = width or max(len(rows[0][1]), self.column)
            for number, cells in rows:
                # A token that is missing would move its tag into another column.
                if len(cells) != width or not cells[self.column - 1]:
                    raise DataError(
                        f"line {number} of {path} has {sum(map(bool, cells))} column(s), "
                        f"where {width} are expected",
                        path,
                        number,
                        hint="each line has a token and its tags; a blank line ends a sentence",
                    )
            yield rows[0][0], [cells[self.column - 1] for _, cells in rows]

    def from_line(self, line: str) -> list[str]:
        return line.split()


def _is_token_row(line: str) -> bool:
    return bool(line.strip()) and not line.startswith("-DOCSTART-")


def _cells(line: str) -> list[str]:
    cells = line.rstrip().split("\t") if "\t" in line.rstrip() else line.split()
    return [cell.strip() for cell in cells]


@dataclass(frozen=True)
class _SentenceReader(RecordReader):
    place: int
    encoding: str

    cache_key = property(repr)

    def records(self, path: str) -> Iterator[tuple[int, list[str]]]:
        start = 0
        words: list[str] = []
        for number, text in enumerate(read_lines(path, self.encoding), 1):
            if not (line := text.strip()):
                if words:
                    yield start, words
                words = []
            elif not line.startswith("#"):
                cells = line.split("\t")
                if len(cells) != len(_COLUMNS):
                    raise DataError(
                        f"line {number} of {path} has {len(cells)} column(s): {excerpt(line)}",
                        path,
                        number,
                        hint="CoNLL-U has 10 columns, separated by tabs, with _ for an empty one",
                    )
                if cells[0] == str(len(words) + 1):
                    start = start if words else number
                    words.append(cells[self.place].strip() or "_")
                elif not _RANGE_OR_EMPTY_NODE.fullmatch(cells[0]):
                    raise DataError(
                        f"line {number} of {path} has the id {excerpt(cells[0])}, "
                        f"where {len(words) + 1} is due",
                        path,
                        number,
                        hint="words are numbered from 1, and a blank line ends each sentence",
                    )
        if words:
            yield start, words

    def from_line(self, line: str) -> list[str]:
        if line.count("\t") == len(_COLUMNS) - 1 and line[0].isdigit():
            message = "it is CoNLL-U, where a sentence of plain text is expected"
            raise SettingError(message, hint="name a CoNLL-U file with --input SERIES=PATH")
        return line.split()
