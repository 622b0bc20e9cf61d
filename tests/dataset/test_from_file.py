import csv
import gzip
import io
import json
import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import dataset, processors
from runner.errors import SettingError

HEADER = ["note", "size", "price", "label"]
ROWS = [
    ['says "hi", twice', "1", "1234.5", "0"],
    ["two\nlines", "", "0.25", "1"],
    ["plain; text", "30", "-2", "1"],
    ["naïve\ttab", "4", "", "0"],
    ["one more", "5", "7.125", "1"],
]
CLEAN = {name: [row[place] for row in ROWS] for place, name in enumerate(HEADER)}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        content = content if isinstance(content, bytes) else content.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        data = dataset.from_file("data", str(tmp_path / name), **options)
        return {series: list(data.get_series(series)) for series in data.series}

    return read


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def changed(**columns):
    return [HEADER, *zip(*(CLEAN | columns).values(), strict=True)]


def frame():
    return pd.read_csv(io.StringIO(table(changed())))


SAVED = {
    "clean.csv": lambda: table(changed()),
    "packed.csv.gz": lambda: table(changed()),
    "excel.csv": lambda: "\ufeffsep=;\r\n" + table(changed(), delimiter=";"),
    "german.csv": lambda: table(
        changed(price=["1.234,5", "0,25", "-2", "", "7,125"]), delimiter=";"
    ),
    "formatted.csv": lambda: table(changed(price=["$1,234.5", "25%", "($2)", "#N/A", "7.125"])),
    "spaced.csv": lambda: table(changed(), quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "quoted.tsv": lambda: table(changed(), delimiter="\t"),
    "titled.csv": lambda: table([["Sales of 2025", "", "", ""], [""] * 4, *changed()]),
    "bare-title.csv": lambda: "Sales of 2025\n\n" + table(changed()),
    "marks.csv": lambda: table(
        changed(size=["1.0", "NA", "30.0", "4", "5"], price=["1234.5", "0.25", "-2", "?", "7.125"])
    ),
    "empty-columns.csv": lambda: table([[*row, "", ""] for row in changed()]),
    "gaps.tsv": lambda: table(changed(), delimiter="\t").replace("\t0\r\n", "\t0\r\n\r\n"),
    "no-suffix": lambda: table(changed()),
    "pandas.csv": lambda: frame().to_csv(index=False),
    "pandas.jsonl": lambda: frame().to_json(orient="records", lines=True),
    "pandas.json": lambda: frame().to_json(orient="records", indent=2),
    "wrapped.json": lambda: f'{{"version": [1], "data": {frame().to_json(orient="records")}}}',
    "pandas.parquet": lambda: frame().set_axis([9, 7, 8, 1, 2]).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved_it_is_the_clean_table(read, name):
    assert read(name, SAVED[name]()) == CLEAN


CELLS = st.text('ab ,;\t"\n', min_size=1, max_size=6).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_it_reads_what_the_csv_module_wrote(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("table") / "data.csv"
    path.write_text(table([("one", "other"), *rows], delimiter=delimiter, lineterminator="\n"))
    data = dataset.from_file("data", str(path), header=True)
    assert list(zip(data.get_series("one"), data.get_series("other"), strict=True)) == rows


def test_quotes_in_a_raw_tsv_file_are_text(read):
    rows = ['"Well, he said\tyes', 'so it ended"\tno', '"Hi," she said\tyes']
    found = read("raw.tsv", "\n".join(["text\tlabel", *rows]))
    assert found["text"] == [row.partition("\t")[0] for row in rows]


@pytest.mark.parametrize(
    "rows",
    [
        [["39", "clerk", "no"], ["50", "cook", "no"], ["38", "clerk", "yes"]],
        [["what a fine film", "good"], ["a waste of time", "bad"], ["I liked it a lot", "good"]],
        [["a dog runs home", "ein Hund läuft heim"], ["two cats sleep", "zwei Katzen schlafen"]],
    ],
)
def test_columns_without_a_header_are_numbered_or_named(read, rows):
    columns = list(map(list, zip(*rows, strict=True)))
    assert read("bare.csv", table(rows)) == {str(n): each for n, each in enumerate(columns, 1)}
    names = list("xyz")[: len(columns)]
    assert read("bare.csv", table(rows), columns=names) == dict(zip(names, columns, strict=True))
    assert read("named.csv", table([names, *rows])) == dict(zip(names, columns, strict=True))


@pytest.mark.parametrize("name", ["eng.train", "ner.conll", "ner.tsv", "ner.txt.gz"])
def test_conll_columns_give_sentences(read, name):
    text = "-DOCSTART- O\n\n# id = 1\nAnn B-PER\n, O\n# O\n\nRome B-LOC\nfell O\n"
    found = read(name, text.replace(" O", "\tO").replace(" B", "\tB") if "tsv" in name else text)
    assert found == {
        "1": [["Ann", ",", "#"], ["Rome", "fell"]],
        "2": [["B-PER", "O", "O"], ["B-LOC", "O"]],
    }


def test_conllu_has_its_ten_names(read):
    rows = ["# text = zum", "1-2\tzum" + "\t_" * 8, "1\tzu\tzu\tADP" + "\t_" * 6]
    found = read("treebank", "\n".join([*rows, "2\tdem\tder\tDET" + "\t_" * 6, "", ""]))
    assert (found["form"], found["upos"], len(found)) == ([["zu", "dem"]], [["ADP", "DET"]], 10)


@pytest.mark.parametrize(
    ("name", "content", "line", "words"),
    [
        ("a.csv", 'x,y\n1,a\n"1,234",b\n', 3, "column 'x', where the comma may mark decimals"),
        ("a.csv", "x,y\n1,a\n2,b,c\n3,d\n4,e\n", 3, "has 3 column(s)"),
        ("a.csv", "x,x\n1,2\n", 1, "2 columns named 'x'"),
        ("a.csv", "x,y\na,1\nb,2\nc,4\nTotal,7\n", 5, "total row"),
        ("a.jsonl", '{"x": 1}\n{"x": }\n', 2, "not valid JSON"),
        ("a.json", '{"x": {"0": 1}, "y": {"0": 2}}', 1, "one object of columns"),
        ("a.json", '{"train": [{"x": 1}], "test": [{"x": 2}]}', 1, "'train', 'test'"),
        ("a.conll", "a O\nb\n", 2, "has 1 column(s)"),
    ],
)
def test_a_fault_names_its_line(read, name, content, line, words):
    with pytest.raises(SettingError) as caught:
        read(name, content)
    (found,) = caught.value.diagnostics
    assert words in found.message and found.location.line == line


@pytest.mark.parametrize(("decimal", "expected"), [(",", 1.234), (".", 1234)])
def test_an_unclear_comma_is_decided_by_an_option_or_another_column(read, decimal, expected):
    assert float(read("a.csv", "x;y\n1,234;a\n", decimal=decimal)["x"][0]) == expected
    assert float(read("a.csv", f"x;y\n1,234;0{decimal}5\n")["x"][0]) == expected


def test_codes_versions_and_words_among_labels_stay_as_they_are(read):
    columns = {
        "zip": ["00501", "10"],
        "tags": ["1,2,3", "4"],
        "label": ["none", "1"],
        "v": ["1.10", "1.1"],
    }
    assert read("a.csv", table([list(columns), *zip(*columns.values(), strict=True)])) == columns


def test_rows_can_be_left_out_replaced_split_and_derived(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('text,label,tags\nA b,Yes,x|y z\nc,?,\n"  D ",no,x\n')
    options = {
        "required": ["label"],
        "replace": {"label": {"Yes": "yes", "?": ""}},
        "lists": {"tags": "|"},
        "derived": {"low": (processors.lowercase, "text"), "both": processors.Template("$text!")},
    }
    data = dataset.from_file("data", str(path), **options)
    assert {name: list(data.get_series(name)) for name in data.series} == {
        "text": ["A b", "D"],
        "label": ["yes", "no"],
        "tags": [["x", "y z"], ["x"]],
        "low": [["a", "b"], ["d"]],
        "both": ["A b!", "  D !"],
    }
    assert data.locate("low", 1).line == 4
    with dataset.unopened():
        empty = dataset.from_file("data", "gone.csv", **options)
    assert list(empty.with_inputs(lines={"text": ["E"]}).get_series("both")) == ["E!"]
    assert list(empty.with_file(str(path), ["text"], []).get_series("low")) == [
        ["a", "b"],
        ["c"],
        ["d"],
    ]


def test_a_new_file_without_a_header_may_lack_the_target(tmp_path):
    with dataset.unopened():
        trained = dataset.from_file("data", "gone.csv", columns=["y", "a", "b"])
    (tmp_path / "new.csv").write_text("1,2\n3,4\n")
    new = trained.with_file(str(tmp_path / "new.csv"), ["a", "b"], ["y"])
    assert {name: list(new.get_series(name)) for name in new.series} == {
        "a": ["1", "3"],
        "b": ["2", "4"],
    }


def test_json_keeps_lists_and_conversations(read):
    turns = [{"from": "human", "value": "hi"}]
    lines = [
        {"ids": [1, 2], "ok": True, "conversations": turns, "system": "be brief"},
        {"x": math.nan},
    ]
    found = read("a.jsonl", "\n".join(map(json.dumps, lines)))
    assert (found["ids"], found["ok"], found["x"]) == ([[1, 2], ""], ["True", ""], ["", ""])
    assert found["conversations"][0] == {"messages": turns, "system": "be brief"}
