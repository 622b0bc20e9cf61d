"""How much editing the outputs need."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

from runner.evaluators._base import Evaluator
from runner.evaluators._examples import Symbols, mean, text_pairs, token_pairs


class WEREvaluator(Evaluator):
    """All insertions, deletions and substitutions of tokens, divided by all reference tokens."""

    higher_is_better = False

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        from rapidfuzz.distance import Levenshtein

        pairs = token_pairs(hypotheses, references)
        edits = sum(Levenshtein.distance(output, reference) for output, reference in pairs)
        return edits / max(sum(len(reference) for _, reference in pairs), 1)


class TEREvaluator(Evaluator):
    """The mean translation edit rate of the examples, as a fraction. It is cased."""

    higher_is_better = False

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        from sacrebleu.metrics import TER

        metric, symbols = TER(), Symbols()
        return mean(
            metric.sentence_score(symbols.spell(output), [symbols.spell(reference)]).score / 100
            for output, reference in token_pairs(hypotheses, references)
        )


class EditDistanceEvaluator(Evaluator):
    """The mean of 1 minus `difflib`'s similarity ratio of the two strings."""

    higher_is_better = False

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        return mean(
            1 - SequenceMatcher(None, output, reference).ratio()
            for output, reference in text_pairs(hypotheses, references)
        )
