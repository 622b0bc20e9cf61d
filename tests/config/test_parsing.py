import ast
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config import ClassSymbol, ObjectRef
from runner.config.reading import parse_value
from runner.errors import RunnerError


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("True", True),
        ("false", False),
        ("None", None),
        ("002", 2),
        ("-7", -7),
        ("1.", 1.0),
        (".5", 0.5),
        ("3E-3", 0.003),
        ("-inf", -math.inf),
        ("2  ; layers", 2),
        ('"50% (a, b]; #1 C:\\new"', "50% (a, b]; #1 C:\\new"),
        ('"100%%"', "100%"),
        ('"a" ; not "b"', "a"),
        ("'say \"hi\"'", 'say "hi"'),
        ('"say "hi" now"', 'say "hi" now'),
        ('"say "#1""', 'say "#1"'),
        ('["say "hi"", "b"]', ['say "hi"', "b"]),
        ('"{{a}}{TAB}{U+00A0}"', "{a}\t\xa0"),
        ("file.txt", ClassSymbol("file.txt")),
        ("_a.B", ClassSymbol("_a.B")),
        ("<a.b.c>", ObjectRef("a.b.c")),
        ("(7)", (7,)),
        ("()", ()),
        ("[1,,2,]", [1, 2]),
        ('[[1], ([2], ("a,b",))]', [[1], ([2], ("a,b",))]),
        ('{"a": {1: <b>}, None: []}', {"a": {1: ObjectRef("b")}, None: []}),
        ("[\n 1,  # one\n\n ; two\n [True]\n]", [1, [True]]),
        ("{\n 1: 2,\n 3:\n 4\n}", {1: 2, 3: 4}),
    ],
)
def test_values(text, value):
    assert repr(parse_value(text)) == repr(value)


@pytest.mark.parametrize(
    ("text", "column", "words"),
    [
        ("source", 1, '"source"'),
        ("data/train.en", 1, '"data/train.en"'),
        ("it's (fine", 1, '"it\'s (fine"'),
        ("[1, C:\\my data]", 5, '"C:\\my data"'),
        ("{HERE}/out", 1, '"{HERE}/out"'),
        ("[{HERE}/out]", 2, '"{HERE}/out"'),
        ("$root/out", 1, '"{root}/out"'),
        ("${size}", 1, "$size"),
        ("“captions”", 1, '"captions"'),
        ('"captions”', 1, "straight"),
        ('captions"', 1, "opening quote"),
        ('"captions', 1, "closing quote"),
        ("1,5", 1, "1.5"),
        ("10,000", 1, "10000"),
        ("10 000", 1, "10000"),
        ("1e−3", 1, "1e-3"),
        ("1\u200b", 1, "U+200B"),
        ("1e999", 1, "too large"),
        pytest.param("9" * 5000, 1, "digits", id="digits"),
        ("yes", 1, "True"),
        ("<a>, <b>", 1, "[<a>, <b>]"),
        ("'a', 'b'", 4, "['a', 'b']"),
        ("<a>]", 1, "[<a>]"),
        ("<a", 1, "<a>"),
        ("2,", 1, "comma"),
        ("[1 2]", 2, "1, 2"),
        ('["a" "b"]', 6, "comma"),
        ("[<a>", 1, "]"),
        ("[(1, 2]", 7, "')'"),
        ("[1]]", 4, "closes nothing"),
        ('{"a" 1}', 6, "':'"),
        ('{"a": 1, "a": 2}', 10, "duplicate"),
        ("{[1]: 2}", 2, "key"),
        ('"a {"', 4, "{{"),
        ('"{}"', 2, "{{"),
        ('"{TIME.__class__}"', 2, "attributes"),
        ('"{TIME[0]}"', 2, "items"),
        ('"{TIME:999999999999}"', 2, "at most"),
        ('"{TIME:.2f}"', 2, "str"),
        ("", 1, "missing"),
        ("[" * 51 + "]" * 51, 51, "nested"),
    ],
)
def test_a_mistake_is_placed_and_its_fix_named(text, column, words):
    with pytest.raises(RunnerError) as caught:
        parse_value(text)
    (diagnostic,) = caught.value.diagnostics
    assert diagnostic.location.column == column
    assert words in str(diagnostic)


def test_each_wrong_item_is_reported():
    with pytest.raises(RunnerError) as caught:
        parse_value("[source, 1, target]")
    assert [d.location.column for d in caught.value.diagnostics] == [2, 13]


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("ab ,;#:=[]()<>$'")
)


@given(
    st.recursive(
        SCALARS,
        lambda inner: (
            st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(SCALARS, inner)
        ),
        max_leaves=12,
    )
)
def test_python_literals_mean_what_they_mean_in_python(value):
    assert repr(parse_value(repr(value))) == repr(ast.literal_eval(repr(value)))
