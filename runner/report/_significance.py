"""A paired bootstrap test of two runs' outputs (Koehn, 2004)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner._run_folder import CODE, RESOLVED_INI
from runner.config.builder import Builder
from runner.config.reading import read
from runner.errors import RunnerError
from runner.evaluators._corpus import subset_scorer
from runner.report._run import Run


@dataclass(frozen=True)
class Significance:
    """Whether two runs differ on one dataset by more than the choice of its examples explains.

    Attributes:
        runs: Their names. `scores` are in the same order.
        interval: Holds 95% of the resampled differences, first less second.
        p_value: Two-sided: how often so great a difference arises if there is really none.
    """

    runs: tuple[str, str]
    dataset: str
    metric: str
    examples: int
    scores: tuple[float, float]
    interval: tuple[float, float]
    p_value: float

    def __str__(self) -> str:
        (first, second), (low, high) = self.scores, self.interval
        return (
            f"{self.metric} on {self.dataset} ({self.examples:,} examples): "
            f"{self.runs[0]} {first:.4g}, {self.runs[1]} {second:.4g}; the difference is "
            f"{first - second:+.3g} (95%: {low:+.3g} to {high:+.3g}), p = {self.p_value:.3g}"
        )


def paired_tests(first: Run, second: Run, resamples: int) -> list[Significance]:
    """One for each test set that both runs have scored, or else for their validation set."""
    if first.metric != second.metric:
        raise RunnerError(f"the main metrics differ: {first.metric} and {second.metric}")
    ours, theirs = first.outputs(), second.outputs()
    pairs = {key: (ours[key]["scored"], theirs[key]["scored"]) for key in ours if key in theirs}
    pairs = {key: (a, b) for key, (a, b) in pairs.items() if a and b and _are_paired(a, b)}
    if not pairs:
        raise RunnerError("the runs have no scored outputs for the same examples")
    builder = _builder(first)
    evaluation = builder.build_main(_evaluation, skip=_other_keys(builder))
    builder.raise_errors()
    evaluator, results = evaluation["evaluation"][-1][-1], []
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
        results.append(Significance(names, key[1], str(first.metric), count, *numbers))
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


def _are_paired(one: dict[str, Any], other: dict[str, Any]) -> bool:
    same_count = len(one["outputs"]) == len(other["outputs"]) > 0
    return same_count and one["references"] == other["references"]


def _evaluation(evaluation: list[Any]) -> None:
    """The one key of `[main]` that is built."""


def _other_keys(builder: Builder) -> Sequence[str]:
    return [key for key in builder.document.sections["main"].entries if key.lower() != "evaluation"]


def _builder(run: Run) -> Builder:
    document = read(run.folder / RESOLVED_INI)
    document.folders = [run.folder / CODE]
    return Builder(document, data_files=False)
