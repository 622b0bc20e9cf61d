"""What every evaluator offers, and the forms in which it takes examples."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

if TYPE_CHECKING:
    from numpy import ndarray


if TYPE_CHECKING:
    import numpy as np


T = TypeVar("T")
Examples = Sequence[Any]


class Evaluator:
    """Scores the outputs for a dataset. A subclass sets the attributes and defines `__call__`.

    Args:
        name: What the score is logged as. The default is the class's name without "Evaluator".

    Attributes:
        higher_is_better: The direction of the score, or None if it has none.
        needs_references: If not, `references` may be None.
        definition: Raise it when the same outputs get another score than before. Scores of
            different definitions are never weighed against each other.
    """

    kind_description: ClassVar[str] = "an evaluator"
    name: str
    higher_is_better: bool | None = True
    needs_references: bool = True
    definition: int = 1

    def __init__(self, name: str = "") -> None:
        self.name = name or type(self).__name__.removesuffix("Evaluator")

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        """One score for all the examples. Raises `ValueError` for data of the wrong kind."""
        raise NotImplementedError


class Symbols:
    """One word for each token, so that a library that splits text keeps every token whole."""

    def __init__(self) -> None:
        self._words: dict[str, str] = {}

    def spell(self, tokens: Iterable[str]) -> str:
        return " ".join(self._words.setdefault(token, str(len(self._words))) for token in tokens)


def token_pairs(hypotheses: Examples, references: Examples | None) -> list[tuple[list, list]]:
    """Token lists. Where one of a pair is a plain string, both are split at whitespace."""
    return [
        (_text(hypothesis).split(), _text(reference).split())
        if isinstance(hypothesis, str) or isinstance(reference, str)
        else (hypothesis, reference)
        for hypothesis, reference in _pairs(hypotheses, references, _string_or_tokens, "text")
    ]


def text_pairs(hypotheses: Examples, references: Examples | None) -> list[tuple[str, str]]:
    """Strings, in which tokens are joined by spaces."""
    pairs = _pairs(hypotheses, references, _string_or_tokens, "text")
    return [(_text(hypothesis), _text(reference)) for hypothesis, reference in pairs]


def number_pairs(
    hypotheses: Examples, references: Examples | None
) -> list[tuple["np.ndarray", "np.ndarray"]]:
    """Flat arrays of floats."""
    return _pairs(hypotheses, references, _numbers, "numbers")


def output_numbers(hypotheses: Examples) -> list[float]:
    """All the numbers of all the outputs."""
    arrays = _converted(hypotheses, "output", _numbers, "numbers")
    return [number for array in arrays for number in array.tolist()]


def mean(values: Iterable[float]) -> float:
    """The mean, or 0 of nothing."""
    listed = list(values)
    return float(sum(listed) / max(len(listed), 1))


def _pairs(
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


def _string_or_tokens(example: Any) -> Any:
    if isinstance(example, str):
        return example
    example = example.tolist() if hasattr(example, "tolist") else example
    tokens = [example] if isinstance(example, int) else list(example)
    if isinstance(example, dict) or not all(isinstance(token, str | int) for token in tokens):
        raise TypeError
    return list(map(str, tokens))  # Class numbers are labels too.


def _text(example: str | list[str]) -> str:
    return example if isinstance(example, str) else " ".join(example)


def _numbers(example: Any) -> "np.ndarray":
    import numpy as np

    if example is None:  # NumPy would read it as NaN.
        raise TypeError
    return np.asarray(example.split() if isinstance(example, str) else example, float).reshape(-1)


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
