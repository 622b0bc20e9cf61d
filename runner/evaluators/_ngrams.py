"""Scores that count shared n-grams or subsequences: BLEU, chrF, GLEU and ROUGE."""

import unicodedata
from collections import Counter
from functools import cached_property
from itertools import groupby, zip_longest
from typing import TYPE_CHECKING, Annotated, Any, Literal

import regex

from runner.arguments import Count, NonEmpty, NonNegativeFloat, PositiveFloat, PositiveInt
from runner.errors import SettingError
from runner.evaluators._base import (
    CorpusEvaluator,
    Examples,
    RatioEvaluator,
    SacrebleuInput,
    Share,
    Symbols,
    text_pairs,
    token_pairs,
)

if TYPE_CHECKING:
    from sacrebleu.metrics import BLEU


# These scripts put no spaces between words, so each of their letters counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = r"[\p{L}\p{Nd}]"
_WORD = regex.compile(
    rf"[{_LETTER}&&{_UNSPACED}]\p{{M}}*|(?:[{_LETTER}--{_UNSPACED}]\p{{M}}*)+", regex.VERSION1
)


class BLEUEvaluator(CorpusEvaluator):
    """Corpus BLEU of the tokens as they are: cased, exponentially smoothed, from 0 to 100.

    Args:
        n: The longest n-grams. Orders that no output is long enough for are left out.
        deduplicate: Collapse each run of equal tokens in the outputs.
        name: What the score is logged as. The default is like "BLEU-4" or "BLEU-4-dedup".
        multiple_references_separator: A token that divides a reference into several.
    """

    pure = True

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

    def prepare(self, hypotheses: Examples, references: Examples | None) -> SacrebleuInput:
        from sacrebleu.metrics import BLEU

        symbols = Symbols()
        outputs, alternatives = [], []
        for output, reference in token_pairs(hypotheses, references):
            outputs.append(symbols.spell(_without_repeats(output) if self.deduplicate else output))
            alternatives.append([symbols.spell(each) for each in self._alternatives(reference)])
        metric = BLEU(tokenize="none", force=True, max_ngram_order=self.n, effective_order=True)
        return SacrebleuInput(metric, outputs, list(zip_longest(*alternatives)))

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
        multiple_references_separator: A text that divides a reference into several.
    """

    pure = True

    def __init__(
        self,
        name: str = "BLEU",
        smooth_method: Literal["exp", "floor", "add-k", "none"] = "exp",
        smooth_value: NonNegativeFloat | None = None,
        force: bool = True,
        lowercase: bool = False,
        tokenize: Literal["none", "13a", "intl", "zh", "char"] = "none",
        use_effective_order: bool = False,
        multiple_references_separator: Annotated[str, NonEmpty()] | None = None,
    ) -> None:
        super().__init__(name)
        self._separator = multiple_references_separator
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

    def prepare(self, hypotheses: Examples, references: Examples | None) -> SacrebleuInput:
        pairs = text_pairs(hypotheses, references)
        if self._separator is None:
            return SacrebleuInput.of_pairs(self._metric, pairs)
        # An empty reference would count as the shortest, and lift the brevity penalty.
        alternatives = [
            [each for each in joined.split(self._separator) if each.strip()] or [""]
            for _, joined in pairs
        ]
        outputs = [output for output, _ in pairs]
        return SacrebleuInput(self._metric, outputs, list(zip_longest(*alternatives)))

    @cached_property
    def _metric(self) -> "BLEU":
        from sacrebleu.metrics import BLEU

        # sacrebleu gives no signature until it knows the number of references, so show it one.
        return BLEU(**self._options, references=[[""]])


class ChrFEvaluator(CorpusEvaluator):
    """sacrebleu's corpus chrF, from 0 to 1. Spaces do not count.

    Args:
        n: The longest n-grams.
        beta: How many times more recall weighs than precision.
        ignored_symbols: Characters to remove first.
        name: What the score is logged as. The default is "ChrF-" and `beta`.
    """

    pure = True
    definition = 2
    divisor = 100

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

    def prepare(self, hypotheses: Examples, references: Examples | None) -> SacrebleuInput:
        from sacrebleu.metrics import CHRF

        beta: Any = self.beta  # sacrebleu declares an int, and only squares it.
        pairs = [
            (output.translate(self._removal), reference.translate(self._removal))
            for output, reference in text_pairs(hypotheses, references)
        ]
        return SacrebleuInput.of_pairs(CHRF(char_order=self.n, beta=beta), pairs)


class CorpusChrFEvaluator(CorpusEvaluator):
    """Corpus chrF as sacrebleu reports it, from 0 to 100. Spaces do not count.

    Args:
        beta: How many times more recall weighs than precision.
        word_order: The longest word n-grams to count as well. 2 gives chrF++.
        name: What the score is logged as.
    """

    pure = True

    def __init__(self, beta: PositiveInt = 2, word_order: Count = 0, name: str = "chrF") -> None:
        super().__init__(name)
        self.beta = beta
        self.word_order = word_order

    def prepare(self, hypotheses: Examples, references: Examples | None) -> SacrebleuInput:
        from sacrebleu.metrics import CHRF

        metric = CHRF(beta=self.beta, word_order=self.word_order)
        return SacrebleuInput.of_pairs(metric, text_pairs(hypotheses, references))


class GLEUEvaluator(RatioEvaluator):
    """Google's GLEU, from 0 to 1: shared n-grams, divided by those of the longer text.

    Args:
        n: The longest n-grams.
        deduplicate: Collapse each run of equal tokens in the outputs.
        name: What the score is logged as. The default is like "GLEU-4" or "GLEU-4-dedup".
    """

    pure = True
    definition = 2

    def __init__(self, n: PositiveInt = 4, deduplicate: bool = False, name: str = "") -> None:
        super().__init__(name or f"GLEU-{n}{'-dedup' if deduplicate else ''}")
        self.n = n
        self.deduplicate = deduplicate

    def shares(self, hypotheses: Examples, references: Examples | None) -> list[Share]:
        return [self._share(*pair) for pair in token_pairs(hypotheses, references)]

    def _share(self, output: list[str], reference: list[str]) -> tuple[int, int]:
        tokens = _without_repeats(output) if self.deduplicate else output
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

    pure = True
    definition = 2

    def __init__(self, rouge_type: Literal["1", "2", "l", "L"], name: str = "ROUGE") -> None:
        super().__init__(name)
        self.rouge_type = rouge_type.lower()

    def shares(self, hypotheses: Examples, references: Examples | None) -> list[Share]:
        pairs = text_pairs(hypotheses, references)
        return [(self._f1(_words(output), _words(reference)), 1) for output, reference in pairs]

    def _f1(self, output: list[str], reference: list[str]) -> float:
        if self.rouge_type == "l":
            from rapidfuzz.distance import LCSseq

            return 2 * LCSseq.similarity(output, reference) / max(len(output) + len(reference), 1)
        order = int(self.rouge_type)
        ours, theirs = _ngrams(output, order), _ngrams(reference, order)
        return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)


def _without_repeats(tokens: list[str]) -> list[str]:
    return [token for token, _ in groupby(tokens)]


def _words(text: str) -> list[str]:
    """The words that ROUGE counts. Unlike rouge-score, this keeps letters outside a to z."""
    return _WORD.findall(unicodedata.normalize("NFC", text.lower()))


def _ngrams(tokens: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(tokens[start:] for start in range(order)), strict=False))
