"""Given an INI file in place of its run folder, a command runs the model as it was trained."""

import pytest

from runner import Experiment

SOURCES, TARGETS = ["a b c", "D E"], ["c b a", "e d"]
CODE = """\
import torch


class Activation(torch.nn.Module):
    def forward(self, x):
        return torch.{}(x)


def lower(tokens):
    return [each.lower() for each in tokens]
"""


def scores(experiment):
    return experiment.score(SOURCES, TARGETS)


def warnings_of(experiment):
    return [each.message for each in experiment._built().builder.diagnostics]


def test_the_overrides_of_the_training_hold(project):
    project.experiment("max_steps=2", "encoder.n_heads=8").train()
    from_ini = project.experiment(strict=True)
    assert scores(from_ini) == scores(Experiment.load("out"))
    assert scores(project.experiment("encoder.n_heads=2")) != scores(from_ini)


def test_an_edit_of_the_model_is_set_aside_and_one_of_the_decoding_counts(project):
    project.experiment("max_steps=2").train()
    project.edit("n_heads=2", "n_heads=8")
    project.edit("max_output_len=9", "max_output_len=4")
    project.edit('output_series="target"', 'output_series="renamed"')
    edited = project.experiment()
    assert scores(edited) == pytest.approx(scores(Experiment.load("out")))
    assert warnings_of(edited) == ["encoder.n_heads is 8 here, but the run was trained with 2"]
    assert all(len(each.split()) <= 4 for each in edited.predict(SOURCES, "renamed"))


def test_the_preprocessing_and_the_code_are_those_of_the_training(project):
    (project.folder / "mine.py").write_text(CODE.format("tanh"))
    project.edit("input_sequence=<embedded>", "input_sequence=<bent>")
    project.append("[bent]\nclass=encoders.SequenceModule\ninput_sequence=<embedded>\nmodule=<act>")
    project.append("[act]\nclass=mine.Activation")
    plain = 'series=["source", "target"]\ndata=["val.src", "val.tgt"]'
    lowered = 'series=["raw", "source", "target"]\ndata=["val.src", (mine.lower, "raw"), "val.tgt"]'
    project.edit(plain, lowered)
    project.experiment("max_steps=2").train()
    project.edit(lowered, plain)
    (project.folder / "mine.py").write_text(CODE.format("sin"))
    edited = project.experiment()
    assert scores(edited) == scores(Experiment.load("out"))
    assert warnings_of(edited) == ["mine.py has changed since the training"]
