import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import dataset, readers
from runner.errors import SettingError

CONLLU = """\
# text = del mar
1-2 del _ _ _ _ _ _ _ _
1 de de ADP _ _ 3 case _ _
2 el el DET _ _ 3 det _ _
2.1 es _ AUX _ _ _ _ _ _
3 mar mar NOUN _ _ 0 root _ _


1 # # SYM _ _ 0 root _ _""".replace(" ", "\t")


@pytest.fixture
def load(tmp_path):
    def load(text, reader):
        (tmp_path / "file").write_bytes(text.encode())
        return dataset.load("d", ["s"], [(str(tmp_path / "file"), reader)])

    return load


@pytest.mark.parametrize(
    ("text", "reader", "examples", "lines"),
    [
        (
            '\ufeffsep=,\r\nid, text ,\r\n1,"a,\r\n""b""",\r\n,,\r\n\r\n2,c\r\n3,',
            readers.csv_reader("text"),
            [["a,", '"b"'], [], ["c"], []],
            [3, 5, 7, 8],
        ),
        ('t\na\n""\nb\n""\n', readers.csv_reader("t"), [["a"], [], ["b"], []], [2, 3, 4, 5]),
        ("\nt\na\n\nb\n\n\n", readers.tsv_reader("t"), [["a"], [], ["b"]], [3, 4, 5]),
        ("\na\n", readers.csv_reader(1), [[], ["a"]], [1, 2]),
        ('t,u\n"",""\n,x\na,\n', readers.csv_reader("t"), [[], [], ["a"]], [2, 3, 4]),
        ("a;b c\nd;e\n", readers.csv_reader(2, ";", tokenize=False), ["b c", "e"], [1, 2]),
        ('x\ty\n"a\tb" c\n', readers.tsv_reader("x"), [['"a']], [2]),
        ('x\ty\n"a\tb"\tc\n', readers.tsv_reader("x", quotechar='"'), [["a", "b"]], [2]),
        ("a|b\n", readers.column_separated_reader(1, "|"), [["a"]], [1]),
        (
            '{"t": "a b"}\n\n{"t": ["c d"]}\n{"t": 2.5}',
            readers.jsonl_reader("t"),
            [["a", "b"], ["c d"], 2.5],
            [1, 3, 4],
        ),
        ('{"t": "a  b"}', readers.jsonl_reader("t", tokenize=False), ["a  b"], [1]),
        ("a\tB\n#\tO\n\t\nc\tO\n", readers.conll_reader(), [["a", "#"], ["c"]], [1, 4]),
        ("-DOCSTART- O\n\na x B\r\nb y O", readers.conll_reader(3), [["B", "O"]], [3]),
        (CONLLU, readers.conllu_reader(), [["de", "el", "mar"], ["#"]], [3, 9]),
        (CONLLU, readers.conllu_reader("upos"), [["ADP", "DET", "NOUN"], ["SYM"]], [3, 9]),
    ],
)
def test_examples_and_their_lines(load, text, reader, examples, lines):
    data = load(text, reader)
    assert list(data.get_series("s")) == examples
    assert [data.locate("s", index).line for index in range(len(data))] == lines
    assert list(data.subset([len(data) - 1]).get_series("s")) == examples[-1:]


@pytest.mark.parametrize(
    ("text", "reader", "line", "cause"),
    [
        ("text,y\na,b\n", readers.csv_reader("txt"), 1, "did you mean 'text'"),
        ("text;y\na;b\n", readers.csv_reader("text"), 1, "semicolons"),
        ('"text";"y"\n', readers.csv_reader("text"), 1, "semicolons"),
        ("a;b\n", readers.csv_reader(2), 1, "semicolons"),
        ("Report,\ntext,y\n", readers.csv_reader("text"), 1, "header seems to be line 2"),
        ("text,text\n", readers.csv_reader("text"), 1, "2 columns named"),
        ("text,y\na, b,c\n", readers.csv_reader("text"), 2, "must be in quotes"),
        ("text,y\na\n", readers.csv_reader("text"), 2, "has 1 column"),
        ('text,y\na,b\n"c,d\ne,f\n', readers.csv_reader("y"), 3, "must end in a quote"),
        ("text,y\na,b\ntext,y\n", readers.csv_reader("y"), 3, "repeats the header"),
        ("t,y\na,12\nb,8\nc,3\n,23\n", readers.csv_reader("t"), 5, "total row"),
        ("t,y\na,12\nb,8\nTotal,20\nc,3\n", readers.csv_reader("y"), 4, "total row"),
        ('t,y\na,$900\nb,$800\nSum:,"$1,700"\n', readers.csv_reader("t"), 4, "total row"),
        ("t;y\na;1,5\nb;2,5\nAverage;2\n", readers.csv_reader("y", ";"), 4, "total row"),
        ("t,y\n" + "a,0.1\n" * 600 + "Celkem,60\n", readers.csv_reader("y"), 602, "total row"),
        ("t,y\n,kg\na,1\nb,NA\nc,1\n", readers.csv_reader("t"), 2, "row of units"),
        ("x,y\nm2,1/s\n" + "1,2\n" * 3, readers.csv_reader("y"), 2, "row of units"),
        ("t,y\na,1\nb,0\nc,1\n", readers.csv_reader(1), 1, "seems to be a header"),
        ("a\tB\nb\tO\n\t\n" * 3, readers.tsv_reader(2), 3, "conll_reader"),
        ("a B\nO\n", readers.conll_reader(), 2, "has 1 column"),
        ('"text"\t"y"\n', readers.tsv_reader("y"), 1, "quotechar"),
        ('{"text": 1}\n{"txt": 1}', readers.jsonl_reader("text"), 2, "no field 'text'"),
        ('[\n{"t": 1},\n{"u":\n1}]', readers.jsonl_reader("t"), 3, "no field 't'"),
        ('[\n{"t": 1},\n{"t":\n}]', readers.jsonl_reader("t"), 4, "not valid JSON"),
        ('[\n{"t": 1}\n{"t": 1}]', readers.jsonl_reader("t"), 3, "comma"),
        ('[{"t": 1}]\n[{"t": 1}]', readers.jsonl_reader("t"), 2, "after the end"),
        ('{"messages": "Hi"}', readers.conversation_reader(), 1, "list of turns"),
        ('{"t": null}', readers.jsonl_reader("t"), 1, "null"),
        ('{"t": "\\ud83d"}', readers.jsonl_reader("t"), 1, "surrogate"),
        pytest.param("[" * 100_000, readers.jsonl_reader("t"), 1, "too deeply", id="nested"),
        (CONLLU.replace("\t", " "), readers.conllu_reader(), 2, "separated by tabs"),
        (CONLLU.replace("\n\n", ""), readers.conllu_reader(), 7, "blank line"),
        ("1 2\n1,5\n", readers.FloatVectorReader, 2, "with a point"),
        ("99999999999\n", readers.IntVectorReader, 1, "int32"),
        ("1 2\n\n3\n", readers.get_string_vector_reader(columns=2), 3, "`columns` is 2"),
    ],
)
def test_a_fault_is_found_at_its_line_on_loading(load, text, reader, line, cause):
    with pytest.raises(SettingError) as caught:
        load(text, reader)
    (problem,) = caught.value.problems
    assert problem.location.line == line
    assert cause in f"{problem.message} {problem.hint}"


@given(st.lists(st.text('ab ,";\n\té').filter(str.strip), max_size=5))
def test_what_the_standard_library_writes_is_read_back(tmp_path_factory, texts):
    table = io.StringIO()
    csv.writer(table).writerows([("n", "t"), *enumerate(texts)])
    objects = "".join(json.dumps({"t": text}) + "\n" for text in texts)
    path = tmp_path_factory.getbasetemp() / "written"
    for content, reader in (table.getvalue(), readers.csv_reader), (objects, readers.jsonl_reader):
        path.write_bytes(content.encode())
        assert list(reader("t")([str(path)])) == [text.split() for text in texts]


@pytest.mark.parametrize(
    ("text", "reader"),
    [
        ("t,y\nz,1\n", readers.csv_reader("t")),
        ('{"t": "z"}', readers.jsonl_reader("t")),
        ("1\tz" + "\t_" * 8, readers.conllu_reader()),
    ],
)
def test_new_input_is_plain_lines_or_a_file_of_the_format(load, text, reader):
    data = load(text, reader)
    piped = data.with_inputs(lines={"s": ['a, "b', ""]})
    assert list(piped.get_series("s")) == [["a,", '"b'], []]
    assert list(data.with_inputs(files={"s": data.files()[0]}).get_series("s")) == [["z"]]


def test_a_piped_file_of_the_format_is_not_taken_for_text(load):
    piped = load("", readers.jsonl_reader("t")).with_inputs(lines={"s": ['{"t": "a"}', "3"]})
    assert list(piped.get_series("s")) == [["a"], ["3"]]
    with pytest.raises(SettingError, match="--input"):
        load("", readers.conllu_reader()).with_inputs(lines={"s": CONLLU.splitlines()})


def test_columns_of_one_file_do_not_share_cached_ids(load):
    keys = [load("a,b\n1,2\n", readers.csv_reader(each)).fingerprint("s") for each in "aab"]
    assert keys[0] == keys[1] != keys[2]


def test_vectors(load):
    first, second = load("1 2.5\n\n-3e1\n", readers.FloatVectorReader).get_series("s")
    assert (first.tolist(), second.tolist(), first.dtype) == ([1, 2.5], [-30], np.float32)


@pytest.mark.parametrize(
    "rows",
    [
        ["a,1", "b,2", ",3"],
        ["a,1", "b,1", "c,1", "d,3", "e,1"],
        ["a,1", "b,0", "c,0", "total,1"],
        ["a,2", "b,3", "total waste of time,5"],
        ["a,NA", "b,1", "c,2", "d,1"],
        ["a,1\n", "b,0\n", "c,1\n", "d,1\n"],
        ["a b,1", "c,0\n"] * 4,
    ],
)
def test_rows_that_only_resemble_totals_units_or_sentences_are_examples(load, rows):
    assert len(load("\n".join(["t,y", *rows]), readers.csv_reader("y"))) == len(rows)
