"""How much editing the outputs need."""

from collections.abc import Sequence
from typing import Any

from runner.evaluators._corpus import Corpus, CorpusEvaluator, RatioEvaluator
from runner.evaluators._examples import Symbols, text_pairs, token_pairs


class WEREvaluator(RatioEvaluator):
    """All insertions, deletions and substitutions of tokens, divided by all reference tokens."""

    higher_is_better = False

    def _fractions(
        self, hypotheses: Sequence[Any], references: Sequence[Any] | None
    ) -> list[tuple[float, int]]:
        from rapidfuzz.distance import Levenshtein

        return [
            (Levenshtein.distance(output, reference), len(reference))
            for output, reference in token_pairs(hypotheses, references)
        ]


class TEREvaluator(CorpusEvaluator):
    """sacrebleu's corpus TER as a fraction: all edits and shifts, over all reference tokens.

    Args:
        case_sensitive: Count a difference in case as an edit, as BLEU and chrF do.
    """

    higher_is_better = False
    definition = 2
    _divisor = 100

    def __init__(self, name: str = "", case_sensitive: bool = True) -> None:
        super().__init__(name)
        self.case_sensitive = case_sensitive

    def _corpus(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> Corpus:
        from sacrebleu.metrics import TER

        symbols = Symbols()

        def spell(tokens: list[str]) -> str:
            return symbols.spell(tokens if self.case_sensitive else map(str.lower, tokens))

        pairs = token_pairs(hypotheses, references)
        return Corpus.of_pairs(TER(), [(spell(output), spell(target)) for output, target in pairs])


class EditDistanceEvaluator(RatioEvaluator):
    """The mean Levenshtein distance in characters, each divided by the longer string's length."""

    higher_is_better = False
    definition = 2

    def _fractions(
        self, hypotheses: Sequence[Any], references: Sequence[Any] | None
    ) -> list[tuple[float, int]]:
        from rapidfuzz.distance import Levenshtein

        pairs = text_pairs(hypotheses, references)
        return [(Levenshtein.normalized_distance(*pair), 1) for pair in pairs]
