"""Examples as tokens, text or numbers, whichever an evaluator needs."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import numpy as np

T = TypeVar("T")
Examples = Sequence[Any]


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
