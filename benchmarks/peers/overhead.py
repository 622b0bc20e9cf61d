"""What the runner itself costs: a small classifier, against a hand-written torch loop."""

import re
import sys
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.measuring import OUR_ALLOCATOR, RUNNER
from benchmarks.peers.figures import spread, verdict
from benchmarks.peers.options import Options
from benchmarks.peers.recipe import Recipe
from benchmarks.peers.task import SOURCE, TARGET, write_lines
from benchmarks.peers.watching import Event, Step, watch
from runner.experiment import Experiment
from runner.readers import read_lines

_CLASSES = 150
_OURS, _LOOP = "runner", "plain loop"


class _Training:
    """A command that logs its loss every `period` steps. Each such line counts as one `Step`."""

    setting = ""

    def __init__(self, name: str, words: list[str], variables: dict[str, str], period: int) -> None:
        self.name, self._words, self._variables, self._period = name, words, variables, period
        self.loss = 0.0

    def command(self, folder: Path) -> tuple[list[str], dict[str, str]]:
        return self._words, self._variables

    def parse(self, line: str, folder: Path) -> Event | None:
        if not (logged := re.match(r"step (\d+) .* loss (\S+)", line)):
            return None
        self.loss = float(logged[2])
        return Step(int(logged[1]) // self._period, 0)


def measure(options: Options) -> dict[str, Any]:
    recipe, folder = Recipe("overhead"), Path(tempfile.mkdtemp("", "overhead-", options.work))
    period = recipe["main.logging_period"]
    _write_data(options.data / "raw", folder)
    variable, change = f'data="{folder}"', f'precision="{options.precision}"'
    precision = _write_for_loop(recipe, variable, change, folder)
    ours = [*RUNNER, "train", str(recipe.path), "-v", variable, "-s", change]
    loop = [sys.executable, "-P", str(Path(__file__).with_name("overhead_loop.py"))]
    trainings = [
        _Training(_OURS, ours, {}, period),
        _Training(_LOOP, [*loop, f"{folder}/given.pt"], OUR_ALLOCATOR, period),
    ]
    seconds: dict[str, list[list[float]]] = {each.name: [] for each in trainings}
    for _ in range(options.repeats):
        for each in trainings:
            run = watch(each, Path(tempfile.mkdtemp(dir=folder)), options.threads, lambda _: False)
            # The first period is the warm-up.
            seconds[each.name].append([end - start for start, end in pairwise(run.ends)])
    sides: dict[str, Any] = {}
    for each in trainings:
        runs = seconds[each.name]
        # Every run has the same batches, so each period's median leaves out the slow spells.
        usual = sum(map(median, zip(*runs, strict=True)))
        sides[each.name] = {
            "steps_per_second": period * len(runs[0]) / usual,
            "whole_runs": spread([period * len(run) / sum(run) for run in runs]),
            "last_loss": each.loss,
        }
    ratio = sides[_LOOP]["steps_per_second"] / sides[_OURS]["steps_per_second"]
    return {"precision": precision, "sides": sides, "time_ratio": ratio}


def report(result: dict[str, Any]) -> str:
    lines = [
        f"{name:12}{side['steps_per_second']:7.1f} steps/s "
        f"({side['whole_runs']['least']:.1f}-{side['whole_runs']['most']:.1f}), "
        f"last loss {side['last_loss']:.3f}"
        for name, side in result["sides"].items()
    ]
    same = f"Both have the same first weights, batches and allocator, in {result['precision']}."
    return "\n".join([*lines, same, verdict("time of a step", result["time_ratio"], 1.05, False)])


def _write_data(raw: Path, folder: Path) -> None:
    """The label of a sentence is the second word of its translation, if that is a common one."""
    write_lines(folder / "text", list(read_lines(raw / f"train.{SOURCE}.gz")))
    words = ["".join(line.split()[1:2]) for line in read_lines(raw / f"train.{TARGET}.gz")]
    common = dict(Counter(filter(None, words)).most_common(_CLASSES - 1))
    write_lines(folder / "labels", [word if word in common else "other" for word in words])


def _write_for_loop(recipe: Recipe, variable: str, change: str, folder: Path) -> str:
    """Save what the runner will train on, and return its precision."""
    changes = [change, f'output="{folder}/unused"']
    plan = Experiment(recipe.path, config_changes=changes, variables=[variable])._plan()
    corpus, feed = plan.corpora[plan.leading], plan.new_feeds()[plan.leading]
    everything = corpus.take(range(len(corpus)))
    tensors = {field.series: everything[field] for field in corpus.fields}
    steps, dtype = recipe["main.max_steps"], plan.assembly.hardware.dtype
    given = {
        "ids": tensors["text"],
        "lengths": (tensors["text"] != 0).sum(dim=1),
        "labels": tensors["label"],
        "batches": [torch.from_numpy(feed.next().indices) for _ in range(steps)],
        "weights": [each.detach() for each in plan.assembly.graph.parameters()],
        "rate": recipe["adam.lr"],
        "period": recipe["main.logging_period"],
        "bfloat16": dtype == torch.bfloat16,
    }
    torch.save(given, folder / "given.pt")
    return str(dtype).removeprefix("torch.")
