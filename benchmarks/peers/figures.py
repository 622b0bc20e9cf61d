"""From the times of a run's steps to the figures that are reported."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from benchmarks.peers.watching import Run

WARM_UP_STEPS = 10


def seconds_after_warm_up(run: Run) -> float:
    return run.ends[-1] - run.ends[WARM_UP_STEPS - 1] if len(run.ends) > WARM_UP_STEPS else 0.0


def speed_of(run: Run) -> dict[str, float]:
    tokens = run.tokens[WARM_UP_STEPS:]
    return {
        "tokens_per_second": sum(tokens) / seconds_after_warm_up(run),
        "tokens_per_batch": fmean(tokens),
        "first_step_seconds": run.ends[0],
        "peak_megabytes": run.peak_megabytes,
        "steps": len(run.ends),
    }


def training_seconds(run: Run, step: int) -> float:
    """From the start of the process to the end of `step`, without the validations before it.

    A validation and its checkpoint fall between two steps, so the second counts as a usual step.
    """
    durations = [end - start for start, end in pairwise([0.0, *run.ends[:step]])]
    usual = median(durations)
    return sum(usual if done in run.bleu_by_step else each for done, each in enumerate(durations))


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "least": min(values), "most": max(values)}


def verdict(what: str, ratio: float, target: float, higher_is_better: bool = True) -> str:
    met = ratio >= target if higher_is_better else ratio <= target
    bound = "at least" if higher_is_better else "at most"
    return f"{what}: {ratio:.2f} (target {bound} {target:.2f}: {'met' if met else 'MISSED'})"
