"""Diagnostics for people, with the source line marked, and for programs."""

import os
import sys
import unicodedata
from typing import Any

from rich.cells import cell_len

from runner import secrets
from runner.errors import Diagnostic, Location

_WIDTH = 100  # characters of a source line that are shown
_LEAD = 30  # how many of them come before the place, in a cropped line
_UNSAFE = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_STYLES = {"error": "1;31", "warning": "1;33", "note": "1;36", "help": "1;32", "place": "1"}


def render(diagnostic: Diagnostic, *, color: bool = False) -> str:
    """The message, its marked source line, the fix and the notes, without a final newline."""
    lines = _passage(diagnostic.severity, diagnostic.message, diagnostic.location, color)
    if diagnostic.hint:
        lines.append(f"  {_paint('help:', 'help', color)} {_paragraph(diagnostic.hint)}")
    for note in diagnostic.notes:
        lines += _passage("note", note.message, note.location, color)
    return "\n".join(lines)


def as_json(diagnostic: Diagnostic) -> dict[str, Any]:
    """A diagnostic as plain data. Without a place, `file`, `line`, `column`, `length` are None."""
    return {
        "severity": diagnostic.severity,
        "message": diagnostic.message,
        **_place_as_json(diagnostic.location),
        "hint": diagnostic.hint,
        "notes": [
            {"message": note.message, **_place_as_json(note.location)} for note in diagnostic.notes
        ],
    }


def _place_as_json(location: Location | None) -> dict[str, Any]:
    return {name: getattr(location, name, None) for name in ("file", "line", "column", "length")}


def _passage(kind: str, message: str, location: Location | None, color: bool) -> list[str]:
    heading = f"{_paint(f'{kind}:', kind, color)} {_paragraph(message)}"
    if location is None:
        return [heading]
    lines = [f"{_paint(f'{printable(str(location))}:', 'place', color)} {heading}"]
    if location.text.strip():
        before, marked, after = _excerpt(location)
        number = f"{location.line:>5}"
        marks = _paint("^" * max(cell_len(marked), 1), kind, color)
        lines.append(f"{number} | {before}{marked}{after}".rstrip())
        lines.append(f"{' ' * len(number)} | {' ' * cell_len(before)}{marks}")
    return lines


def _excerpt(location: Location) -> tuple[str, str, str]:
    """The text before, at and after the place, cropped around it."""
    text = secrets.hide(location.text, keep_length=True)
    start = min(max(location.column - 1, 0), len(text))
    end = start + max(location.length, 0)
    fits = len(text) <= _WIDTH or end <= _WIDTH
    left = 0 if fits else max(start - _LEAD, 0)
    right = left + _WIDTH
    end = min(end, right)
    before = ("..." if left else "") + text[left:start]
    after = text[end:right] + ("..." if right < len(text) else "")
    return printable(before), printable(text[start:end]), printable(after)


def _paragraph(text: str) -> str:
    """Later lines are indented, so that none can pass for a diagnostic of its own."""
    return "\n    ".join(map(printable, secrets.hide(text).split("\n")))


def wants_color() -> bool:
    """Whether stderr is a terminal whose user has not asked for plain text."""
    return sys.stderr.isatty() and not os.environ.get("NO_COLOR")


def printable(text: str) -> str:
    """One line that a terminal shows as text: control characters are spelled out."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _UNSAFE else character
        for character in text.replace("\t", " ")
    )


def _paint(text: str, style: str, color: bool) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if color else text
