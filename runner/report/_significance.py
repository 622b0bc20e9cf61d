"""A paired bootstrap test of two runs' outputs (Koehn, 2004)."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.config.builder import Builder
from runner.errors import RunnerError
from runner.evaluators import subset_scorer
from runner.report._run import Record, Run
from runner.run_folder.layout import CODE


@dataclass(frozen=True)
class Significance:
    """Whether two runs differ on one dataset by more than the choice of its examples explains.

    Attributes:
        runs: Their names. `scores` are in the same order.
        interval: Holds 95% of the resampled differences, first less second.
        p_value: Two-sided: how often so great a difference arises if there is really none.
        rescored: A run logged the metric by another definition than the one used for both here.
    """

    runs: tuple[str, str]
    dataset: str
    metric: str
    examples: int
    scores: tuple[float, float]
    interval: tuple[float, float]
    p_value: float
    rescored: bool = False

    def __str__(self) -> str:
        (first, second), (low, high) = self.scores, self.interval
        return (
            f"{self.metric} on {self.dataset} ({self.examples:,} examples): "
            f"{self.runs[0]} {first:.4g}, {self.runs[1]} {second:.4g}; the difference is "
            f"{first - second:+.3g} (95%: {low:+.3g} to {high:+.3g}), p = {self.p_value:.3g}"
            + ("; both were scored again by the present definition" if self.rescored else "")
        )


def paired_tests(first: Run, second: Run, resamples: int) -> list[Significance]:
    """One for each test set that both runs have scored, or else for their validation set."""
    if first.metric != second.metric:
        raise RunnerError(f"the main metrics differ: {first.metric} and {second.metric}")
    ours, theirs = first.outputs(), second.outputs()
    pairs = {
        key: (ours[key]["scored"], theirs[key]["scored"])
        for key in ours
        if key in theirs and _are_paired(ours[key], theirs[key])
    }
    if not pairs:
        raise RunnerError("the runs have no scored outputs for the same examples")
    builder = _builder(first)
    evaluation = builder.build_main(_evaluation, skip=_other_keys(builder))
    builder.raise_errors()
    evaluator, results = evaluation["evaluation"][-1][-1], []
    # One evaluator scores the outputs of both runs, so the scores that they logged play no part.
    definition = getattr(evaluator, "definition", 1)
    rescored = any(run.definition(run.metric) != definition for run in (first, second))
    for key in [key for key in pairs if key[0] == "test"] or pairs:
        with builder.importing():
            try:
                a, b = (subset_scorer(evaluator, **each) for each in pairs[key])
                count = len(pairs[key][0]["outputs"])
                numbers = bootstrap(a, b, count, resamples)
            except Exception as error:
                doing = f"computing {first.metric}"
                raise RunnerError(builder.explain_exception(error, evaluator, doing)) from error
        names = first.name, second.name
        results.append(Significance(names, key[1], str(first.metric), count, *numbers, rescored))
    return results


def bootstrap(
    first: Callable[[np.ndarray], float],
    second: Callable[[np.ndarray], float],
    count: int,
    resamples: int,
) -> tuple[tuple[float, float], tuple[float, float], float]:
    """Both scores, the interval of their difference, and its p-value."""
    random, everything = np.random.default_rng(0), np.arange(count)
    scores = first(everything), second(everything)
    draws = (random.integers(count, size=count) for _ in range(resamples))
    differences = np.array([first(drawn) - second(drawn) for drawn in draws])
    observed = scores[0] - scores[1]
    # Shifted to be centred on no difference. A tie counts, whatever rounding makes of it.
    as_great = np.abs(differences - observed) >= abs(observed) * (1 - 1e-9)
    low, high = np.quantile(differences, [0.025, 0.975]).tolist()
    return scores, (low, high), float(as_great.sum() + 1) / (resamples + 1)


def _are_paired(one: Record, other: Record) -> bool:
    """Whether two runs' kept outputs are for the same examples."""
    ours, theirs = one["scored"], other["scored"]
    if not ours or not theirs or not len(ours["outputs"]) == len(theirs["outputs"]) > 0:
        return False
    if ours["references"] is None:  # Then only the inputs tell one dataset from another.
        return any(other["inputs"].get(name) == lines for name, lines in one["inputs"].items())
    return bool(ours["references"] == theirs["references"])


def _evaluation(evaluation: list[Any]) -> None:
    """The one key of `[main]` that is built."""


def _other_keys(builder: Builder) -> Sequence[str]:
    return [key for key in builder.document.sections["main"].entries if key.lower() != "evaluation"]


def _builder(run: Run) -> Builder:
    document = copy(run.document)
    document.folders = [run.folder / CODE]
    return Builder(document, data_files=False)
