import gzip
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import readers, writers
from runner.errors import RunnerError
from runner.writers import as_line


@given(st.lists(st.text("a \n\r\x0b\x0c\x1c\x85\u2028\u2029")))
def test_an_example_is_always_one_line(tokens):
    assert len(f"{as_line(tokens)}\n".splitlines()) == 1


def test_as_line():
    examples = [["a", "b"], "a\nb", [], 0.5, np.float32(0.1), np.eye(2, dtype=int), [1, ["x"]]]
    expected = ["a b", "a b", "", "0.5", "0.1", "1 0 0 1", "1 x"]
    assert list(map(as_line, examples)) == expected


def test_text_goes_to_new_folders_and_gzip(tmp_path):
    path = tmp_path / "new" / "folder" / "out.gz"
    writers.AutoWriter(str(path), iter([["Fuß", "b"], [], "c"]))
    assert gzip.decompress(path.read_bytes()).decode() == "Fuß b\n\nc\n"


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "out"
    path.write_text("old\n")
    with pytest.raises(RunnerError, match=r"line 2.*ascii.*ß"):
        writers.text_writer("ascii")(str(path), ["fine", "Fuß"])
    assert path.read_text() == "old\n"
    assert list(tmp_path.iterdir()) == [path]


def test_links_and_permissions_survive(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    writers.UtfPlainTextWriter(str(link), [["a"]])
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("a\n", 0o600)


@pytest.mark.parametrize("name", ["file/out", "."])
def test_an_unwritable_path_is_explained(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(RunnerError, match="cannot write"):
        writers.AutoWriter(str(tmp_path / name), ["a"])


def test_a_pipe_is_written_in_place(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        writers.AutoWriter(str(tmp_path / "pipe"), ["a"])
        assert pipe.read() == b"a\n"


def test_redirected_stdout_keeps_what_came_before(tmp_path):
    code = "from runner.writers import *; print('a'); AutoWriter('/dev/stdout', ['b'])"
    with (tmp_path / "out").open("w") as out:
        subprocess.run([sys.executable, "-c", code], stdout=out, check=True)
    assert (tmp_path / "out").read_text() == "a\nb\n"


def test_t2t_writer_undoes_its_reader(tmp_path):
    text = "It's  5 o'clock, Fuß (really) - no?\n\n"
    (tmp_path / "in").write_text(text, encoding="utf-8")
    writers.T2TWriter(str(tmp_path / "out"), readers.T2TReader([str(tmp_path / "in")]))
    assert (tmp_path / "out").read_text(encoding="utf-8") == text


def test_arrays_are_padded_and_get_their_suffix(tmp_path):
    writers.AutoWriter(str(tmp_path / "rows"), [np.array([1, 2]), np.array([3])])
    assert np.load(tmp_path / "rows.npy").tolist() == [[1, 2], [3, 0]]
    examples = [{"a": np.array([1.5]), "b": 1}, {"a": np.array([2.5]), "b": 2}]
    writers.AutoWriter(str(tmp_path / "named.npz"), examples)
    with np.load(tmp_path / "named.npz") as found:
        assert {key: found[key].tolist() for key in found} == {"a": [[1.5], [2.5]], "b": [1, 2]}


def test_data_that_is_no_array_is_refused(tmp_path):
    with pytest.raises(RunnerError, match="not arrays"):
        writers.numpy_array_writer(str(tmp_path / "out"), [{"a": 1}])
    with pytest.raises(RunnerError, match="not dicts"):
        writers.numpy_dict_writer(str(tmp_path / "out"), [["a"]])
