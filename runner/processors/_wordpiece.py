"""The subwords of Tensor2Tensor."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from runner._storage import digest
from runner.processors._helpers import tokens_of

_ESCAPES = {"\\": "\\\\", "_": "\\u"}
_ESCAPED = re.compile(r"\\(?:(\\)|u|(\d{1,7});)")
_SPECIAL_TOKENS = 4


class Vocabulary(Protocol):
    """What is needed of `runner.vocabulary.Vocabulary`, which lies in a higher layer."""

    def encode(self, tokens: Sequence[str]) -> list[int]: ...

    def decode(self, ids: Iterable[int]) -> list[str]: ...

    def __len__(self) -> int: ...


class WordpiecePreprocessor:
    """Ends each token with `_`, and splits it into the longest pieces that the vocabulary has.

    A character that no piece has is written as `\\CODE;`, an underscore as `\\u`, and a backslash
    twice.

    Args:
        vocabulary: Has the pieces.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces = vocabulary.decode(range(_SPECIAL_TOKENS, len(vocabulary)))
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
