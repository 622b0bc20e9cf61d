"""Scores of classes and tags, which scikit-learn computes."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from runner.errors import SettingError, require
from runner.evaluators._base import (
    Examples,
    PreparedEvaluator,
    SubsetScorer,
    output_numbers,
    paired,
    string_or_tokens,
)
from runner.writers import LabelSet

# What was predicted and what is right, at one position of one example. None is "no label".
Verdict = tuple[str | None, str | None]


def verdicts_of(hypotheses: Examples, references: Examples | None) -> list[list[Verdict]]:
    """Each example's verdicts: one for a class, or one for each tag or each label of a set."""
    pairs = paired(hypotheses, references, _labels, "labels")
    if any(isinstance(side, frozenset) for pair in pairs for side in pair):
        return [list(_of_sets(_as_set(ours), _as_set(theirs))) for ours, theirs in pairs]
    tags = [(_tokens(ours), _tokens(theirs)) for ours, theirs in pairs]
    has_lists = any(isinstance(side, list) for pair in pairs for side in pair)
    if has_lists and all(len(ours) == len(theirs) for ours, theirs in tags):
        return [list(zip(*pair, strict=True)) for pair in tags]
    return [[(" ".join(ours), " ".join(theirs))] for ours, theirs in tags]


def _labels(example: Any) -> Any:
    if isinstance(example, LabelSet | set | frozenset):
        return frozenset(map(str, example))
    return string_or_tokens(example)


def _tokens(labels: Any) -> list[str]:
    return labels.split() if isinstance(labels, str) else labels


def _as_set(labels: Any) -> frozenset[str]:
    return frozenset(_tokens(labels))


def _of_sets(ours: frozenset[str], theirs: frozenset[str]) -> Iterator[Verdict]:
    for label in sorted(ours | theirs):
        yield label if label in ours else None, label if label in theirs else None


class _ConfusionEvaluator(PreparedEvaluator):
    """A score that depends only on how often each verdict occurs."""

    def scorer(self, hypotheses: Examples, references: Examples | None) -> SubsetScorer:
        examples = verdicts_of(hypotheses, references)
        kinds = {each: n for n, each in enumerate(Counter(x for own in examples for x in own))}
        owners = np.repeat(np.arange(len(examples)), list(map(len, examples)))
        codes = np.array([kinds[each] for own in examples for each in own], np.int64)
        names = sorted({label for kind in kinds for label in kind if label is not None})
        ids: dict[str | None, int] = {None: -1} | {name: n for n, name in enumerate(names)}
        predicted, wanted = np.array([[ids[x] for x in kind] for kind in kinds]).reshape(-1, 2).T

        def score(drawn: np.ndarray) -> float:
            times = np.bincount(drawn, minlength=len(examples))[owners]
            counts = np.bincount(codes, times, len(kinds))
            if not (seen := counts > 0).any():
                return 0.0
            # scikit-learn warns of rare classes, which a part of a dataset often has.
            with warnings.catch_warnings(action="ignore"):
                return float(self._score(wanted[seen], predicted[seen], counts[seen], names))

        return score

    def _score(
        self, wanted: np.ndarray, predicted: np.ndarray, counts: np.ndarray, names: list[str]
    ) -> float:
        """`wanted` and `predicted` index `names`. Each pair of them occurs `counts` times."""
        raise NotImplementedError


class _AveragedEvaluator(_ConfusionEvaluator):
    """A score that each class has, and that is then averaged."""

    _function: str

    def __init__(
        self,
        name: str = "",
        average: Literal["macro", "micro", "weighted"] = "macro",
        label: str | None = None,
    ) -> None:
        super().__init__(name)
        if label is not None and average != "macro":
            raise SettingError("the score of one label is no average", "average")
        self.average, self.label = average, label

    def _score(
        self, wanted: np.ndarray, predicted: np.ndarray, counts: np.ndarray, names: list[str]
    ) -> float:
        labels = np.setdiff1d(np.union1d(wanted, predicted), [-1])
        if self.label is not None:
            labels = np.array([names.index(self.label) if self.label in names else len(names)])
        function = getattr(require("sklearn.metrics", "scores"), self._function)
        options = {"average": self.average, "zero_division": 0, "sample_weight": counts}
        return function(wanted, predicted, labels=labels, **options)


class ClassF1Evaluator(_AveragedEvaluator):
    """The F1 of classes, tags or sets of labels, from 0 to 1. For entities, see `F1Evaluator`.

    Args:
        average: Each class counts the same ("macro"), each prediction does ("micro"), or a class
            counts by its share of the references ("weighted").
        label: Give the score of this class alone.
    """

    pure = True
    _function = "f1_score"


class PrecisionEvaluator(_AveragedEvaluator):
    """The share of a class's predictions that are right, from 0 to 1.

    Args:
        average: As for `ClassF1Evaluator`.
        label: Give the score of this class alone.
    """

    pure = True
    _function = "precision_score"


class RecallEvaluator(_AveragedEvaluator):
    """The share of a class's references that are found, from 0 to 1.

    Args:
        average: As for `ClassF1Evaluator`.
        label: Give the score of this class alone.
    """

    pure = True
    _function = "recall_score"


class MatthewsEvaluator(_ConfusionEvaluator):
    """The Matthews correlation of classes or tags: 1 if all are right, and 0 for guessing."""

    pure = True

    def _score(
        self, wanted: np.ndarray, predicted: np.ndarray, counts: np.ndarray, names: list[str]
    ) -> float:
        if -1 in wanted or -1 in predicted:
            raise ValueError("the Matthews correlation needs exactly one label for each example")
        metrics = require("sklearn.metrics", "scores")
        return metrics.matthews_corrcoef(wanted, predicted, sample_weight=counts)


class AUROCEvaluator(PreparedEvaluator):
    """The area under the ROC curve: 1 for a perfect ranking, and 0.5 for guessing.

    The outputs are a `ProbabilityRunner`'s. Each class is ranked against the rest, and the classes
    that the references have are averaged. An output may also be one number, the score of the
    greater of two classes.
    """

    pure = True

    def scorer(self, hypotheses: Examples, references: Examples | None) -> SubsetScorer:
        pairs = paired(range(len(hypotheses)), references, _labels, "labels")
        wanted = [x if isinstance(x, frozenset) else {" ".join(_tokens(x))} for _, x in pairs]
        names, scores = _scores_by_class(hypotheses, wanted)
        is_right = np.array([[name in each for name in names] for each in wanted], bool)
        metrics = require("sklearn.metrics", "scores")

        def score(drawn: np.ndarray) -> float:
            areas = [
                metrics.roc_auc_score(right, own)
                for right, own in zip(is_right[drawn].T, scores[drawn].T, strict=True)
                if right.any() and not right.all()
            ]
            return float(np.mean(areas)) if areas else math.nan

        return score

    def check_references(self, references: Sequence[Any]) -> None:
        paired(references, references, _labels, "labels")


def _scores_by_class(outputs: Examples, wanted: Sequence[Any]) -> tuple[list[str], np.ndarray]:
    """The names of the classes, and each one's score for each example."""
    if len(outputs) and all(isinstance(each, Mapping) for each in outputs):
        names = list(outputs[0])
        return names, np.array([[each[name] for name in names] for each in outputs])
    classes = sorted({label for each in wanted for label in each}, key=_numbers_by_value)
    try:
        numbers = output_numbers(outputs)
    except ValueError:
        numbers = []
    is_labels = bool(numbers) and all(x in classes for x in np.ravel(outputs).tolist())
    if len(numbers) != len(outputs) or len(classes) > 2 or is_labels:
        raise ValueError("AUROC needs probabilities: give it the series of a ProbabilityRunner")
    return classes[-1:], np.array(numbers)[:, None]


def _numbers_by_value(label: str) -> tuple[int, str]:
    return len(label) if label.isdecimal() else 0, label
