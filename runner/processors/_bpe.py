"""Byte-pair encoding with a merge table from subword-nmt."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Annotated

from runner._storage import digest
from runner.arguments import InputFile, NonEmpty
from runner.processors._helpers import tokens_of
from runner.readers._merges import WORD_END, read_merges

_REMEMBERED_WORDS = 1 << 17


class BPEPreprocessor:
    """Splits each token into subwords. The earliest merge that applies is made first.

    Args:
        merge_file: One pair of symbols on each line, with or without a `#version:` line.
        separator: Appended to each piece that does not end its word.
        encoding: The text encoding of `merge_file`.
    """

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
