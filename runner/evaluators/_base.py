"""What every evaluator offers."""

from collections.abc import Sequence
from typing import Any, ClassVar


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
