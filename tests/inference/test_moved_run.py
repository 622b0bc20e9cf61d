"""A run folder that was moved, and whose data, INI and modules are gone."""

import io
import json
import math
import shutil
import sys

import pytest

from runner import Experiment
from runner.cli import main
from runner.dataset import BatchingScheme, Dataset
from runner.errors import RunnerError
from runner.nn._cpu import int8_levels
from tests.support import Project

INPUTS = ["A B C", "", "F E", "D D A B"]
OUTPUTS = ["c b a", "", "e f", "b a d d"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        project = Project(home)
        project.write("helper.py", ["def fold(word): return word.lower()"])
        project.write(
            "mine.py", ["import helper", "def lower(x): return list(map(helper.fold, x))"]
        )
        project.write("merges", ["x y"])
        project.append('[bpe]\nclass=processors.BPEPreprocessor\nmerge_file="merges"')
        for name in "train", "val":
            project.edit(
                f'series=["source", "target"]\ndata=["{name}.src", "{name}.tgt"]',
                f'series=["raw", "target", "low", "source"]\n'
                f'data=["{name}.src", "{name}.tgt", (mine.lower, "raw"), (<bpe>, "low")]',
            )
        changes = "epochs=40", "validation_period=200", "save_n_best=2", "logging_period=100"
        project.append("[decay]\nclass=schedules.LinearDecay")
        project.experiment(*changes, "trainer.schedule=<decay>").train()
    moved = shutil.move(home / "out", tmp_path_factory.mktemp("elsewhere") / "a run")
    shutil.rmtree(home)
    return str(moved)


@pytest.fixture
def command(project, monkeypatch, capsys):
    def call(*arguments, stdin="", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        assert main(list(arguments)) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out.split("\n")[:-1]

    return call


def test_predict(run):
    experiment = Experiment.load(run)
    assert experiment.predict(INPUTS) == OUTPUTS
    assert experiment.predict({"source": [["a", "b"]]}) == ["b a"]
    assert experiment.predict([]) == []
    with pytest.raises(RunnerError, match="not one string"):
        experiment.predict("a b")


def test_n_best_scores_are_the_scores_of_those_targets(run):
    experiment = Experiment.load(run)
    (found,) = experiment.n_best(["A B C"], 3)
    outputs = [each.output for each in found]
    assert outputs[0] == "c b a" and len(set(outputs)) == 3
    scores = experiment.score(["A B C"] * 3, outputs)
    assert [each.score for each in found] == pytest.approx(scores, abs=1e-4)


def test_an_ensemble_averages_probabilities(run):
    def first_token(*slots):
        checkpoints = [f"{run}/variables.data.{slot}" for slot in slots]
        return math.exp(Experiment.load(run, checkpoints=checkpoints).score(["A B"], [""])[0])

    assert first_token(0) != pytest.approx(first_token(1), rel=0.01, abs=0)
    mean = (first_token(0) + first_token(1)) / 2
    assert first_token(0, 1) == pytest.approx(mean, rel=1e-4, abs=0)


def test_batching_changes_no_output(run, project):
    experiment, data = Experiment.load(run), {"source": project.lines("val.src")}
    schemes = [BatchingScheme(1), BatchingScheme(7), BatchingScheme(batch_tokens=30)]
    outputs = [experiment.run_model(Dataset("data", data, scheme))[1] for scheme in schemes]
    assert outputs[0] == outputs[1] == outputs[2]


def test_the_pipe_keeps_one_line_for_each_line(run, command):
    assert command("run", run, stdin="\ufeffA B\rC\r\n\nF\u2028E\nD D A B") == OUTPUTS
    assert command("run", run) == []


def test_files_n_best_lists_and_scores(run, command, project):
    project.write("in", INPUTS)
    command("run", run, "--input", "raw=in", "--output", "target=new/out")
    assert project.lines("new/out") == OUTPUTS
    rows = [line.split("\t") for line in command("run", run, "--input", "raw=in", "--n-best", "2")]
    assert [row[0] for row in rows] == ["1", "1", "2", "3", "3", "4", "4"]
    assert rows[0][2] == "c b a"
    project.write("targets", ["b a", "a b"])
    right, wrong = map(float, command("run", run, "--score", "targets", stdin="A B\nA B\n"))
    assert right > -0.5 > -3 > wrong


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--input", "rwa=test.src"], "did you mean 'raw'"),
        (["--input", "raw=nothing"], "nothing"),
        (["--input", "target=test.src"], "also needs series 'raw'"),
        (["--output", "taget=x"], "did you mean 'target'"),
        (["--input", "raw=test.src", "--output", "target=test.src"], "overwrite an input"),
        (["--checkpoint", "nowhere"], "no weights"),
        (["-s", "decoder.ff_hidden_size=8"], "of shape [40, 32]"),
        (["--score", "val.tgt"], "20"),
    ],
)
def test_mistakes_are_explained(run, command, flags, words):
    assert words in command("run", run, *flags, stdin="A\n", status=1)


@pytest.mark.skipif(int8_levels() is None, reason="this CPU has no int8")
def test_int8_moves_the_scores_a_little_and_keeps_the_outputs(run, command):
    assert command("run", run, "--int8", stdin="\n".join(INPUTS)) == OUTPUTS
    exact, rounded = (
        Experiment.load(run, ['precision="float32"'], int8=int8).score(INPUTS, INPUTS)
        for int8 in (False, True)
    )
    assert rounded == pytest.approx(exact, rel=0.05, abs=0.05)
    assert rounded != pytest.approx(exact, abs=1e-4)


def test_int8_is_refused_where_the_cpu_has_none(run, command, monkeypatch):
    monkeypatch.setattr("runner.inference.int8_levels", lambda: None)
    assert "int8 needs an x86 CPU" in command("run", run, "--int8", status=1)


def test_a_data_file(run, command, project):
    text = (
        '[main]\ntest_datasets=[<data>]\n[data]\nclass=dataset.load\nseries=["source", "target"]\n'
        'data=["train.src", "train.tgt"]\noutputs=[("target", "result")]'
    )
    project.write("data.ini", [text])
    (scores,) = json.loads("\n".join(command("run", run, "data.ini", "--json", "-")))
    pairs = zip(project.lines("result"), project.lines("train.tgt"), strict=True)
    assert scores["target/AccuracySeqLevel"] == sum(a == b for a, b in pairs) / 160 > 0.9
    if int8_levels() is not None:
        lines = command("run", run, "data.ini", "--json", "-", "--int8")
        (rounded,) = json.loads("\n".join(lines))
        assert rounded != scores
        assert rounded["target/AccuracySeqLevel"] > 0.9
    project.write("data.ini", [text.replace('"source"', '"src"')])
    assert "data.ini:5:8: error: dataset 'data'" in command("run", run, "data.ini", status=1)


def test_a_task_of_a_job_array(run, command, project, monkeypatch):
    project.write(
        "data.ini",
        ["[main]", "test_datasets=[<data>]", "[data]", "class=dataset.load", 'series=["source"]',
         'data=["train.src"]', 'outputs=[("target", "part")]'],
    )  # fmt: skip
    monkeypatch.setenv("SGE_TASK_ID", "4")
    monkeypatch.setenv("SGE_TASK_STEPSIZE", "3")
    command("run", run, "data.ini", "--grid")
    assert project.lines("part.0000000003") == project.lines("train.tgt")[3:6]


def test_a_later_format_is_refused(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "run.json").write_text('{"format": 99}')
    with pytest.raises(RunnerError, match="later version"):
        Experiment.load(copy)
