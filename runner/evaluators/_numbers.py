"""Scores of outputs that are numbers."""

import math
from collections.abc import Sequence
from typing import Any

from runner.evaluators._base import Evaluator, mean, number_pairs, output_numbers


class _SquaredErrorEvaluator(Evaluator):
    """The base of the scores that compare each output number with a reference number."""

    higher_is_better = False

    def check_references(self, references: Sequence[Any]) -> None:
        # An empty output will not do here: it must have as many numbers as its reference.
        self(references, references)


class MeanSquaredErrorEvaluator(_SquaredErrorEvaluator):
    """The mean squared error over all elements of all examples.

    Args:
        mask_symbol: Positions where the reference has this value are left out.
    """

    pure = True

    def __init__(self, name: str = "", mask_symbol: float | None = None) -> None:
        super().__init__(name)
        self.mask_symbol = mask_symbol

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        examples = _squared_errors(hypotheses, references, self.mask_symbol)
        return mean(error for errors in examples for error in errors)


class PairwiseMeanSquaredErrorEvaluator(_SquaredErrorEvaluator):
    """The mean of the examples' own mean squared errors, so that long ones weigh no more."""

    pure = True

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        return mean(mean(errors) for errors in _squared_errors(hypotheses, references) if errors)


class PerplexityEvaluator(Evaluator):
    """e to the mean of all tokens' cross-entropies. Each output lists them, in nats, unpadded."""

    pure = True
    higher_is_better = False
    needs_references = False

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None = None) -> float:
        try:
            return math.exp(mean(output_numbers(hypotheses)))
        except OverflowError:
            return math.inf


class AverageEvaluator(Evaluator):
    """The mean of all the numbers in the outputs."""

    pure = True
    higher_is_better = None
    needs_references = False

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None = None) -> float:
        return mean(output_numbers(hypotheses))


def _squared_errors(
    hypotheses: Sequence[Any], references: Sequence[Any] | None, mask: float | None = None
) -> list[list[float]]:
    examples = []
    for number, (output, reference) in enumerate(number_pairs(hypotheses, references), 1):
        if not reference.size:  # The example has no target, so no output can be wrong.
            continue
        if output.size != reference.size:
            raise ValueError(
                f"output {number} and its reference differ in size: "
                f"{output.size} and {reference.size} numbers"
            )
        examples.append(((output - reference)[reference != mask] ** 2).tolist())
    return examples
