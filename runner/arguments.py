"""Annotations that let `runner check` judge an argument before anything is built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

__all__ = [
    "Count",
    "Deferred",
    "Fraction",
    "InputFile",
    "InputGlob",
    "NonEmpty",
    "NonNegativeFloat",
    "PositiveFloat",
    "PositiveInt",
    "Range",
    "common_options",
]

T = TypeVar("T", covariant=True)
Method = TypeVar("Method", bound=Callable[..., Any])


class Constraint:
    """`Annotated` metadata that judges a plain value of the right type."""

    def violation(self, value: Any) -> str | None:
        """What the value must be, as in "at least 1", or None if it is acceptable."""
        raise NotImplementedError


@dataclass(frozen=True)
class Range(Constraint):
    """Bounds of a number. NaN is outside every range."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def violation(self, value: float) -> str | None:
        bounds = [
            ("at least", self.at_least, lambda bound: value >= bound),
            ("above", self.above, lambda bound: value > bound),
            ("at most", self.at_most, lambda bound: value <= bound),
            ("below", self.below, lambda bound: value < bound),
        ]
        if all(bound is None or holds(bound) for _, bound, holds in bounds):
            return None
        return " and ".join(
            "finite" if bound == _INFINITY else f"{words} {bound}"
            for words, bound, _ in bounds
            if bound is not None
        )


@dataclass(frozen=True)
class NonEmpty(Constraint):
    """A list or string with at least one item."""

    def violation(self, value: Any) -> str | None:
        return None if len(value) else "non-empty"


@dataclass(frozen=True)
class Readable:
    """Marks a string as the path, or glob, of files that must exist."""

    glob: bool = False


_INFINITY = float("inf")

PositiveInt = Annotated[int, Range(at_least=1)]
Count = Annotated[int, Range(at_least=0)]
PositiveFloat = Annotated[float, Range(above=0, below=_INFINITY)]
NonNegativeFloat = Annotated[float, Range(at_least=0, below=_INFINITY)]
Fraction = Annotated[float, Range(at_least=0, below=1)]
# A file that is part of the model, such as a merge table. The run folder keeps a copy.
InputFile = Annotated[str, Readable()]
# Data files. The run folder keeps no copy.
InputGlob = Annotated[str, Readable(glob=True)]


class Deferred(Generic[T]):
    """A call that waits for a first argument that no INI file can give.

    An optimizer waits for parameters, a scheduler for its optimizer, an initializer for a tensor.
    """

    def __init__(self, function: Callable[..., T], /, **keywords: Any) -> None:
        self.function = function
        self.keywords = keywords

    def __call__(self, first: Any, /, **defaults: Any) -> T:
        # Nested calls, such as the `schedulers` of a SequentialLR, wait for the same argument.
        def complete(value: Any) -> Any:
            if isinstance(value, list):
                return [complete(item) for item in value]
            return value(first) if isinstance(value, Deferred) else value

        given = {key: complete(value) for key, value in self.keywords.items()}
        return self.function(first, **{**defaults, **given})


def common_options(method: Method) -> Method:
    """Mark a method whose keyword arguments every subclass's section accepts.

    It is called right after the constructor, so that no constructor has to repeat them.
    """
    method.takes_common_options = True  # type: ignore[attr-defined]
    return method
