"""Starts each side's real command in turn, and compares what they cost."""

import json
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.fine_tuning import workload
from benchmarks.measuring import RUNNER, measure, thread_environment
from benchmarks.peers.figures import verdict
from benchmarks.peers.watching import Run, Step, watch

_HERE = Path(__file__).resolve().parent
# A model that has had so many steps ends its answers where a trained one does.
_STEPS_FOR_GENERATION = 16
# The least ratios of examples a second, by precision and peer.
_TARGETS = {"bfloat16": {"trl": 5, "plain": 3}, "float32": {"trl": 3}}
_ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class Options:
    """The paths are absolute. `python` is the peers' interpreter, and `run` a trained run."""

    data: Path
    work: Path
    python: Path
    model: str
    threads: int
    seconds: float
    repeats: int
    inputs: int | None
    run: Path | None


class _Ours:
    name = "runner"

    def __init__(self, options: Options, precision: str, steps: int = 1000) -> None:
        self.setting = precision
        variables = workload.LORA | {
            "model": options.model,
            "data": str(options.data / "devset.csv"),
            "batch_size": workload.BATCH_SIZE,
            "learning_rate": workload.LEARNING_RATE,
            "longest_answer": workload.LONGEST_ANSWER,
        }
        self._flags = ["-s", f"max_steps={steps}", "-s", f'precision="{precision}"']
        for name, value in variables.items():
            self._flags += ["-v", f"{name}={json.dumps(value)}"]

    def command(self, folder: Path) -> tuple[list[str], dict[str, str]]:
        command = [*RUNNER, "train", str(_HERE / "workload.ini"), *self._flags]
        # An empty cache makes each run encode the data and hash the weights again.
        return [*command, "-s", f'output="{folder}/run"'], {"RUNNER_CACHE": str(folder / "cache")}

    def parse(self, line: str, folder: Path) -> Step | None:
        step = re.match(r"step (\d+)  epoch ", line)
        return Step(int(step[1]), workload.BATCH_SIZE) if step else None


class _Peer:
    def __init__(self, name: str, options: Options, precision: str) -> None:
        self.name, self.setting, self._options = name, precision, options

    def command(self, folder: Path) -> tuple[list[str | Path], dict[str, str]]:
        options = self._options
        arguments = self.name, options.model, self.setting, options.data / "devset.csv"
        return [options.python, _HERE / "peer_sides.py", *arguments], {}

    def parse(self, line: str, folder: Path) -> Step | None:
        step = re.match(r"step (\d+) examples (\S+)", line)
        return Step(int(step[1]), float(step[2])) if step else None


def training(options: Options, precision: str, sides: list[str]) -> dict[str, dict[str, float]]:
    """Each side's median figures. The first step is its warm-up. A `Run` counts examples here."""

    def is_done(run: Run) -> bool:
        return len(run.ends) > 1 and run.ends[-1] - run.ends[0] >= options.seconds

    runs: dict[str, list[Run]] = {name: [] for name in sides}
    for name in sides * options.repeats:
        side = _Ours(options, precision) if name == "runner" else _Peer(name, options, precision)
        folder = _new_folder(options, f"{name}-{precision}")
        runs[name].append(watch(side, folder, options.threads, is_done))
    return {
        name: {
            "examples_per_second": median(map(_examples_per_second, own)),
            "peak_gigabytes": median(run.peak_megabytes for run in own) / 1024,
            "first_step_seconds": median(run.ends[0] for run in own),
            "steps": median(len(run.ends) for run in own),
        }
        for name, own in runs.items()
    }


def _examples_per_second(run: Run) -> float:
    return sum(run.tokens[1:]) / (run.ends[-1] - run.ends[0])


def training_report(figures: dict[str, dict[str, float]], precision: str) -> str:
    lines = [
        f"{name:7}{each['examples_per_second']:6.2f} examples/s, {each['peak_gigabytes']:.1f} GB, "
        f"first step after {each['first_step_seconds']:.1f} s ({each['steps']:g} steps)"
        for name, each in figures.items()
    ]
    targets: list[tuple[str, str, float]] = [
        *(("examples_per_second", *each) for each in _TARGETS[precision].items()),
        ("peak_gigabytes", "trl", 0.6),
        ("first_step_seconds", "trl", 1.0),
    ]
    for figure, peer, target in targets:
        if {"runner", peer} <= figures.keys():
            ratio = figures["runner"][figure] / figures[peer][figure]
            what = f"{figure.replace('_', ' ')}, runner / {peer}"
            lines.append(verdict(what, ratio, target, figure == "examples_per_second"))
    return "\n".join(lines)


def generation(options: Options, precision: str) -> dict[str, Any]:
    """Seconds from texts to texts, without loading, of `runner run` and of its merged export."""
    folder = _new_folder(options, "generation")
    environment = thread_environment(options.threads) | _ON_CPU
    if (run := options.run) is None:
        ours = _Ours(options, precision, _STEPS_FOR_GENERATION)
        watch(ours, folder, options.threads, is_done=lambda _: False)
        run = folder / "run"
    pairs = workload.read_pairs(options.data / "testset_w_refs.csv")
    distinct = list(dict(pairs).items())[: options.inputs]
    inputs, few, merged = folder / "inputs.csv", folder / "few.csv", folder / "merged"
    workload.write_pairs(inputs, distinct)
    workload.write_pairs(few, distinct[:2])
    measure([*RUNNER, "export", str(run), str(merged), "--input", f"mr={few}"], environment)

    cost, answers, theirs = (folder / name for name in ("cost.json", "ours.txt", "theirs.json"))
    timed = [sys.executable, _HERE.parent / "peers/timed_run.py", cost, "run", run]
    timed += ["-s", f'precision="{precision}"', "--input", f"mr={inputs}"]
    timed += ["--output", f"ref={answers}"]
    peer = [options.python, _HERE / "peer_sides.py", "generate", merged, precision, inputs, theirs]
    seconds = []
    for _ in range(options.repeats):
        for command in timed, peer:
            measure(list(map(str, command)), environment)
        seconds.append([json.loads(each.read_text())[0] for each in (cost, theirs)])
    own_answers = answers.read_text(encoding="utf-8").split("\n")[:-1]
    both = zip(own_answers, json.loads(theirs.read_text())[1], strict=True)
    return {
        "inputs": len(distinct),
        "equal_answers": sum(left == right for left, right in both),
        "runner_seconds": median(each[0] for each in seconds),
        "generate_seconds": median(each[1] for each in seconds),
    }


def generation_report(figures: dict[str, Any]) -> str:
    ours, theirs = figures["runner_seconds"], figures["generate_seconds"]
    return (
        f"runner {ours:.1f} s, generate {theirs:.1f} s; "
        f"{figures['equal_answers']} of {figures['inputs']} answers are equal\n"
        + verdict("speed, runner / generate", theirs / ours, 3)
    )


def _new_folder(options: Options, name: str) -> Path:
    return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=options.work))
