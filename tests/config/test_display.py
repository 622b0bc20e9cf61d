import json
import re

from runner.config.diagnostics import as_json, render
from runner.errors import Diagnostic, Location, Note

DUPLICATE = Diagnostic(
    "duplicate key",
    Location("exp.ini", 12, 3, 5, "  depth=3"),
    "remove one",
    (Note("first here", Location("base.ini", 2, 1, 5, "depth=2")), Note("unplaced")),
)


def test_layout():
    assert render(DUPLICATE).split("\n") == [
        "exp.ini:12:3: error: duplicate key",
        "   12 |   depth=3",
        "      |   ^^^^^",
        "  help: remove one",
        "base.ini:2:1: note: first here",
        "    2 | depth=2",
        "      | ^^^^^",
        "note: unplaced",
    ]


def test_colour_changes_no_text():
    coloured = render(DUPLICATE, color=True)
    assert coloured != render(DUPLICATE) == re.sub(r"\x1b\[[\d;]*m", "", coloured)


def test_without_a_place_or_a_source_line():
    assert render(Diagnostic("odd", severity="warning")) == "warning: odd"
    assert render(Diagnostic("odd", Location("a.txt", 4))) == "a.txt:4:1: error: odd"


def test_a_long_line_is_cropped_around_the_place():
    text = "a" * 5000 + "HERE" + "b" * 5000
    _, line, marks = render(Diagnostic("m", Location("f", 1, 5001, 4, text))).split("\n")
    assert len(line) < 120
    assert line[marks.index("^") : len(marks)] == "HERE"


def test_marks_allow_for_wide_characters_and_tabs():
    *_, marks = render(Diagnostic("m", Location("f", 1, 4, 1, "\t日本x"))).split("\n")
    assert marks == "      |      ^"


def test_control_characters_stay_text():
    nasty = "\x1b[2J\r\u202e\udcff"
    text = render(Diagnostic(nasty, Location(nasty + "\n", 1, 1, 1, nasty), nasty))
    assert text.replace("\n", "").isprintable()
    assert text.count(r"\x1b[2J\r\u202e\udcff") == 4


def test_json():
    found = json.loads(json.dumps(as_json(DUPLICATE)))
    notes = found.pop("notes")
    assert found == {
        "severity": "error",
        "message": "duplicate key",
        "file": "exp.ini",
        "line": 12,
        "column": 3,
        "length": 5,
        "hint": "remove one",
        "fix": None,
    }
    assert [(note["file"], note["line"]) for note in notes] == [("base.ini", 2), (None, None)]
