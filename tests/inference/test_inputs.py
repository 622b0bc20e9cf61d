"""New input for a trained model: its limits, its readers, and the files that it comes from."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest

from runner import Experiment
from runner.cli import _run, main
from runner.dataset import Dataset, load
from runner.decoders import SequenceLabeler
from runner.encoders import EmbeddedSequence, RecurrentEncoder, SequenceSplitter, TemporalFiller
from runner.errors import RunnerError
from runner.runners import LabelRunner
from runner.trainers import CrossEntropyTrainer
from runner.vocabulary import characters
from tests.support import LETTERS, VOCABULARY, Project, adam, fit, sentences

BEAM = """
[beam]
class=decoders.BeamSearchDecoder
parent_decoder=<decoder>
beam_size=3
[search]
class=runners.BeamSearchRunner
decoder=<beam>
output_series="target"
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A Transformer that was briefly trained on a table, and reads at most 4 tokens."""
    home = tmp_path_factory.mktemp("table")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        project = Project(home)
        rows = map("\t".join, zip(*map(project.lines, ["val.src", "val.tgt"]), strict=True))
        project.write("val.tsv", ["from\tto", *rows])
        project.edit('["val.src", "val.tgt"]', '[("val.tsv", <from>), ("val.tsv", <to>)]')
        project.append('[from]\nclass=readers.tsv_reader\ncolumn="from"\n[to:from]\ncolumn="to"')
        project.append(BEAM)
        project.experiment("embedded.max_length=5", "runners=[<search>]", "epochs=1").train()
    return str(home / "out")


@pytest.fixture
def command(project, monkeypatch, capsys):
    def call(*arguments, stdin="", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        assert main(["run", *arguments]) == status
        return capsys.readouterr()

    return call


def test_the_check_counts_what_is_cut(project):
    project.write("test.src", ["a b"] * 9 + ["a b c d e f"])
    experiment = project.experiment("embedded.max_length=5")
    experiment.check()
    (line,) = [each for each in experiment.summary().splitlines() if " cut" in each]
    assert line.split()[0] == "test" and line.endswith(", 1 cut")


def test_each_part_of_a_pipe_reports_what_is_cut(run, command, monkeypatch):
    monkeypatch.setattr(_run, "_CHUNK", 2)
    text = "a\nb\nc\na b c d e f\n"
    printed = command(run, stdin=text)
    assert printed.out.count("\n") == 4
    assert "<source>:4" in printed.err and "max_length of 'embedded' (5)" in printed.err
    command(run, "--strict", stdin=text, status=1)
    with pytest.warns(UserWarning, match="1 of the 4 examples .* are cut"):
        Experiment.load(run).predict(text.splitlines())


@pytest.mark.parametrize("count", [0, 4, 5])
def test_files_are_read_and_written_in_chunks(reverser, command, monkeypatch, project, count):
    run = str(reverser)
    lines = ["a", "b c", "", "d a b", "e"][:count]
    project.write("new.txt", lines)
    whole = command(run, stdin="".join(f"{each}\n" for each in lines)).out
    monkeypatch.setattr(_run, "_CHUNK", 2)
    command(run, "--input", "source=new.txt", "--output", "target=new.out")
    assert (project.folder / "new.out").read_text() == whole and whole.count("\n") == count


def test_a_late_fault_leaves_the_earlier_output(reverser, command, monkeypatch, project):
    (project.folder / "new.txt").write_text("a\nb\nc\n" + "a " * 20_000)
    project.write("new.out", ["kept"])
    monkeypatch.setattr(_run, "_CHUNK", 2)
    files = "--input", "source=new.txt", "--output", "target=new.out"
    assert "new.txt:4" in command(str(reverser), *files, status=1).err
    assert project.lines("new.out") == ["kept"]


def test_a_line_that_would_take_minutes_is_refused(run, command, project):
    printed = command(run, "-s", "embedded.max_length=None", stdin="a\n" + "a " * 10_000, status=1)
    assert "<source>:2" in printed.err and "the limit of 'encoder' is 10,000" in printed.err
    project.write("train.src", ["a " * 10_000, *project.lines("train.src")[1:]])
    (found,) = project.diagnostics()
    assert (found.location.file, found.location.line, found.severity) == ("train.src", 1, "error")
    assert project.diagnostics("train.max_length=9") == []


def tags(encoder, train, test, steps=1):
    decoder = SequenceLabeler(VOCABULARY, "target", [encoder])
    trainer = CrossEntropyTrainer([decoder]).configure(optimizer=adam(0.1))
    runner = LabelRunner("out", decoder, postprocess=lambda rows: [[*row, "."] for row in rows])
    return fit(trainer, [runner], train, test, steps)[0]["out"]


def test_a_part_declares_the_most_positions_that_it_takes():
    encoder = RecurrentEncoder(SequenceSplitter(EmbeddedSequence(VOCABULARY, "source", 4), 2), [4])
    encoder.max_positions = 7
    train = {"source": ["a b c"], "target": ["a a b b c c"]}
    with pytest.raises(RunnerError, match=r"has 4 positions, and the limit of .* is 3"):
        tags(encoder, train, {"source": ["a b c d"]})


@pytest.mark.parametrize("options", [{"max_length": 3}, {"max_length": 1, "add_end_symbol": True}])
def test_a_tagger_tags_every_token(options):
    train, test = sentences(64), sentences(9, seed=1, shortest=0, longest=14)
    encoder = EmbeddedSequence(VOCABULARY, "source", 16, **options)
    with pytest.warns(UserWarning, match="tagged in pieces"):
        found = tags(encoder, {"source": train, "target": train}, {"source": test}, steps=30)
    assert found == [[*each, "."] for each in test]


def test_a_tagger_tags_every_frame():
    labels = sentences(64, longest=9)
    frames = [np.eye(6)[list(map(LETTERS.index, each))] for each in labels]
    data = {"frames": frames, "target": labels}
    with pytest.warns(UserWarning, match="tagged in pieces"):
        found = tags(TemporalFiller("frames", 6, max_input_len=4), data, data, steps=30)
    assert found == [[*each, "."] for each in labels]


def test_a_tagger_of_characters_refuses_what_it_cannot_split():
    train = {"source": ["ab"], "target": ["a b"]}
    letters = characters([Dataset("train", train)], ["source"])
    with pytest.raises(RunnerError, match="cannot be tagged in full"):
        tags(EmbeddedSequence(letters, "source", 4, max_length=3), train, {"source": ["ab ab"]})


def test_a_tagger_refuses_a_line_of_too_many_pieces():
    encoder = EmbeddedSequence(VOCABULARY, "source", 4, max_length=3)
    with pytest.raises(RunnerError, match="longer than 50,000 positions"):
        tags(encoder, {"source": ["a"], "target": ["a"]}, {"source": ["a " * 50_001]})


@pytest.mark.parametrize(
    ("changes", "exponent"),
    [([], 0), (["beam.max_steps=2"], 0), (["beam.length_normalization=0.7"], 0.7)],
)
def test_n_best_scores_have_a_length_penalty_only_if_asked(run, changes, exponent):
    experiment = Experiment.load(run, changes)
    (found,) = experiment.n_best(["a b c"], 3)
    outputs = [each.output for each in found]
    assert outputs[:1] == experiment.predict(["a b c"])
    scores = experiment.score(["a b c"] * 3, outputs)
    penalties = [((6 + len(each.split())) / 6) ** exponent for each in outputs]
    expected = np.divide(scores, penalties)
    assert [each.score for each in found] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("targets", ["plain", "table"])
@pytest.mark.parametrize("flags", [[], ["--input", "source=table"]])
def test_targets_to_score_are_plain_lines_or_a_table(run, command, project, flags, targets):
    project.write("plain", ["b a", ""])
    project.write("table", ["from\tto", "a b\tb a", "c\t"])
    printed = command(run, "--score", targets, *flags, stdin="a b\nc\n").out
    expected = Experiment.load(run).score(["a b", "c"], ["b a", ""])
    assert list(map(float, printed.split())) == pytest.approx(expected, abs=1e-5)


def test_a_piped_table_is_refused(run, command):
    assert "--input" in command(run, stdin="from\tto\na b\tb a\n", status=1).err


def blocks(paths):
    return [each.split("\n") for each in Path(paths[0]).read_text().strip().split("\n\n")]


def second_column(paths):
    return [line.split("\t")[1] for line in Path(paths[0]).read_text().splitlines()]


@pytest.mark.parametrize("lines", [["a b"], ["a b", "c"]])
def test_a_reader_of_ones_own_must_make_one_example_of_each_line(project, lines):
    project.write("data", ["1\ta"])
    by_block, by_line = (load("d", ["s"], [("data", each)]) for each in (blocks, second_column))
    with pytest.raises(RunnerError, match="one example of each plain line"):
        by_block.with_inputs(lines={"s": lines})
    with pytest.raises(RunnerError, match="cannot read plain lines"):
        by_line.with_inputs(lines={"s": lines})
    given = by_line.with_inputs(lines={"s": [f"1\t{line}" for line in lines]})
    assert list(given.get_series("s")) == lines


@pytest.mark.parametrize(("name", "output"), [("in", "in"), ("in.npy", "in"), ("in", "link")])
def test_no_output_replaces_the_file_on_standard_input(
    run, project, monkeypatch, capsys, name, output
):
    project.write(name, ["a b"])
    Path("link").symlink_to(name)
    with Path(name).open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert main(["run", run, "--output", f"target={output}"]) == 1
    assert "would overwrite an input" in capsys.readouterr().err
    assert project.lines(name) == ["a b"]
