import gzip
import io
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import readers
from runner.errors import DataError, SettingError
from runner.readers._lines import lines_of


def saved(tmp_path, content, name="data.txt"):
    (tmp_path / name).write_bytes(content)
    return str(tmp_path / name)


class Trickle(io.BytesIO):
    def __init__(self, content, size):
        super().__init__(content)
        self.size = size

    def read1(self, _):
        return self.read(self.size)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a Fuß\r\nc\r\n", ["a Fuß", "c"]),
        ("\ufeffa\nc", ["a", "c"]),
        ("a\rb\nc\r", ["a\rb", "c"]),
        ("a\u2028b\x85\x0c\n", ["a\u2028b\x85\x0c"]),
        ("a\n\n\n", ["a", "", ""]),
        ("\ufeff", []),
        ("", []),
    ],
)
def test_lines_end_at_newline_only(tmp_path, content, expected):
    assert list(readers.read_lines(saved(tmp_path, content.encode()))) == expected
    packed = saved(tmp_path, gzip.compress(content.encode()), "data.gz")
    assert list(readers.read_lines(packed)) == expected


@given(st.lists(st.text("aß€😀 \r\u2028")), st.integers(1, 5))
def test_block_boundaries_change_nothing(lines, size):
    content = ("\ufeff" + "".join(f"{line}\r\n" for line in lines)).encode()
    assert list(lines_of(Trickle(content, size), "<stdin>")) == lines


def test_a_pipe_gives_each_line_as_it_arrives():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as source, os.fdopen(writing, "wb", buffering=0) as sink:
        sink.write(b"first\nsec")
        assert next(lines_of(source, "<stdin>")) == "first"


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (b"fine\n" * 20_000 + "Fuß\n".encode("latin-1"), 20_001, "UTF-8.*0xDF"),
        (b"fine\ncut \xc3", 2, "UTF-8"),
        ("a b\n".encode("utf-16"), 1, "UTF-16"),
        ("a b\n".encode("utf-16-le"), 1, "UTF-16"),
        ("a b\n".encode("utf-16-be"), 1, "UTF-16"),
        (gzip.compress(b"a\n"), 1, "gzip"),
        (b"a\rb\r", 1, "carriage return"),
        (b"a\n" + b"b" * 1_000_001 + b"\n", 2, "1,000,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_names_its_line_and_cause(tmp_path, content, line, cause):
    path = saved(tmp_path, content)
    with pytest.raises(DataError, match=cause) as caught:
        list(readers.read_lines(path))
    location = caught.value.problems[0].location
    assert (location.file, location.line) == (path, line)


def test_a_line_at_the_limit_is_read(tmp_path):
    path = saved(tmp_path, b"b" * 1_000_000 + b"\r\n")
    assert list(map(len, readers.read_lines(path))) == [1_000_000]


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:12] + b"\xff" * 30, bytes.upper])
def test_damaged_gzip(tmp_path, damage):
    path = saved(tmp_path, damage(gzip.compress(b"some words\n" * 99, mtime=0)), "data.gz")
    with pytest.raises(SettingError, match=r"data\.gz"):
        list(readers.read_lines(path))


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_other_encodings(tmp_path, encoding):
    path = saved(tmp_path, "a Fuß\nc\n".encode(encoding))
    assert list(readers.tokenized_text_reader(encoding)([path])) == [["a", "Fuß"], ["c"]]


def test_unknown_encoding_blames_the_argument():
    with pytest.raises(SettingError, match="utf-9") as caught:
        readers.string_reader("utf-9")
    assert caught.value.problems[0].setting.argument == "encoding"


def test_text_readers(tmp_path):
    path = saved(tmp_path, " It's  5_o, Fuß. \n\n".encode())
    assert list(readers.string_reader()([path, path])) == [" It's  5_o, Fuß. ", ""] * 2
    assert list(readers.UtfPlainTextReader([path])) == [["It's", "5_o,", "Fuß."], []]
    pieces = ["It", "'", "s", "  ", "5", "_", "o", ", ", "Fuß", "."]
    assert list(readers.T2TReader([path])) == [pieces, []]
