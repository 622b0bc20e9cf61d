"""Whether the main metric can tell good outputs from bad ones on the validation data."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from runner.errors import Problem, Setting
from runner.experiment._check_settings import warning
from runner.experiment._labels import as_trained_on
from runner.experiment._model import Model

_SAMPLE = 100  # How many references are scored first, since an evaluator may be slow.


def metric_problems(model: Model) -> Iterator[Problem]:
    """Score the references as if they were outputs, and compare that with wrong outputs."""
    if not (model.validation_sets and model.evaluations):
        return
    dataset, main = model.validation_sets[-1], model.evaluations[-1]
    if not main.needs_references or main.reference not in dataset or len(dataset) < 2:
        return
    with model.blaming(dataset, f"reading the references of {main.name}"):
        references = list(dataset.get_series(main.reference))
        for runner in model.runners:
            if runner.output_series == main.output:
                references = list(as_trained_on(runner, references, references)[1])
    setting = Setting(None, "evaluation", (-1,))
    cannot = f"{main.name} cannot choose a checkpoint on '{dataset.name}'"
    if (label := _only_label(references)) is not None:
        hint = "shuffle the examples before you split them, or check which column is read"
        yield warning(f"{cannot}: '{label}' is the only class in '{main.reference}'", setting, hint)
        return
    # A user's evaluator may count its calls, or be slow.
    if not type(main.evaluator).__module__.startswith("runner."):
        return
    sample = references[:: max(1, len(references) // _SAMPLE)]
    # What the metric looks for may be rare, so only all of the references are proof.
    if _unbeaten_score(main.evaluator, sample) is None:
        return
    if (score := _unbeaten_score(main.evaluator, references)) is not None:
        message = f"{cannot}: the references themselves score {score:.4g}, as wrong outputs do"
        yield warning(message, setting, "end `evaluation` with a metric that suits this data")


def _only_label(references: list[Any]) -> str | None:
    """The one class or tag that all the references consist of, if there is just one."""
    labels = set()
    for reference in references:
        for label in reference if isinstance(reference, list | tuple) else [reference]:
            if np.ndim(label):
                return None
            labels.add(str(label))
        if len(labels) > 1:
            return None
    return labels.pop() if labels else None


def _unbeaten_score(evaluator: Callable[[Any, Any], Any], references: list[Any]) -> float | None:
    """The score of perfect outputs, if those of other examples and empty ones score the same."""
    if len(set(map(repr, references))) == 1:
        return None  # Another example's output would not be wrong.
    middle = len(references) // 2
    candidates: list[list[Any]] = [
        references,
        references[1:] + references[:1],
        references[middle:] + references[:middle],
        [[] for _ in references],
    ]
    scores = []
    for outputs in candidates:
        # An evaluator may refuse these, if its outputs have another form than its references.
        with suppress(Exception):
            scores.append(float(evaluator(outputs, references)))
    return scores[0] if len(scores) >= 3 and len(set(scores)) == 1 else None
