"""The benchmark reads each toolkit's log, and gives every toolkit the same batches."""

import gzip
import json
import random

import pytest

from benchmarks.peers import eole, sockeye
from benchmarks.peers.options import Options
from benchmarks.peers.ours import Ours
from benchmarks.peers.recipe import Recipe
from benchmarks.peers.task import Task
from benchmarks.peers.watching import Score, Size, Step
from runner.experiment import Experiment
from runner.training.step import Meter


@pytest.mark.parametrize(
    ("progress", "batch", "expected"),
    [
        (" 7/100000", "1274/1456/91", Step(7, 1456)),
        ("1200/ 3000", " 812/ 940/ 9", Step(1200, 940)),
    ],
)
def test_eole_counts_are_those_of_the_target(progress, batch, expected):
    line = (
        f"[2026-01-02 17:38:52,897 INFO] Step {progress}; acc: 19.4; ppl: 428.35; xent: 6.06; "
        f"lr: 4.95e-04; sents:      91; bsz: {batch}; 3151/3601 tok/s;     45 sec;\n"
    )
    assert eole.parse_line(line) == expected


def test_other_lines_of_the_peers():
    assert eole.parse_line("[2026-01-02 INFO] * number of parameters: 7569728\n") == Size(7569728)
    assert eole.parse_line("[2026-01-02 INFO] Train steps: 3000\n") is None
    assert sockeye.parse_line("step 12 target tokens 1924\n") == Step(12, 1924)
    assert sockeye.parse_line("parameters 7618880\n") == Size(7618880)
    assert sockeye.parse_line("[INFO:sockeye.training] E=0 B=50\ttok/sec=2000.00\n") is None


def test_eole_batch_size_pays_for_padding_and_the_start_symbol():
    # 100 tokens are 10 targets of 9 subwords and </s>.
    assert eole.batch_size_for([(5, 9)] * 1000, 100) == 10 * 11
    assert eole.batch_size_for([(20, 9)] * 1000, 100) == 10 * 20


@pytest.fixture
def task(tmp_path):
    """A tiny version of the benchmark's recipe for quality, with made-up text."""
    generator = random.Random(0)
    for name in "train.en", "train.de", "val.en", "val.de":
        lines = [
            generator.choices(["ab", "cd", "ef"], k=generator.randint(1, 9)) for _ in range(40)
        ]
        text = "".join(" ".join(line) + "\n" for line in lines)
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    text = Recipe("quality.ini").path.read_text()
    for old, new in {5000: 14, 256: 8, 512: 8, 1536: 60, 3000: 7, 80: 12, 400: 2}.items():
        text = text.replace(f"={old}\n", f"={new}\n")
    (tmp_path / "tiny.ini").write_text(text.replace("depth=3", "depth=1"))
    options = Options(tmp_path, tmp_path, tmp_path, precision="float32")
    return Task.prepare(Recipe(tmp_path / "tiny.ini"), tmp_path, options)


def test_our_log_is_read_with_the_tokens_that_training_saw(task, capsys, monkeypatch):
    ours, folder, seen = Ours(task), task.new_run("runner"), []
    command, _ = ours.command(folder)
    changes = [command[at + 1] for at, flag in enumerate(command) if flag == "-s"]
    add = Meter.add

    def counting(meter, objectives, measured):
        seen.append(int(measured[0][1]))  # This is the number that divides the loss.
        add(meter, objectives, measured)

    monkeypatch.setattr(Meter, "add", counting)
    Experiment(task.recipe.path, config_changes=changes, variables={"data": str(task.data)}).train()

    events = [ours.parse(line, folder) for line in capsys.readouterr().err.splitlines()]
    size, *steps, score = (event for event in events if event is not None)
    assert steps == [Step(number, tokens) for number, tokens in enumerate(seen, 1)]
    assert len(steps) == 7
    assert isinstance(size, Size) and isinstance(score, Score)
    logged = json.loads((folder / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert score.bleu == pytest.approx(logged["target/BLEU-4"], rel=1e-3)
