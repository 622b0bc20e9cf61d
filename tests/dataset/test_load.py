import functools
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from runner import dataset, processors, readers
from runner.errors import Location, RunnerError, SettingError

pytestmark = pytest.mark.usefixtures("files")
spell = processors.preprocess_char_based


def joined(series):
    return (a + b for a, b in zip(series["s"](), series["t"](), strict=True))


def problems_of(series, data, **options):
    with pytest.raises(SettingError) as caught:
        dataset.load("d", series, data, **options)
    return {(p.setting.argument, *p.setting.index): p for p in caught.value.problems}


def test_every_form_of_entry():
    data = dataset.load(
        "d",
        ["both", "n", "s", "t", "raw", "twice"],
        [joined, (len, "s"), "src", ["tg?"], ("src", readers.string_reader()), (str, "n")],
    )
    assert {name: list(data.get_series(name)) for name in data.series} == {
        "both": [["a", "b", "x"], ["cd", "y"], ["z"]],
        "n": [2, 1, 0],
        "s": [["a", "b"], ["cd"], []],
        "t": [["x"], ["y"], ["z"]],
        "raw": ["a b", "cd", ""],
        "twice": ["2", "1", "0"],
    }
    assert data.series == ["both", "n", "s", "t", "raw", "twice"]
    assert [data.roots(name) for name in ("both", "twice", "t")] == [["s", "t"], ["s"], ["t"]]
    assert [name for name in data.series if data.is_plain(name)] == ["s", "t", "raw"]
    assert (data.files(), data.files("twice")) == (["src", "tgt"], ["src"])


def test_globs_are_sorted_and_examples_know_their_line(files):
    files({"p2": "c\nd", "p1": "a\nb", "p10": "", "q[1]": "e\n", "q1": "wrong\n"})
    data = dataset.load("d", ["s", "c"], [["p*", "q[1]"], (spell, "s")])
    assert list(data.get_series("s")) == [["a"], ["b"], ["c"], ["d"], ["e"]]
    places = [Location("p1", 2), Location("p2", 1), Location("q[1]", 1), None]
    assert [data.locate("c", index) for index in (1, 2, 4, 5)] == places


def test_independent_problems_come_at_once_without_noise(files):
    files({"short": "1\n2\n", "latin": b"a\nFu\xdf\nc\n"})
    found = problems_of(
        ["s", "t", "u", "v", "s", "w", "x", "y", "both"],
        ["src", "short", "latin", "tgx", "src", (spell, "ss"), (spell, "u"), (spell, "t"), joined],
        min_length=3,
        max_length=2,
    )
    blamed = {("data", 1), ("data", 2), ("data", 3), ("series", 4), ("data", 5), ("min_length",)}
    assert found.keys() == blamed
    assert "(short) has 2, and 's' (src) has 3" in found["data", 1].message
    assert found["data", 2].location == Location("latin", 2)
    assert "tgt" in found["data", 3].hint
    assert "'s'" in found["data", 5].hint


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (".", "is a folder"),
        ([], "names no file"),
        (("s", "t"), "names no file"),
        ((spell, "t"), "not made before"),
        (lambda series: series["other"](), "does not have"),
        (lambda series: [1], "has 1, and"),
        (("tgt", readers.LineReader(float)), "line 1 of tgt"),
    ],
)
def test_bad_entries(entry, message):
    assert message in problems_of(["s", "t"], ["src", entry])["data", 1].message


def test_series_and_data_must_pair_up():
    assert "2 entries" in problems_of(["s"], ["src", "tgt"])["data",].message


def test_an_empty_dataset_loads(files):
    files({"empty": ""})
    assert len(dataset.load("d", ["s"], ["empty"])) == 0


def test_memory_does_not_grow_with_the_file(files):
    files({"big": "some words on a line of their own\n" * 200_000})
    tracemalloc.start()
    data = dataset.load("d", ["s"], ["big"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(data) == 200_000
    assert peak < Path("big").stat().st_size / 4


def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, b"a\nb\n")
    os.close(writing)
    data = dataset.load("d", ["s"], [f"/dev/fd/{reading}"])
    os.close(reading)
    assert list(data.get_series("s")) == list(data.get_series("s")) == [["a"], ["b"]]


def test_files_may_be_touched_or_left_behind_but_not_changed(tmp_path, monkeypatch):
    data = dataset.load("d", ["t"], ["tgt"])
    os.utime("tgt", (1, 1))
    monkeypatch.chdir(tmp_path.parent)
    assert list(data.get_series("t")) == [["x"], ["y"], ["z"]]
    (tmp_path / "tgt").write_text("x\ny\nQ\n")
    with pytest.raises(RunnerError, match="tgt has changed"):
        data.get_series("t")


def key_of(entry):
    return dataset.load("d", ["s", "x"], ["src", entry]).fingerprint("x")


def test_fingerprints_follow_content_readers_and_preprocessors(files):
    files({"copy": "a b\ncd\n\n", "m1": "c d\n", "m2": "d c\n"})
    entries = [
        "src",
        "tgt",
        ("src", readers.T2TReader),
        ("src", readers.tokenized_text_reader("latin-1")),
        (spell, "s"),
        (processors.pipeline([spell, spell]), "s"),
        (processors.BPEPreprocessor("m1"), "s"),
        (processors.BPEPreprocessor("m2"), "s"),
        (processors.BPEPreprocessor("m2", "+"), "s"),
    ]
    assert len(set(map(key_of, entries)) - {None}) == len(entries)
    assert key_of("copy") == key_of("src")


def test_user_code_and_randomness_have_no_fingerprint(files):
    class Custom(processors.BPEPreprocessor):
        pass

    files({"merges": "c d\n"})
    entries = [
        (len, "s"),
        (Custom("merges"), "s"),
        (functools.wraps(spell)(lambda tokens: tokens), "s"),
        (processors.pipeline([spell, processors.preprocess_add_noise]), "s"),
        ("src", readers.LineReader(str.lower)),
        ("src", lambda paths: range(3)),
        lambda series: series["s"](),
    ]
    assert set(map(key_of, entries)) == {None}


def test_a_trained_pipeline_applies_to_new_input_without_the_old_files():
    with dataset.unopened():
        part = dataset.load(
            "train",
            ["s", "t", "spelled", "both", "own"],
            [
                ("gone.src", readers.T2TReader),
                "gone.tgt",
                (spell, "s"),
                joined,
                ("gone.own", lambda paths: map(int, readers.read_lines(paths[0]))),
            ],
            outputs=[("t", "out")],
        )
        mixture = dataset.mix("mixed", [part, part])
    for data in part, mixture:
        assert (len(data), data.roots("both")) == (0, ["s", "t"])
        new = data.with_inputs(lines={"s": ["a,b"], "own": ["7"]})
        assert {name: next(new.get_series(name)) for name in new.series} == {
            "s": ["a", ",", "b"],
            "own": 7,
            "spelled": list("a , b"),
        }
        assert (new.outputs, new.locate("spelled", 0)) == ([], Location("<s>", 1))
        new = data.with_inputs(files={"t": "tgt"}, examples={"s": [["1,"], [], []]})
        assert list(new.get_series("both")) == [["1,", "x"], ["y"], ["z"]]
    assert "no file matches" in problems_of(["s"], ["gone.src"])["data", 0].message


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"files": {"s": "src"}, "lines": {"t": ["a"]}}, "has 1, and 's' .src. has 3"),
        ({"lines": {"s": "a b"}}, "list of strings"),
        ({"lines": {"s": ["a"]}, "examples": {"s": ["a"]}}, "twice"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(SettingError, match=message):
        dataset.load("d", ["s", "t"], ["src", "tgt"]).with_inputs(**inputs)


def test_data_needs_no_torch():
    code = "import sys, runner.vocabulary, runner.processors; sys.exit('torch' in sys.modules)"
    root = Path(dataset.__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", code], cwd=root, check=False).returncode == 0
