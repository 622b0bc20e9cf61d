"""Classes and tags, from the files to the scores."""

import json
import shutil
from pathlib import Path

import pytest

from runner import Experiment
from runner.dataset import Dataset
from runner.errors import RunnerError

# A run of a classifier and a tagger, saved when vocabularies had format 1. Never make it again.
STORED = Path(__file__).parents[1] / "stored/labels"
TEXTS = ["a b", "c d", "a b x", "c d x"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def train(*changes):
    experiment = Experiment("exp.ini", config_changes=['output="new"', *changes], quiet=True)
    experiment.train()
    return experiment.evaluate()


def test_classes_that_share_a_first_word_stay_apart(folder):
    Path("city.txt").write_text("New York\nNew  Delhi\nNew York\nNew Delhi\n")
    assert train('evaluation=[("city", evaluators.Accuracy)]')["city/Accuracy"] == 1
    loaded = Experiment.load("new")
    assert loaded.predict(TEXTS[:2]) == ["New York", "New Delhi"]
    # A class that is wrong by one of its two words is wholly wrong, and -100 is not counted.
    cities = ["New York", "New York", "-100", ["New", "Delhi"]]
    scores = loaded.evaluate(Dataset("other", {"text": TEXTS, "city": cities}))
    assert scores["city/Accuracy"] == pytest.approx(2 / 3)


def test_minus_100_is_neither_learnt_nor_predicted_nor_scored(folder):
    Path("city.txt").write_text("Oslo\nRome\n-100\n-100\n")
    assert train()["tags/AccuracySeqLevel"] == 1
    loaded = Experiment.load("new")
    assert loaded.predict(TEXTS) == ["Oslo", "Rome"] * 2
    assert set(" ".join(loaded.predict(TEXTS, "tags")).split()) == set("ABCD")
    padded, ignored = loaded.score(["a b x"] * 2, ["A B <pad>", "A B -100"], "tags")
    assert ignored == padded > -0.1


def test_unknown_is_never_predicted(folder):
    experiment = Experiment("exp.ini", config_changes=['output="new"', "max_steps=1"], quiet=True)
    experiment.train()
    for part in map(experiment.section, ["classifier", "tagger"]):
        part.output.bias.detach()[3:5] += 1000 * part.output.bias.new_tensor([2, 1])
    assert experiment.predict(["a b"]) == ["New York"]
    assert experiment.predict(["a b"], "tags") == ["A A"]


@pytest.mark.parametrize("source", ["run", "exp.ini"])
def test_a_run_of_format_1_predicts_and_resumes_with_its_own_labels(folder, source):
    assert Experiment.load("run").predict(TEXTS) == ["New", "Rome"] * 2
    for steps in 33, 36:
        experiment = Experiment(source, config_changes=[f"max_steps={steps}"], quiet=True)
        experiment.train(resume=True, allow_changes=True)
        scores = experiment.evaluate()
        assert scores["city/train_xent"] < 0.01 and scores["tags/AccuracySeqLevel"] == 1
        assert json.loads(Path("run/run.json").read_text())["finished"]["step"] == steps
    log = Path("run/experiment.log").read_text()
    assert "Resuming from step 33" in log and "only the first as its label" in log
    assert Experiment.load("run").predict(TEXTS) == ["New", "Rome"] * 2
    assert "-100" not in Experiment.load("run").predict(["x"], "tags")


def test_weights_fit_labels_of_the_same_ids(folder):
    Path("city.txt").write_text("New\nRome\nYork\nRome\n")
    assert (
        Experiment(
            "exp.ini", config_changes=['classifier.load_checkpoint="run/variables.data"']
        ).check()
        == []
    )
    Path("city.txt").write_text("Oslo\nRome\nYork\nRome\n")
    with pytest.raises(RunnerError, match="another vocabulary"):
        Experiment(
            "exp.ini", config_changes=['classifier.load_checkpoint="run/variables.data"']
        ).check()
