"""Kill training at random moments, resume it, and compare its end with an unbroken run's.

python -m benchmarks.faults --kills 200
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.process import BaseProcess

import torch

from runner.run_folder.weights import Weights
from runner.training.checkpoint import Checkpoints
from runner.training.loop import Loop
from runner.training.step import TrainingState
from tests.support import Project

KINDS = {
    "Transformer": ["save_n_best=3", "average_checkpoints=True"],
    "streamed, accumulating": ["train.buffer_size=50", "trainer.batches_per_update=3"],
    "multitask": ["trainer=<both>"],
}
_COMMON = ["epochs=8", "checkpoint_period=3", "validation_period=7", "logging_period=2"]
_MULTITASK = """
[attention]
class=attention.Attention
encoder=<encoder>
[recurrent]
class=decoders.Decoder
encoders=[<encoder>]
attentions=[<attention>]
vocabulary=<words>
data_id="target"
embedding_size=8
max_output_len=9
dropout=0.2
[second:trainer]
decoders=[<recurrent>]
dataset=<validation>
[both]
class=trainers.MultitaskTrainer
trainers=[<trainer>, <trainer>, <second>]
"""
_PHASES = {
    "a step": (TrainingState, "take_step"),
    "a validation": (Loop, "_evaluate"),
    "saving a checkpoint": (Checkpoints, "save"),
    "saving weights": (Weights, "write"),
}
_NAMES = ["anything else", *_PHASES]
_KILLS_PER_RUN = 5
# Forked, so that each start costs no import of torch.
_FORK = multiprocessing.get_context("fork")
_phase = _FORK.RawValue("i", 0)


def _train(project: Project, changes: list[str]) -> None:
    def announced(method, number):
        @functools.wraps(method)
        def wrapper(*arguments, **keywords):
            _phase.value = number
            try:
                return method(*arguments, **keywords)
            finally:
                _phase.value = 0

        return wrapper

    for number, (owner, name) in enumerate(_PHASES.values(), 1):
        setattr(owner, name, announced(getattr(owner, name), number))
    project.experiment(*changes).train(resume=True)


def _start(project: Project, changes: list[str]) -> BaseProcess:
    _phase.value = 0
    process = _FORK.Process(target=_train, args=(project, changes))
    process.start()
    return process


def _kill(process: BaseProcess, draw: random.Random, seconds: float) -> str | None:
    """Kill it after a random delay, often waiting for a chosen phase. Returns the phase hit."""
    process.join(draw.uniform(0, seconds))
    wanted = draw.randrange(len(_NAMES))
    while wanted and _phase.value != wanted and process.is_alive():
        time.sleep(0.0002)
    time.sleep(draw.uniform(0, 0.002))
    if process.is_alive():
        os.kill(process.pid, signal.SIGKILL)
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise RuntimeError("a resumed run failed")
    return _NAMES[_phase.value] if process.exitcode else None


def _result(project: Project, run: str) -> tuple:
    folder = project.folder / run
    weights = {
        path.name: {
            key: each.numpy().tobytes() for key, each in project.weights(run, path.stem).items()
        }
        for path in folder.glob("*.safetensors")
    }
    texts = [(folder / name).read_text() for name in ("variables.data.best", "test.out")]
    return weights, texts, project.metrics(run)


def _into(run: str) -> list[str]:
    return [f'output="{run}"', f'test.outputs=[("target", "{run}/test.out")]']


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    draw, hits, runs, different = random.Random(options.seed), Counter(), 0, 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        project = Project(folder)
        project.append(_MULTITASK)
        project.experiment("max_steps=1").train()  # Do the late imports once, before forking.
        expected = {}
        for number, (kind, changes) in enumerate(KINDS.items()):
            started = time.monotonic()
            project.experiment(*_COMMON, *changes, *_into(f"whole{number}")).train()
            expected[kind] = time.monotonic() - started, _result(project, f"whole{number}")
        while hits.total() < options.kills:
            kind = list(KINDS)[runs % len(KINDS)]
            runs += 1
            changes = [*_COMMON, *KINDS[kind], *_into(f"cut{runs}")]
            seconds, unbroken = expected[kind]
            for _ in range(min(_KILLS_PER_RUN, options.kills - hits.total())):
                hits.update(filter(None, [_kill(_start(project, changes), draw, seconds / 2)]))
            _start(project, changes).join()
            if _result(project, f"cut{runs}") != unbroken:
                different += 1
                print(f"run {runs} ({kind}) ended differently")
    print(f"{hits.total()} kills:", ", ".join(f"{hits[name]} in {name}" for name in _NAMES))
    print(f"{runs - different} of {runs} runs ended bit-identical")
    return int(different > 0)


if __name__ == "__main__":
    sys.exit(main())
