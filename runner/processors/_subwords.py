"""Subwords as other toolkits make them: subword-nmt's BPE and Tensor2Tensor's wordpieces."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Annotated

from runner.arguments import InputFile, NonEmpty
from runner.processors._text import tokens_of
from runner.readers import WORD_END, read_merges
from runner.storage import digest
from runner.vocabulary import SPECIAL_TOKENS, Vocabulary

_REMEMBERED_WORDS = 1 << 17

_ESCAPES = {"\\": "\\\\", "_": "\\u"}
_ESCAPED = re.compile(r"\\(?:(\\)|u|(\d{1,7});)")


class BPEPreprocessor:
    """Splits each token into subwords. The earliest merge that applies is made first.

    Args:
        merge_file: One pair of symbols on each line, with or without a `#version:` line.
        separator: Appended to each piece that does not end its word.
        encoding: The text encoding of `merge_file`.
    """

    cache_key: str | None = None

    def __init__(
        self,
        merge_file: InputFile,
        separator: Annotated[str, NonEmpty()] = "@@",
        encoding: str = "utf-8",
    ) -> None:
        pairs, self._end_is_attached = read_merges(merge_file, encoding)
        self._ranks = {pair: rank for rank, pair in enumerate(dict.fromkeys(pairs))}
        self._known: dict[str, list[str]] = {}
        self.separator = separator
        self.cache_key = digest("bpe", pairs, self._end_is_attached, separator)

    def __call__(self, sentence: Sequence[str]) -> list[str]:
        return [
            piece
            for word in tokens_of(sentence)
            for piece in self._known.get(word) or self._segment(word)
        ]

    def _segment(self, word: str) -> list[str]:
        if not word:
            return [word]
        symbols = [*word[:-1], word[-1] + WORD_END] if self._end_is_attached else [*word, WORD_END]
        while applicable := self._ranks.keys() & pairwise(symbols):
            symbols = _merged(symbols, min(applicable, key=self._ranks.__getitem__))
        last = symbols.pop().removesuffix(WORD_END) or symbols.pop()
        if len(self._known) >= _REMEMBERED_WORDS:
            self._known.clear()
        self._known[word] = pieces = [*(symbol + self.separator for symbol in symbols), last]
        return pieces


class BPEPostprocessor:
    """Joins each piece that ends in `separator` to the next.

    Args:
        separator: What marks a piece that does not end its word.
    """

    def __init__(self, separator: Annotated[str, NonEmpty()] = "@@") -> None:
        self.separator = separator

    def __call__(self, sentences: Iterable[Sequence[str]]) -> list[list[str]]:
        joint = f"{self.separator} "
        return [" ".join(tokens_of(each)).replace(joint, "").split() for each in sentences]


def _merged(symbols: list[str], pair: tuple[str, str]) -> list[str]:
    first, second = pair
    merged: list[str] = []
    for symbol in symbols:
        if symbol == second and merged and merged[-1] == first:
            merged[-1] = first + second
        else:
            merged.append(symbol)
    return merged


class WordpiecePreprocessor:
    """Ends each token with `_`, and splits it into the longest pieces that the vocabulary has.

    A character that no piece has is written as `\\CODE;`, an underscore as `\\u`, and a backslash
    twice.

    Args:
        vocabulary: Has the pieces.
    """

    cache_key: str | None = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces = vocabulary.decode(range(len(SPECIAL_TOKENS), len(vocabulary)))
        self._pieces = frozenset(pieces)
        self._alphabet = frozenset("".join(pieces))
        self._longest = max(map(len, pieces), default=1)
        self.cache_key = digest("wordpiece", pieces)

    def __call__(self, sentence: Sequence[str]) -> list[str]:
        words = ("".join(map(self._escaped, token)) + "_" for token in tokens_of(sentence))
        return [piece for word in words for piece in self._split(word)]

    def _escaped(self, character: str) -> str:
        plain = character if character in self._alphabet else f"\\{ord(character)};"
        return _ESCAPES.get(character, plain)

    def _split(self, word: str) -> Iterator[str]:
        start = 0
        while start < len(word):
            ends = range(min(start + self._longest, len(word)), start, -1)
            # With no match, one character is passed on, which the model reads as <unk>.
            end = next((end for end in ends if word[start:end] in self._pieces), start + 1)
            yield word[start:end]
            start = end


def postprocess_wordpieces(sentences: Iterable[Sequence[str]]) -> list[list[str]]:
    """Joins the pieces that `WordpiecePreprocessor` makes into tokens again."""
    return [
        [_ESCAPED.sub(_unescaped, word) for word in "".join(tokens_of(pieces)).split("_") if word]
        for pieces in sentences
    ]


def _unescaped(escape: re.Match[str]) -> str:
    if escape[2] is None:
        return escape[1] or "_"
    code = int(escape[2])
    # A model can write any number, and a surrogate could not be saved.
    return chr(code) if code <= sys.maxunicode and not 0xD800 <= code <= 0xDFFF else "\ufffd"
