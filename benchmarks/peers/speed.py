"""Short timed trainings of several toolkits in turn, and their table."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, median
from typing import Any

from benchmarks.measuring import OUR_ALLOCATOR
from benchmarks.peers.figures import WARM_UP_STEPS, seconds_after_warm_up, speed_of, spread
from benchmarks.peers.ours import Ours
from benchmarks.peers.task import Task
from benchmarks.peers.watching import Run, Toolkit, watch

# Added to a peer's name, this marks a run that is reported but left out of the ratios.
WITH_OUR_ALLOCATOR = " + our allocator"
# A peer whose batch size differs from ours by more than this is not doing the same work.
_BATCH_TOLERANCE = 0.05
# Batches differ in length, so a slow toolkit is timed for longer.
_LEAST_STEPS = 20

Peer = Callable[[Task, float], Toolkit]


def compare(task: Task, peers: Mapping[str, Peer], seconds: float) -> dict[str, Any]:
    """By toolkit, the figures of `seconds` of training after the warm-up.

    Each repeat runs all in turn, so a slow spell of the machine does not fall on one of them.
    """
    options, ours = task.options, Ours(task)
    toolkits: list[Toolkit] = [ours] if options.only in (None, ours.name) else []
    chosen = [make for name, make in peers.items() if options.only in (None, name)]
    others = [make(task, fmean(ours.tokens)) for make in chosen]
    speeds: dict[str, list[dict[str, float]]] = defaultdict(list)
    facts: dict[str, dict[str, Any]] = {}

    def is_done(run: Run) -> bool:
        has_steps = len(run.ends) >= WARM_UP_STEPS + _LEAST_STEPS
        return has_steps and seconds_after_warm_up(run) >= seconds

    def time_one(toolkit: Toolkit, suffix: str = "") -> None:
        name, environment = toolkit.name + suffix, OUR_ALLOCATOR if suffix else None
        run = watch(toolkit, task.new_run(toolkit.name), options.threads, is_done, environment)
        speeds[name].append(speed := speed_of(run))
        facts[name] = {"setting": toolkit.setting, "parameters": run.parameters}
        print(f"  {name}: {speed['tokens_per_second']:,.0f} tokens/s", file=sys.stderr, flush=True)

    for _ in range(options.repeats):
        for toolkit in toolkits + others:
            time_one(toolkit)
        if others:
            best = max(others, key=lambda peer: _median(speeds[peer.name], "tokens_per_second"))
            time_one(best, WITH_OUR_ALLOCATOR)
    return {
        name: facts[name]
        | {key: spread([run[key] for run in runs]) for key in runs[0]}
        | {"runs": runs}
        for name, runs in speeds.items()
    }


def ratios(toolkits: Mapping[str, Any]) -> dict[str, float]:
    """Ours over the best peer's, which may be another for each figure; none if a side is absent."""
    peers = [name for name in toolkits if name != Ours.name and WITH_OUR_ALLOCATOR not in name]
    if Ours.name not in toolkits or not peers:
        return {}

    def ratio(key: str, best: Callable[..., float], names: Sequence[str]) -> float:
        theirs = best(toolkits[name][key]["median"] for name in names)
        return float(toolkits[Ours.name][key]["median"] / theirs)

    tuned = [name for name in toolkits if WITH_OUR_ALLOCATOR in name]
    return {
        "speed": ratio("tokens_per_second", max, peers),
        "speed_with_our_allocator": ratio("tokens_per_second", max, tuned),
        "memory": ratio("peak_megabytes", min, peers),
        "first_step": ratio("first_step_seconds", min, peers),
    }


def table(toolkits: Mapping[str, Any]) -> list[str]:
    layout = "{:25}{:18}{:>11}{:>14}{:>26}{:>9}{:>20}"
    heads = "", "setting", "parameters", "tokens/batch", "tokens/s", "peak MB", "first step, s"
    lines = [layout.format(*heads)]
    for name, figures in toolkits.items():
        lines.append(
            layout.format(
                name,
                figures["setting"],
                f"{figures['parameters']:,}",
                f"{figures['tokens_per_batch']['median']:,.0f}",
                _with_range(figures["tokens_per_second"], ",.0f"),
                f"{figures['peak_megabytes']['median']:,.0f}",
                _with_range(figures["first_step_seconds"], ".1f"),
            )
        )
    batches = [figures["tokens_per_batch"]["median"] for figures in toolkits.values()]
    if max(batches) > min(batches) * (1 + _BATCH_TOLERANCE):
        lines.append(f"warning: the mean batches differ by over {_BATCH_TOLERANCE:.0%}")
    return [
        *lines,
        f"Medians and ranges. Real target tokens, after {WARM_UP_STEPS} steps of warm-up.",
        "The first step is timed from the start of the process, with the subword model given.",
    ]


def _median(runs: Sequence[Mapping[str, float]], key: str) -> float:
    return median(run[key] for run in runs)


def _with_range(values: Mapping[str, float], style: str) -> str:
    return f"{values['median']:{style}} ({values['least']:{style}}-{values['most']:{style}})"
