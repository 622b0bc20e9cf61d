"""Scores that count shared n-grams or subsequences: GLEU and ROUGE."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal

from runner.arguments import PositiveInt
from runner.evaluators._base import Evaluator
from runner.evaluators._examples import mean, token_pairs


class GLEUEvaluator(Evaluator):
    """The lesser of n-gram precision and recall, pooled over orders and examples, from 0 to 1.

    Args:
        n: The longest n-grams.
        deduplicate: Collapse each run of equal tokens in the outputs.
        name: What the score is logged as. The default is like "GLEU-4" or "GLEU-4-dedup".
    """

    def __init__(self, n: PositiveInt = 4, deduplicate: bool = False, name: str = "") -> None:
        super().__init__(name or f"GLEU-{n}{'-dedup' if deduplicate else ''}")
        self.n = n
        self.deduplicate = deduplicate

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        shared = produced = wanted = 0
        for output, reference in token_pairs(hypotheses, references):
            tokens = without_repeats(output) if self.deduplicate else output
            for order in range(1, min(self.n, max(len(tokens), len(reference))) + 1):
                ours, theirs = _ngrams(tokens, order), _ngrams(reference, order)
                shared += (ours & theirs).total()
                produced += ours.total()
                wanted += theirs.total()
        return shared / max(produced, wanted, 1)


class RougeEvaluator(Evaluator):
    """The mean ROUGE F1 of the examples, from 0 to 1: cased, and without stemming.

    Args:
        rouge_type: "1" for tokens, "2" for pairs of them, "l" for the longest common subsequence.
        name: What the score is logged as.
    """

    def __init__(self, rouge_type: Literal["1", "2", "l", "L"], name: str = "ROUGE") -> None:
        super().__init__(name)
        self.rouge_type = rouge_type.lower()

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        return mean(self._f1(*pair) for pair in token_pairs(hypotheses, references))

    def _f1(self, output: list[str], reference: list[str]) -> float:
        if self.rouge_type == "l":
            from rapidfuzz.distance import LCSseq

            return 2 * LCSseq.similarity(output, reference) / max(len(output) + len(reference), 1)
        order = int(self.rouge_type)
        ours, theirs = _ngrams(output, order), _ngrams(reference, order)
        return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)


def without_repeats(tokens: list[str]) -> list[str]:
    return [token for token, _ in groupby(tokens)]


def _ngrams(tokens: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(tokens[start:] for start in range(order)), strict=False))
