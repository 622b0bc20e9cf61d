"""The F-score of character n-grams, computed by sacrebleu."""

from collections.abc import Sequence
from typing import Any

from runner.arguments import Count, PositiveFloat, PositiveInt
from runner.errors import SettingError
from runner.evaluators._corpus import Corpus, CorpusEvaluator
from runner.evaluators._examples import text_pairs


class ChrFEvaluator(CorpusEvaluator):
    """sacrebleu's corpus chrF, from 0 to 1. Spaces do not count.

    Args:
        n: The longest n-grams.
        beta: How many times more recall weighs than precision.
        ignored_symbols: Characters to remove first.
        name: What the score is logged as. The default is "ChrF-" and `beta`.
    """

    definition = 2
    _divisor = 100

    def __init__(
        self,
        n: PositiveInt = 6,
        beta: PositiveFloat = 1.0,
        ignored_symbols: list[str] | None = None,
        name: str = "",
    ) -> None:
        super().__init__(name or f"ChrF-{beta:g}")
        for symbol in ignored_symbols or []:
            if len(symbol) != 1:
                raise SettingError(
                    f"an ignored symbol must be one character, and {symbol!r} is not",
                    "ignored_symbols",
                )
        self.n = n
        self.beta = beta
        self._removal = dict.fromkeys(map(ord, ignored_symbols or []))

    def _corpus(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> Corpus:
        from sacrebleu.metrics import CHRF

        beta: Any = self.beta  # sacrebleu declares an int, and only squares it.
        pairs = [
            (output.translate(self._removal), reference.translate(self._removal))
            for output, reference in text_pairs(hypotheses, references)
        ]
        return Corpus.of_pairs(CHRF(char_order=self.n, beta=beta), pairs)


class CorpusChrFEvaluator(CorpusEvaluator):
    """Corpus chrF as sacrebleu reports it, from 0 to 100. Spaces do not count.

    Args:
        beta: How many times more recall weighs than precision.
        word_order: The longest word n-grams to count as well. 2 gives chrF++.
        name: What the score is logged as.
    """

    def __init__(self, beta: PositiveInt = 2, word_order: Count = 0, name: str = "chrF") -> None:
        super().__init__(name)
        self.beta = beta
        self.word_order = word_order

    def _corpus(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> Corpus:
        from sacrebleu.metrics import CHRF

        metric = CHRF(beta=self.beta, word_order=self.word_order)
        return Corpus.of_pairs(metric, text_pairs(hypotheses, references))
