import configparser
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from runner.config import ClassSymbol, ObjectRef
from runner.config import _syntax as limits
from runner.config.diagnostics import render
from runner.config.reading import read
from runner.config.values import INVALID


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)


def document_of(text, **options):
    save("exp.ini", text)
    return read("exp.ini", **options)


def values_of(text, **options):
    document = document_of(text, **options)
    assert document.diagnostics == []
    return document.plain()


def only_mistake(text, **options):
    (diagnostic,) = document_of(text, **options).diagnostics
    return diagnostic


def test_agrees_with_configparser():
    text = "; c\n[DEFAULT]\nz = 9\n[a b]\nx: 1\n # c\n\n[B]\nx=2\nz=3\n[b]\n"
    peer = configparser.ConfigParser()
    peer.read_string(text)
    expected = {name: {k: int(v) for k, v in peer[name].items()} for name in peer.sections()}
    assert values_of(text) == expected


CLEAN = '[main]\nname="Fuß"\nT_max=[\n1,\n2]\n'


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace("\n", " \t\n\n  "),
        CLEAN.replace("=", "\xa0= "),
        CLEAN.replace("\n", " ; why\n"),
    ],
)
def test_files_as_people_save_them(text):
    assert values_of(text) == {"main": {"name": "Fuß", "T_max": [1, 2]}}


@pytest.mark.parametrize(
    ("encoding", "place"), [("latin-1", ":2:9"), ("utf-16", ":1:1"), ("utf-16-le", ":1:1")]
)
def test_other_encodings_are_named(encoding, place):
    mistake = only_mistake(CLEAN.encode(encoding))
    assert str(mistake.location) == "exp.ini" + place
    assert "UTF-8" in mistake.message


@pytest.mark.parametrize(
    ("path", "words"),
    [("epx.ini", "'exp.ini'"), (".", "folder"), ("a\0/b", "read"), ("exp.ini/a", "read")],
)
def test_paths_that_cannot_be_read(path, words):
    save("exp.ini", "")
    document = read(path, variables=["x=1"], variants=["big"])
    (mistake,) = document.diagnostics
    assert words in str(mistake)
    assert document.damaged


def test_every_value_knows_its_place():
    document = document_of('[vars]\nv=[5, 6]\n[main]\n  x = [1,\n   ("a", $v)]\n')
    entry = document.sections["main"].entries["x"]
    places = [entry.key_location, entry.locate(), entry.locate((1, 0)), entry.locate((1, 1, 1))]
    assert [(p.line, p.column) for p in places] == [(4, 3), (4, 7), (5, 5), (2, 7)]
    assert str(entry.use_site((1, 1, 1))) == "exp.ini:5:10"


def test_independent_mistakes_come_together_without_noise():
    document = document_of(
        "[vars]\nsize=big\nrate=1\n"
        "[a]\nopen=[<x>,\n\nkept=1\nuses=$size\ntypo=$rat\nlast=(1\n"
        "[b]\ndepth 2\nx=1\nX=2\nlost=\n  [1,\n  2]\n"
        "[c\ny=3\n"
    )
    assert [d.location.line for d in document.diagnostics] == [2, 5, 9, 10, 12, 14, 15, 18]
    assert document.diagnostics[2].hint == "did you mean 'rate'?"
    assert document.diagnostics[5].notes[0].location.line == 13
    invalid = dict.fromkeys(["open", "uses", "typo", "last"], INVALID)
    assert document.plain()["a"] == {"kept": 1, **invalid}
    assert document.plain()["c"] == {"y": 3}
    assert [section.damaged for section in document.sections.values()] == [False, True, False]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("x=1\ny=2\n[a]", 1, "outside"),
        ("[a]\nx=1\n[a]\nx=2", 3, "duplicate section"),
        ("[a]\nx=1\nb]\nx=2", 3, "[b]"),
        ("[]\nx=1", 1, "name"),
        ("[a]\n// why", 2, "comment"),
        ("[a]\nclass=Adam", 2, "dotted"),
        ("[vars]\nsize 3\n[a]\nx=$size", 2, "size=3"),
        ("[a]\nx[big]=oops", 2, '"oops"'),
        ("[base]\n[a:bsae]", 2, "'base'"),
        ("[c:a]\n[a:b]\n[b:a]", 2, "a → b → a"),
        ("[b]\n[a:b:c]", 2, "one parent"),
        ("[vars]\n[a:vars]", 2, "inheritance"),
        ('[vars]\na=$b\nb="{a}"\n[s]\nx=$a', 3, "a → b → a"),
        ('[include]\nfiles=["no.ini"]\n[a:b]\nx=$y', 2, "does not exist"),
        ('[include]\nfiles=["exp.ini"]', 2, "exp.ini → exp.ini"),
        ('[include]\nfile="a.ini"', 2, "files="),
        ("[include]\nfiles=[a.ini]", 2, "files="),
    ],
)
def test_one_mistake_gives_one_diagnostic(text, line, words):
    mistake = only_mistake(text)
    assert mistake.location.line == line
    assert words in str(mistake)


def test_variables(monkeypatch):
    for name, value in {"RUN": "007", "WORDS": "a b", "SIZE": "8", "UNUSED": "1"}.items():
        monkeypatch.setenv(name, value)
    document = document_of(
        '[vars]\nout="{root}/{TIME}"\nRoot="r"\np=0.5\nw=6\nref=<a>\nSIZE=[$SIZE]\n'
        '[a]\no=[$out]\nx="{p:{w}.2f}|{RUN}|{WORDS!r}"\ny=($ref, $RUN, $SIZE)',
        time="now",
    )
    assert document.diagnostics == []
    assert document.plain() == {
        "a": {"o": ["r/now"], "x": "  0.50|007|'a b'", "y": (ObjectRef("a"), 7, [8])}
    }
    assert document.environment == {"RUN": "007", "WORDS": "a b", "SIZE": "8"}
    assert document.variables["Root"] == "r"
    assert document.uses_time("a", "o")
    assert not document.uses_time("a", "x")


FAMILY = "[c:b]\nZ=3\n[b:a]\ny=2\n[a]\nx=1\ny=1\nz=1\n[DEFAULT]\nx=0\nw=0\n"


def test_inheritance_is_transitive_and_beats_defaults():
    document = document_of(FAMILY)
    assert document.plain()["c"] == {"x": 1, "y": 2, "Z": 3, "w": 0}
    assert document.parents == {"a", "b"}
    entries = document.sections["c"].entries
    assert entries["x"].key_location.line == 6
    assert [key for key, entry in entries.items() if entry.inherited_default] == ["w"]


def test_an_override_of_a_parent_reaches_its_children():
    assert values_of(FAMILY, overrides=["a.x=5", "a.y=5"])["c"] == {"x": 5, "y": 2, "Z": 3, "w": 0}


@pytest.mark.parametrize(
    ("variants", "x"),
    [([], 0), (["big"], 1), (["big_cpu"], 1), (["big_gpu"], 2), (["big_gpu", "tiny"], 3)],
)
def test_variants(variants, x):
    text = "[a]\nx[big_gpu]=2\nx=0\nx[big]=1\nx[tiny]=3\n[b:a]\nx=9"
    assert values_of(text, variants=variants) == {"a": {"x": x}, "b": {"x": 9}}
    assert values_of(text, variants=variants, overrides=["a.x=7"])["a"] == {"x": 7}


def test_overrides():
    document = document_of(
        "[vars]\nsize=1\n[main]\nname=FILL IN\nDepth=$size\nroot=$root",
        overrides=['name="epoch=9, #2"', "new.x=1", "new.x=[2]", "vars.size=2"],
        variables=["size=3", "root='r'"],
    )
    assert document.diagnostics == []
    assert document.plain() == {
        "main": {"name": "epoch=9, #2", "Depth": 3, "root": "r"},
        "new": {"x": [2]},
    }
    entry = document.sections["new"].entries["x"]
    assert (entry.locate().file, entry.locate().text) == ("<command line>", "new.x=[2]")
    assert entry.from_override
    assert [section.from_override for section in document.sections.values()] == [False, True]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"variables": ["sise=2"]}, "'size'"),
        ({"variables": {"sise": 2}}, "'size'"),
        ({"variants": ["bigg"]}, "'big'"),
        ({"overrides": ["a.x"]}, "section.key=value"),
        ({"overrides": ["a.=1"]}, "section.key=value"),
        ({"overrides": ["a.x=[out/b]"]}, "shell"),
    ],
)
def test_wrong_options(options, words):
    assert words in str(only_mistake("[vars]\nsize=1\n[a]\nx[big]=1", **options))


def test_includes(tmp_path):
    save("parts/base.ini", '[vars]\nn=1\n[a]\nx=1\ny=1\nz=$n\nhere="{HERE}"\nv[big]=1')
    save("parts/left.ini", '[include]\nfiles=["base.ini"]\n[a]\ny=2')
    save("parts/right.ini", '[include]\nfiles="base.ini"\n[b:a]')
    document = document_of(
        '[include]\nfiles=["parts/left.ini", "{folder}/right.ini"]\n'
        '[vars]\nn=4\nfolder="parts"\n[a]\nX=3\nv=5',
        variants=["big"],
    )
    assert document.diagnostics == []
    expected = {"X": 3, "y": 2, "z": 4, "here": str(tmp_path / "parts"), "v": 5}
    assert document.plain() == {"a": expected, "b": expected}
    assert document.folders == [tmp_path, tmp_path / "parts"]
    assert str(document.sections["a"].entries["y"].key_location) == "parts/left.ini:4:1"


def test_python_values():
    thing = object()
    document = read(
        {"a": {"class": "m.C", "x": [("<b.c>", {"k": "<b>"})], "s": "{TIME} <b>"}, "b:a": {}},
        overrides={"a.thing": thing, "epochs": 2},
    )
    assert document.diagnostics == []
    a = {
        "class": ClassSymbol("m.C"),
        "x": [(ObjectRef("b.c"), {"k": ObjectRef("b")})],
        "s": "{TIME} <b>",
        "thing": thing,
    }
    assert document.plain() == {"a": a, "b": a, "main": {"epochs": 2}}


def test_wrong_python_values():
    loop = []
    loop += [loop, loop]
    document = read({"a": 1, "b": {"x": loop, "y": 1, "Y": 2, 3: 4}})
    assert [d.location.line for d in document.diagnostics] == [1, 3, 5, 6]


def lines(first, pattern, count):
    return "\n".join([first, *(pattern.format(i=i, j=i + 1) for i in range(count))])


PAST_A_LIMIT = {
    "too large": ";" * (limits.MAX_BYTES + 1),
    "longer than": ";" * (limits.MAX_LINE_LENGTH + 1),
    "expand to": lines("[vars]\nv0=1", "v{j}=[$v{i}, $v{i}]", 45),
    "characters": lines('[vars]\nv0="a"', 'v{j}="{{v{i}}}{{v{i}}}"', 80),
    "nested": lines("[vars]\nv0=1", "v{j}=[$v{i}]", 60),
    "depend": lines("[vars]", "v{i}=$v{j}", 60) + "\nv60=1",
    "levels": lines("[s0]", "[s{j}:s{i}]", 150),
    "inheritance expand": lines(f'[s]\nx="{"a" * 100_000}"', "[s{i}:s]", 200),
}


@pytest.mark.parametrize("words", PAST_A_LIMIT)
def test_limits(words):
    assert words in only_mistake(PAST_A_LIMIT[words]).message


def test_include_depth_is_limited():
    for i in range(30):
        save(f"{i}.ini", f'[include]\nfiles=["{i + 1}.ini"]')
    (mistake,) = read("0.ini").diagnostics
    assert "deep" in mistake.message


def test_a_flood_of_mistakes_is_cut_short():
    found = document_of(lines("[a]", "k{i}=$v{i}", 500)).diagnostics
    assert len(found) == limits.MAX_DIAGNOSTICS + 1


PIECES = [*"[](){}<>\"',:=;#$%.! \n\n\r1a", "\n[a]\n", "\n[vars]\n", "\n[b:a]", "\na=", "$a", "{a}"]


@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
@example("[include]\nfiles=['{U+0000}', '{U+D800}', '']")
def test_any_text_gives_a_document(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.ini"
    for content, overrides in ((text, []), (f"[s]\nx={text}", []), ("", [text, f"x={text}"])):
        path.write_bytes(content.encode())
        document = read(path, overrides=overrides)
        assert all("error: " in render(mistake) for mistake in document.diagnostics)
        assert document.diagnostics or "INVALID" not in repr(document.plain())
