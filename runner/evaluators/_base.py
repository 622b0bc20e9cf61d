"""The base classes of evaluators, and the conversion of examples to tokens, text or numbers."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeGuard, TypeVar

import numpy as np

from runner.writers import LabelSet

T = TypeVar("T")
Examples = Sequence[Any]
# What one example adds to the numerator and to the denominator of a score.
Share = tuple[float, int]
# Scores the examples with the given indices. An index may occur more than once.
SubsetScorer = Callable[[np.ndarray], float]


class Evaluator:
    """Scores the outputs for a dataset. A subclass sets the attributes and defines `__call__`.

    Args:
        name: What the score is logged as. The default is the class's name without "Evaluator".

    Attributes:
        higher_is_better: The direction of the score, or None if it has none.
        needs_references: If not, `references` may be None.
        definition: Raise it when the same outputs get another score than before. Scores of
            different definitions are never compared with each other.
        pure: Whether a call is quick and has no effect but its result. The check then tries the
            evaluator on the references. A subclass does not inherit this, but declares it itself.
    """

    kind_description: ClassVar[str] = "an evaluator"
    name: str
    higher_is_better: bool | None = True
    needs_references: bool = True
    definition: int = 1
    pure: bool = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.pure = vars(cls).get("pure", False)

    def __init__(self, name: str = "") -> None:
        self.name = name or type(self).__name__.removesuffix("Evaluator")

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        """One score for all the examples. Raises `ValueError` for data of the wrong kind."""
        raise NotImplementedError

    def check_references(self, references: Sequence[Any]) -> None:
        """Raise `ValueError` for references that cannot be scored. Called only if it is `pure`."""
        self([[] for _ in references], references)


def is_pure(evaluator: object) -> TypeGuard[Evaluator]:
    """Whether the check may call it. A plain function declares nothing, so it is not pure."""
    return isinstance(evaluator, Evaluator) and evaluator.pure


class RatioEvaluator(Evaluator):
    """A score that divides one sum over the examples by another."""

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        shares = self.shares(hypotheses, references)
        return _ratio(sum(part for part, _ in shares), sum(whole for _, whole in shares))

    def shares(self, hypotheses: Examples, references: Examples | None) -> list[Share]:
        """The share of each example."""
        raise NotImplementedError


class PreparedEvaluator(Evaluator):
    """A score that reads its examples once, and can then score any draw of them quickly."""

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        return self.scorer(hypotheses, references)(np.arange(len(hypotheses)))

    def scorer(self, hypotheses: Examples, references: Examples | None) -> SubsetScorer:
        raise NotImplementedError


class SacrebleuInput(NamedTuple):
    """A metric of sacrebleu's, and the texts in the form in which it takes them."""

    metric: Any
    outputs: Sequence[str]
    references: Sequence[Sequence[str]]

    @classmethod
    def of_pairs(cls, metric: Any, pairs: Sequence[tuple[str, str]]) -> "SacrebleuInput":
        return cls(metric, [output for output, _ in pairs], [[target for _, target in pairs]])


class CorpusEvaluator(Evaluator):
    """A score that sacrebleu computes from counts over the whole dataset."""

    # sacrebleu gives percentages. A score that is reported as a fraction sets this to 100.
    divisor = 1

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        metric, outputs, targets = self.prepare(hypotheses, references)
        return metric.corpus_score(outputs, targets).score / self.divisor if outputs else 0.0

    def prepare(self, hypotheses: Examples, references: Examples | None) -> SacrebleuInput:
        raise NotImplementedError


def subset_scorer(
    evaluator: Callable[[Any, Any], Any], outputs: Examples, references: Examples | None
) -> SubsetScorer:
    """The evaluator as a function of which examples are drawn, for a bootstrap.

    A score that is made of sums counts each example only once, which is a thousand times as fast
    as scoring each draw. An evaluator with a `__call__` of its own is called for each draw.
    """
    call = type(evaluator).__call__
    if isinstance(evaluator, PreparedEvaluator) and call is PreparedEvaluator.__call__:
        return evaluator.scorer(outputs, references)
    if isinstance(evaluator, RatioEvaluator) and call is RatioEvaluator.__call__:
        shares = np.array(evaluator.shares(outputs, references))
        return lambda drawn: _ratio(*shares[drawn].sum(0).tolist())
    if isinstance(evaluator, CorpusEvaluator) and call is CorpusEvaluator.__call__:
        metric, *texts = evaluator.prepare(outputs, references)
        # sacrebleu has no public way to get each example's counts.
        counts = np.array(metric._extract_corpus_statistics(*texts))
        compute, divisor = metric._compute_score_from_stats, evaluator.divisor
        return lambda drawn: compute(counts[drawn].sum(0).tolist()).score / divisor

    def score(drawn: np.ndarray) -> float:
        indices = drawn.tolist()
        chosen = None if references is None else [references[index] for index in indices]
        return float(evaluator([outputs[index] for index in indices], chosen))

    return score


def _ratio(part: float, whole: float) -> float:
    return part / max(whole, 1)


class Symbols:
    """Spells each distinct token as a number, so that sacrebleu cannot split it further."""

    def __init__(self) -> None:
        self._words: dict[str, str] = {}

    def spell(self, tokens: Iterable[str]) -> str:
        return " ".join(self._words.setdefault(token, str(len(self._words))) for token in tokens)


def token_pairs(hypotheses: Examples, references: Examples | None) -> list[tuple[list, list]]:
    """Outputs and references as token lists. If one of a pair is a string, both are split."""
    return [
        (_text(hypothesis).split(), _text(reference).split())
        if isinstance(hypothesis, str) or isinstance(reference, str)
        else (hypothesis, reference)
        for hypothesis, reference in paired(hypotheses, references, string_or_tokens, "text")
    ]


def text_pairs(hypotheses: Examples, references: Examples | None) -> list[tuple[str, str]]:
    """Outputs and references as strings, in which tokens are joined by spaces."""
    pairs = paired(hypotheses, references, string_or_tokens, "text")
    return [(_text(hypothesis), _text(reference)) for hypothesis, reference in pairs]


def number_pairs(
    hypotheses: Examples, references: Examples | None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Outputs and references as flat arrays of floats."""
    return paired(hypotheses, references, _numbers, "numbers")


def output_numbers(hypotheses: Examples) -> list[float]:
    """All the numbers of all the outputs."""
    arrays = _converted(hypotheses, "output", _numbers, "numbers")
    return [number for array in arrays for number in array.tolist()]


def mean(values: Iterable[float]) -> float:
    """The mean, or 0 if there are no values."""
    listed = list(values)
    return float(sum(listed) / max(len(listed), 1))


def paired(
    hypotheses: Examples, references: Examples | None, convert: Callable[[Any], T], kind: str
) -> list[tuple[T, T]]:
    if references is None:
        raise ValueError("this evaluator needs references, and there are none")
    if len(hypotheses) != len(references):
        raise ValueError(
            f"the numbers of outputs and references differ: {len(hypotheses)} and {len(references)}"
        )
    left = _converted(hypotheses, "output", convert, kind)
    return list(zip(left, _converted(references, "reference", convert, kind), strict=True))


def _converted(examples: Examples, role: str, convert: Callable[[Any], T], kind: str) -> list[T]:
    converted = []
    for number, example in enumerate(examples, 1):
        try:
            converted.append(convert(example))
        except (TypeError, ValueError):
            shown = " ".join(reprlib.repr(example).split())
            raise ValueError(f"expected {kind}, but {role} {number} is {shown}") from None
    return converted


def string_or_tokens(example: Any) -> Any:
    if isinstance(example, str):
        return example
    if isinstance(example, LabelSet):
        return [repr(sorted(example))]  # A set of labels is right or wrong as a whole.
    example = example.tolist() if hasattr(example, "tolist") else example
    tokens = [example] if isinstance(example, int) else list(example)
    if isinstance(example, dict) or not all(isinstance(token, str | int) for token in tokens):
        raise TypeError
    return list(map(str, tokens))  # Class numbers are labels too.


def _text(example: str | list[str]) -> str:
    return example if isinstance(example, str) else " ".join(example)


def _numbers(example: Any) -> np.ndarray:
    if example is None:  # NumPy would read it as NaN.
        raise TypeError
    return np.asarray(example.split() if isinstance(example, str) else example, float).reshape(-1)
