"""Scores that are computed from counts, which add up over the examples of a corpus."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from runner.evaluators._base import Evaluator

if TYPE_CHECKING:
    from numpy import ndarray


class RatioEvaluator(Evaluator):
    """A score that divides one sum over the examples by another."""

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        fractions = self._fractions(hypotheses, references)
        return _ratio(sum(part for part, _ in fractions), sum(whole for _, whole in fractions))

    def _fractions(
        self, hypotheses: Sequence[Any], references: Sequence[Any] | None
    ) -> list[tuple[float, int]]:
        """What each example adds to the numerator and to the denominator."""
        raise NotImplementedError


class Corpus(NamedTuple):
    """A metric of sacrebleu's, and the texts as it takes them."""

    metric: Any
    outputs: Sequence[str]
    references: Sequence[Sequence[str]]

    @classmethod
    def of_pairs(cls, metric: Any, pairs: Sequence[tuple[str, str]]) -> "Corpus":
        return cls(metric, [output for output, _ in pairs], [[target for _, target in pairs]])


class CorpusEvaluator(Evaluator):
    """A score that sacrebleu computes."""

    # sacrebleu gives percentages. A score that is reported as a fraction sets this to 100.
    _divisor = 1

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        metric, outputs, targets = self._corpus(hypotheses, references)
        return metric.corpus_score(outputs, targets).score / self._divisor if outputs else 0.0

    def _corpus(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> Corpus:
        raise NotImplementedError


def subset_scorer(
    evaluator: Callable[[Any, Any], Any], outputs: Sequence[Any], references: Sequence[Any] | None
) -> Callable[["ndarray"], float]:
    """The evaluator as a function of which examples are drawn, for a bootstrap.

    The built-in evaluators count each example once, which is a thousand times as fast as scoring
    each draw. A user's subclass may score in another way, so it is called for each draw.
    """
    import numpy as np

    is_built_in = type(evaluator).__module__.startswith("runner.")
    if is_built_in and isinstance(evaluator, RatioEvaluator):
        fractions = np.array(evaluator._fractions(outputs, references))
        return lambda drawn: _ratio(*fractions[drawn].sum(0).tolist())
    if is_built_in and isinstance(evaluator, CorpusEvaluator):
        metric, *texts = evaluator._corpus(outputs, references)
        counts = np.array(metric._extract_corpus_statistics(*texts))
        compute, divisor = metric._compute_score_from_stats, evaluator._divisor
        return lambda drawn: compute(counts[drawn].sum(0).tolist()).score / divisor

    def score(drawn: "ndarray") -> float:
        indices = drawn.tolist()
        chosen = None if references is None else [references[index] for index in indices]
        return float(evaluator([outputs[index] for index in indices], chosen))

    return score


def _ratio(part: float, whole: float) -> float:
    return part / max(whole, 1)
