"""Scores that sacrebleu computes from counts that add up over a corpus."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from runner.evaluators._base import Evaluator

if TYPE_CHECKING:
    from numpy import ndarray


class Corpus(NamedTuple):
    """A metric of sacrebleu's, and the texts as it takes them."""

    metric: Any
    outputs: Sequence[str]
    references: Sequence[Sequence[str]]

    @classmethod
    def of_pairs(cls, metric: Any, pairs: Sequence[tuple[str, str]]) -> "Corpus":
        return cls(metric, [output for output, _ in pairs], [[target for _, target in pairs]])


class CorpusEvaluator(Evaluator):
    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        metric, outputs, targets = self._corpus(hypotheses, references)
        return metric.corpus_score(outputs, targets).score if outputs else 0.0

    def _corpus(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> Corpus:
        raise NotImplementedError


def subset_scorer(
    evaluator: Callable[[Any, Any], Any], outputs: Sequence[Any], references: Sequence[Any] | None
) -> Callable[["ndarray"], float]:
    """The evaluator as a function of which examples are drawn, for a bootstrap."""
    import numpy as np

    if isinstance(evaluator, CorpusEvaluator) and type(evaluator).__module__.startswith("runner."):
        # Counting once is a thousand times as fast. sacrebleu's own tests of significance do so.
        metric, *texts = evaluator._corpus(outputs, references)
        counts = np.array(metric._extract_corpus_statistics(*texts))
        return lambda drawn: metric._compute_score_from_stats(counts[drawn].sum(0).tolist()).score

    def score(drawn: "ndarray") -> float:
        indices = drawn.tolist()
        chosen = None if references is None else [references[index] for index in indices]
        return float(evaluator([outputs[index] for index in indices], chosen))

    return score
