"""Scores of outputs that are numbers."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.errors import require
from runner.evaluators._base import (
    Evaluator,
    Examples,
    PreparedEvaluator,
    SubsetScorer,
    mean,
    number_pairs,
    output_numbers,
)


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


class _RegressionEvaluator(PreparedEvaluator):
    """A score of scikit-learn's. With several numbers an example, it is the mean of theirs."""

    higher_is_better = False
    _function: str

    def scorer(self, hypotheses: Examples, references: Examples | None) -> SubsetScorer:
        pairs = number_pairs(hypotheses, references)
        for number, (output, reference) in enumerate(pairs, 1):
            if not output.size == reference.size == pairs[0][1].size:
                raise ValueError(
                    f"output {number} has {output.size} numbers and its reference "
                    f"{reference.size}, where {pairs[0][1].size} are expected"
                )
        function = getattr(require("sklearn.metrics", "scores"), self._function)
        outputs, wanted = (np.array([pair[side] for pair in pairs]) for side in (0, 1))

        def score(drawn: np.ndarray) -> float:
            if not outputs[drawn].size:
                return 0.0
            if not np.isfinite(outputs[drawn]).all():
                return math.nan
            with warnings.catch_warnings(action="ignore"):  # R² of one example is NaN.
                return float(function(wanted[drawn], outputs[drawn]))

        return score

    def check_references(self, references: Sequence[Any]) -> None:
        self(references, references)


class RMSEEvaluator(_RegressionEvaluator):
    """The root of the mean squared error, in the target's own unit."""

    pure = True
    _function = "root_mean_squared_error"


class MAEEvaluator(_RegressionEvaluator):
    """The mean absolute error, in the target's own unit."""

    pure = True
    _function = "mean_absolute_error"


class R2Evaluator(_RegressionEvaluator):
    """The share of the variance that is explained: 1 is perfect, and 0 as good as the mean."""

    pure = True
    higher_is_better = True
    _function = "r2_score"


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
