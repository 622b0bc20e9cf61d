import random

import pytest

from runner import Experiment
from runner.evaluators import RMSE, Accuracy
from runner.training.examples import preview

COUNT = 200


def columns():
    draw = random.Random(0)
    return {
        "x": [draw.random() for _ in range(COUNT)],
        "town": [draw.choice("abc") for _ in range(COUNT)],
        "y": ["yes" if n % 4 == 0 else "no" for n in range(COUNT)],
    }


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def build(changes, numeric=(), categorical=(), regress=False):
        data = columns() | changes
        rows = [list(data), *zip(*data.values(), strict=True)]
        (tmp_path / "a.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
        head = {"encoders": ["<table>"], "data_id": "y"}
        labels = {"class": "vocabulary.labels", "datasets": ["<file>"], "series_ids": ["y"]}
        sections = {
            "main": {
                "output": "out",
                "train_dataset": "<file>",
                "trainer": "<trainer>",
                "runners": ["<runner>"],
                "evaluation": [("y", RMSE if regress else Accuracy)],
                "epochs": 1,
            },
            "file": {"class": "dataset.from_file", "path": "a.csv"},
            "columns": {
                "class": "vocabulary.columns",
                "datasets": ["<file>"],
                "numeric": ["x", *numeric],
                "categorical": ["town", *categorical],
            },
            "table": {"class": "encoders.TableEncoder", "vocabulary": "<columns>"},
            "head": {"class": "decoders.Classifier", "vocabulary": "<labels>", **head},
            "trainer": {"class": "trainers.CrossEntropyTrainer", "decoders": ["<head>"]},
            "runner": {"class": "runners.GreedyRunner", "decoder": "<head>", "output_series": "y"},
        }
        if regress:
            sections["head"] = {"class": "decoders.SequenceRegressor", **head}
            sections["runner"]["class"] = "runners.RegressionRunner"
        return Experiment(sections | ({} if regress else {"labels": labels}), quiet=True)

    return build


def test_a_sound_table_has_no_warning_and_a_baseline(experiment):
    sound = experiment({})
    assert sound.check() == []
    assert "Always answering 'no' would score Accuracy 0.75" in sound.summary()
    numbers = experiment({"y": [1, 3] * (COUNT // 2)}, regress=True)
    assert numbers.check() == [] and "the mean would score RMSE 1 " in numbers.summary()


IS_YES = [int(each == "yes") for each in columns()["y"]]


@pytest.mark.parametrize(
    ("kind", "cells", "words"),
    [
        ("numeric", range(COUNT), "seems to be an id"),
        ("categorical", [f"u{n * 7919}" for n in range(COUNT)], "seems to be an id"),
        ("numeric", [3] * COUNT, "has the same value, '3'"),
        ("categorical", [f"{each}{n % 3}z" for n, each in enumerate(IS_YES)], "gives the target"),
        ("numeric", [each + n / 1000 for n, each in enumerate(IS_YES)], "gives the target"),
    ],
)
def test_a_useless_or_telling_column(experiment, kind, cells, words):
    (found,) = experiment({"odd": cells}, **{kind: ["odd"]}).check()
    assert f"column 'odd' of 'file' {words}" in found.message


def test_a_column_that_is_a_function_of_a_number_to_predict(experiment):
    prices = [random.Random(n).uniform(1, 9) for n in range(COUNT)]
    (found,) = experiment(
        {"y": prices, "tax": [x**3 for x in prices]}, ["tax"], regress=True
    ).check()
    assert "column 'tax' of 'file' gives the target 'y' away" in found.message


@pytest.mark.parametrize("odd", ["Yes", "yes.", "y es"])
def test_labels_that_nearly_agree(experiment, odd):
    (found,) = experiment({"y": [*columns()["y"][:-1], odd]}).check()
    assert f"are '{odd}', which is another class than 'yes'" in found.message
    assert found.location.line == COUNT + 1


def test_one_input_with_two_labels(experiment):
    data = columns()
    data["x"][9], data["town"][9] = data["x"][0], data["town"][0]
    (found,) = experiment(data).check()
    assert "has 'no', and line 2 has 'yes'" in found.message and found.location.line == 11


def test_validation_examples_that_also_train(project):
    for side in "src", "tgt":
        project.write(
            f"val.{side}", [*project.lines(f"val.{side}"), project.lines(f"train.{side}")[5]]
        )
    (found,) = project.diagnostics()
    assert "1 of the 21 examples of 'validation' also occur in 'train'" in found.message


def test_a_preview_shows_wrong_outputs_only(project):
    built = project.experiment("val_preview_num_examples=3", train_mode=True)
    assembly, validation = built._built(), built.model.val_dataset
    outputs = list(validation.get_series("target"))
    outputs[6] = outputs[17] = ["wrong"]
    lines = list(preview(assembly, validation, {"target": outputs}))
    assert [line.split()[0] for line in lines[::3]] == ["7", "18"]
