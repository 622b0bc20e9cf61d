import collections
import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config import ClassSymbol, ObjectRef
from runner.config.printing import format_document, format_value
from runner.config.reading import parse_value, read
from runner.config.values import INVALID

KEYS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(exclude_categories=()))
    | st.text("\"'{}%\t\n\r\\;#,]$ a")
)
NAMES = st.sampled_from([ObjectRef("a"), ObjectRef("a.b"), ClassSymbol("torch.nn.GELU")])
VALUES = st.recursive(
    KEYS | NAMES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(VALUES)
def test_printing_then_parsing_gives_the_same_value(value):
    assert repr(parse_value(format_value(value))) == repr(value)


@given(st.lists(VALUES, max_size=4))
def test_a_printed_document_reads_back(tmp_path_factory, values):
    sections = {"main": {"T_max": values, "long": [*values, "x" * 100]}, "empty": {}}
    path = tmp_path_factory.getbasetemp() / "printed.ini"
    path.write_text(format_document(sections), encoding="utf-8")
    document = read(path)
    assert document.diagnostics == []
    assert repr(document.plain()) == repr(sections)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ((7,), "(7,)"),
        ([-math.inf, math.nan], "[-inf, nan]"),
        ("50%", '"50%"'),
        ("%%", '"%%%%"'),
        ('"', "'\"'"),
        ("\"'\t\n\r{", '"{QUOTE}\'{TAB}{NEWLINE}{U+000D}{{"'),
        ("<unk>", '"<unk>"'),
        (Path("a"), '"a"'),
        (collections.OrderedDict, "collections.OrderedDict"),
        (json.dumps, "json.dumps"),
    ],
)
def test_spellings(value, text):
    assert format_value(value) == text


@pytest.mark.parametrize(
    "value", [object(), lambda: 0, {1}, b"a", INVALID, {(1,): 2}, ClassSymbol("bare"), "".join]
)
def test_objects_without_a_spelling_are_refused_by_key(value):
    with pytest.raises(ValueError, match=r"\[main\] x: "):
        format_document({"main": {"x": [value]}})
