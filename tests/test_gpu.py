"""Tests that need a GPU, and are skipped without one."""

import subprocess
import sys

import pytest
import torch

from benchmarks.mutants import Mutant, outcome
from benchmarks.slivers import EXAMPLES
from runner import Experiment
from runner.decoders import ModuleDecoder
from runner.errors import RunnerError
from runner.runners import ModuleRunner
from runner.trainers import CrossEntropyTrainer
from runner.training.step import TrainingState
from tests.support import distance, fit

pytestmark = pytest.mark.gpu
EXACT = "encoder.dropout=0.0", "adam.class=torch.optim.SGD", "adam.lr=0.1"


def test_float32_matches_the_cpu_and_its_run_loads_there(project):
    project.experiment(*EXACT, 'device="cpu"', 'output="cpu"').train()
    on_gpu = project.experiment(*EXACT, 'device="cuda"')
    on_gpu.train()
    assert distance(project.weights(), project.weights("cpu")) < 1e-3
    on_cpu = Experiment.load("out", ['device="cpu"'])
    assert on_cpu.score(["a b"], ["b a"]) == pytest.approx(on_gpu.score(["a b"], ["b a"]), abs=1e-3)


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_reduced_precision_learns_and_resumes(project, precision):
    changes = f'precision="{precision}"', "validation_period=100", "trainer.batches_per_update=2"
    project.experiment(*changes, "epochs=30").train()
    experiment = project.experiment(*changes, "epochs=60")
    experiment.train(resume=True)
    assert experiment.evaluate("train")["target/AccuracySeqLevel"] > 0.7
    assert experiment.n_best(["a b c"], 3)[0][0].output == experiment.predict(["a b c"])[0]


@pytest.mark.parametrize(
    "changes",
    [
        (),
        ('precision="float16"',),
        ("trainer.batches_per_update=2", "trainer.max_grad_norm=1.0", "trainer.l2_weight=1e-4"),
        ("recompute_activations=True", "trainer.clip_norm=1.0"),
    ],
)
def test_no_step_waits_for_the_gpu(project, monkeypatch, changes):
    take_step = TrainingState.take_step

    def watched(state):
        torch.cuda.set_sync_debug_mode("error" if state.step > 1 else "default")
        try:
            take_step(state)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainingState, "take_step", watched)
    project.experiment('precision="auto"', *changes).train()
    losses = [each["loss"] for each in project.metrics(kind="train")]
    assert losses[-1] < losses[0]


def test_compiled_blocks_train_as_plain_ones_do(project):
    project.experiment(*EXACT, 'output="plain"').train()
    project.experiment(*EXACT, "compile=True").train()
    assert distance(project.weights(), project.weights("plain")) < 1e-3


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_each_example_trains(example):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert outcome(Mutant(example.name, example.read_text(encoding="utf-8"), "")) == "trained"
    assert torch.cuda.max_memory_allocated() > before


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_two_gpus_match_one(project):
    project.experiment(*EXACT, 'output="one"').train()
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    flags = [piece for change in EXACT for piece in ("-s", change)]
    train = ["--nproc-per-node=2", "-m", "runner", "train", "exp.ini", *flags]
    subprocess.run([sys.executable, *launch, *train], check=True, timeout=300)
    assert distance(project.weights(), project.weights("one")) < 1e-3


def test_fractional_class_numbers_are_refused():
    decoder = ModuleDecoder(torch.nn.Linear(1, 3), ["x"], "y", torch.nn.CrossEntropyLoss)
    data = {"x": [[0.0], [1.0]], "y": [0.5, 1.5]}
    with pytest.raises(RunnerError, match="not class numbers"):
        fit(CrossEntropyTrainer([decoder]), [ModuleRunner("y", decoder)], data, data, 1)
