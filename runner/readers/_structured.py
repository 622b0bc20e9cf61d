"""Readers of CoNLL files with one token on each line, and of BPE merge tables."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, groupby
from typing import Literal, NamedTuple, get_args

from runner.arguments import PositiveInt
from runner.errors import DataError, SettingError, did_you_mean
from runner.readers._lines import (
    Reader,
    RecordReader,
    check_encoding,
    excerpt,
    read_lines,
)

_Column = Literal["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
CONLLU_COLUMNS: tuple[str, ...] = get_args(_Column)
_RANGE_OR_EMPTY_NODE = re.compile(r"\d+[-.]\d+")
# A lone # may be a token, so a comment must also have a key, as in "# sent_id = 1".
_COMMENT = re.compile(r"# \w[\w.]* ?[=:]|# (id|newdoc|newpar)\b")

# The number of a sentence's first line, and the cells of each of its tokens.
Sentence = tuple[int, list[list[str]]]


def conll_reader(column: PositiveInt = 1, encoding: str = "utf-8") -> Reader:
    """One column of each sentence, in a file with a token on each line and blank lines between.

    Args:
        column: The column's number, from 1. Tabs separate columns, or else spaces do.
        encoding: The text encoding of the files.
    """
    check_encoding(encoding)
    if column < 1:
        raise SettingError("columns are numbered from 1", "column")
    return _ConllReader(column, encoding)


@dataclass(frozen=True)
class _ConllReader(RecordReader):
    """Reads one column of each sentence's rows."""

    column: int
    encoding: str

    cache_key = property(repr)

    def records(self, path: str) -> Iterator[tuple[int, list[str]]]:
        for number, rows in conll_sentences(path, self.encoding, self.column):
            yield number, [cells[self.column - 1] for cells in rows]

    def from_line(self, line: str) -> list[str]:
        return line.split()


def conll_sentences(path: str, encoding: str, needed: int = 1) -> Iterator[Sentence]:
    """Every row must have as many cells as the first, and something in column `needed`."""
    width = None
    for rows in conll_groups(read_lines(path, encoding)):
        width = width or max(len(rows[0][1]), needed)
        for number, cells in rows:
            # A token that is missing would move its tag into another column.
            if len(cells) != width or not cells[needed - 1]:
                raise DataError(
                    f"line {number} of {path} has {sum(map(bool, cells))} column(s), "
                    f"where {width} are expected",
                    path,
                    number,
                    hint="each line has a token and its tags; a blank line ends a sentence",
                )
        yield rows[0][0], [cells for _, cells in rows]


def conll_groups(lines: Iterable[str]) -> Iterator[list[tuple[int, list[str]]]]:
    """The numbered rows between blank lines, without the comments that lead them."""
    for has_tokens, group in groupby(enumerate(lines, 1), lambda each: _is_token_row(each[1])):
        kept = dropwhile(lambda each: _COMMENT.match(each[1]), group)
        if has_tokens and (rows := [(number, _cells(line)) for number, line in kept]):
            yield rows


def _is_token_row(line: str) -> bool:
    return bool(line.strip()) and not line.startswith("-DOCSTART-")


def _cells(line: str) -> list[str]:
    cells = line.rstrip().split("\t") if "\t" in line.rstrip() else line.split()
    return [cell.strip() for cell in cells]


def conllu_reader(column: _Column = "form", encoding: str = "utf-8") -> Reader:
    """One column of each sentence of a CoNLL-U file, without multiword ranges and empty nodes.

    Args:
        column: The column that gives a token for each word.
        encoding: The text encoding of the files.
    """
    check_encoding(encoding)
    if column not in CONLLU_COLUMNS:
        hint = (
            did_you_mean(str(column), CONLLU_COLUMNS)
            or f"the columns are {', '.join(CONLLU_COLUMNS)}"
        )
        raise SettingError(f"CoNLL-U has no column {column!r}", "column", hint=hint)
    return _ConlluReader(CONLLU_COLUMNS.index(column), encoding)


@dataclass(frozen=True)
class _ConlluReader(RecordReader):
    """Reads one column of each sentence's words."""

    place: int
    encoding: str

    cache_key = property(repr)

    def records(self, path: str) -> Iterator[tuple[int, list[str]]]:
        for number, words in conllu_sentences(path, self.encoding):
            yield number, [cells[self.place] for cells in words]

    def from_line(self, line: str) -> list[str]:
        if line.count("\t") == len(CONLLU_COLUMNS) - 1 and line[0].isdigit():
            message = "it is CoNLL-U, where a sentence of plain text is expected"
            raise SettingError(message, hint="name a CoNLL-U file with --input SERIES=PATH")
        return line.split()


def conllu_sentences(path: str, encoding: str) -> Iterator[Sentence]:
    """The words of each sentence, whose numbering is checked."""
    start = 0
    words: list[list[str]] = []
    for number, text in enumerate(read_lines(path, encoding), 1):
        if not (line := text.strip()):
            if words:
                yield start, words
            words = []
        elif not line.startswith("#"):
            cells = line.split("\t")
            if len(cells) != len(CONLLU_COLUMNS):
                raise DataError(
                    f"line {number} of {path} has {len(cells)} column(s): {excerpt(line)}",
                    path,
                    number,
                    hint="CoNLL-U has 10 columns, separated by tabs, with _ for an empty one",
                )
            if cells[0] == str(len(words) + 1):
                start = start if words else number
                words.append([cell.strip() or "_" for cell in cells])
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


# The symbol that ends a word in a merge table.
WORD_END = "</w>"


class Merges(NamedTuple):
    """A BPE merge table of subword-nmt: the pairs of symbols to merge, in order."""

    pairs: list[tuple[str, str]]
    # Since format 0.2, WORD_END starts as a part of the last character, not as its own symbol.
    end_is_attached: bool


def read_merges(path: str, encoding: str) -> Merges:
    pairs: list[tuple[str, str]] = []
    version = "0.1"
    for number, line in enumerate(read_lines(path, encoding), 1):
        symbols = re.findall(r"[^ \t]+", line)
        if len(symbols) == 2 and symbols[0] == "#version:" and not pairs:
            version = symbols[1]
        elif len(symbols) == 2:
            pairs.append((symbols[0], symbols[1]))
        elif symbols:
            raise DataError(
                f"line {number} of {path} is not a pair of symbols: {excerpt(line)}",
                path,
                number,
                hint="a merge table has two symbols on each line, with a space between them",
            )
    if not pairs:
        raise SettingError(f"{path} has no merges")
    return Merges(pairs, version != "0.1")
