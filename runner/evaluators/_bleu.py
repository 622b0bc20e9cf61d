"""BLEU, computed by sacrebleu."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, zip_longest
from typing import TYPE_CHECKING, Any, Literal

from runner.arguments import NonNegativeFloat, PositiveInt
from runner.errors import SettingError
from runner.evaluators._corpus import Corpus, CorpusEvaluator
from runner.evaluators._examples import Symbols, text_pairs, token_pairs
from runner.evaluators._ngrams import without_repeats

if TYPE_CHECKING:
    from sacrebleu.metrics import BLEU


class BLEUEvaluator(CorpusEvaluator):
    """Corpus BLEU of the tokens as they are: cased, exponentially smoothed, from 0 to 100.

    Args:
        n: The longest n-grams. Orders that no output is long enough for are left out.
        deduplicate: Collapse each run of equal tokens in the outputs.
        name: What the score is logged as. The default is like "BLEU-4" or "BLEU-4-dedup".
        multiple_references_separator: A token that divides a reference into several.
    """

    def __init__(
        self,
        n: PositiveInt = 4,
        deduplicate: bool = False,
        name: str = "",
        multiple_references_separator: str | None = None,
    ) -> None:
        super().__init__(name or f"BLEU-{n}{'-dedup' if deduplicate else ''}")
        self.n = n
        self.deduplicate = deduplicate
        self.multiple_references_separator = multiple_references_separator

    def _corpus(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> Corpus:
        from sacrebleu.metrics import BLEU

        symbols = Symbols()
        outputs, alternatives = [], []
        for output, reference in token_pairs(hypotheses, references):
            outputs.append(symbols.spell(without_repeats(output) if self.deduplicate else output))
            alternatives.append([symbols.spell(each) for each in self._alternatives(reference)])
        metric = BLEU(tokenize="none", force=True, max_ngram_order=self.n, effective_order=True)
        return Corpus(metric, outputs, list(zip_longest(*alternatives)))

    def _alternatives(self, reference: list[str]) -> list[list[str]]:
        runs = groupby(reference, lambda token: token == self.multiple_references_separator)
        return [list(run) for is_separator, run in runs if not is_separator] or [[]]


class SacreBLEUEvaluator(CorpusEvaluator):
    """Corpus BLEU of text, with sacrebleu's own options, from 0 to 100.

    Args:
        name: What the score is logged as.
        smooth_method: What stands in for a precision of zero.
        smooth_value: The floor, or the k, of those two methods. None is sacrebleu's 0.1 and 1.
        force: If not set, sacrebleu warns about outputs that look tokenized.
        lowercase: Ignore case.
        tokenize: How sacrebleu splits the text. "13a" is the standard for raw text.
        use_effective_order: Leave out the orders that no output is long enough for.
    """

    def __init__(
        self,
        name: str = "BLEU",
        smooth_method: Literal["exp", "floor", "add-k", "none"] = "exp",
        smooth_value: NonNegativeFloat | None = None,
        force: bool = True,
        lowercase: bool = False,
        tokenize: Literal["none", "13a", "intl", "zh", "char"] = "none",
        use_effective_order: bool = False,
    ) -> None:
        super().__init__(name)
        takes_value = smooth_method in ("floor", "add-k")
        if takes_value and smooth_value is None:
            self.definition = 2  # The first definition took 0 here, which smooths nothing.
        if smooth_value and not takes_value:
            raise SettingError(
                f'smooth_value has no effect with smooth_method="{smooth_method}"',
                "smooth_value",
                hint='remove it, or set smooth_method to "floor" or "add-k"',
            )
        self._options: dict[str, Any] = {
            "smooth_method": smooth_method,
            "smooth_value": smooth_value,
            "force": force,
            "lowercase": lowercase,
            "tokenize": tokenize,
            "effective_order": use_effective_order,
        }

    @property
    def signature(self) -> str:
        """sacrebleu's summary of its version and options, to report beside the score."""
        return str(self._metric.get_signature())

    def _corpus(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> Corpus:
        return Corpus.of_pairs(self._metric, text_pairs(hypotheses, references))

    @cached_property
    def _metric(self) -> "BLEU":
        from sacrebleu.metrics import BLEU

        # It gives no signature until it has seen how many references an example has.
        return BLEU(**self._options, references=[[""]])
