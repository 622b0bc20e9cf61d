"""Functions of scikit-learn and metrics of torchmetrics as evaluators."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from runner.evaluators._base import Evaluator, Examples, text_pairs
from runner.writers import LabelSet

_FALLING = "_error", "_loss", "_deviance"


def adapted(evaluator: Any) -> Any:
    """The evaluator as `[main] evaluation` calls one: with outputs first, as lists of examples."""
    if any(kind.__module__.startswith("torchmetrics.") for kind in type(evaluator).__mro__):
        return _TorchMetric(evaluator)
    try:
        first = next(iter(inspect.signature(evaluator).parameters), None)
    except (TypeError, ValueError):
        return evaluator
    module = getattr(_unwrapped(evaluator), "__module__", "")
    is_theirs = module.startswith("sklearn.") or first == "y_true"
    return ScikitLearnEvaluator(evaluator) if is_theirs else evaluator


def _unwrapped(function: Any) -> Any:
    """A `partial` has no name, and the name says which way is better."""
    return _unwrapped(function.func) if isinstance(function, partial) else function


class ScikitLearnEvaluator(Evaluator):
    """A function of `(y_true, y_pred)`, such as one of `sklearn.metrics`, with options for it.

    Without options, such a function can be listed in `evaluation` as it is.

    Args:
        function: It is better when lower if its name ends in `_error`, `_loss` or `_deviance`.
        options: Its keyword arguments, such as {"average": "macro"}.
    """

    def __init__(
        self, function: Callable[..., Any], options: dict[str, Any] | None = None, name: str = ""
    ) -> None:
        own_name = getattr(_unwrapped(function), "__name__", "score")
        super().__init__(name or own_name)
        self.function, self.options = function, options or {}
        self.higher_is_better = not own_name.endswith(_FALLING)

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        outputs, wanted, classes = _as_arrays(hypotheses, references)
        options = dict(self.options)
        # A few examples may lack a class, and must still line up with the probabilities.
        if classes is not None and "labels" in inspect.signature(self.function).parameters:
            options.setdefault("labels", classes)
        with warnings.catch_warnings(action="ignore"):
            return float(self.function(wanted, outputs, **options))


class _TorchMetric(Evaluator):
    """A metric of torchmetrics. Labels that are not numbers are numbered in sorted order."""

    def __init__(self, metric: Any) -> None:
        super().__init__(type(metric).__name__)
        self.metric, self.higher_is_better = metric, getattr(metric, "higher_is_better", None)

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        if type(self.metric).__module__.startswith("torchmetrics.text"):
            texts, targets = map(list, zip(*text_pairs(hypotheses, references), strict=True))
            takes_several = "BLEU" in self.name or "CHRF" in self.name
            arguments: Any = texts, [[each] for each in targets] if takes_several else targets
        else:
            outputs, wanted, classes = _as_arrays(hypotheses, references)
            if wanted.dtype.kind == "U":
                names = np.union1d(outputs, wanted) if classes is None else classes
                outputs = names.searchsorted(outputs) if classes is None else outputs
                wanted = names.searchsorted(wanted)
            if self.name.startswith("Binary") and outputs.shape == (*wanted.shape, 2):
                raise ValueError(
                    f"{self.name} takes one score for each example, and these outputs have two; "
                    'use task="multiclass" with num_classes=2'
                )
            arguments = map(import_module("torch").as_tensor, (outputs, wanted))
        self.metric.reset()
        with warnings.catch_warnings(action="ignore"):
            self.metric.update(*arguments)
            result = self.metric.compute()
        if getattr(result, "numel", lambda: 0)() != 1:
            raise ValueError(f"{self.name} must give one number; choose an `average` for it")
        return float(result)


def _as_arrays(
    hypotheses: Examples, references: Examples | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Outputs, references and, if the outputs are probabilities, the classes of their columns."""
    if references is None:
        raise ValueError("this evaluator needs references, and there are none")
    if any(isinstance(each, LabelSet) for each in references):
        names = sorted({label for each in [*hypotheses, *references] for label in each})
        rows = [
            [
                [x[name] if isinstance(x, Mapping) else int(name in x) for name in names]
                for x in side
            ]
            for side in (hypotheses, references)
        ]
        return np.array(rows[0]), np.array(rows[1]), None
    if len(hypotheses) and isinstance(hypotheses[0], Mapping):
        classes, wanted = _typed(np.array(list(hypotheses[0])), _stacked(references))
        scores = np.array([list(each.values()) for each in hypotheses])[:, classes.argsort()]
        # Of two classes, both libraries take the probability of the second alone.
        return scores[:, 1] if len(classes) == 2 else scores, wanted, np.sort(classes)
    return *_typed(_stacked(hypotheses), _stacked(references)), None


def _stacked(examples: Examples) -> np.ndarray:
    """Arrays get a first axis. The tokens of all the examples are joined, as for tags."""
    if all(isinstance(each, list) and all(isinstance(x, str) for x in each) for each in examples):
        return np.array([token for each in examples for token in each])
    if all(isinstance(each, list) for each in examples) and len(set(map(len, examples))) > 1:
        return np.array([number for each in examples for number in each])
    array = np.array(examples)
    return array[:, 0] if array.shape[1:] == (1,) else array


def _typed(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Numerals become numbers if all of them can. Otherwise both sides are labels."""
    for kind in np.int64, np.float64:
        try:
            first, second = (x.astype(kind) if x.dtype.kind == "U" else x for x in (one, other))
            return first, second
        except (ValueError, OverflowError):
            continue
    return one.astype(str), other.astype(str)
