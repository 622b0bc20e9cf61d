"""Scores that count shared n-grams or subsequences: GLEU and ROUGE."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal

import regex

from runner.arguments import PositiveInt
from runner.evaluators._corpus import RatioEvaluator
from runner.evaluators._examples import text_pairs, token_pairs

# These scripts put no spaces between words, so each of their letters counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = r"[\p{L}\p{Nd}]"
_WORD = regex.compile(
    rf"[{_LETTER}&&{_UNSPACED}]\p{{M}}*|(?:[{_LETTER}--{_UNSPACED}]\p{{M}}*)+", regex.VERSION1
)


class GLEUEvaluator(RatioEvaluator):
    """Google's GLEU, from 0 to 1: shared n-grams, over those of each example's longer side.

    Args:
        n: The longest n-grams.
        deduplicate: Collapse each run of equal tokens in the outputs.
        name: What the score is logged as. The default is like "GLEU-4" or "GLEU-4-dedup".
    """

    definition = 2

    def __init__(self, n: PositiveInt = 4, deduplicate: bool = False, name: str = "") -> None:
        super().__init__(name or f"GLEU-{n}{'-dedup' if deduplicate else ''}")
        self.n = n
        self.deduplicate = deduplicate

    def _fractions(
        self, hypotheses: Sequence[Any], references: Sequence[Any] | None
    ) -> list[tuple[float, int]]:
        return [self._fraction(*pair) for pair in token_pairs(hypotheses, references)]

    def _fraction(self, output: list[str], reference: list[str]) -> tuple[int, int]:
        tokens = without_repeats(output) if self.deduplicate else output
        shared = produced = wanted = 0
        for order in range(1, min(self.n, max(len(tokens), len(reference))) + 1):
            ours, theirs = _ngrams(tokens, order), _ngrams(reference, order)
            shared += (ours & theirs).total()
            produced += ours.total()
            wanted += theirs.total()
        return shared, max(produced, wanted)


class RougeEvaluator(RatioEvaluator):
    """The mean ROUGE F1 of the examples, from 0 to 1, without case, punctuation or stemming.

    Args:
        rouge_type: "1" for words, "2" for pairs of them, "l" for the longest common subsequence.
        name: What the score is logged as.
    """

    definition = 2

    def __init__(self, rouge_type: Literal["1", "2", "l", "L"], name: str = "ROUGE") -> None:
        super().__init__(name)
        self.rouge_type = rouge_type.lower()

    def _fractions(
        self, hypotheses: Sequence[Any], references: Sequence[Any] | None
    ) -> list[tuple[float, int]]:
        pairs = text_pairs(hypotheses, references)
        return [(self._f1(_words(output), _words(reference)), 1) for output, reference in pairs]

    def _f1(self, output: list[str], reference: list[str]) -> float:
        if self.rouge_type == "l":
            from rapidfuzz.distance import LCSseq

            return 2 * LCSseq.similarity(output, reference) / max(len(output) + len(reference), 1)
        order = int(self.rouge_type)
        ours, theirs = _ngrams(output, order), _ngrams(reference, order)
        return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)


def without_repeats(tokens: list[str]) -> list[str]:
    return [token for token, _ in groupby(tokens)]


def _words(text: str) -> list[str]:
    """The words as rouge-score finds them, except that it drops every letter outside a to z."""
    return _WORD.findall(unicodedata.normalize("NFC", text.lower()))


def _ngrams(tokens: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(tokens[start:] for start in range(order)), strict=False))
