"""The time from the start of the process to a validation BLEU, against Eole.

Both decode greedily at the same steps, and have the same scorer. That time is left out.
Each side runs once, whatever the repeats are.
"""

import sys
from statistics import fmean
from typing import Any

from benchmarks.peers.eole import Eole
from benchmarks.peers.figures import speed_of, training_seconds, verdict
from benchmarks.peers.options import Options
from benchmarks.peers.ours import Ours
from benchmarks.peers.recipe import Recipe
from benchmarks.peers.task import Task
from benchmarks.peers.watching import Run, Toolkit, watch


def measure(options: Options) -> dict[str, Any]:
    task = Task.prepare(Recipe("quality"), options.data / "tok", options)
    ours = Ours(task)
    toolkits: list[Toolkit] = [ours] if options.only != "eole" else []
    if options.only != "runner":
        toolkits.append(Eole(task, fmean(ours.tokens)))
    sides = {}
    for toolkit in toolkits:
        try:
            sides[toolkit.name] = _train(toolkit, task)
        except Exception as error:  # The other side's long run is still worth having.
            sides[toolkit.name] = {"error": f"{type(error).__name__}: {error}"}
    own, theirs = (sides.get(name, {}).get("seconds") for name in (Ours.name, Eole.name))
    return {
        "bleu": options.bleu,
        "precision": "bfloat16" if task.bfloat16 else "float32",
        "toolkits": sides,
        "ratio": own / theirs if own and theirs else None,
    }


def _train(toolkit: Toolkit, task: Task) -> dict[str, Any]:
    goal, shown = task.options.bleu, set[int]()

    def is_done(run: Run) -> bool:
        for step in run.bleu_by_step.keys() - shown:
            shown.add(step)
            progress = f"{training_seconds(run, step):.0f} s, {run.bleu_by_step[step]:.2f} BLEU"
            print(f"  {toolkit.name}: step {step}, {progress}", file=sys.stderr, flush=True)
        return any(bleu >= goal for bleu in run.bleu_by_step.values())

    run = watch(toolkit, task.new_run(toolkit.name), task.options.threads, is_done)
    if not run.bleu_by_step:
        raise RuntimeError(f"found no validation in the log of {toolkit.name}")
    return {"setting": toolkit.setting, **outcome(run, goal)}


def outcome(run: Run, goal: float) -> dict[str, Any]:
    """`seconds` is the time to the first validation that reached the goal, or None."""
    curve = [
        {"step": step, "seconds": training_seconds(run, step), "bleu": bleu}
        for step, bleu in run.bleu_by_step.items()
    ]
    return {
        "seconds": next((point["seconds"] for point in curve if point["bleu"] >= goal), None),
        "parameters": run.parameters,
        "tokens_per_batch": speed_of(run)["tokens_per_batch"],
        "tokens_per_second": sum(run.tokens) / training_seconds(run, len(run.ends)),
        "curve": curve,
    }


def report(result: dict[str, Any]) -> str:
    lines = []
    for name, side in result["toolkits"].items():
        if "error" in side:
            lines.append(f"{name} failed: {side['error']}")
            continue
        last = side["curve"][-1]
        lines.append(
            f"{name} ({side['setting']}) {'reached' if side['seconds'] else 'ended at only'} "
            f"{last['bleu']:.2f} BLEU after {last['seconds']:.0f} s and {last['step']} steps; "
            f"{side['parameters']:,} parameters, {side['tokens_per_batch']:,.0f} tokens a batch, "
            f"{side['tokens_per_second']:,.0f} tokens/s"
        )
    if result["ratio"]:
        target = 1 / 2 if result["precision"] == "bfloat16" else 2 / 3
        what = f"time to {result['bleu']:g} BLEU over Eole's"
        lines.append(verdict(what, result["ratio"], target, higher_is_better=False))
    return "\n".join(lines)
