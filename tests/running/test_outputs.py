"""No output replaces an input, or a file that the experiment's runs did not write."""

import os
import shutil

import numpy as np
import pytest

from runner import Experiment
from runner.cli import main
from runner.errors import RunnerError
from runner.storage import cache_folder, why_unwritable

SHORT = "max_steps=1", "val_dataset=None"
VECTORS = """\
[vectors]
class=runners.RepresentationRunner
encoder=<encoder>
output_series="vectors"
"""


def errors(project, *changes):
    return [each.message for each in project.diagnostics(*changes) if each.severity == "error"]


def outputs(*paths):
    return "test.outputs=" + repr([("target", path) for path in paths])


def test_a_foreign_file_is_replaced_only_with_overwrite(project):
    references = project.lines("test.tgt")
    assert errors(project, outputs("test.tgt")) == [
        "'test.tgt' exists, and no run of this experiment wrote it"
    ]
    assert project.lines("test.tgt") == references
    project.experiment(*SHORT, outputs("test.tgt"), overwrite_output_dir=True).train()
    assert project.lines("test.tgt") != references


def test_an_experiment_replaces_what_its_own_runs_wrote(project):
    project.experiment(*SHORT, outputs("result")).train()
    assert errors(project, outputs("result"), 'output="second"') == []

    shutil.copy("exp.ini", "other.ini")
    with pytest.raises(RunnerError, match="no run of this experiment wrote it"):
        Experiment("other.ini", config_changes=[outputs("result"), 'output="other"']).check()
    project.write("result", ["corrected by hand"])
    assert errors(project, outputs("result"), 'output="second"') != []

    shutil.rmtree(cache_folder("written"))  # Another machine would lack this cache.
    project.experiment(*SHORT, outputs("result"), "max_steps=2").train(resume=True)
    assert len(project.lines("result")) == 10


def test_neither_a_pattern_of_parameters_nor_a_variable_makes_an_output_an_input(project):
    project.append('[vars]\nresult="result"')
    changes = 'test.outputs=[("target", $result)]', 'trainer.learning_rates=[("*", 1e-3)]'
    project.experiment(*SHORT, *changes).train()
    assert errors(project, *changes, 'output="second"') == []


def test_the_suffix_that_a_writer_adds_counts(project):
    np.save("x.npy", np.zeros((10, 2), "float32"))
    project.append(VECTORS)
    reads = (
        'test.series=["source", "x"]',
        'test.data=["test.src", ("x.npy", readers.single_tensor)]',
    )
    writes = "runners=[<greedy>, <vectors>]", 'test.outputs=[("vectors", "x")]'
    assert errors(project, *reads, *writes) == ["writing 'x.npy' would overwrite an input"]
    assert errors(project, *reads, writes[0], outputs("x")) == []  # Text gets no suffix.


def test_running_never_replaces_the_files_of_the_training(project, capsys, monkeypatch):
    project.experiment(*SHORT).train()
    monkeypatch.chdir("out")
    for victim in "../train.tgt", "../exp.ini":
        arguments = ["run", ".", "--input", "source=../test.src", "--output", f"target={victim}"]
        assert main(arguments) == 1
        assert "would overwrite an input" in capsys.readouterr().err


def test_a_data_ini_replaces_its_own_outputs_alone(project, capsys):
    project.experiment(*SHORT).train()
    data = "[main]\ntest_datasets=[<new>]\n[new]\nclass=dataset.load"
    files = 'series=["source"]\ndata=["val.src"]\noutputs=[("target", "{}")]'
    project.write("data.ini", [data, files.format("new.out")])
    assert [main(["run", "out", "data.ini"]) for _ in range(2)] == [0, 0]
    project.write("data.ini", [data, files.format("test.tgt")])
    assert main(["run", "out", "data.ini"]) == 1
    assert "no run of this experiment wrote it" in capsys.readouterr().err
    assert main(["run", "out", "data.ini", "--overwrite"]) == 0


@pytest.mark.parametrize(
    ("path", "message"),
    [("./a", "one of them would be lost"), ("a/b", "for a file and for a folder")],
)
def test_outputs_that_cannot_all_exist_are_refused(project, path, message):
    other = f'validation.outputs=[("target", "{path}")]', "test_datasets=[<test>, <validation>]"
    (found,) = errors(project, outputs("a"), *other)
    assert message in found


def test_a_file_cannot_be_replaced_in_a_folder_that_is_read_only(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)  # Root may write all.
    assert why_unwritable(str(tmp_path / "file")) == f"there is no permission to write '{tmp_path}'"


@pytest.mark.parametrize("writer", ["text_writer", "auto_writer"])
def test_a_word_that_the_writer_cannot_encode_is_found(project, writer):
    project.append(f'[latin]\nclass=writers.{writer}\nencoding="latin-1"')
    change = 'test.outputs=[("target", "result", <latin>)]'
    assert errors(project, change) == []
    project.write("train.src", ["€ a", *project.lines("train.src")[1:]])
    assert errors(project, change) == ["series 'target' can hold '€', which latin-1 cannot encode"]


def test_the_same_examples_may_be_written_twice_though_their_files_differ(project):
    project.write("part1", project.lines("test.src")[:4])
    project.write("part2", project.lines("test.src")[4:])
    project.append('[again:test]\ndata=["part?"]')
    found = project.diagnostics("test_datasets=[<test>, <again>]")
    assert [each.severity for each in found if "two outputs" in each.message] == ["warning"]
